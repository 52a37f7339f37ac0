"""What is computed once of each document: a hash, a sketch or its quality measures. The output keeps a file a part."""

import unicodedata
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ragged, in_groups
from pipeline.errors import StorageError
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.output.columns import IDS
from pipeline.output.receipts import SIGNATURES, signature_stem, signed_part
from pipeline.output.recipe import digest
from pipeline.progress import advance, log
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.storage.parts import Part, PartWriter
from pipeline.storage.storage import write
from pipeline.words.quality import measure
from pipeline.words.sketches import sketch

Kind = Literal["exact", "near", "quality"]
# Raise it with any change of `pipeline.words` that changes a sketch.
_METHODS = {"exact": 1, "near": 2, "quality": 1}
_MEASURED_BYTES = 200_000


@dataclass(frozen=True)
class _Signing:
    """A task. `name` is the same for every source that has this part of this output."""

    name: str
    source: int
    part: Part
    kind: Kind
    work: Work
    stem: str

    @property
    def cost(self) -> int:
        return self.part.tokens * (1 if self.kind == "exact" else 8)


class _SigningPhase(WorkPhase[_Signing, TaskReceipt]):
    def place(self, task: _Signing) -> tuple[Work, str]:
        return task.work, task.stem


@dataclass(frozen=True)
class Signatures:
    """The file for each source, part and kind."""

    files: dict[tuple[int, str, Kind], tuple[Work, Part]]

    def has(self, group: PartGroup, kind: Kind) -> bool:
        return (group.source, group.parts[0].path, kind) in self.files

    def read(self, groups: Iterable[PartGroup], kind: Kind) -> Iterator[pa.RecordBatch]:
        """A batch for each batch of the parts."""
        for group in groups:
            for part in group.parts:
                work, file = self.files[group.source, part.path, kind]
                yield from work.read(file)


def sign(
    work: Work, sources: Sources, kinds: list[Kind], title: str, only: Collection[str] | None = None
) -> Generator[Phase[Any], None, Signatures]:
    """The phase that makes what the outputs do not have yet, for all sources or `only` for those of these names."""
    wanted = {}
    tasks: dict[str, _Signing] = {}
    for number, source in enumerate(sources.inputs):
        if only is not None and source.name not in only:
            continue
        home = _home(source, work)
        for kind in kinds:
            version = unicodedata.unidata_version
            needs = {"exact": source.framing, "near": [version, []], "quality": [version, source.framing]}[kind]
            method = f"{kind}-{digest([_METHODS[kind], needs])[:8]}"
            for part in source.snapshot.manifest.parts:
                stem = f"{home.folder}/{signature_stem(part, method)}"
                name = wanted[number, part.path, kind] = f"{home.storage.root}/{stem}"
                tasks.setdefault(name, _Signing(name, number, part, kind, home, stem))
    receipts = yield from _SigningPhase(
        work, title, list(tasks.values()), partial(_sign_part, sources), TaskReceipt
    ).run()
    made = {task.name: (task.work, receipt.files[0]) for task, receipt in zip(tasks.values(), receipts, strict=True)}
    return Signatures({key: made[name] for key, name in wanted.items()})


def forget(sources: Sources) -> None:
    for source in sources.inputs:
        with suppress(OSError, StorageError):
            source.snapshot.storage.delete(filter(signed_part, source.snapshot.storage.files(SIGNATURES)))


def _home(source: MixInput, work: Work) -> Work:
    storage = source.snapshot.storage
    probe = f"{SIGNATURES}/.{uuid.uuid4().hex}"
    try:
        with storage.working():
            write(storage, probe, b"")
        storage.delete([probe])
    except (OSError, StorageError):
        log.warning("%s cannot be written to, so its signatures are made anew and not kept", storage.root)
        return Work(work.storage, f"{work.folder}/{SIGNATURES}", work.fork)
    return Work(storage, SIGNATURES, work.fork)


def _sign_part(sources: Sources, task: _Signing, stem: str) -> TaskReceipt:
    source = sources.inputs[task.source]
    writer = PartWriter(task.work.storage, stem, compression="zstd" if task.kind == "quality" else None)
    with task.work.storage.working():
        for rows in source.snapshot.batches(parts=[task.part]):
            ids = Ragged.of(rows[IDS])
            writer.add(arrays.record_batch(_COLUMNS_OF[task.kind](rows, source)))
            advance(task.cost * len(ids.values) // max(1, task.part.tokens), 0, len(ids.values))
        return TaskReceipt(files=writer.finish())


def _hashes(rows: pa.RecordBatch, source: MixInput) -> dict[str, pa.Array]:
    digests = b"".join(map(xxhash.xxh3_128_digest, source.contents(rows).to_pylist()))
    return {"exact": Ragged(np.frombuffer(digests, np.uint8), np.arange(0, len(digests) + 1, 16)).as_binary()}


def _sketches(rows: pa.RecordBatch, source: MixInput) -> dict[str, pa.Array]:
    return {"near": Ragged.joined(list(map(sketch, source.words(rows, signs=True)))).as_binary()}


def _measures(rows: pa.RecordBatch, source: MixInput) -> dict[str, pa.Array]:
    found = [measure(texts) for texts in in_groups(source.texts(rows), len, _MEASURED_BYTES)]
    return {name: arrays.numbers(np.concatenate([some[name] for some in found])) for name in found[0]}


_COLUMNS_OF = {"exact": _hashes, "near": _sketches, "quality": _measures}
