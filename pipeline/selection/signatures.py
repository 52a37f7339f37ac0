"""Compute each document's signatures once, and keep them in the output for all later selections.

A signature is whatever selection needs of a document, and takes long to compute from its tokens. A `Signer` computes
one kind of them:

    exact     a 128-bit hash, to find exact copies                               dedup/signers.py
    near      sketches of its runs of words, to find near copies                 dedup/signers.py
    quality   the measures that the quality rules compare with their thresholds  filters/quality.py
    quotes    the first item of the benchmarks that it quotes                    filters/benchmarks.py

Each part of an output has a file and a receipt of each kind in `signatures/`, with a row for each document. Parts never
change, so after a refresh only the new ones are signed, and another threshold signs nothing.

A task computes all the kinds that one part lacks. So the part is read, decoded and split into words only once.
"""

import unicodedata
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.errors import DamagedWorkError, StorageError
from pipeline.execution.phase import Phase
from pipeline.execution.pool import shared_pool
from pipeline.execution.work import RUN_AGAIN, Location, StoredReceipts, TaskReceipt, Work
from pipeline.output.columns import IDS
from pipeline.output.receipts import SIGNATURES, signature_prefix, signed_part
from pipeline.output.recipe import digest
from pipeline.progress import advance, log
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.words.of_rows import Chunk
from pipeline.storage.parts import Part, PartWriter
from pipeline.storage.storage import write

# About how much longer a part takes if its words are read, and not only its ids hashed.
_COST_OF_WORDS = 4


class Signer(ABC):
    """Computes one kind of signature. It is sent to worker processes, so it must be picklable."""

    # The kind's name, which is part of the names of its files.
    kind: ClassVar[str]
    # Raise this with any change of the code that changes the values. Stored files are then not used.
    revision: ClassVar[int]
    reads_words: ClassVar[bool] = True
    # How its files are compressed. Hashes do not compress.
    compression: ClassVar[str | None] = None

    @abstractmethod
    def columns(self, chunk: Chunk, source: MixInput) -> dict[str, pa.Array]:
        """Return the signatures of some rows."""

    def applies_to(self, source: MixInput) -> bool:
        return True

    def inputs(self, source: MixInput) -> list[Any]:
        """Return all that decides the signatures of a part, besides the part itself and the code."""
        # Python's tables of Unicode decide what a letter is.
        return [unicodedata.unidata_version, source.reader.framing_ids]

    def prepare(self, work: Work, sources: Sources) -> Self:
        """Run the phases that `columns` needs. This is called only if some part lacks this kind."""
        return self

    def figures(self) -> list[int]:
        """Return any numbers that `prepare` has found, for the later jobs that skip it. Each receipt keeps them."""
        return []


class _Signed(TaskReceipt, frozen=True, kw_only=True, omit_defaults=True):
    """The receipt of one kind for one part. Outputs keep it, so it is a stored format."""

    # There is always exactly one.
    files: list[Part]
    figures: tuple[int, ...] = ()


class _Key(NamedTuple):
    source: int
    part_path: str
    kind: str


@dataclass(frozen=True)
class Signatures:
    """The files of signatures that a job can read."""

    # The receipt of each, and the folder that it lies in.
    stored: dict[_Key, tuple[Work, _Signed]]

    def only(self, *kinds: str) -> "Signatures":
        """Leave out the other kinds, so that they need not be sent to workers."""
        return Signatures({key: value for key, value in self.stored.items() if key.kind in kinds})

    def has(self, group: PartGroup, kind: str) -> bool:
        return _Key(group.source, group.parts[0].path, kind) in self.stored

    def read(self, groups: Iterable[PartGroup], kind: str) -> Iterator[pa.RecordBatch]:
        """Yield the signatures of these groups' documents, in batches that match those of the parts."""
        for group in groups:
            for part in group.parts:
                folder, receipt = self.stored[_Key(group.source, part.path, kind)]
                yield from folder.read(receipt.files[0])

    def figures(self, kind: str) -> tuple[int, ...]:
        """Return what `Signer.figures` gave when this kind was computed, or nothing if there is no part."""
        return next((receipt.figures for key, (_, receipt) in self.stored.items() if key.kind == kind), ())


@dataclass(frozen=True)
class _Wanted:
    """One kind of signature for one part. It has a task's `name` and `cost`, since `StoredReceipts` looks up tasks."""

    signer: type[Signer]
    location: Location
    cost: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return f"{self.location.storage.root}/{self.location.prefix}"


@dataclass(frozen=True)
class _Task:
    """The signing of one part, for the first source that has it."""

    name: str
    source: int
    part: Part
    wanted: list[_Wanted]
    # Those of `wanted` that were not stored when the job looked.
    lacking: list[_Wanted]

    @property
    def cost(self) -> int:
        """This must not depend on what is stored, since processes that start at different times cut the same shares."""
        reads_words = any(wanted.signer.reads_words for wanted in self.wanted)
        return self.part.tokens * (_COST_OF_WORDS if reads_words else 1)


