"""Leave out documents whose URL is in a domain that `select.blocked_domains` lists.

A list can have millions of domains, which would take too much memory as a set of strings in every worker. So one task
hashes the lists, which `domain_lists.py` reads, and sorts the hashes. The workers search those.

A listed domain also blocks all hosts under it. For `https://a.b.org/x`, the filter looks up `a.b.org`, `b.org` and
`org`. The match is the index in the list of the longest one that it finds.

A source without URLs, such as code, is passed over. The filter is refused only if no source has any.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import CorpusConfig, SelectConfig
from pipeline.errors import ConfigError, redact, some
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.legacy import placeholders_in_kept_fields
from pipeline.output.snapshot import STATS
from pipeline.progress import log
from pipeline.read.identity import MASKED_PREFIX, masked_id
from pipeline.read.kept import hash_in
from pipeline.read.shard import Identity, Shard, check_unchanged
from pipeline.selection.dedup.pairs import rows_at
from pipeline.selection.filters.domain_lists import find_lists, normalize_host, read_domains
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.sources import MixInput, Sources
from pipeline.stats.model import Stats
from pipeline.storage.parts import Part

# The host of a URL, after an optional `scheme://` and an optional `user@`. A bare IP address has been masked like any
# kept value (see `read/kept.py`), and is taken whole, with its hash.
_URL_HOST = (
    r"^\s*(?:(?:[A-Za-z][A-Za-z0-9+.-]*:)?//)?(?:[^/?#]*@)?"
    rf"(?P<host>[^/?#]*#{MASKED_PREFIX}\w+$|\[[^\]]*\]|[^/?#:\s]*)"
)
# What shows that a column holds URLs or hosts. The name of a file has a dot too, so it must start with a site's folder.
_LIKE_A_URL = r"://|^\s*(//)?[^\s/]+\.[^\s/]+(/|\s*$)"
_LIKE_A_MIRRORED_FILE = r"^[^\s/]+\.[a-z]+/"
# So many values of a column are looked at to tell whether it has URLs.
_VALUES_TO_JUDGE = 100_000
_DOMAINS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class DomainFilter(Filter):
    """Leaves out the documents whose URL has a listed host, or one under a listed domain."""

    reason: ClassVar[Reason] = Reason("domain", "from blocked domains")

    # The files under each entry of the key, as they were when the job was planned.
    lists: dict[str, dict[Shard, Identity]]
    url_field: str
    # This is set by `prepare`.
    index: "_DomainIndex | None" = None

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        paths = CorpusConfig(path=options.blocked_domains).paths()
        if not paths:
            return None
        _require_urls(sources, options.url_field)
        return cls({path: find_lists(path) for path in paths}, options.url_field)

    def settings(self) -> dict[str, Any]:
        digests = [identity.digest for files in self.lists.values() for identity in files.values()]
        return {"blocked_domains": list(map(redact, self.lists)), "domain_digests": digests}

    def prepare(self, work: Work, sources: Sources) -> Self:
        files = work.run_one("reading domains", partial(_build_index, work, self.lists), _IndexFiles)
        return replace(self, index=_DomainIndex(work, files))

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        import pyarrow.compute as pc  # It is slow to import, and few commands need it.

        assert self.index is not None
        if not _has_text_column(rows.schema, self.url_field):
            return np.full(len(candidates), NO_MATCH)
        urls = arrays.take(rows[self.url_field], candidates)
        (host_column,) = pc.extract_regex(urls, _URL_HOST).flatten()
        # Many documents share a host, so each distinct one is looked up once.
        hosts = host_column.dictionary_encode(null_encoding="encode")
        distinct_hosts = hosts.dictionary.to_pylist()
        _refuse_masked_hosts(source, distinct_hosts)
        return self.index.look_up(distinct_hosts)[arrays.view(hosts.indices)]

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
            labels = (hash_in(host or "") or normalize_host(host or "")).split(".")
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


def _build_index(work: Work, lists: dict[str, dict[Shard, Identity]], prefix: str) -> _IndexFiles:
    names = work.writer(prefix)
    hash_batches = []
    domains = chain.from_iterable(read_domains(path, list(files)) for path, files in lists.items())
    while batch := list(islice(domains, _DOMAINS_AT_A_TIME)):
        # An IP address is entered a second time, under the hash by which a masked field knows it. An address ends
        # with a digit or, in version 6, with a bracket.
        addresses = [domain for domain in batch if domain[-1] in "0123456789]"]
        names.add(arrays.record_batch({"domain": arrays.strings(batch + addresses)}))
        keys = batch + [masked_id(address.strip("[]")) for address in addresses]
        hash_batches.append(arrays.row_hashes(arrays.strings(keys), 0))
    # The fingerprint has the files' digests, so what was read must be what was hashed.
    for files in lists.values():
        check_unchanged(files)
    hashes = np.concatenate(hash_batches)
    del hash_batches  # Free its memory before the sort.
    order = np.argsort(hashes, kind="stable").astype(np.uint32)
    (names_file,) = names.finish()
    return _IndexFiles(hashes=work.write_numbers(prefix, hash=hashes[order], index=order), names=names_file)


def _require_urls(sources: Sources, url_field: str) -> None:
    """Refuse the filter if no source has URLs, since it would pass everything without a sign."""
    without_urls = [source for source in sources.inputs if not _has_urls(source, url_field)]
    roots = some(dict.fromkeys(source.snapshot.storage.root for source in without_urls))
    if len(without_urls) == len(sources.inputs):
        raise ConfigError(
            f"No document of {roots} has the field {url_field} with a URL in it, so no domain could be blocked.",
            "Tokenize again with the URL's path, such as metadata.url, in corpus.keep_fields, and give that path as "
            "select.url_field.",
        )
    if without_urls:
        log.info(
            "select.blocked_domains does not apply to %s, whose documents have no URL in the field %s", roots, url_field
        )


def _has_urls(source: MixInput, url_field: str) -> bool:
    import pyarrow.compute as pc

    snapshot = source.snapshot
    if not _has_text_column(snapshot.schema, url_field):
        return False
    if snapshot.read_json(STATS, Stats).kept_fields.get(url_field) == 0:
        return False
    pattern = _LIKE_A_MIRRORED_FILE if url_field == "source" else _LIKE_A_URL
    values_seen = 0
    for rows in snapshot.batches([url_field]):
        values = rows[url_field]
        if pc.match_substring_regex(values, pattern).true_count:
            return True
        values_seen += int(np.count_nonzero(Ragged.of(values).lengths))
        if values_seen > _VALUES_TO_JUDGE:
            break
    return False


def _has_text_column(schema: pa.Schema, name: str) -> bool:
    return name in schema.names and bool(pa.types.is_string(schema.field(name).type))


def _refuse_masked_hosts(source: MixInput, hosts: list[str | None]) -> None:
    manifest = source.snapshot.manifest
    for placeholder in placeholders_in_kept_fields(manifest.recipe, manifest.software):
        if placeholder in hosts:
            raise ConfigError(
                f"An earlier release has masked the hosts of some URLs in {source.snapshot.storage.root} as "
                f"{placeholder}, so select.blocked_domains cannot judge them.",
                "Refresh the output with `tokenmill run`.",
            )
