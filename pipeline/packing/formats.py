"""The files that each trainer reads. To add a format, write its files' functions and give it a row in FORMATS.

All numbers are little-endian, and the ids lie end to end.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints

_STEP = 1 << 20


@dataclass(frozen=True)
class Content:
    """What one part of an export holds. `ids` gives their bytes, and `lengths` those of its documents, in blocks."""

    ids: Callable[[], Iterator[bytes]]
    lengths: Callable[[], Iterator[Ints]]
    documents: int
    tokens: int
    dtype: np.dtype[np.integer]
    tokenizer: str

    def borders(self) -> Iterator[tuple[Ints, Ints]]:
        """Where each document starts and ends, in tokens."""
        before = 0
        for lengths in self.lengths():
            ends = before + np.cumsum(lengths, dtype="<i8")
            yield ends - lengths, ends
            before += int(lengths.sum(dtype=np.int64))


Writer = Callable[[Content], Iterator[bytes]]


def raw_ids(content: Content) -> Iterator[bytes]:
    return content.ids()


def _megatron_index(content: Content) -> Iterator[bytes]:
    """A header, each sequence's length, its place in bytes, and the borders of documents: one sequence each."""
    count = content.documents
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4}[content.dtype.name], count, count + 1)
    yield from (lengths.tobytes() for lengths in content.lengths())
    yield from ((starts * content.dtype.itemsize).tobytes() for starts, _ in content.borders())
    for start in range(0, count + 1, _STEP):
        yield np.arange(start, min(count + 1, start + _STEP), dtype="<i8").tobytes()


def _nanotron_index(content: Content) -> Iterator[bytes]:
    return (ends.tobytes() for _, ends in content.borders())


def _nanotron_metadata(content: Content) -> Iterator[bytes]:
    yield f"{content.tokenizer}|{content.dtype.itemsize}\n{content.tokens}\n{content.tokens:,} tokens".encode()


def _olmo_borders(content: Content) -> Iterator[bytes]:
    import pyarrow.csv

    packer = zlib.compressobj(1, wbits=31)  # gzip, with no date
    for starts, ends in content.borders():
        lines = io.BytesIO()
        rows = arrays.record_batch({"start": arrays.numbers(starts), "end": arrays.numbers(ends)})
        pyarrow.csv.write_csv(rows, lines, pyarrow.csv.WriteOptions(include_header=False))
        yield packer.compress(lines.getvalue())
    yield packer.flush()


def _llmc_ids(content: Content) -> Iterator[bytes]:
    magic, version = (20240520, 1) if content.dtype.itemsize == 2 else (20240801, 7)
    yield struct.pack("<3i", magic, version, content.tokens).ljust(1024, b"\0")
    yield from content.ids()


@dataclass(frozen=True)
class Paths:
    """Of a split that is trained on and of those held out: the parts without their suffix, or else the folders."""

    train: list[str]
    held_out: list[str]
    dtype: str


def _megatron_arguments(paths: Paths) -> list[str]:
    if paths.held_out:
        return ["--train-data-path", *paths.train, "--valid-data-path", *paths.held_out]
    return ["--data-path", *paths.train, "--split", "100,0,0"]


def _nanotron_arguments(paths: Paths) -> list[str]:
    return ["dataset_folder:", *paths.train]


def _olmo_arguments(paths: Paths) -> list[str]:
    return [f"paths=[{paths.train[0]}/*.npy]", "expand_glob=true", f"dtype={paths.dtype}"]


def _llmc_arguments(paths: Paths) -> list[str]:
    return ["-i", f"{paths.train[0]}/*.bin", *(["-j", f"{paths.held_out[0]}/*.bin"] if paths.held_out else [])]


@dataclass(frozen=True)
class ExportFormat:
    """`files` has the writer for each suffix, and last the file that a reader starts from.

    Ids are uint16 up to `most_narrow` entries, and from there of the type `wide`.
    """

    trainer: str
    files: dict[str, Writer]
    arguments: Callable[[Paths], list[str]]
    part_tokens: int = 10**9
    most_part_tokens: int = 2**62
    most_narrow: int = 2**16
    wide: str = "uint32"
    has_folders: bool = True
    shuffles: bool = False

    def dtype(self, vocabulary_size: int) -> str:
        return "uint16" if vocabulary_size <= self.most_narrow else self.wide


FORMATS = {
    # It numbers a part's documents in int32.
    "megatron": ExportFormat(
        "Megatron",
        {".bin": raw_ids, ".idx": _megatron_index},
        _megatron_arguments,
        part_tokens=50 * 10**9,
        most_narrow=65_499,
        wide="int32",
        has_folders=False,
    ),
    "nanotron": ExportFormat(
        "nanotron",
        {".ds.index": _nanotron_index, ".ds.metadata": _nanotron_metadata, ".ds": raw_ids},
        _nanotron_arguments,
        shuffles=True,
    ),
    "olmo": ExportFormat("OLMo-core", {".csv.gz": _olmo_borders, ".npy": raw_ids}, _olmo_arguments),
    # Its header counts the tokens in int32, and a last part may be half as large again.
    "llmc": ExportFormat(
        "llm.c", {".bin": _llmc_ids}, _llmc_arguments, part_tokens=10**8, most_part_tokens=10**9, shuffles=True
    ),
}
