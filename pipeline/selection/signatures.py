"""Compute each document's signatures once, and keep them in the output for all later selections.

A signature is whatever selection needs of a document, and takes long to compute from its tokens:

    exact     a 128-bit hash, to find exact copies
    near      sketches of its runs of words, without punctuation or with it, to find near copies
    quality   the measures that the quality rules compare with their thresholds

Each part of an output has a file of each kind in `signatures/`, with a row for each document. Parts never change, so
after a refresh only the new ones are signed, and another threshold signs nothing. The tasks are ordinary ones, except
that their files and receipts lie in the output, and not in the job's work folder.
"""

import unicodedata
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, in_groups
from pipeline.errors import StorageError
from pipeline.execution.work import Location, TaskReceipt, Work
from pipeline.output.columns import IDS
from pipeline.output.receipts import SIGNATURES, signature_prefix, signed_part
from pipeline.output.recipe import digest
from pipeline.progress import advance, log
from pipeline.read.identity import content_hashes
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.words.quality import measure
from pipeline.selection.words.sketches import MOST_BYTES_ONLY_MARKED, MOST_BYTES_WITH_MARKS, sketch
from pipeline.storage.parts import Part, PartWriter
from pipeline.storage.storage import write

Kind = Literal["exact", "near", "quality"]
# Raise a kind's revision with any change of the code that changes its values. Stored files are then not used.
REVISIONS = {"exact": 1, "near": 3, "quality": 1}
# About how much longer a sketch or the measures take than a hash.
_COST_OF_WORDS = 8
# The quality rules measure texts of about this size together.
_MEASURED_BYTES = 200_000


class _Key(NamedTuple):
    source: int
    part_path: str
    kind: Kind


class _StoredFile(NamedTuple):
    """A file of signatures, and the folder that it lies in."""

    folder: Work
    file: Part


@dataclass(frozen=True)
class Signatures:
    """The files of signatures that a job can read."""

    files: dict[_Key, _StoredFile]

    def has(self, group: PartGroup, kind: Kind) -> bool:
        return _Key(group.source, group.parts[0].path, kind) in self.files

    def read(self, groups: Iterable[PartGroup], kind: Kind) -> Iterator[pa.RecordBatch]:
        """Yield the signatures of these groups' documents, in batches that match those of the parts."""
        for group in groups:
            for part in group.parts:
                folder, file = self.files[_Key(group.source, part.path, kind)]
                yield from folder.read(file)


@dataclass(frozen=True)
class _SigningTask:
    source: int
    part: Part
    kind: Kind
    location: Location

    @property
    def name(self) -> str:
        """It is the same for all sources that name the same output, so a part that they share is signed once."""
        return f"{self.location.storage.root}/{self.location.prefix}"

    @property
    def cost(self) -> int:
        return self.part.tokens * (1 if self.kind == "exact" else _COST_OF_WORDS)


class _Signed(TaskReceipt, frozen=True, kw_only=True):
    """The receipt of a signing task, whose list has one file. Outputs keep it, so its field is a stored format."""

    files: list[Part]


def sign(
    work: Work, sources: Sources, kinds: list[Kind], title: str, only: Collection[str] | None = None
) -> Signatures:
    """Return these kinds of signature, and compute those that are missing. `only` names the sources that need them."""
    wanted: dict[_Key, tuple[Work, str]] = {}
    tasks: dict[str, _SigningTask] = {}
    for number, source in enumerate(sources.inputs):
        if only is not None and source.name not in only:
            continue
        folder = _folder_for(source, work)
        for kind in kinds:
            method = _method_name(kind, source)
            for part in source.snapshot.manifest.parts:
                location = Location(folder.storage, f"{folder.folder}/{signature_prefix(part, method)}")
                task = _SigningTask(number, part, kind, location)
                tasks.setdefault(task.name, task)
                wanted[_Key(number, part.path, kind)] = folder, task.name
    sign_part = partial(_sign_part, sources)
    receipts = work.map(title, list(tasks.values()), sign_part, _Signed, locate=attrgetter("location"))
    file_of_task = {name: receipt.files[0] for name, receipt in zip(tasks, receipts, strict=True)}
    return Signatures({key: _StoredFile(folder, file_of_task[name]) for key, (folder, name) in wanted.items()})


def forget(sources: Sources) -> None:
    """Delete the stored signatures of these sources, where that is allowed."""
    for source in sources.inputs:
        storage = source.snapshot.storage
        with suppress(OSError, StorageError):
            storage.delete(filter(signed_part, storage.files(SIGNATURES)))


def _method_name(kind: Kind, source: MixInput) -> str:
    """Return the end of a file's name. It hashes all that decides the signatures, besides the part itself."""
    unicode = unicodedata.unidata_version  # Python's tables decide what a letter is.
    inputs = {
        "exact": source.reader.framing_ids,
        "near": [unicode],
        "quality": [unicode, source.reader.framing_ids],
    }[kind]
    return f"{kind}-{digest([REVISIONS[kind], inputs])[:8]}"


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


def _sign_part(sources: Sources, task: _SigningTask, prefix: str) -> _Signed:
    source = sources.inputs[task.source]
    storage = task.location.storage
    compression = "zstd" if task.kind == "quality" else None  # Hashes do not compress.
    writer = PartWriter(storage, prefix, compression=compression)
    with storage.working():
        for rows in source.snapshot.batches(parts=[task.part]):
            writer.add(arrays.record_batch(_COLUMNS_OF[task.kind](rows, source)))
            tokens = len(Ragged.of(rows[IDS]).values)
            advance(task.cost * tokens // max(1, task.part.tokens), tokens=tokens)
        return _Signed(files=writer.finish())


def _hashes(rows: pa.RecordBatch, source: MixInput) -> dict[str, pa.Array]:
    return {"exact": content_hashes(source.reader.contents(rows))}


def _sketches(rows: pa.RecordBatch, source: MixInput) -> dict[str, pa.Array]:
    """Return the two sketches that sketches.py describes. One that a document's size does not call for is empty."""
    sizes = source.words.sizes(rows)
    columns = {}
    for name, is_needed in (("words", sizes > MOST_BYTES_ONLY_MARKED), ("marked", sizes <= MOST_BYTES_WITH_MARKS)):
        lengths = np.zeros(len(rows), np.int64)
        hashes: Ints = np.zeros(0, np.uint32)
        if is_needed.any():
            chosen = None if is_needed.all() else np.flatnonzero(is_needed)
            sketches = Ragged.joined([sketch(words) for words in source.words.of(rows, chosen, marks=name == "marked")])
            lengths[is_needed] = sketches.lengths
            hashes = sketches.values
        columns[name] = Ragged(hashes, arrays.offsets_of(lengths)).as_binary()
    return columns


def _measures(rows: pa.RecordBatch, source: MixInput) -> dict[str, pa.Array]:
    chunks = [measure(texts) for texts in in_groups(source.reader.texts(rows), len, _MEASURED_BYTES)]
    columns = {}
    for name in chunks[0]:
        columns[name] = arrays.numbers(np.concatenate([chunk[name] for chunk in chunks]))
    return columns


_COLUMNS_OF = {"exact": _hashes, "near": _sketches, "quality": _measures}
