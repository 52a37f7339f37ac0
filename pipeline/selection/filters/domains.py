"""Leave out documents by the host of their URL. One task hashes the list, and every other one searches the hashes."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, redact
from pipeline.jobs.work import TaskReceipt, Work
from pipeline.output.snapshot import STATS
from pipeline.remote import RemoteFile, is_url
from pipeline.selection.dedup.pairs import rows_at
from pipeline.selection.sources import MixInput, Sources
from pipeline.stats.model import Stats
from pipeline.storage.parts import Part
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import blocks_of
from pipeline.words.phrases import NONE

_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*")
_HOST = r"^\s*(?:(?:[A-Za-z][A-Za-z0-9+.-]*:)?//)?(?:[^/?#]*@)?(?P<host>[^/?#:\s]*)"
# Every hosts file has these for its own machine.
_OWN_NAMES = re.compile(r"local(host(\.localdomain)?)?|broadcasthost|ip6-.*|0\.0\.0\.0")
_REMEDY = "Give a UTF-8 text file with one domain on each line, or a hosts file."
_AT_A_TIME = 1 << 16


def _plain(host: str) -> str:
    host = host.lower().rstrip(".")
    if not host.isascii():
        with suppress(UnicodeError):
            return host.encode("idna").decode()
    return host


def _require_values(source: MixInput, field: str) -> None:
    stats = source.snapshot.read_json(STATS, Stats)
    if stats.documents and stats.kept_fields.get(field) == 0:
        raise ConfigError(
            f"No document of {source.snapshot.storage.root} has the field {field}, so no domain could be blocked.",
            "Tokenize again with the URL's path, such as metadata.url, in corpus.keep_fields and select.url_field.",
        )


class _DomainFiles(TaskReceipt, frozen=True, kw_only=True):
    """`hashes` is sorted, and has the number of each one's domain in `names`."""

    hashes: Part
    names: Part


@dataclass(frozen=True)
class DomainList:
    """The file as it was when the job was planned."""

    path: str
    digest: str
    field: str

    @classmethod
    def of(cls, sources: Sources, options: SelectConfig) -> "DomainList":
        """In a mix, a source of plain text files, such as code, has no URLs to be asked for."""
        with_urls = [source for source in sources.inputs if options.url_field in source.snapshot.schema.names]
        for source in sources.inputs:
            if not with_urls or source.snapshot.manifest.recipe.entries["corpus.format"] != "text":
                source.require_column(options.url_field, "select.blocked_domains needs select.url_field, and")
                _require_values(source, options.url_field)
        path = str(options.blocked_domains)
        with _open(path) as file:
            return cls(path, checksum_of(blocks_of(file)), options.url_field)

    def index(self, work: Work) -> "DomainFilter":
        files = work.run_one("reading domains", partial(self._build, work), _DomainFiles)
        return DomainFilter(work, files, self.field)

    def _build(self, work: Work, stem: str) -> _DomainFiles:
        names = work.writer(stem)
        pieces = []
        domains = self._domains()
        while some := list(islice(domains, _AT_A_TIME)):
            column = arrays.strings(some)
            names.add(arrays.record_batch({"domain": column}))
            pieces.append(arrays.row_hashes(column, 0))
        if not pieces:
            raise ConfigError(f"select.blocked_domains={self.path} lists no domain.", _REMEDY)
        hashes = np.concatenate(pieces)
        del pieces
        order = np.argsort(hashes, kind="stable").astype(np.uint32)
        (names_file,) = names.finish()
        return _DomainFiles(hashes=work.write_numbers(stem, hash=hashes[order], number=order), names=names_file)

    def _domains(self) -> Iterator[str]:
        with io.TextIOWrapper(_open(self.path), "utf-8-sig", "replace") as lines:
            for number, line in enumerate(lines, 1):
                for word in self._words(line.partition("#")[0].split()):
                    if not _DOMAIN.fullmatch(domain := _plain(word.strip('",;').lstrip("*."))):
                        raise ConfigError(
                            f"Line {number:,} of select.blocked_domains={redact(self.path)} is no domain: "
                            f"{line.strip()[:80]!r}.",
                            _REMEDY,
                        )
                    yield domain

    @staticmethod
    def _words(words: list[str]) -> list[str]:
        if len(words) < 2:
            return words
        if re.fullmatch(r"[\d.]+|[\da-f:]*:[\w:%]*", words[0]):
            return [word for word in words[1:] if not _OWN_NAMES.fullmatch(word)]
        return [" ".join(words)]


def _open(path: str) -> IO[bytes]:
    try:
        return io.BufferedReader(RemoteFile(path)) if is_url(path) else open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise ConfigError(f"Cannot read select.blocked_domains={path}: {error.strerror}.", _REMEDY) from None


@dataclass(frozen=True)
class DomainFilter:
    reason: ClassVar[str] = "domain"
    work: Work
    receipt: _DomainFiles
    field: str

    def __reduce__(self) -> tuple[Any, ...]:
        return DomainFilter, (self.work, self.receipt, self.field)

    @cached_property
    def _table(self) -> list[Ints]:
        return list(map(arrays.view, next(self.work.read(self.receipt.hashes)).columns))

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        import pyarrow.compute as pc

        if self.field not in rows.schema.names:
            return np.full(len(candidates), NONE)
        found = pc.extract_regex(arrays.take(rows[self.field], candidates), _HOST)
        hosts = found.flatten()[0].dictionary_encode(null_encoding="encode")
        labels = [_plain(host or "").split(".") for host in hosts.dictionary.to_pylist()]
        domains = [".".join(own[start:]) for own in labels for start in range(len(own))]
        owners = np.repeat(np.arange(len(labels)), list(map(len, labels)))
        hashes, numbers = self._table
        wanted = arrays.row_hashes(arrays.strings(domains), 0)
        listed = np.flatnonzero(arrays.is_among(wanted, hashes))[::-1]  # so that the longest one is named
        matches = np.full(len(labels), NONE)
        matches[owners[listed]] = numbers[np.searchsorted(hashes, wanted[listed])]
        return matches[arrays.view(hosts.indices)]

    def describe(self, matches: Ints) -> list[str | None]:
        if not len(matches):
            return []
        numbers, places = np.unique(matches, return_inverse=True)
        return list(arrays.take(rows_at(self.work.read(self.receipt.names), numbers)["domain"], places).to_pylist())
