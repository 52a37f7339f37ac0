"""The ids of the records that must not become documents. Only their hashes leave the process that reads the list."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
import xxhash

from pipeline.corpus.batch import Batch
from pipeline.errors import ConfigError, redact
from pipeline.remote import RemoteFile, is_url

BLOCKED = "blocked"
_MASKED = "masked-id:"
_MOST_BYTES = 100_000_000
_JSON = re.compile(r'[\[{]\s*($|["{])|\[\s*\d+\s*(,|\]$)')
_ONE_CELL = re.compile(r'(?:"((?:[^"]|"")*)"|([^,;\t]*))[,;\s]*')


def hash_of(id: str) -> str:
    return id.removeprefix(_MASKED) if id.startswith(_MASKED) else xxhash.xxh3_128_hexdigest(id.encode())


def masked_id(id: str) -> str:
    """What is stored for an id that holds personal data. A list with the id itself still finds it."""
    return _MASKED + hash_of(id.strip())


def read_ids(path: str | None) -> list[str]:
    """The lines of the file, each once and without the space or the quotes around it."""
    if path is None:
        return []
    remedy = "Give a UTF-8 text file with one id on each line."
    try:
        with RemoteFile(path) if is_url(path) else open(os.path.expanduser(path), "rb") as file:
            data = bytearray()
            while len(data) <= _MOST_BYTES and (block := file.read(1 << 20)):
                data += block
        if len(data) > _MOST_BYTES:
            raise ConfigError(f"corpus.blocklist={path} has more than {_MOST_BYTES // 10**6} MB.", "Filter the corpus.")
        lines = [line.decode("utf-8-sig").strip() for line in data.splitlines()]
    except OSError as error:
        raise ConfigError(f"Cannot read corpus.blocklist={path}: {error.strerror or 'not found'}.", remedy) from None
    except UnicodeDecodeError:
        raise ConfigError(f"corpus.blocklist={path} is not UTF-8 text.", remedy) from None
    if b"\0" in data:
        raise ConfigError(f"corpus.blocklist={path} has null bytes, as a file in UTF-16 does.", remedy)
    lines = list(filter(None, lines))
    if lines and _JSON.match(lines[0]):
        raise ConfigError(f"corpus.blocklist={path} is JSON.", remedy)
    is_table = os.path.splitext(redact(path))[1].lower() in (".csv", ".tsv")
    cells = [_ONE_CELL.fullmatch(line) for line in lines]
    if None in cells and (is_table or not any(cells)):
        raise ConfigError(
            f"corpus.blocklist={path} is a table with several columns.",
            f"{remedy} Put an id that has a comma, a semicolon or a tab in quotes.",
        )
    ids = (_in_cell(cell) if cell and (is_table or cell[1]) else line for line, cell in zip(lines, cells, strict=True))
    return list(dict.fromkeys(filter(None, ids)))


def _in_cell(cell: re.Match[str]) -> str:
    return (cell[2] or (cell[1] or "").replace('""', '"')).strip()


@dataclass(frozen=True)
class Blocklist:
    hashes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, ids: Iterable[str]) -> "Blocklist":
        return cls(frozenset(map(hash_of, ids)))

    @classmethod
    def read(cls, path: str | None) -> "Blocklist":
        return cls.of(read_ids(path))

    @cached_property
    def digest(self) -> str:
        """Empty for an empty list."""
        return xxhash.xxh3_64_hexdigest("".join(sorted(self.hashes)).encode()) if self.hashes else ""

    def find(self, rows: pa.RecordBatch) -> dict[int, str]:
        """The listed name of each row that has one, by its place. A row without an id goes by FILE or FILE:ROW."""
        if not self.hashes:
            return {}
        ids = rows["id"].to_pylist()
        found = {place: id.strip() for place, id in enumerate(ids) if id and hash_of(id.strip()) in self.hashes}
        if rows["id"].null_count:
            for place, (source, row) in enumerate(
                zip(rows["source"].to_pylist(), rows["row"].to_pylist(), strict=True)
            ):
                for name in (f"{source}:{row}", source):
                    if ids[place] is None and hash_of(name) in self.hashes:
                        found[place] = name
        return found

    def drop_blocked(self, batch: Batch) -> Batch:
        found = self.find(batch.names()) if self.hashes else {}
        return replace(batch.reject(dict.fromkeys(found, BLOCKED)), blocked=set(found.values())) if found else batch
