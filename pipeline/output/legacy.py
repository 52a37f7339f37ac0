"""All that is known of the first release. Its files have no seal, and are brought to today's form as they are read.

Each function takes the JSON of such a file, and raises ValueError if that is damaged. Without a seal,
only other files can show that.
"""

from collections.abc import Collection
from typing import Any

import msgspec

from pipeline.errors import DamagedError
from pipeline.output.recipe import Recipe
from pipeline.storage.sealed import decode, decode_or_none
from pipeline.storage.storage import PRIVATE, Storage

Json = dict[str, Any]
_MANIFEST = "manifest.json"


def _json(storage: Storage, path: str) -> Json:
    """Empty if the file cannot be read."""
    try:
        return msgspec.json.decode(storage.read(path) or b"", type=Json)
    except (ValueError, RecursionError):
        return {}


def manifest(storage: Storage, stored: Json) -> Json:
    """Its encoder has revision 0, so a refresh makes every unit again."""
    copy = _json(storage, _MANIFEST)
    if copy != stored and all(copy.get(key) == stored.get(key) for key in ("snapshot", "created")):
        raise ValueError(f"differs from its copy, {_MANIFEST}")
    recipe = stored["recipe"]
    name = "text" if recipe["corpus.pair_field"] is None else "pair"
    return {"writer": "", "encoder": {"name": name, "layout": recipe["framing"], "revision": 0}} | stored


def state(storage: Storage, stored: Json) -> Json:
    """`gc` relies on the list of snapshots, so the state must say what the snapshot that it names says."""
    numbers = stored["snapshots"]
    if numbers != sorted(set(numbers)):
        raise ValueError("lists its snapshots out of order")
    folder = f"snapshots/{numbers[-1]:06}"
    current = _json(storage, f"{folder}/{_MANIFEST}")
    if not current:
        raise ValueError("names a snapshot that cannot be read")
    parts = [part["path"] for part in current["parts"]] or [f"{folder}/empty.arrow"]
    if [file["filename"] for file in stored["_data_files"]] != parts:
        raise ValueError("does not list its snapshot's parts")
    previous = numbers[-2] if len(numbers) > 1 else None
    if (stored["_fingerprint"], previous) != (current["fingerprint"], current["previous"]):
        raise ValueError("disagrees with its snapshot's manifest")
    return stored


def receipt(stored: Json) -> Json:
    """Nothing vouches for its counts, so no new snapshot may be built on it."""
    return stored | {"counts": None}


def derived_manifest(stored: Json) -> Json:
    """It has one source, without its recipe, and the sizes of its files without their checksums."""
    source = {
        "name": "output",
        "output": stored["output"],
        "snapshot": stored["snapshot"],
        "fingerprint": stored["snapshot_fingerprint"],
        "recipe": "",
    }
    return {"sources": [source], "checksums": dict.fromkeys(stored.get("files", ()), "")} | stored


def is_whole_report(page: bytes) -> bool:
    """It has no checksum after its end."""
    return page.endswith(b"</html>") and b"data-sealed" not in page[:100]


def is_corrected(saved: Recipe, present: Recipe) -> bool:
    """Whether the saved recipe is the present one, from before framing spared a text's own BOS or end of turn."""
    framing = present.framing.replace("? ", " ").replace("??", "?")
    return saved == Recipe(present.entries | {"framing": framing})


# Formats 1 and 2 kept takedowns in three places: the purged names in purged.json, the names that were only blocked in
# the units' receipts, and the checksums of both in this folder. The first run that finds them joins them in the ledger.
_BLOCKED_CHECKSUMS = f"{PRIVATE}/blocked"


class _PurgeRecord(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """purged.json in formats 1 and 2. `removed` has those of the `listed` name hashes that matched a record."""

    format_version: int = 1
    id_field: str = "id"
    recipes: list[str] = []
    listed: list[str] = []
    removed: list[str] = []
    held: dict[int, str] = {}
    unchecked: list[int] = []
    renamed: list[int] = []


class _ChecksumFile(msgspec.Struct, forbid_unknown_fields=True):
    """For each name hash, the checksums of the document's text and of its tokens, mixed, with their lengths."""

    rows: dict[str, dict[str, int]]


def ledger(data: bytes) -> Json:
    """Return the fields of today's ledger, given the content of purged.json in format 1 or 2."""
    record = decode(data, _PurgeRecord)
    entries: Json = {name: {"state": "purged"} for name in record.listed}
    for name in entries.keys() & record.removed:
        entries[name]["matched_as"] = "id"
    return {
        "id_field": record.id_field,
        "entries": entries,
        "affected_snapshots": record.held,
        "snapshots_with_copies": record.renamed,
        "unchecked_snapshots": record.unchecked,
        "searchable_recipes": record.recipes,
    }


def blocked_checksums(storage: Storage, names: Collection[str]) -> dict[str, Json]:
    """Return the fields of a ledger entry for each of these name hashes that format 2 has checksums of."""
    paths = list(storage.files(_BLOCKED_CHECKSUMS)) if names else []
    entries: dict[str, Json] = {}
    for path, data in zip(paths, storage.read_many(paths), strict=True):
        stored = decode_or_none(data, _ChecksumFile)
        if stored is None:
            raise DamagedError(
                f"{storage.root}/{path} is damaged. It has checksums by which copies of purged documents are known.",
                "Restore it from a backup. If you delete it, such copies may get into the output.",
            )
        for name, checksums in stored.rows.items():
            if name not in names:
                continue
            entry = entries.setdefault(name, {"matched_as": "id", "texts": {}, "tokens": {}})
            # Nothing says which checksum is of a text and which of tokens, so each is tried as both.
            entry["texts"] |= checksums
            entry["tokens"] |= checksums
            if path.startswith(f"{_BLOCKED_CHECKSUMS}/by-place/"):
                entry["matched_as"] = "row"
    return entries


def delete_blocked_checksums(storage: Storage) -> None:
    """Delete the checksum files of format 2, once the ledger has their content."""
    paths = storage.files(_BLOCKED_CHECKSUMS)
    if paths:
        storage.delete(paths)
        storage.remove_folder(_BLOCKED_CHECKSUMS)
