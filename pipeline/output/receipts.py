"""The names of a unit's files in an output, and its receipt.

A unit's id is `KEY-CONTENT`. The key hashes the recipe and the names and sizes of the unit's
shards, so a listing is enough to find candidates. The content hashes the shards' digests. All of
a unit's files start with its id, and its receipt is written last. A unit that was made with a
blocklist has that list's digest as a third piece.
"""

import re
from collections.abc import Iterable, Iterator

import msgspec

from pipeline.corpus import streams
from pipeline.corpus.formats import reader_revision
from pipeline.corpus.reader import Segment
from pipeline.corpus.shard import Identity
from pipeline.corpus.units import Unit
from pipeline.output import legacy
from pipeline.output.ledger import Entries
from pipeline.output.recipe import digest
from pipeline.storage.parts import Part
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage
from pipeline.version import FORMAT_VERSION

PARTS = "parts"
_ID = "[0-9a-f]{20}-[0-9a-f]{20}(?:-[0-9a-f]{16})?"
_OURS = re.compile(rf"{PARTS}/({_ID})\.([0-9a-f]{{16}}\.(arrow|rejects)|json|damaged)")
SIGNATURES = "signatures"
_SIGNATURE = re.compile(rf"{SIGNATURES}/({_ID}\.[0-9a-f]{{16}})\.\w+-[0-9a-f]{{8}}\.(json|[0-9a-f]{{16}}\.arrow)")
_MOST_ALIASES = 16


class UnitReceipt(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The last file that is written for a unit, and the proof that the unit is complete.

    `counts` is left as JSON, since planning reads many receipts and needs none of it. It may be null. Empty fields are
    not stored, so that earlier releases can still read an output without takedowns.
    """

    # A default that comes from a function is stored, even with `omit_defaults`.
    format_version: int = msgspec.field(default_factory=lambda: FORMAT_VERSION)
    unit: str
    engine: str
    sources: dict[str, Identity]
    parts: list[Part]
    rejects: Part | None
    counts: msgspec.Raw
    segment: Segment | None = None
    # The name hashes of the records that were dropped because their name is listed.
    blocked: list[str] = []
    # The checksums of those records, and of the records that were dropped as copies, for the ledger.
    dropped_by_name: Entries = {}
    dropped_copies: Entries = {}
    # The name hashes and text checksums of the records that the encoder rejected.
    unusable: list[str] = []

    def files(self) -> list[Part]:
        return [*self.parts, self.rejects] if self.rejects else self.parts

    @property
    def has_counts(self) -> bool:
        return self.counts != msgspec.Raw(b"null")


def read_receipts(storage: Storage, ids: list[str]) -> Iterator[tuple[str, UnitReceipt | None]]:
    """Each id with its receipt, or None if that is missing or damaged."""
    for id, data in zip(ids, storage.read_many(map(receipt_path, ids)), strict=True):
        receipt = decode_or_none(data, UnitReceipt, legacy.receipt)
        is_own = receipt and receipt.unit == id and all(belongs_to(file) == id for file in receipt.files())
        yield id, receipt if is_own else None


def key_of(unit: Unit, recipe_id: str, encoder_revision: int) -> str:
    """A raised revision of the encoder or of a shard's reader gives another key, so the unit is made again."""
    shards = [(shard.source, shard.size, *filter(None, [shard.rules])) for shard in unit.shards]
    revisions = [encoder_revision, *map(reader_revision, unit.shards)]
    raised = [revisions] if max(revisions) > 1 else []
    return digest([recipe_id, unit.piece, unit.pieces, shards, *raised])[:20]


def key_in(id: str) -> str:
    return id.partition("-")[0]


def segment_stem(key: str, segment_bytes: int) -> str:
    """Segments end where blocks do. So if readers come to cut blocks elsewhere, this must change too."""
    return stem_in(digest([key, segment_bytes, streams.BLOCK_BYTES]))


def segment_key(stem: str, number: int) -> str:
    return f"{stem}{number:05x}"


def stem_in(key: str) -> str:
    """The start of a key or an id, which all the segments of a unit share."""
    return key[:15]


def unit_ids(key: str, digests: Iterable[str]) -> Iterator[str]:
    """A unit's id, and then its aliases. It takes an alias if a `gc` may still be deleting its files."""
    id = f"{key}-{digest(list(digests))[:20]}"
    for _ in range(_MOST_ALIASES):
        yield id
        id = f"{key}-{digest(id)[:20]}"


def with_blocklist(id: str, blocklist: str) -> str:
    return f"{id}-{blocklist}" if blocklist else id


def split_blocklist(id: str) -> tuple[str, str]:
    """The id that the unit would have without a blocklist, and the digest of the one that it was made with."""
    return id[:41], id[42:]


def owner_of(path: str) -> str | None:
    """The id of the unit that a file belongs to, or None if the file is not ours."""
    match = _OURS.fullmatch(path)
    return match[1] if match else None


def belongs_to(part: Part) -> str | None:
    """The part's unit, if its name and its checksum agree."""
    return owner_of(part.path) if f".{part.checksum.partition(':')[2][:16]}." in part.path else None


def receipt_path(id: str) -> str:
    return f"{PARTS}/{id}.json"


def damage_path(id: str) -> str:
    """While this file exists, the unit counts as missing."""
    return f"{PARTS}/{id}.damaged"


def signature_stem(part: Part, method: str) -> str:
    return f"{part.path.removeprefix(f'{PARTS}/').removesuffix('arrow')}{method}"


def signed_part(path: str) -> str | None:
    """The path of the part that a file in signatures/ is about, or None if the file is not ours."""
    match = _SIGNATURE.fullmatch(path)
    return f"{PARTS}/{match[1]}.arrow" if match else None
