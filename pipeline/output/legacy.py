"""All that is known about the stored formats of earlier releases.

What a release has stored must open in every later one. The rest of the package knows only today's format, and calls
these functions to bring an old file to that form as it is read.

Format 1 is that of the first two releases, of which only the second sealed its JSON files (see `storage/sealed.py`).
Format 2 added the revisions of encoders and the scales of units. Format 3 added the ledger of takedowns, and
snapshots in derived folders. There are four sections:

1. Outputs of earlier releases. The first one's JSON files have no seal.
2. Packs, exports and selections of formats 1 and 2, which have no `snapshots/`.
3. The records of takedowns in formats 1 and 2.
4. The settings of a vocabulary that formats 1 and 2 trained.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from pipeline.config import MARKER
from pipeline.errors import DamagedError
from pipeline.output.recipe import Recipe, Setting
from pipeline.storage.sealed import decode, decode_or_none
from pipeline.storage.storage import PRIVATE, Storage

Json = dict[str, Any]
_MANIFEST = "manifest.json"


# Outputs of the first release. `manifest`, `state` and `receipt` are the `upgrade` functions of `sealed.decode`. Since
# there is no seal, damage shows only where two files disagree. They raise ValueError then.


def manifest(storage: Storage, stored: Json) -> Json:
    """Add the fields that came later. The encoder gets revision 0, so that a refresh makes every unit again."""
    copy = _read_json(storage, _MANIFEST)
    is_same_snapshot = all(copy.get(key) == stored.get(key) for key in ("snapshot", "created"))
    if is_same_snapshot and copy != stored:
        raise ValueError(f"differs from its copy, {_MANIFEST}")
    recipe = stored["recipe"]
    name = "text" if recipe["corpus.pair_field"] is None else "pair"
    return {"writer": "", "encoder": {"name": name, "layout": recipe["framing"], "revision": 0}} | stored


def state(storage: Storage, stored: Json) -> Json:
    """Check state.json against the manifest of the snapshot that it names. `gc` deletes on the word of this file."""
    numbers = stored["snapshots"]
    if numbers != sorted(set(numbers)):
        raise ValueError("lists its snapshots out of order")
    folder = f"snapshots/{numbers[-1]:06}"
    current = _read_json(storage, f"{folder}/{_MANIFEST}")
    if not current:
        raise ValueError("names a snapshot that cannot be read")
    parts = [part["path"] for part in current["parts"]] or [f"{folder}/empty.arrow"]
    if [file["filename"] for file in stored["_data_files"]] != parts:
        raise ValueError("does not list its snapshot's parts")
    previous = numbers[-2] if len(numbers) > 1 else None
    if stored["_fingerprint"] != current["fingerprint"] or previous != current["previous"]:
        raise ValueError("disagrees with its snapshot's manifest")
    return stored


def receipt(stored: Json) -> Json:
    """Drop a receipt's counts. They cannot be checked, so no new snapshot may be built on them."""
    return stored | {"counts": None}


def is_whole_report(page: bytes) -> bool:
    """Return whether a page is a complete report.html of the first release, which had no checksum after its end."""
    return page.endswith(b"</html>") and b"data-sealed" not in page[:100]


def is_corrected(saved: Recipe, present: Recipe) -> bool:
    """Return whether two recipes differ only by a correction of ours, so that a refresh needs no `output.rebuild`.

    The first release added a BOS or an end of turn even to a text that had its own. In today's description of the
    framing, a `?` marks a token that is left out then.
    """
    without_bos_mark = present.framing.replace("? ", " ")  # `<s>(1)? A` was `<s>(1) A`
    old_framing = without_bos_mark.replace("??", "?")  # `A <|im_end|>(2)??` was `A <|im_end|>(2)?`
    return saved == Recipe(present.entries | {"framing": old_framing})


def placeholders_in_kept_fields(recipe: Recipe, software: dict[str, str]) -> list[str]:
    """Return the replacements, such as `email@example.com`, behind which an output has lost its kept fields' values.

    Format 2 masked a kept field as it did a text, without a hash, and the host of a URL too. An output that has been
    refreshed since names the revision of its masking, and has lost nothing.
    """
    if "masking" in software:
        return []
    replacements = [str(value) for key, value in recipe.entries.items() if key.startswith("corpus.mask_with.")]
    # The special tokens around a replacement were not written into kept fields.
    without_tokens = (re.sub(r"<\|\w+\|>", "", replacement) for replacement in replacements)
    return list(filter(None, without_tokens))


