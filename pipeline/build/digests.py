"""Know the hash of each corpus file without reading the file in every run.

A unit's id depends on the content of its files. To spare a refresh from hashing the whole corpus, the output remembers
each file's hash together with its *stamp*: its size, inode and timestamps, which change whenever the content may have.
Only a file with an unknown stamp is hashed. An object in a bucket never is, because its ETag serves as its hash.

The stored stamps are only a cache. If they are lost or damaged, the files are hashed again.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from pipeline.execution.scan import Item, Scanner
from pipeline.read.shard import Identity, Shard, identify, listed_identity
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import PRIVATE, write
from pipeline.version import FORMAT_VERSION

_STAMPS = f"{PRIVATE}/stamps.json"
_WORTH_SAVING_BYTES = 64 << 20
# Opening a file takes about as long as hashing so many bytes.
_COST_OF_A_FILE = 64 << 10


class _StampFile(msgspec.Struct, forbid_unknown_fields=True):
    sources: dict[str, Identity]
    format_version: int = FORMAT_VERSION


class _FileVersion(NamedTuple):
    source: str
    stamp: str


class FileDigests:
    """The hashes of corpus files: those that the output has stored, and those that this run has computed."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._identities: dict[_FileVersion, Identity] = {}
        self._hashed_bytes = 0
        stored = decode_or_none(scanner.storage.read(_STAMPS), _StampFile)
        if stored:
            self.add_stored(stored.sources)

    def of(self, shard: Shard) -> str:
        """Return the file's hash. If that is not known, the file is read in this process."""
        return (self._known(shard) or identify(shard)).digest

    def hash_unknown(self, shards: Iterable[Shard], scanner: Scanner | None = None) -> None:
        """Hash the files whose hash is not known, with this machine's workers unless a `scanner` is given."""
        unknown = {shard.source: shard for shard in shards if self._known(shard) is None}
        items = [
            Item(f"{shard.source} {shard.stamp}", shard.size + _COST_OF_A_FILE, shard) for shard in unknown.values()
        ]
        scanner = scanner or self._scanner.here()
        identities = scanner.map("checking changed files", items, identify, Identity)
        for item, identity in zip(items, identities, strict=True):
            self.record(item.value, identity)
            self._hashed_bytes += item.cost

    def record(self, shard: Shard, identity: Identity) -> None:
        """Note a hash that was computed in this run."""
        self._identities[_FileVersion(shard.source, shard.stamp)] = identity

    def add_stored(self, sources: dict[str, Identity]) -> None:
        """Take over hashes from another run, except those without a stamp.

        A file that was only just written gets no stamp, since a further write might leave its timestamps the same.
        """
        for source, identity in sources.items():
            if identity.stamp:
                self._identities[_FileVersion(source, identity.stamp)] = identity

    def _known(self, shard: Shard) -> Identity | None:
        return self._identities.get(_FileVersion(shard.source, shard.stamp)) or listed_identity(shard)

    def save(self, shards: list[Shard]) -> None:
        """Store the hashes of these files for later runs."""
        sources = {}
        for shard in shards:
            identity = self._identities.get(_FileVersion(shard.source, shard.stamp))
            if identity and identity.stamp and not listed_identity(shard):
                sources[shard.source] = identity
        write(self._scanner.storage, _STAMPS, seal(_StampFile(sources), indented=False))

    def save_if_costly(self, shards: list[Shard]) -> None:
        """Save only after much hashing. A run that publishes nothing should otherwise write nothing."""
        if self._hashed_bytes >= _WORTH_SAVING_BYTES:
            self.save(shards)
