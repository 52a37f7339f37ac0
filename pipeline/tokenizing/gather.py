"""Add up the units' receipts. The sum of each stretch of them is kept, so a refresh reads only those near a change."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from pipeline.errors import DamagedWorkError, OutdatedPlanError, some
from pipeline.output.receipts import damage_path, owner_of, read_receipts, receipt_path
from pipeline.output.recipe import digest
from pipeline.progress import Progress
from pipeline.stats.counts import Counts
from pipeline.stats.tally import Tally
from pipeline.storage.parts import Part
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.tokenizing.inventory import Inventory
from pipeline.version import FORMAT_VERSION

SUMS = f"{PRIVATE}/sums.json"
_SHORTEST_STRETCH = 4
_MOST_STRETCHES = 256


class _Sum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    counts: msgspec.Raw
    parts: list[Part]
    rejects: list[Part]
    blocked: list[str]
    engines: dict[str, int]


class _Sums(msgspec.Struct, forbid_unknown_fields=True):
    by_stretch: dict[str, _Sum]
    format_version: int = FORMAT_VERSION


@dataclass
class Gathered:
    tally: Tally
    parts: list[Part] = field(default_factory=list)
    rejects: list[Part] = field(default_factory=list)
    blocked: set[str] = field(default_factory=set)
    engines: Counter[str] = field(default_factory=Counter)
    sums: dict[str, _Sum] = field(default_factory=dict)

    def add(self, total: _Sum, counts: Counts) -> None:
        self.tally.add(counts)
        self.parts += total.parts
        self.rejects += total.rejects
        self.blocked.update(total.blocked)
        self.engines.update(total.engines)

    def save_sums(self, storage: Storage) -> None:
        if self.engines.total() > _SHORTEST_STRETCH:
            write(storage, SUMS, seal(_Sums(self.sums), indented=False))
        else:
            storage.delete([SUMS])


def gather(storage: Storage, ids: list[str], inventory: Inventory, vocabulary_size: int) -> Gathered:
    """Units that turn out not to be whole are marked, so that planning again remakes them."""
    saved = decode_or_none(storage.read(SUMS), _Sums) or _Sums({})
    stretches = {digest([(id, inventory.stamp_of(id)) for id in own]): own for own in _stretches(ids)}
    known = {key: total for key, total in saved.by_stretch.items() if _is_whole(total, stretches.get(key), inventory)}
    receipts = read_receipts(storage, [id for key, own in stretches.items() if key not in known for id in own])
    gathered = Gathered(Tally(vocabulary_size))
    broken = []
    with Progress("adding up", len(ids)) as progress:
        for key, own in stretches.items():
            if key not in known:
                stretch = Gathered(Tally(vocabulary_size))
                for id, receipt in islice(receipts, len(own)):
                    counts = receipt and decode_or_none(bytes(receipt.counts), Counts)
                    if receipt and counts and inventory.has_whole(id, receipt.files()):
                        rejects = [receipt.rejects] if receipt.rejects else []
                        one = _Sum(receipt.counts, receipt.parts, rejects, receipt.blocked, {receipt.engine: 1})
                        stretch.add(one, counts)
                    else:
                        broken.append(id)
                frozen = msgspec.Raw(msgspec.json.encode(stretch.tally.freeze()))
                known[key] = _Sum(frozen, stretch.parts, stretch.rejects, sorted(stretch.blocked), stretch.engines)
            gathered.sums[key] = known[key]
            gathered.add(known[key], msgspec.json.decode(known[key].counts, type=Counts))
            progress.advance(len(own))
    for id in broken:
        write(storage, damage_path(id), b"")
    if broken:
        names = some(map(receipt_path, broken), 3)
        raise DamagedWorkError(f"{storage.root} has damaged receipts or parts: {names}.", "Run again to remake them.")
    if not inventory.trusts(gathered.engines):
        raise OutdatedPlanError("Some parts were made by an engine that was then found to disagree.", "Run again.")
    return gathered


def _stretches(ids: list[str]) -> Iterator[list[str]]:
    """Each unit's own id says whether it ends one, so a new unit moves no other border."""
    usual = max(_SHORTEST_STRETCH, 1 << (len(ids) // _MOST_STRETCHES).bit_length())
    start = 0
    for end, id in enumerate(ids, 1):
        if end == len(ids) or int(digest(id), 16) % usual == 0 or end - start == 8 * usual:
            yield ids[start:end]
            start = end


def _is_whole(total: _Sum, ids: list[str] | None, inventory: Inventory) -> bool:
    files: dict[str | None, list[Part]] = {}
    for file in (*total.parts, *total.rejects):
        files.setdefault(owner_of(file.path), []).append(file)
    return ids is not None and all(inventory.has_whole(id, files.get(id, [])) for id in ids)