def _read_json(storage: Storage, path: str) -> Json:
    """Read a JSON object. One that is missing or damaged gives an empty dict."""
    try:
        return msgspec.json.decode(storage.read(path) or b"", type=Json)
    except (ValueError, RecursionError):
        return {}


# Derived folders of formats 1 and 2. In both, tokenmill.json is the current result's manifest. Format 2 also has
# `manifests/N.json` for each result, and lists the earlier ones that it keeps.

DERIVED_MANIFESTS = "manifests"
DERIVED_DAMAGE_MARK = f"{PRIVATE}/damaged"
_FIRST_WITH_SNAPSHOTS = 3


class DerivedResults(NamedTuple):
    """The results in a derived folder of format 1 or 2, as if they were numbered snapshots."""

    # Each result's manifest in today's form, encoded as JSON.
    manifests: dict[int, bytes]
    # The results that were committed and kept, with the current one last.
    kept: list[int]
    # Whether tokenmill.json could be read.
    has_marker: bool


def derived_results(storage: Storage) -> DerivedResults | None:
    """Read a derived folder of format 1 or 2. Returns None for any other folder."""
    marker = decode_or_none(storage.read(MARKER), dict)
    # The version is not compared with `<`, since in a damaged file it may be missing, or not a number.
    if marker and marker.get("format_version") not in range(_FIRST_WITH_SNAPSHOTS):
        return None
    current = _derived_manifest(marker)
    results = {}
    for data in storage.read_many(storage.files(DERIVED_MANIFESTS)):
        if manifest := _derived_manifest(decode_or_none(data, dict)):
            results[manifest["number"]] = manifest
    has_marker = current is not None
    if current is not None:
        results[current["number"]] = current
    elif results:
        current = _newest_with_all_files(storage, list(results.values()))
    else:
        return None

    kept = sorted(results.keys() & {current["number"], *current["earlier"]}) if current else []
    # A result of format 1 has the number 0, and snapshots count from 1.
    shift = 1 if 0 in results else 0
    manifests = {}
    for number, manifest in results.items():
        converted = manifest | {"format_version": _FIRST_WITH_SNAPSHOTS, "number": number + shift}
        del converted["earlier"]
        manifests[number + shift] = msgspec.json.encode(converted)
    return DerivedResults(manifests, [number + shift for number in kept], has_marker)


def _derived_manifest(stored: Json | None) -> Json | None:
    """Fill in the fields that a manifest of format 1 lacks. Returns None for what is not such a manifest.

    The first release recorded one source without its recipe, and the sizes of its files without their checksums.
    """
    if stored is None or not stored.keys() >= {"output", "snapshot", "snapshot_fingerprint"}:
        return None
    source = {
        "name": "output",
        "output": stored["output"],
        "snapshot": stored["snapshot"],
        "fingerprint": stored["snapshot_fingerprint"],
        "recipe": "",
    }
    checksums = dict.fromkeys(stored.get("files", ()), "")
    return {"sources": [source], "files": {}, "checksums": checksums, "number": 0, "earlier": []} | stored


def _newest_with_all_files(storage: Storage, manifests: list[Json]) -> Json | None:
    """Find the current result of a folder that has lost its tokenmill.json."""
    sizes = {path: entry.size for path, entry in storage.files().items()}
    complete = [manifest for manifest in manifests if manifest["files"].items() <= sizes.items()]
    return max(complete, key=lambda manifest: manifest["number"], default=None)


def derived_leftovers(storage: Storage) -> list[str]:
    """Return the files of formats 1 and 2 that a converted folder has no use for."""
    paths = storage.files(DERIVED_MANIFESTS)
    manifests = [path for path in paths if re.fullmatch(rf"{DERIVED_MANIFESTS}/\d+\.json", path)]
    return [*manifests, DERIVED_DAMAGE_MARK]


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


# The settings of a trained vocabulary.


def training_settings(settings: dict[str, Setting], sample_mb: float | None) -> dict[str, Setting]:
    """Return the settings that formats 1 and 2 stored for the same command. `sample_mb` is None if it is not given.

    Those releases always trained with GPT-2's split, and so did not record it. Their default sample was 64 MB.
    """
    earlier = {name: value for name, value in settings.items() if name != "train.split"}
    return earlier | {"train.sample_mb": float(sample_mb or 64)}