def sign(work: Work, sources: Sources, signers: list[Signer]) -> Signatures:
    """Return these kinds of signature, and compute those that are missing."""
    tasks, wanted_by_key = _plan(work, sources, signers)
    receipts = StoredReceipts({wanted.name: wanted.location for task in tasks for wanted in task.wanted}, _Signed)
    missing = {wanted.name for wanted in receipts.missing([wanted for task in tasks for wanted in task.wanted])}
    tasks = [replace(task, lacking=[wanted for wanted in task.wanted if wanted.name in missing]) for task in tasks]

    lacking_kinds = {wanted.signer.kind for task in tasks for wanted in task.lacking}
    needed = [signer for signer in signers if signer.kind in lacking_kinds]
    function = partial(_sign_part, sources, {signer.kind: signer.prepare(work, sources) for signer in needed})
    phase = Phase("signing", tasks, function, _TaskReceipts(receipts), work.fork)
    assert work.executor is not None
    work.executor.run(phase)
    if any(signer.reads_words for signer in needed):
        with shared_pool() as pool:
            pool.stop_workers()  # They hold Numba and a vocabulary, for which later phases have no memory to spare.
    if phase.missing():
        raise DamagedWorkError("Signatures were deleted while they were being made.", RUN_AGAIN)
    return Signatures({key: (folder, receipts.results[name]) for key, (folder, name) in wanted_by_key.items()})


def forget(sources: Sources) -> None:
    """Delete the stored signatures of these sources, where that is allowed."""
    for source in sources.inputs:
        storage = source.snapshot.storage
        with suppress(OSError, StorageError):
            storage.delete(filter(signed_part, storage.files(SIGNATURES)))


def _plan(work: Work, sources: Sources, signers: list[Signer]) -> tuple[list[_Task], dict[_Key, tuple[Work, str]]]:
    """Return a task for each part, and where each signature will be found once those are done.

    That is the folder of its file, and the name under which `StoredReceipts.results` will have its receipt.
    """
    tasks: dict[str, _Task] = {}
    wanted_by_key = {}
    for number, source in enumerate(sources.inputs):
        # Each kind's files are named by a hash of all that decides their values, so outdated ones are never found.
        suffixes = {
            type(signer): f"{signer.kind}-{digest([signer.revision, signer.inputs(source)])[:8]}"
            for signer in signers
            if signer.applies_to(source)
        }
        if not suffixes:
            continue
        folder = _folder_for(source, work)
        for part in source.snapshot.manifest.parts:
            # The name is the same for all sources of one output, so a part that they share is signed once.
            name = f"{folder.storage.root}/{part.path}"
            task = tasks.setdefault(name, _Task(name, number, part, wanted=[], lacking=[]))
            for signer_class, suffix in suffixes.items():
                location = Location(folder.storage, f"{folder.folder}/{signature_prefix(part, suffix)}")
                wanted = _Wanted(signer_class, location)
                if all(wanted.name != other.name for other in task.wanted):
                    task.wanted.append(wanted)
                wanted_by_key[_Key(number, part.path, signer_class.kind)] = folder, wanted.name
    return list(tasks.values()), wanted_by_key


def _folder_for(source: MixInput, work: Work) -> Work:
    """Return the folder for a source's signatures: in its output or, if that is read-only, in the job's work folder."""
    storage = source.snapshot.storage
    probe = f"{SIGNATURES}/.{uuid.uuid4().hex}"
    try:
        with storage.working():
            write(storage, probe, b"")
        storage.delete([probe])
    except (OSError, StorageError):
        log.warning("%s cannot be written to, so its signatures are made anew and not kept", storage.root)
        return replace(work, folder=f"{work.folder}/{SIGNATURES}")
    return replace(work, storage=storage, folder=SIGNATURES)


@dataclass(frozen=True)
class _TaskReceipts:
    """Says which tasks are done. A task has no receipt of its own, but one for each kind."""

    of_kinds: StoredReceipts[_Signed]

    def missing(self, tasks: Sequence[_Task]) -> list[_Task]:
        missing = self.of_kinds.missing([wanted for task in tasks for wanted in task.lacking])
        names = {wanted.name for wanted in missing}
        return [task for task in tasks if any(wanted.name in names for wanted in task.lacking)]

    def add(self, task: _Task, results: list[list[_Signed]]) -> None:
        (receipts,) = results  # A task is a single call of `_sign_part`.
        for wanted, receipt in zip(task.lacking, receipts, strict=True):
            self.of_kinds.add(wanted, [receipt])

    def is_outdated(self, task: _Task) -> bool:
        """Parts never change."""
        return False


def _sign_part(sources: Sources, signer_of_kind: dict[str, Signer], task: _Task) -> list[_Signed]:
    """Write the file and then the receipt of each kind that the part lacks."""
    source = sources.inputs[task.source]
    signers = [signer_of_kind[wanted.signer.kind] for wanted in task.lacking]
    locations = [wanted.location for wanted in task.lacking]
    writers = [
        PartWriter(location.storage, location.prefix, compression=signer.compression)
        for signer, location in zip(signers, locations, strict=True)
    ]
    with locations[0].storage.working():
        for rows in source.snapshot.batches(parts=[task.part]):
            for writer, signatures in zip(writers, _sign_batch(rows, source, signers), strict=True):
                writer.add(signatures)
            tokens = len(Ragged.of(rows[IDS]).values)
            advance(task.cost * tokens // max(1, task.part.tokens), tokens=tokens)
        receipts = []
        for signer, writer, location in zip(signers, writers, locations, strict=True):
            receipts.append(_Signed(files=writer.finish(), figures=tuple(signer.figures())))
            location.write_receipt(receipts[-1])
    return receipts


def _sign_batch(rows: pa.RecordBatch, source: MixInput, signers: list[Signer]) -> list[pa.RecordBatch]:
    """Return a batch of signatures for each signer."""
    pieces: list[list[pa.RecordBatch]] = [[] for _ in signers]
    for chunk in Chunk.split(rows, source.reader):
        for signer, own_pieces in zip(signers, pieces, strict=True):
            own_pieces.append(arrays.record_batch(signer.columns(chunk, source)))
    return [pa.concat_batches(own_pieces) for own_pieces in pieces]
