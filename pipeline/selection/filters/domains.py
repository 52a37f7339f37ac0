"""Leave out documents whose URL is in a domain that `select.blocked_domains` lists.

A list can have millions of domains, which would take too much memory as a set of strings in every worker. So one task
hashes the list and sorts the hashes, and the workers search those.

A listed domain also blocks all hosts under it. For `https://a.b.org/x`, the filter looks up `a.b.org`, `b.org` and
`org`. The match is the index in the list of the longest one that it finds.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import IO, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import SelectConfig
from pipeline.errors import ConfigError, redact
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.snapshot import STATS
from pipeline.remote import RemoteFile, is_url
from pipeline.selection.dedup.pairs import rows_at
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.sources import MixInput, Sources
from pipeline.stats.model import Stats
from pipeline.storage.parts import Part
from pipeline.storage.sealed import checksum_of
from pipeline.storage.storage import blocks_of

_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*")
# The host of a URL, after an optional `scheme://` and an optional `user@`.
_URL_HOST = r"^\s*(?:(?:[A-Za-z][A-Za-z0-9+.-]*:)?//)?(?:[^/?#]*@)?(?P<host>[^/?#:\s]*)"
# A line of a hosts file is an IPv4 or IPv6 address, followed by names.
_IP_ADDRESS = re.compile(r"[\d.]+|[\da-f:]*:[\w:%]*")
# Every hosts file has these names for the machine itself. They are not meant to be blocked.
_LOCAL_NAMES = re.compile(r"local(host(\.localdomain)?)?|broadcasthost|ip6-.*|0\.0\.0\.0")
_REMEDY = "Give a UTF-8 text file with one domain on each line, or a hosts file."
_DOMAINS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class DomainFilter(Filter):
    """Leaves out the documents whose URL has a listed host, or one under a listed domain."""

    reason: ClassVar[Reason] = Reason("domain", "from blocked domains")

    path: str
    # The digest of the list when the job was planned.
    digest: str
    url_field: str
    # This is set by `prepare`.
    index: "_DomainIndex | None" = None

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        if options.blocked_domains is None:
            return None
        _require_urls(sources, options.url_field)
        path = str(options.blocked_domains)
        with _open(path) as file:
            return cls(path, checksum_of(blocks_of(file)), options.url_field)

    def settings(self) -> dict[str, Any]:
        return {"blocked_domains": redact(self.path), "domain_digests": self.digest}

    def prepare(self, work: Work, sources: Sources) -> Self:
        files = work.run_one("reading domains", partial(_build_index, work, self.path), _IndexFiles)
        return replace(self, index=_DomainIndex(work, files))

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        import pyarrow.compute as pc  # It is slow to import, and few commands need it.

        assert self.index is not None
        if self.url_field not in rows.schema.names:
            return np.full(len(candidates), NO_MATCH)
        urls = arrays.take(rows[self.url_field], candidates)
        (host_column,) = pc.extract_regex(urls, _URL_HOST).flatten()
        # Many documents share a host, so each distinct one is looked up once.
        hosts = host_column.dictionary_encode(null_encoding="encode")
        match_of_host = self.index.look_up(hosts.dictionary.to_pylist())
        return match_of_host[arrays.view(hosts.indices)]

    def describe(self, matches: Ints) -> list[str | None]:
        assert self.index is not None
        return self.index.names(matches) if len(matches) else []


class _IndexFiles(TaskReceipt, frozen=True, kw_only=True):
    # The hashes of the domains in ascending order, each with the domain's index in the list.
    hashes: Part
    # The domains, in the order of the list.
    names: Part


@dataclass(frozen=True)
class _DomainIndex:
    """Looks up hosts in the hashed list, and gives the names of the domains that it found."""

    work: Work
    files: _IndexFiles

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the loaded table, which can be large."""
        return _DomainIndex, (self.work, self.files)

    def look_up(self, hosts: list[str | None]) -> Ints:
        """Return, for each host, the index of the longest listed domain that it is in, or NO_MATCH."""
        suffixes: list[str] = []
        suffix_counts = []
        for host in hosts:
            labels = _normalize(host or "").split(".")
            suffixes += [".".join(labels[start:]) for start in range(len(labels))]
            suffix_counts.append(len(labels))
        host_of_suffix = np.repeat(np.arange(len(hosts)), suffix_counts)
        suffix_hashes = arrays.row_hashes(arrays.strings(suffixes), 0)

        listed_hashes, list_indices = self._table
        # Go backwards, so that each host's longest listed suffix is written last.
        found = np.flatnonzero(arrays.is_among(suffix_hashes, listed_hashes))[::-1]
        matches = np.full(len(hosts), NO_MATCH)
        matches[host_of_suffix[found]] = list_indices[np.searchsorted(listed_hashes, suffix_hashes[found])]
        return matches

    def names(self, indices: Ints) -> list[str | None]:
        distinct, position_among_distinct = np.unique(indices, return_inverse=True)
        domains = rows_at(self.work.read(self.files.names), distinct)["domain"]
        return list(arrays.take(domains, position_among_distinct).to_pylist())

    @cached_property
    def _table(self) -> tuple[Ints, Ints]:
        # The file has a single batch. `read_whole` would copy it.
        table = next(self.work.read(self.files.hashes))
        return arrays.view(table["hash"]), arrays.view(table["index"])


