"""Split, shuffle and pack a snapshot's documents into a `DatasetDict` folder."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.config import PackConfig
from pipeline.packing.spill import Documents, Spill, seeded_keys
from pipeline.packing.strategies import Concat, Rows, best_fit
from pipeline.progress import Progress
from pipeline.stats.sources import ratio
from pipeline.store.manifest import Manifest
from pipeline.store.output import STATE, Output, to_json
from pipeline.store.publish import INFO, dataset_state
from pipeline.store.reading import read_ids
from pipeline.version import FORMAT_VERSION

# How much is held at once: a few copies of this many tokens. A document or a row costs about 40.
WINDOW_TOKENS = 24_000_000
_COST_OF_A_PIECE = 40
_BATCH_TOKENS = 2_000_000
_FILE_BYTES = 1 << 30


def write_packed(
    folder: Path, fingerprint: str, output: Output, manifest: Manifest, options: PackConfig, pad_id: int | None
) -> dict[str, Any]:
    dtype = manifest.recipe["output.dtype"]
    names = ["train", "validation"] if options.validation_fraction else ["train"]
    splits = [_Split(folder / name, f"{fingerprint}{name[0]}", options, dtype, pad_id) for name in names]
    buckets = 1 + _weight(manifest.tokens, manifest.documents, options) // WINDOW_TOKENS
    spills = [Spill(folder / f"spill-{name}", buckets, dtype) for name in names] if options.shuffle else []
    with Progress("packing", manifest.tokens * (1 + options.shuffle)) as progress:
        position = 0
        for window in _windows(output, manifest, options):
            keys, held_out = (seeded_keys(options.seed, position, len(window.lengths)), _held_out(window, options))
            position += len(keys)
            for number, split in enumerate(splits):
                members = np.flatnonzero(held_out == number)
                documents = window if len(members) == len(keys) else window.take(members)
                if options.shuffle:
                    spills[number].add(documents, keys[members])
                else:
                    split.add(documents)
            progress.advance(len(window.ids))
        for split, spill in zip(splits, spills, strict=False):
            for documents in spill.drain():
                split.add(documents)
                progress.advance(len(documents.ids))
    (folder / "dataset_dict.json").write_bytes(to_json({"format_version": FORMAT_VERSION, "splits": names}))
    figures = {name: split.finish() for name, split in zip(names, splits, strict=True)}
    return {"length": options.length, "strategy": options.strategy, "splits": figures}


def _weight(tokens: int, documents: int, options: PackConfig) -> int:
    return tokens + _COST_OF_A_PIECE * (documents + tokens // options.length)


def _windows(output: Output, manifest: Manifest, options: PackConfig) -> Iterator[Documents]:
    held: list[tuple[arrays.Ints, arrays.Ints]] = []
    weight = 0
    for ids, lengths in (batch for part in manifest.parts for batch in read_ids(output, part)):
        held.append((ids, lengths))
        weight += _weight(len(ids), len(lengths), options)
        if weight >= WINDOW_TOKENS:
            window, held, weight = Documents(*map(np.concatenate, zip(*held, strict=True))), [], 0
            yield window
    if held:
        yield Documents(*map(np.concatenate, zip(*held, strict=True)))


def _held_out(documents: Documents, options: PackConfig) -> npt.NDArray[np.bool_]:
    """A document's ids alone decide, so a refresh moves none, and duplicates stay together."""
    if not options.validation_fraction:
        return np.zeros(len(documents.lengths), bool)
    spans = pairwise(arrays.offsets_of(documents.lengths).tolist())
    threshold = int(options.validation_fraction * 2**64)
    return np.array(
        [xxhash.xxh3_64_intdigest(documents.ids[a:b].data, options.split_seed) < threshold for a, b in spans], bool
    )


class _Split:
    """Packs the documents of one split, and writes its rows."""

    def __init__(self, folder: Path, fingerprint: str, options: PackConfig, dtype: str, pad_id: int | None) -> None:
        self._folder, self._fingerprint, self._options, self._pad_id = folder, fingerprint, options, pad_id
        self._concat = Concat(options.length, dtype)
        self._schema = pa.schema(
            {"input_ids": pa.list_(pa.from_numpy_dtype(dtype)), "seq_lengths": pa.list_(pa.int32())}
        )
        self._counts: Counter[str] = Counter()
        self._files: list[str] = []
        folder.mkdir()
        self._open_file()

    def _open_file(self) -> None:
        # With the fingerprint in the name, a pickled reader of an earlier pack cannot get these rows.
        self._files.append(f"data-{self._fingerprint}-{len(self._files):05}.arrow")
        self._file = pa.OSFile(str(self._folder / self._files[-1]), "wb")
        self._writer = pa.ipc.new_stream(self._file, self._schema)

    def _close_file(self) -> None:
        self._writer.close()
        self._file.close()

    def add(self, documents: Documents) -> None:
        options = self._options
        self._counts.update(documents=len(documents.lengths), with_tokens=int(np.count_nonzero(documents.lengths)))
        if options.strategy == "concat":
            self._write(self._concat.rows(documents))
        else:
            self._write(
                best_fit(documents, options.length, options.seed if options.shuffle else None, self._counts["rows"])
            )

    def _write(self, rows: Rows) -> None:
        length, offsets = self._options.length, arrays.offsets_of(rows.pieces.lengths)
        step = max(1, _BATCH_TOKENS // length)
        for first in range(0, len(rows.starts) - 1, step):
            if self._file.tell() > _FILE_BYTES:
                self._close_file()
                self._open_file()
            starts = rows.starts[first : first + step + 1]
            ids, borders = (
                rows.pieces.ids[offsets[starts[0]] : offsets[starts[-1]]],
                offsets[starts] - offsets[starts[0]],
            )
            pieces = rows.pieces.lengths[starts[0] : starts[-1]].astype(np.int32)
            self._counts.update(rows=len(starts) - 1, tokens=len(ids), pieces=len(pieces))
            if self._pad_id is not None:
                padded = np.full((len(starts) - 1, length), self._pad_id, ids.dtype)
                padded[np.arange(length) < np.diff(borders)[:, None]] = ids
                self._counts["padding"] += padded.size - len(ids)
                ids, borders = padded.ravel(), np.arange(len(starts)) * length
            columns = [arrays.lists(ids, borders), arrays.lists(pieces, starts - starts[0])]
            self._writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=self._schema))

    def finish(self) -> dict[str, Any]:
        counts, rest = self._counts, self._concat.rest
        if self._options.drop_last:
            counts.update(dropped=len(rest.ids), pieces=len(rest.lengths))
        elif len(rest.ids):
            self._write(Rows(rest, np.array([0, len(rest.lengths)])))
        if not counts["rows"]:  # `datasets` cannot open a stream that has no batch
            self._writer.write_batch(pa.RecordBatch.from_pylist([], self._schema))
        self._close_file()
        (self._folder / STATE).write_bytes(to_json(dataset_state(self._files, self._fingerprint)))
        (self._folder / INFO).write_bytes(to_json({"format_version": FORMAT_VERSION}))
        return {
            **{name: counts[name] for name in ("documents", "rows", "tokens", "padding", "dropped")},
            "cuts": counts["pieces"] - counts["with_tokens"],
            "fill": ratio(counts["tokens"], counts["rows"] * self._options.length),
        }
