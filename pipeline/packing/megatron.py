"""The export job. Megatron's indexed dataset has raw ids in .bin, and where each document lies in .idx."""

import struct
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import xxhash

from pipeline.config import ExportConfig
from pipeline.errors import ConfigError, RefusedError
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.output.columns import IDS, LOSS_MASK
from pipeline.output.derived import DerivedFolder, Files
from pipeline.packing.order import Buckets, Order, WriteTask, arrange, write_tasks
from pipeline.progress import advance, log
from pipeline.selection.job import DerivedJob, Request
from pipeline.selection.select import TRAIN, Selection
from pipeline.stats.model import SelectFigures
from pipeline.storage.parts import FileWriter, Part

# Megatron's own rule. It has no uint32.
_UINT16_BELOW = 65_500
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_NO_ROW_LENGTH = 2**62
_STEP = 1 << 20


class ExportedSplit(msgspec.Struct, frozen=True):
    prefix: str
    documents: int
    tokens: int


class ExportFigures(SelectFigures, frozen=True, kw_only=True):
    """`prefix`, `documents` and `tokens` are those of the train split."""

    prefix: str
    dtype: str
    documents: int
    tokens: int
    held_out: dict[str, ExportedSplit] = msgspec.field(default_factory=dict)


class ExportJob(DerivedJob[ExportFigures]):
    def __init__(self, folder: DerivedFolder[ExportFigures], request: Request, options: ExportConfig) -> None:
        self._options = options
        self._name = options.name
        super().__init__(folder, request)

    def prepare(self) -> dict[str, Any]:
        name = self._name
        if not name or "/" in name or name.startswith("."):
            raise ConfigError(f"export.name={name} is not a file name.", "Give a plain name, such as corpus.")
        if LOSS_MASK in self.spec.sources.columns and not self._options.drop_masks:
            raise RefusedError(
                "Megatron's files have no place for assistant_masks, so every token would be trained on.",
                "Use `tokenmill pack`, which keeps the masks, or set export.drop_masks=true.",
            )
        if self.before and self.before.settings.get("name") != name:
            raise RefusedError(
                f"{self.storage.root} holds the export {self.before.settings.get('name')} already.",
                "Give each export a folder of its own as export.dir. Nothing was touched.",
            )
        return {"name": name}

    def is_entry(self, name: str) -> bool:
        return name.endswith(".idx")

    def write(self, selection: Selection) -> Generator[Phase[Any], None, tuple[ExportFigures, Files]]:
        """Megatron shuffles what it reads, so only a mix is shuffled here, to spread its sources."""
        spec = self.spec
        dtype = "uint16" if spec.sources.inputs[0].snapshot.manifest.tokenizer.size < _UINT16_BELOW else "int32"
        order = Order(spec.mix.seed if spec.is_mixed else None, _NO_ROW_LENGTH, traced=False)
        blocks = yield from arrange(selection, order)
        tasks = write_tasks(blocks, selection.splits)
        pieces = WorkPhase(self.work, "exporting", tasks, partial(_write_piece, self.work, blocks, dtype), TaskReceipt)
        yield pieces
        joins = []
        splits = {}
        for split, name in enumerate(selection.splits):
            own = [receipt.files for task, receipt in zip(tasks, pieces.receipts(), strict=True) if task.split == split]
            ids, lengths = (tuple(files[side] for files in own) for side in (0, 1))
            prefix = self._name if name == TRAIN else f"{self._name}_{name}"
            if not any(file.rows for file in ids):  # Megatron cannot open an empty file
                continue
            splits[name] = ExportedSplit(prefix, sum(file.rows for file in ids), sum(file.tokens for file in ids))
            joins += [_Join(f"{prefix}.bin", ids, is_index=False), _Join(f"{prefix}.idx", lengths, is_index=True)]
        joining = WorkPhase(self.work, "joining", joins, partial(_join, self.work, dtype), TaskReceipt, is_last=True)
        yield joining
        train = splits.pop(TRAIN)
        figures = ExportFigures(
            prefix=train.prefix,
            dtype=dtype,
            documents=train.documents,
            tokens=train.tokens,
            held_out=splits,
            **msgspec.structs.asdict(selection.figures()),
        )
        return figures, {join.name: receipt.files[0] for join, receipt in zip(joins, joining.receipts(), strict=True)}

    def warn(self, figures: ExportFigures) -> None:
        super().warn(figures)
        if others := [name for name in self.spec.sources.dtypes if name != IDS]:
            log.warning("Megatron's files hold the ids alone, without %s", " and ".join(others))


def _write_piece(work: Work, blocks: Buckets, dtype: str, task: WriteTask, stem: str) -> TaskReceipt:
    """The ids of a stretch, and the length of each of its documents."""
    ids = FileWriter(work.storage, read_soon=True)
    lengths = FileWriter(work.storage, read_soon=True)
    for documents in chain.from_iterable(blocks.read(task.split, block) for block in task.blocks):
        ids.write(documents.tokens[IDS].astype(np.dtype(dtype).newbyteorder("<"), copy=False).data)
        lengths.write(documents.lengths.astype("<i4").data)
        ids.rows += len(documents)
        ids.tokens += documents.size
        advance(documents.size, 0, documents.size)
    return TaskReceipt(files=[ids.store(stem, "bin"), lengths.store(stem, "lengths")])


@dataclass(frozen=True)
class _Join:
    name: str
    pieces: tuple[Part, ...]
    is_index: bool

    @property
    def cost(self) -> int:
        return sum(piece.bytes for piece in self.pieces)


def _join(work: Work, dtype: str, task: _Join, stem: str) -> TaskReceipt:
    total = xxhash.xxh3_128()
    size = 0

    def counted(blocks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal size
        for block in blocks:
            total.update(block)
            size += len(block)
            advance(len(block))
            yield block

    work.storage.put_stream(
        counted(_index(work, dtype, task) if task.is_index else _bytes(work, task)),
        f"{stem}.joined",
        task.cost * (6 if task.is_index else 1),
    )
    return TaskReceipt(files=[Part(f"{stem}.joined", 0, 0, size, f"xxh3-128:{total.hexdigest()}")])


def _bytes(work: Work, task: _Join) -> Iterator[bytes]:
    return chain.from_iterable(map(work.blocks, task.pieces))


def _index(work: Work, dtype: str, task: _Join) -> Iterator[bytes]:
    """A header, each sequence's length, its place in bytes, and the borders of documents: one sequence each."""
    count = task.cost // 4
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _DTYPE_CODES[dtype], count, count + 1)
    yield from _bytes(work, task)
    before = 0
    for block in _bytes(work, task):
        sizes = np.frombuffer(block, "<i4").astype("<i8") * np.dtype(dtype).itemsize
        yield (before + np.cumsum(sizes) - sizes).astype("<i8").tobytes()
        before += int(sizes.sum())
    for start in range(0, count + 1, _STEP):
        yield np.arange(start, min(count + 1, start + _STEP), dtype="<i8").tobytes()
