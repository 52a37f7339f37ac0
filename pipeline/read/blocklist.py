"""Read `corpus.blocklist`, a text file that names the records which must not become documents.

Each line is one name: an id or, for a document without one, `FILE` or `FILE:ROW`. `read_ids` parses the file, and a
`Blocklist` finds the named documents among rows. A `Blocklist` holds only hashes, because an id can itself be personal
data, and a job with its blocklist is pickled to disk for a cluster.

A list that is misread would block nothing, and nobody would notice. So a file that looks like something else (JSON, a
table with several columns, UTF-16) is refused.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import xxhash

from pipeline.errors import ConfigError, redact
from pipeline.read.identity import Name, name_hash, names_of
from pipeline.remote import RemoteFile, is_url

# The reason that rejects.jsonl gives for a record which was dropped on purpose.
BLOCKED = "blocked"
_MOST_BYTES = 100_000_000
_REMEDY = "Give a UTF-8 text file with one id on each line."
# The first line of a JSON file, such as `[`, `["a1"]`, `{"id": 1}` or `[1, 2]`.
_JSON_START = re.compile(r'[\[{]\s*($|["{])|\[\s*\d+\s*(,|\]$)')
# A spreadsheet's row in which only the first cell is filled, such as `a1`, `a1,,` or `"a,1"`.
_ONE_CELL = re.compile(r'(?:"(?P<quoted>(?:[^"]|"")*)"|(?P<plain>[^,;\t]*))[,;\s]*')


class ListedRow(NamedTuple):
    """A row that a blocklist names. `offset` is its index in the batch."""

    offset: int
    name: Name


@dataclass(frozen=True)
class Blocklist:
    """A set of document names, held as their hashes."""

    hashes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, ids: Iterable[str]) -> "Blocklist":
        return cls(frozenset(map(name_hash, ids)))

    @classmethod
    def read(cls, path: str | None) -> "Blocklist":
        return cls.of(read_ids(path))

    @cached_property
    def digest(self) -> str:
        """A hash of the whole set, or the empty string if the set is empty."""
        if not self.hashes:
            return ""
        return xxhash.xxh3_64_hexdigest("".join(sorted(self.hashes)).encode())

    def find(self, rows: pa.RecordBatch) -> Iterator[ListedRow]:
        """Yield the rows that are listed, given their columns `id`, `source` and `row`."""
        if not self.hashes:
            return
        without_id = []
        for offset, stored_id in enumerate(rows["id"].to_pylist()):
            id = (stored_id or "").strip()  # A blank id, as from an empty cell of a CSV file, is no id.
            if not id:
                without_id.append(offset)
            elif name_hash(id) in self.hashes:
                yield ListedRow(offset, Name(id, "id"))
        # Converting two more columns to Python takes longer than the loop above, and most corpora have ids.
        if without_id:
            yield from self._find_by_place(rows, without_id)

    def _find_by_place(self, rows: pa.RecordBatch, offsets: list[int]) -> Iterator[ListedRow]:
        sources = rows["source"].to_pylist()
        row_numbers = rows["row"].to_pylist()
        for offset in offsets:
            for name in names_of(None, sources[offset], row_numbers[offset]):
                if name_hash(name.value) in self.hashes:
                    yield ListedRow(offset, name)


def read_ids(path: str | None) -> list[str]:
    """Return the ids in a blocklist file, each once, without the space or a spreadsheet's quotes around it."""
    if path is None:
        return []
    lines = _read_lines(path)
    if lines and _JSON_START.match(lines[0]):
        raise ConfigError(f"corpus.blocklist={path} is JSON.", _REMEDY)

    has_table_suffix = os.path.splitext(redact(path))[1].lower() in (".csv", ".tsv")
    cells = [_ONE_CELL.fullmatch(line) for line in lines]
    # In a plain file, a comma in some lines is part of their ids. Only a separator in every line makes it a table.
    has_several_cells = [cell is None for cell in cells]
    if any(has_several_cells) and (has_table_suffix or all(has_several_cells)):
        raise ConfigError(
            f"corpus.blocklist={path} is a table with several columns.",
            f"{_REMEDY} Put an id that has a comma, a semicolon or a tab in quotes.",
        )

    ids = []
    for line, cell in zip(lines, cells, strict=True):
        # A line of a plain file is taken as it is, commas included, unless it is in quotes.
        if cell and (has_table_suffix or cell["quoted"]):
            ids.append(_cell_value(cell))
        else:
            ids.append(line)
    return list(dict.fromkeys(id for id in ids if id))


def _read_lines(path: str) -> list[str]:
    """Return the lines that are not blank, without the space around them."""
    data = bytearray()
    try:
        with RemoteFile(path) if is_url(path) else open(os.path.expanduser(path), "rb") as file:
            while len(data) <= _MOST_BYTES and (block := file.read(1 << 20)):
                data += block
    except OSError as error:
        raise ConfigError(f"Cannot read corpus.blocklist={path}: {error.strerror or 'not found'}.", _REMEDY) from None
    if len(data) > _MOST_BYTES:
        raise ConfigError(
            f"corpus.blocklist={path} has more than {_MOST_BYTES // 10**6} MB.",
            "To leave out that many records, remove them from the corpus itself.",
        )
    try:
        lines = [line.decode("utf-8-sig").strip() for line in data.splitlines()]
    except UnicodeDecodeError:
        raise ConfigError(f"corpus.blocklist={path} is not UTF-8 text.", _REMEDY) from None
    if b"\0" in data:
        raise ConfigError(f"corpus.blocklist={path} has null bytes, as a file in UTF-16 does.", _REMEDY)
    return [line for line in lines if line]


def _cell_value(cell: re.Match[str]) -> str:
    if cell["quoted"] is None:
        return cell["plain"].strip()
    return cell["quoted"].replace('""', '"').strip()
