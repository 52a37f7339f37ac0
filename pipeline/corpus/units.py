"""Divide shards into units of work: a piece of a large file, one file, or a group of small ones.

The division follows from the listing alone, so tasks that never meet agree on it.
"""

import codecs

import msgspec
import xxhash

from pipeline.config import CorpusConfig
from pipeline.corpus.formats import FORMATS
from pipeline.corpus.shard import Shard

# These decide the borders of groups: after a change, every output would redo its small files.
_SMALL_BYTES = 2 << 20
_GROUP_BYTES = 16 << 20
_COST_OF_A_FILE = 8 << 10
_FEW_FILES = 64


class Unit(msgspec.Struct, frozen=True):
    shards: tuple[Shard, ...]
    piece: int = 0
    pieces: int = 1

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) // self.pieces

    @property
    def cost(self) -> int:
        return self.size + _COST_OF_A_FILE * len(self.shards)

    @property
    def name(self) -> str:
        first = self.shards[0].source
        if self.pieces > 1:
            return f"{first} (piece {self.piece + 1} of {self.pieces})"
        return first if len(self.shards) == 1 else f"{first} to {self.shards[-1].source}"


def divide(shards: list[Shard], corpus: CorpusConfig) -> list[Unit]:
    grouping = sum(shard.size < _SMALL_BYTES for shard in shards) > _FEW_FILES
    units: list[Unit] = []
    group: list[Shard] = []
    for shard in shards:
        pieces = _pieces(shard, corpus)
        joins = grouping and pieces == 1 and shard.format in FORMATS and shard.size < _SMALL_BYTES
        if joins:
            group.append(shard)
        if group and (not joins or _ends_group(shard)):
            units.append(Unit(tuple(group)))
            group = []
        if not joins:
            units += [Unit((shard,), piece, pieces) for piece in range(pieces)]
    return [*units, Unit(tuple(group))] if group else units


def _pieces(shard: Shard, corpus: CorpusConfig) -> int:
    lines = shard.format in ("jsonl", "json") and codecs.lookup(corpus.encoding).name == "utf-8"
    lines = lines and corpus.records_field is None
    if corpus.split_mb and not shard.compression and (lines or shard.format == "parquet"):
        return max(1, int(shard.size / (corpus.split_mb * 1e6)))
    return 1


def _ends_group(shard: Shard) -> bool:
    """Each file decides by its own name and size, so a new file moves no other group's border."""
    return xxhash.xxh3_64_intdigest(shard.source.encode()) % _GROUP_BYTES < shard.size + _COST_OF_A_FILE
