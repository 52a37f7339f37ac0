"""The export job: selected documents, whole and end to end, in the files of a trainer that makes its own rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import ExportConfig
from pipeline.config.checks import token_count
from pipeline.errors import ConfigError, RefusedError
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.columns import IDS
from pipeline.output.derived import DerivedFolder, Files
from pipeline.output.snapshot import TOKENS
from pipeline.progress import advance, log
from pipeline.selection.figures import SelectFigures
from pipeline.selection.job import DerivedJob, Request
from pipeline.selection.seen import Seen
from pipeline.selection.select import TRAIN, Selection
from pipeline.storage.parts import FileWriter, Part
from pipeline.write.formats import Content, Writer, format_named, raw_ids
from pipeline.write.order import Blocks, Order, WriteTask, arrange, write_tasks

_NO_ROW_LENGTH = 2**62
# No file has more for a document besides its ids, nor for a header.
_MOST_DOCUMENT_BYTES = 48
_MOST_HEADER_BYTES = 1 << 16


class ExportedSplit(msgspec.Struct, frozen=True):
    """`prefix` is its folder, or the start of its files' names. `parts` has their paths without a suffix."""

    prefix: str
    documents: int
    tokens: int
    parts: list[str] = []


class ExportFigures(SelectFigures, frozen=True, kw_only=True):
    """`documents` and `tokens` are those of all splits that are `trained` on, and `prefix` is that of the first."""

    format: str = "megatron"
    prefix: str
    dtype: str
    documents: int
    tokens: int
    trained: dict[str, ExportedSplit] = msgspec.field(default_factory=dict)
    held_out: dict[str, ExportedSplit] = msgspec.field(default_factory=dict)


class _Piece(msgspec.Struct, frozen=True):
    """What one task has of the part with this number: the ids of some documents, and their lengths."""

    part: int
    ids: Part
    lengths: Part


class _Written(TaskReceipt, frozen=True, kw_only=True):
    token_counts: Part
    pieces: list[_Piece]


class _Joined(TaskReceipt, frozen=True, kw_only=True):
    """There is no `file` if the part's only piece can be published as it is."""

    file: Part | None


@dataclass(frozen=True)
class _Join:
    """A task: one file of a part."""

    name: str
    writer: Writer
    ids: tuple[Part, ...]
    lengths: tuple[Part, ...]

    @property
    def cost(self) -> int:
        return sum(piece.bytes for piece in self.ids)


class ExportJob(DerivedJob[ExportFigures]):
    def __init__(self, folder: DerivedFolder[ExportFigures], request: Request, options: ExportConfig) -> None:
        self._options = options
        self._format = format_named(options.format)
        self._part_tokens = token_count(options.part_tokens) or self._format.part_tokens
        super().__init__(folder, request)

    def prepare(self) -> dict[str, Any]:
        options = self._options
        sources = self.spec.sources
        if not options.name or "/" in options.name or options.name.startswith(".") or ".npy" in options.name:
            raise ConfigError(f"export.name={options.name} is not a file name.", "Give a plain name, such as corpus.")
        if self._part_tokens > self._format.most_part_tokens:
            raise ConfigError(
                f"export.part_tokens={options.part_tokens} is more than {self._format.trainer} can count.",
                f"Give at most {self._format.most_part_tokens:,}.",
            )
        for reader in sources.readers:
            reader.check_export(options, self.spec.mix)
        if self.before and self.before.settings.get("name") != options.name:
            raise RefusedError(
                f"{self.storage.root} holds the export {self.before.settings.get('name')} already.",
                "Give each export a folder of its own as export.dir. Nothing was touched.",
            )
        keys = ("format", "part_tokens", "shuffle")
        settings = {key: getattr(options, key) for key in keys if getattr(options, key) != getattr(ExportConfig, key)}
        self._tokenizer = self._tokenizer_place() if options.format == "nanotron" else ""
        return {"name": options.name} | settings | ({"tokenizer": self._tokenizer} if self._tokenizer else {})

    def _tokenizer_place(self) -> str:
        """What `AutoTokenizer` can load, which a bucket is not."""
        snapshot = self.spec.sources.inputs[0].snapshot
        folder = snapshot.storage.folder
        place = str(folder / "tokenizer") if folder else snapshot.manifest.tokenizer.origin
        if "|" in place or "\n" in place:
            raise ConfigError(f"nanotron cannot read a tokenizer's path with | or a line end: {place!r}.", "Rename it.")
        return place

    def is_entry(self, name: str) -> bool:
        return name.endswith(list(self._format.files)[-1])

    def write(self, selection: Selection) -> tuple[ExportFigures, Files]:
        spec = self.spec
        size = spec.sources.vocabulary_size
        dtype = self._format.dtype(size)
        shuffles = self._format.shuffles or spec.is_mixed if self._options.shuffle is None else self._options.shuffle
        blocks = arrange(selection, Order(spec.mix.seed if shuffles else None, _NO_ROW_LENGTH, traced=False))
        tasks = write_tasks(blocks, selection.splits)
        write = partial(_write_pieces, self.work, blocks, dtype, self._part_tokens, size)
        written = self.work.map("exporting", tasks, write, _Written)
        joins: list[_Join] = []
        splits = {}
        for split, name in enumerate(selection.splits):
            if parts := _by_part(receipt for task, receipt in zip(tasks, written, strict=True) if task.split == split):
                splits[name] = own = self._split(name, [piece for ids, _ in parts for piece in ids], len(parts))
                for stem, (ids, lengths) in zip(own.parts, parts, strict=True):
                    joins += [_Join(stem + end, writer, ids, lengths) for end, writer in self._format.files.items()]
        join = partial(_join, self.work, dtype, self._tokenizer)
        joined = self.work.map("joining", joins, join, _Joined, is_last=True)
        trained = {name: splits.pop(name) for name in selection.splits[: selection.stages]}
        figures = ExportFigures(
            format=self._options.format,
            prefix=trained[selection.splits[0]].prefix,
            dtype=dtype,
            documents=sum(split.documents for split in trained.values()),
            tokens=sum(split.tokens for split in trained.values()),
            trained=trained,
            held_out=splits,
            **msgspec.structs.asdict(selection.figures()),
        )
        files: Files = {task.name: receipt.file or task.ids[0] for task, receipt in zip(joins, joined, strict=True)}
        counted = (own.token_counts for task, own in zip(tasks, written, strict=True) if task.split < selection.stages)
        return figures, files | {TOKENS: Seen.sum_of(counted, self.work, size).as_parquet()}

    def _split(self, split: str, pieces: list[Part], parts: int) -> ExportedSplit:
        name = self._options.name
        if self._format.has_folders:
            prefix, stem = split, f"{split}/{name}"
        else:
            prefix = stem = name if split == TRAIN else f"{name}_{split}"
        is_alone = parts == 1 and not self._format.has_folders
        stems = [stem] if is_alone else [f"{stem}-{number:0{max(5, len(str(parts)))}}" for number in range(parts)]
        return ExportedSplit(prefix, sum(piece.rows for piece in pieces), sum(piece.tokens for piece in pieces), stems)

    def warn(self, figures: ExportFigures) -> None:
        super().warn(figures)
        if others := [name for name in self.spec.sources.dtypes if name != IDS]:
            log.warning("%s's files hold the ids alone, without %s", self._format.trainer, " and ".join(others))
        if (figures.format, figures.dtype) == ("llmc", "uint32"):
            log.warning("this is llm.c's form for Llama 3, in uint32: its C loader and modded-nanogpt refuse it")


