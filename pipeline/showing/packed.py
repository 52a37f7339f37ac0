"""One row of a pack, with the document behind each piece. It reads one file of rows and one of the index."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.config import MARKER
from pipeline.errors import ConfigError, DamagedError, plural
from pipeline.output.derived import DerivedManifest, Origin, find_outputs, read_manifest
from pipeline.output.output import Marker, Output
from pipeline.output.snapshot import Snapshot
from pipeline.packing.layouts import unpack
from pipeline.packing.pack import PackFigures
from pipeline.progress import log
from pipeline.showing.shown import Decoder, Document, ShowResult
from pipeline.storage.parts import read_part
from pipeline.storage.places import open_storage
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage

_PACK_AGAIN = "Delete the folder, and run `pack` again."


@dataclass(frozen=True)
class Pack:
    storage: Storage
    record: DerivedManifest[PackFigures]

    @classmethod
    def open(cls, location: str) -> "Pack":
        storage = open_storage(location, "pack.dir")
        marker = decode_or_none(storage.read(MARKER), Marker)
        record = read_manifest(storage, PackFigures) if marker and marker.kind == "pack" else None
        if record is None:
            raise ConfigError(f"{storage.root} is not a pack.", "Give the pack.dir of an earlier `tokenmill pack`.")
        if record.pending is not None:
            raise DamagedError(f"The last `pack` into {storage.root} has not finished.", "Run it again.")
        return cls(storage, record)

    def show(self, split: str, number: int, output: str | None) -> ShowResult:
        splits = self.record.figures.splits
        origins = self.record.sources
        if split not in splits:
            raise ConfigError(f"{self.storage.root} has no split {split}.", f"It has: {', '.join(splits)}.")
        if number >= splits[split].rows:
            raise ConfigError(
                f"show.index={number} is past the end: {split} has {plural(splits[split].rows, 'row')}.",
                "Rows count from 0.",
            )
        columns, pieces = self._row(split, number)
        row = unpack(columns)
        borders = arrays.offsets_of(row.lengths).tolist()
        decoder = self._decoder(output)
        documents = []
        for piece, start, end in zip(pieces or [{}] * len(borders), borders, borders[1:], strict=False):
            document = Document(
                source=piece.get("source"),
                row=piece.get("row"),
                id=piece.get("id"),
                input_ids=row.ids[start:end],
                assistant_masks=row.masks and row.masks[start:end],
                name=origins[piece["origin"]].name if "mix" in self.record.settings and piece else None,
                start=piece.get("start"),
                position=start,
            )
            if row.pair_parts:
                document.set_pair(row.pair_parts)
            documents.append(decoder.fill_in(document) if decoder else document)
        return ShowResult(
            dir=self.storage.root,
            snapshot=self.record.snapshot,
            split=split,
            index=number,
            padding=len(row.ids) - borders[-1],
            documents=documents,
        )

    def _row(self, split: str, number: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The row, and what the index says of its pieces."""
        index = self.record.figures.index.get(split, [])
        data = sorted(path for path in self.record.files if path.startswith(f"{split}/") and path.endswith(".arrow"))
        if not index:
            log.warning("%s has no index of its documents; a pack into a new folder gets one", self.storage.root)
            return self._nth(data, number), []
        firsts = arrays.offsets_of([file.rows for file in index])
        task = int(np.searchsorted(firsts, number, side="right")) - 1
        own = number - int(firsts[task])
        pieces = [
            piece
            for batch in read_part(self.storage, self.record.part(index[task].path), _PACK_AGAIN)
            for piece in arrays.take(batch, np.flatnonzero(arrays.view(batch["packed_row"]) == own)).to_pylist()
        ]
        # A task writes a second file of rows only after a gigabyte.
        return self._nth([data[task]], own) if len(data) == len(index) else self._nth(data, number), pieces

    def _nth(self, files: list[str], number: int) -> dict[str, Any]:
        for path in files:
            for batch in read_part(self.storage, self.record.part(path), _PACK_AGAIN):
                if number < len(batch):
                    return dict(batch.slice(number, 1).to_pylist()[0])
                number -= len(batch)
        raise DamagedError(f"{self.storage.root} has fewer rows than its record says.", _PACK_AGAIN)

    def _decoder(self, given: str | None) -> Decoder | None:
        """All sources have one tokenizer."""
        for origin in self.record.sources:
            for output in find_outputs(self.storage, origin, given):
                if decoder := _decoder_in(output, origin):
                    return decoder
        log.warning(
            "%s no longer has the pack's tokenizer, so only ids are shown; if it has moved, give it as output.dir",
            given or self.record.output,
        )
        return None


def _decoder_in(output: Output, origin: Origin) -> Decoder | None:
    """Every snapshot with the origin's recipe has its tokenizer."""
    for number in reversed(output.snapshots(output.head())):
        with suppress(DamagedError):
            snapshot = Snapshot.open(output.storage, number)
            if origin.recipe == snapshot.manifest.recipe.id or origin.fingerprint == snapshot.manifest.fingerprint:
                return Decoder.of(snapshot)
    return None
