"""All that is known of the first release. Its files have no seal, and are brought to today's form as they are read.

Each function takes the JSON of such a file, and raises ValueError if that is damaged. Without a seal,
only other files can show that.
"""

from typing import Any

import msgspec

from pipeline.output.recipe import Recipe
from pipeline.storage.storage import Storage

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