def _build_index(work: Work, path: str, prefix: str) -> _IndexFiles:
    names = work.writer(prefix)
    hash_batches = []
    domains = _read_domains(path)
    while batch := list(islice(domains, _DOMAINS_AT_A_TIME)):
        column = arrays.strings(batch)
        names.add(arrays.record_batch({"domain": column}))
        hash_batches.append(arrays.row_hashes(column, 0))
    if not hash_batches:
        raise ConfigError(f"select.blocked_domains={redact(path)} lists no domain.", _REMEDY)
    hashes = np.concatenate(hash_batches)
    del hash_batches  # Free its memory before the sort.
    order = np.argsort(hashes, kind="stable").astype(np.uint32)
    (names_file,) = names.finish()
    return _IndexFiles(hashes=work.write_numbers(prefix, hash=hashes[order], index=order), names=names_file)


def _read_domains(path: str) -> Iterator[str]:
    with io.TextIOWrapper(_open(path), "utf-8-sig", "replace") as lines:
        for line_number, line in enumerate(lines, 1):
            for entry in _entries(line):
                # Lists come from spreadsheets ("a.org",) and from other tools (*.a.org or .a.org).
                domain = _normalize(entry.strip('",;').lstrip("*."))
                if not _DOMAIN.fullmatch(domain):
                    raise ConfigError(
                        f"Line {line_number:,} of select.blocked_domains={redact(path)} is not a domain: "
                        f"{line.strip()[:80]!r}.",
                        _REMEDY,
                    )
                yield domain


def _entries(line: str) -> list[str]:
    """Return what one line lists: nothing, one domain, or the names after a hosts file's address."""
    words = line.partition("#")[0].split()
    if len(words) < 2:
        return words
    if _IP_ADDRESS.fullmatch(words[0]):
        return [name for name in words[1:] if not _LOCAL_NAMES.fullmatch(name)]
    # With a space in it this is not a domain, and the caller reports it.
    return [" ".join(words)]


def _normalize(host: str) -> str:
    """Return one spelling of a host, so that "Bücher.de." and "xn--bcher-kva.de" are equal."""
    host = host.lower().rstrip(".")
    if not host.isascii():
        with suppress(UnicodeError):
            return host.encode("idna").decode()
    return host


def _open(path: str) -> IO[bytes]:
    try:
        if is_url(path):
            return io.BufferedReader(RemoteFile(path))
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise ConfigError(f"Cannot read select.blocked_domains={redact(path)}: {error.strerror}.", _REMEDY) from None


def _require_urls(sources: Sources, url_field: str) -> None:
    """Refuse a source without URLs, since the filter would pass all of it without a sign."""
    any_has_urls = any(url_field in source.snapshot.schema.names for source in sources.inputs)
    for source in sources.inputs:
        is_plain_files = source.snapshot.manifest.recipe.entries["corpus.format"] == "text"
        if is_plain_files and any_has_urls:
            # Plain text files, such as code, cannot have a URL, and may be mixed with web pages.
            continue
        source.require_column(url_field, "select.blocked_domains needs select.url_field, and")
        stats = source.snapshot.read_json(STATS, Stats)
        if stats.documents and stats.kept_fields.get(url_field) == 0:
            raise ConfigError(
                f"No document of {source.snapshot.storage.root} has the field {url_field}, so no domain could be "
                "blocked.",
                "Tokenize again with the URL's path, such as metadata.url, in corpus.keep_fields and select.url_field.",
            )
