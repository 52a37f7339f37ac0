"""What duplicates are found by: a hash or a sketch of each document. They are kept in the output, a file for a part."""

import unicodedata
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.errors import StorageError
from pipeline.jobs.runner import Phase
from pipeline.jobs.work import TaskReceipt, Work, WorkPhase
from pipeline.output.columns import IDS
from pipeline.output.receipts import SIGNATURES, signature_stem, signed_part
from pipeline.output.recipe import digest
from pipeline.progress import advance, log
from pipeline.selection.sources import DocumentRange, MixInput, Sources
from pipeline.storage.parts import Part, PartWriter
from pipeline.storage.storage import write
from pipeline.words.sketches import sketch

Kind = Literal["exact", "near"]
# Raise it with any change of `pipeline.words` that changes a sketch.
_METHODS = {"exact": 1, "near": 2}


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
        return self.part.tokens * (8 if self.kind == "near" else 1)


class _SigningPhase(WorkPhase[_Signing, TaskReceipt]):
    def place(self, task: _Signing) -> tuple[Work, str]:
        return task.work, task.stem


@dataclass(frozen=True)
class Signatures:
    """The file for each source, part and kind."""

    files: dict[tuple[int, str, Kind], tuple[Work, Part]]

    def read(self, span: DocumentRange, kind: Kind) -> Iterator[pa.Array]:
        """A binary value for each document."""
        for group in span.groups:
            for part in group.parts:
                work, file = self.files[group.source, part.path, kind]
                yield from (batch[kind] for batch in work.read(file))


def sign(work: Work, sources: Sources, kinds: list[Kind]) -> Generator[Phase[Any], None, Signatures]:
    """The phase that makes what the outputs do not have yet."""
    wanted = {}
    tasks: dict[str, _Signing] = {}
    for number, source in enumerate(sources.inputs):
        home = _home(source, work)
        for kind in kinds:
            needs = source.framing if kind == "exact" else [unicodedata.unidata_version, []]
            method = f"{kind}-{digest([_METHODS[kind], needs])[:8]}"
            for part in source.snapshot.manifest.parts:
                stem = f"{home.folder}/{signature_stem(part, method)}"
                name = wanted[number, part.path, kind] = f"{home.storage.root}/{stem}"
                tasks.setdefault(name, _Signing(name, number, part, kind, home, stem))
    receipts = yield from _SigningPhase(
        work, "signing", list(tasks.values()), partial(_sign_part, sources), TaskReceipt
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
    writer = PartWriter(task.work.storage, stem)
    with task.work.storage.working():
        for rows in source.snapshot.batches(parts=[task.part]):
            ids = Ragged.of(rows[IDS])
            signatures = _hashes(rows, source) if task.kind == "exact" else _sketches(rows, source)
            writer.add(arrays.record_batch({task.kind: signatures.as_binary()}))
            advance(task.cost * len(ids.values) // max(1, task.part.tokens), 0, len(ids.values))
        return TaskReceipt(files=writer.finish())


def _hashes(rows: pa.RecordBatch, source: MixInput) -> Ragged:
    digests = b"".join(map(xxhash.xxh3_128_digest, source.contents(rows).to_pylist()))
    return Ragged(np.frombuffer(digests, np.uint8), np.arange(0, len(digests) + 1, 16))


def _sketches(rows: pa.RecordBatch, source: MixInput) -> Ragged:
    return Ragged.joined(list(map(sketch, source.words(rows, signs=True))))
