"""The ids of the records that must not become documents. Only their hashes leave the process that reads the list."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from pipeline.arrays import Ragged
from pipeline.corpus.batch import Batch
from pipeline.errors import ConfigError
from pipeline.remote import RemoteFile, is_url

BLOCKED = "blocked"
_MOST_BYTES = 100_000_000


def hash_of(id: str) -> str:
    return xxhash.xxh3_128_hexdigest(id.encode())


def read_ids(path: str | None) -> list[str]:
    """The lines of the file, each once and without the space around it."""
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
    return list(dict.fromkeys(filter(None, lines)))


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

    def find(self, ids: pa.Array) -> dict[int, str]:
        """The hash of each listed id in a column, by its place."""
        if not self.hashes:
            return {}
        hashes = list(map(xxhash.xxh3_128_hexdigest, Ragged.of(ids).as_binary().to_pylist()))
        places = np.flatnonzero(np.fromiter(map(self.hashes.__contains__, hashes), bool, len(hashes)))
        return {place: hashes[place] for place in places.tolist() if ids[place].is_valid}

    def drop_blocked(self, batch: Batch) -> Batch:
        return batch.reject(dict.fromkeys(self.find(batch.metadata["id"]), BLOCKED))