def _write_pieces(
    work: Work, blocks: Blocks, dtype: str, part_tokens: int, vocabulary_size: int, task: WriteTask, stem: str
) -> _Written:
    """A document goes to the part in which it starts. A last part of under half the size joins the one before."""
    last = max(0, (int(blocks.tokens(task.split).sum()) + part_tokens // 2) // part_tokens - 1)
    seen = Seen(vocabulary_size)
    pieces: list[_Piece] = []
    part: int | None = None
    writers: list[FileWriter] = []

    def close() -> None:
        if part is not None:
            ids, lengths = writers
            pieces.append(_Piece(part, ids.store(stem, "bin"), lengths.store(stem, "lengths")))

    before = task.before
    for documents in blocks.read(task.split, task.blocks):
        parts = np.minimum((before + documents.offsets[:-1]) // part_tokens, last)
        for start, end in pairwise([*np.flatnonzero(arrays.changes(parts)).tolist(), len(parts)]):
            if part != parts[start]:
                close()
                part = int(parts[start])
                writers = [FileWriter(work.storage, read_soon=True) for _ in range(2)]
            some = documents.rows(start, end)
            ids, lengths = writers
            ids.write(some.tokens[IDS].astype(np.dtype(dtype).newbyteorder("<"), copy=False).data)
            lengths.write(some.lengths.astype("<i4").data)
            ids.rows += len(some)
            ids.tokens += some.size
        seen.add(documents.tokens[IDS])
        before += documents.size
        advance(documents.size, 0, documents.size)
    close()
    return _Written(token_counts=seen.write(work, stem), pieces=pieces)


def _by_part(receipts: Iterable[_Written]) -> list[tuple[tuple[Part, ...], tuple[Part, ...]]]:
    """The files with the ids of each part that has any, and those with its lengths."""
    by_part: dict[int, list[_Piece]] = defaultdict(list)
    for receipt in receipts:
        for piece in receipt.pieces:
            by_part[piece.part].append(piece)
    return [(tuple(p.ids for p in pieces), tuple(p.lengths for p in pieces)) for pieces in by_part.values()]


def _join(work: Work, dtype: str, tokenizer: str, task: _Join, stem: str) -> _Joined:
    """It writes nothing where the one piece is the file."""
    if task.writer is raw_ids and len(task.ids) == 1:
        return _Joined(file=None)
    total = xxhash.xxh3_128()
    size = 0

    def lengths() -> Iterator[Ints]:
        return (np.frombuffer(block, "<i4") for piece in task.lengths for block in work.blocks(piece))

    def counted(blocks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal size
        for block in blocks:
            total.update(block)
            size += len(block)
            advance(len(block))
            yield block

    content = Content(
        lambda: chain.from_iterable(map(work.blocks, task.ids)),
        lengths,
        sum(piece.rows for piece in task.ids),
        sum(piece.tokens for piece in task.ids),
        np.dtype(dtype),
        tokenizer,
    )
    most = task.cost + _MOST_DOCUMENT_BYTES * content.documents + _MOST_HEADER_BYTES
    work.storage.put_stream(counted(task.writer(content)), f"{stem}.joined", most)
    return _Joined(file=Part(f"{stem}.joined", 0, 0, size, f"xxh3-128:{total.hexdigest()}"))
