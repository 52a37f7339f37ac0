"""The ids of an output's units, the names of their files, and their receipts.

A *unit* is one task of tokenizing: a few small shards of the corpus, or a piece of a large one. Its id says what
it was made from, so a run can tell from file names alone which work is done:

    parts/KEY-CONTENT.0123456789abcdef.arrow    rows; the middle is the start of the file's checksum
    parts/KEY-CONTENT.0123456789abcdef.rejects  the records that were rejected
    parts/KEY-CONTENT.json                      the receipt, which is written last

KEY hashes the recipe and the shards' names and sizes, which a listing of the corpus gives. CONTENT hashes the shards'
digests, for which they may have to be read. With the id in two halves, only the shards of units whose KEY is there
need that. A unit that was made with a blocklist has the list's digest as a third piece, `KEY-CONTENT-BLOCKLIST`.

A large compressed shard cannot be cut into pieces beforehand. It is stored in *segments* as it is read, each with a
receipt, so that a killed run loses little. The keys of a shard's segments are a common prefix and a counter.
"""

import re
from collections.abc import Iterable, Iterator

import msgspec

from pipeline.output import legacy
from pipeline.output.ledger import Entries
from pipeline.output.recipe import digest
from pipeline.read import streams
from pipeline.read.formats import reader_revision
from pipeline.read.segments import Segment
from pipeline.read.shard import Identity
from pipeline.read.units import Unit
from pipeline.storage.parts import Part
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import Storage
from pipeline.version import FORMAT_VERSION

PARTS = "parts"
# The folder in which selection caches what it has computed of each part, such as hashes to find duplicates by.
SIGNATURES = "signatures"
_HALF_ID_LENGTH = 20
_SEGMENT_PREFIX_LENGTH = 15
_MAX_ALIASES = 16
# A unit's id: KEY-CONTENT or KEY-CONTENT-BLOCKLIST.
_ID = "[0-9a-f]{20}-[0-9a-f]{20}(?:-[0-9a-f]{16})?"
# parts/ID.HASH.arrow, parts/ID.HASH.rejects, parts/ID.json or parts/ID.damaged.
_UNIT_FILE = re.compile(rf"{PARTS}/({_ID})\.([0-9a-f]{{16}}\.(arrow|rejects)|json|damaged)")
# signatures/PART.METHOD.HASH.arrow or its receipt, signatures/PART.METHOD.json. PART is a part's ID.HASH.
_SIGNATURE_FILE = re.compile(rf"{SIGNATURES}/({_ID}\.[0-9a-f]{{16}})\.\w+-[0-9a-f]{{8}}\.(json|[0-9a-f]{{16}}\.arrow)")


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
    # The name hashes and text checksums of the records that the encoder rejected. The reason of a reject may quote its
    # record, so a later takedown must be able to find this unit, although no part has the record.
    unusable: list[str] = []

    def files(self) -> list[Part]:
        return [*self.parts, self.rejects] if self.rejects else self.parts

    @property
    def has_counts(self) -> bool:
        return self.counts != msgspec.Raw(b"null")


def read_receipts(storage: Storage, ids: list[str]) -> Iterator[tuple[str, UnitReceipt | None]]:
    """Yield each id with its receipt, or with None if that is missing, damaged, or about another unit."""
    for id, data in zip(ids, storage.read_many(map(receipt_path, ids)), strict=True):
        receipt = decode_or_none(data, UnitReceipt, legacy.receipt)
        is_valid = receipt and receipt.unit == id and all(belongs_to(file) == id for file in receipt.files())
        yield id, receipt if is_valid else None


# Ids


def key_of(unit: Unit, recipe_id: str, encoder_revision: int, masking_revision: int) -> str:
    """Return the first half of a unit's id.

    A correction to the encoder, to masking or to a shard's reader raises its revision. That changes the key, so the
    unit is made again. Values at their defaults are left out of the hash, so that earlier releases' keys stay valid.
    """
    shards = []
    for shard in unit.shards:
        description = [shard.source, shard.size]
        if shard.rules:
            description.append(shard.rules)
        shards.append(description)
    hashed: list[object] = [recipe_id, unit.piece, unit.pieces, shards]
    revisions = [encoder_revision, *map(reader_revision, unit.shards)]
    if max(revisions) > 1:
        hashed.append(revisions)
    if masking_revision > 1:
        hashed.append({"masking": masking_revision})
    return digest(hashed)[:_HALF_ID_LENGTH]


def key_in(id: str) -> str:
    return id.partition("-")[0]


def unit_ids(key: str, digests: Iterable[str]) -> Iterator[str]:
    """Yield a unit's id, given its key and its shards' digests, and then some aliases of that id.

    An *alias* is another id for the same unit: it has the same key, and its second half is a hash of the id before. A
    unit is written under an alias if a `gc` may still be deleting the files that have its first id.
    """
    id = f"{key}-{digest(list(digests))[:_HALF_ID_LENGTH]}"
    for _ in range(_MAX_ALIASES):
        yield id
        id = f"{key}-{digest(id)[:_HALF_ID_LENGTH]}"


def with_blocklist(id: str, blocklist: str) -> str:
    """Add a blocklist's digest to an id. An empty digest stands for no blocklist."""
    return f"{id}-{blocklist}" if blocklist else id


def split_blocklist(id: str) -> tuple[str, str]:
    """Undo `with_blocklist`: return the plain id, and the blocklist's digest."""
    plain_length = 2 * _HALF_ID_LENGTH + 1
    return id[:plain_length], id[plain_length + 1 :]


def segment_prefix(key: str, segment_bytes: int) -> str:
    """Return the prefix of the keys of a unit's segments.

    It hashes all that decides where segments end. They end where the reader's blocks do, so if readers ever cut their
    blocks elsewhere, this hash must change too.
    """
    return prefix_in(digest([key, segment_bytes, streams.BLOCK_BYTES]))


def segment_key(prefix: str, number: int) -> str:
    return f"{prefix}{number:05x}"


def prefix_in(key: str) -> str:
    """Return the prefix that a segment's key or id shares with the other segments of its unit."""
    return key[:_SEGMENT_PREFIX_LENGTH]


# Paths


def owner_of(path: str) -> str | None:
    """Return the id of the unit that a file belongs to, or None if we did not write the file."""
    match = _UNIT_FILE.fullmatch(path)
    return match[1] if match else None


def belongs_to(part: Part) -> str | None:
    """Like `owner_of`, but also return None if the hash in the part's name is not that of its checksum."""
    short_checksum = part.checksum.partition(":")[2][:16]
    return owner_of(part.path) if f".{short_checksum}." in part.path else None


def receipt_path(id: str) -> str:
    return f"{PARTS}/{id}.json"


def damage_path(id: str) -> str:
    """Return the path of a unit's damage mark. While that file exists, the unit counts as missing."""
    return f"{PARTS}/{id}.damaged"


def signature_prefix(part: Part, method: str) -> str:
    """Return how the names of a part's files in signatures/ start. `method` names what was computed, and how."""
    name = part.path.removeprefix(f"{PARTS}/").removesuffix(".arrow")
    return f"{name}.{method}"


def signed_part(path: str) -> str | None:
    """Return the path of the part that a file in signatures/ is about, or None if we did not write the file."""
    match = _SIGNATURE_FILE.fullmatch(path)
    return f"{PARTS}/{match[1]}.arrow" if match else None
