"""The file formats of `tokenmill export`: the flat token files that each pretraining framework reads.

An export is cut into parts, and a format says which files make one part. It has a writer for each file's suffix: a
function that is given the part's `Content`, and yields the file's bytes in blocks. In all formats the ids lie end to
end, and all numbers are little-endian.

To add a format, write its writers and give it a row in `FORMATS`, at the end of this file.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.errors import ConfigError


@dataclass(frozen=True)
class Content:
    """What one part of an export holds. A part can be larger than memory, so its data comes in blocks."""

    # Each call yields the bytes of all ids, from the start.
    ids: Callable[[], Iterator[bytes]]
    # Each call yields the lengths of all documents in tokens, as int32.
    lengths: Callable[[], Iterator[Ints]]
    documents: int
    tokens: int
    dtype: np.dtype[np.integer]
    # The tokenizer's name or path, for formats that record it.
    tokenizer: str

    def borders(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield, in blocks, the token offsets at which the documents start, and those at which they end."""
        tokens_before = 0
        for lengths in self.lengths():
            ends = tokens_before + np.cumsum(lengths, dtype="<i8")
            yield ends - lengths, ends
            tokens_before += int(lengths.sum(dtype=np.int64))


Writer = Callable[[Content], Iterator[bytes]]


@dataclass(frozen=True)
class Paths:
    """Where an export is, for the arguments that `export` tells the user to give the trainer.

    A path is a folder or, if the format has no folders, a part's path without its suffix.
    """

    train: list[str]
    held_out: list[str]
    dtype: str


@dataclass(frozen=True)
class ExportFormat:
    """The files that one trainer reads, and its limits."""

    # The trainer's name, for messages.
    trainer: str
    # The writer for each suffix. The file that a reader opens first must come last, so that it is published last.
    files: dict[str, Writer]
    # Returns the arguments with which the trainer reads the export.
    arguments: Callable[[Paths], list[str]]
    # The default of `export.part_tokens`, and its highest value.
    part_tokens: int = 10**9
    most_part_tokens: int = 2**62
    # Ids are uint16 for a vocabulary of up to this size, and of the type `wide_dtype` for a larger one.
    max_uint16_vocabulary: int = 2**16
    wide_dtype: str = "uint32"
    # Whether each split is a folder of parts. If not, the parts of all splits lie side by side.
    has_folders: bool = True
    # Whether the export shuffles the documents by default, because the trainer reads them in order.
    shuffles: bool = False

    def dtype(self, vocabulary_size: int) -> str:
        return "uint16" if vocabulary_size <= self.max_uint16_vocabulary else self.wide_dtype


def format_named(name: str) -> ExportFormat:
    """Return the format that `export.format` names."""
    if name not in FORMATS:
        raise ConfigError(f"export.format={name} is not a known format.", f"Choose one of: {', '.join(FORMATS)}.")
    return FORMATS[name]


def raw_ids(content: Content) -> Iterator[bytes]:
    """Write the ids, with no header."""
    return content.ids()


# Megatron-LM

_MEGATRON_DTYPE_CODES = {"uint16": 8, "int32": 4}
_NUMBERS_AT_A_TIME = 1 << 20


def _megatron_index(content: Content) -> Iterator[bytes]:
    """Write the .idx file. Megatron's documents consist of sequences, and here each document is one sequence."""
    count = content.documents
    version = 1
    dtype_code = _MEGATRON_DTYPE_CODES[content.dtype.name]
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, dtype_code, count, count + 1)
    # The length of each sequence in tokens, and then its offset in bytes.
    for lengths in content.lengths():
        yield lengths.tobytes()
    for starts, _ in content.borders():
        yield (starts * content.dtype.itemsize).tobytes()
    # The first sequence of each document, and one past the last: 0, 1, ..., count.
    for start in range(0, count + 1, _NUMBERS_AT_A_TIME):
        yield np.arange(start, min(count + 1, start + _NUMBERS_AT_A_TIME), dtype="<i8").tobytes()


def _megatron_arguments(paths: Paths) -> list[str]:
    if paths.held_out:
        return ["--train-data-path", *paths.train, "--valid-data-path", *paths.held_out]
    return ["--data-path", *paths.train, "--split", "100,0,0"]


# nanotron


def _nanotron_index(content: Content) -> Iterator[bytes]:
    """Write the token offset at which each document ends."""
    for _, ends in content.borders():
        yield ends.tobytes()


def _nanotron_metadata(content: Content) -> Iterator[bytes]:
    yield f"{content.tokenizer}|{content.dtype.itemsize}\n{content.tokens}\n{content.tokens:,} tokens".encode()


def _nanotron_arguments(paths: Paths) -> list[str]:
    return ["dataset_folder:", *paths.train]


# OLMo-core


def _olmo_borders(content: Content) -> Iterator[bytes]:
    """Write a gzipped CSV file with the start and the end of each document."""
    import pyarrow.csv

    # These window bits select gzip. Unlike the gzip module, zlib writes no date, so the file is reproducible.
    compressor = zlib.compressobj(1, wbits=31)
    for starts, ends in content.borders():
        lines = io.BytesIO()
        rows = arrays.record_batch({"start": arrays.numbers(starts), "end": arrays.numbers(ends)})
        pyarrow.csv.write_csv(rows, lines, pyarrow.csv.WriteOptions(include_header=False))
        yield compressor.compress(lines.getvalue())
    yield compressor.flush()


def _olmo_arguments(paths: Paths) -> list[str]:
    return [f"paths=[{paths.train[0]}/*.npy]", "expand_glob=true", f"dtype={paths.dtype}"]


# llm.c


def _llmc_ids(content: Content) -> Iterator[bytes]:
    """Write a header of 1,024 bytes, and then the ids. The magic number tells uint16 from uint32."""
    magic, version = (20240520, 1) if content.dtype.itemsize == 2 else (20240801, 7)
    yield struct.pack("<3i", magic, version, content.tokens).ljust(1024, b"\0")
    yield from content.ids()


def _llmc_arguments(paths: Paths) -> list[str]:
    arguments = ["-i", f"{paths.train[0]}/*.bin"]
    if paths.held_out:
        arguments += ["-j", f"{paths.held_out[0]}/*.bin"]
    return arguments


FORMATS = {
    "megatron": ExportFormat(
        "Megatron",
        {".bin": raw_ids, ".idx": _megatron_index},
        _megatron_arguments,
        # Megatron numbers a part's documents in int32, so even its parts need a limit.
        part_tokens=50 * 10**9,
        # Megatron's own tools choose uint16 below 65,500 entries, although a few more would fit.
        max_uint16_vocabulary=65_499,
        wide_dtype="int32",
        has_folders=False,
    ),
    "nanotron": ExportFormat(
        "nanotron",
        {".ds.index": _nanotron_index, ".ds.metadata": _nanotron_metadata, ".ds": raw_ids},
        _nanotron_arguments,
        shuffles=True,
    ),
    "olmo": ExportFormat("OLMo-core", {".csv.gz": _olmo_borders, ".npy": raw_ids}, _olmo_arguments),
    "llmc": ExportFormat(
        "llm.c",
        {".bin": _llmc_ids},
        _llmc_arguments,
        part_tokens=10**8,
        # The header counts the tokens in int32, and a last part may be half as large again as the others.
        most_part_tokens=10**9,
        shuffles=True,
    ),
}
