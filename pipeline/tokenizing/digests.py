"""The content digests of shards. A file is hashed only if its stamp is not one seen before."""

from collections.abc import Iterable

import msgspec

from pipeline.corpus.shard import Identity, Shard, identify, listed_identity
from pipeline.progress import Progress
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.version import FORMAT_VERSION

_STAMPS = f"{PRIVATE}/stamps.json"
_WORTH_SAVING_BYTES = 64 << 20
_COST_OF_A_FILE = 64 << 10


class _StampFile(msgspec.Struct, forbid_unknown_fields=True):
    sources: dict[str, Identity]
    format_version: int = FORMAT_VERSION


class Digests:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._present: dict[tuple[str, str], Identity] = {}
        self._hashed = 0
        if cache := decode_or_none(storage.read(_STAMPS), _StampFile):
            self.remember(cache.sources)

    def remember(self, sources: dict[str, Identity]) -> None:
        self._present.update({(source, known.stamp): known for source, known in sources.items() if known.stamp})

    def record(self, shard: Shard, identity: Identity) -> None:
        """Note what a shard was found to hold in this run."""
        self._present[shard.source, shard.stamp] = identity

    def _known(self, shard: Shard) -> Identity | None:
        return self._present.get((shard.source, shard.stamp)) or listed_identity(shard)

    def learn(self, shards: Iterable[Shard]) -> None:
        unknown = {shard.source: shard for shard in shards if self._known(shard) is None}.values()
        if unknown:
            with Progress("checking changed files", sum(shard.size for shard in unknown)) as progress:
                for shard in unknown:
                    self.record(shard, identify(shard))
                    self._hashed += shard.size + _COST_OF_A_FILE
                    progress.advance(shard.size)

    def of(self, shard: Shard) -> str:
        return (self._known(shard) or identify(shard)).digest

    def save(self, shards: list[Shard], *, only_if_costly: bool) -> None:
        """A run that changes nothing writes nothing, unless that would cost the next run dearly."""
        if only_if_costly and self._hashed < _WORTH_SAVING_BYTES:
            return
        known = {s.source: self._present.get((s.source, s.stamp)) for s in shards if not listed_identity(s)}
        trusted = {source: identity for source, identity in known.items() if identity and identity.stamp}
        write(self._storage, _STAMPS, seal(_StampFile(trusted), indented=False))
