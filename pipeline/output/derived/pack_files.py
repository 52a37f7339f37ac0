"""The small files through which `datasets` opens a pack. All of them follow from the pack's manifest.

`load_from_disk` reads `dataset_dict.json` for the names of the splits, and then each split's `state.json` for its data
files. `load_dataset` reads the dataset card instead. These files exist at the top of the pack, for the current
snapshot, and in each snapshot's folder. The two sets differ only in the relative paths that lead to the data.
"""

from typing import Any

import msgspec

from pipeline.output.derived import card
from pipeline.output.derived.manifest import DerivedManifest
from pipeline.output.manifest import StoredFile
from pipeline.output.state import INFO, STATE, DatasetState
from pipeline.storage.sealed import checksum_of, to_json
from pipeline.version import FORMAT_VERSION

SPLITS = "dataset_dict.json"


def for_top(manifest: DerivedManifest[Any]) -> dict[str, bytes]:
    """Return the files with which `load_from_disk` opens the top of the pack, by path."""
    return _dataset_dict(manifest, from_snapshot_folder=False)


def for_snapshot_folder(manifest: DerivedManifest[Any]) -> dict[str, bytes]:
    """Return the files with which `datasets` opens `snapshots/N/`, by their paths from there."""
    files = _dataset_dict(manifest, from_snapshot_folder=True)
    files[card.CARD] = card.new_card(manifest, _card_data_files(manifest, "../../"))
    return files


def card_for_top(manifest: DerivedManifest[Any], present: bytes | None, root: str) -> bytes:
    """Return the pack's README.md for this snapshot, given the `present` one. `root` is for a warning."""
    data_files = _card_data_files(manifest, "")
    if present is None:
        return card.new_card(manifest, data_files)
    return card.updated_card(present, manifest, data_files, root)


def with_snapshot_files(manifest: DerivedManifest[Any], contents: dict[str, bytes]) -> DerivedManifest[Any]:
    """Return the manifest with the sizes and checksums of the files in its snapshot's folder."""
    described = {name: StoredFile(len(content), checksum_of([content])) for name, content in contents.items()}
    return msgspec.structs.replace(manifest, snapshot_files=described)


def data_files(manifest: DerivedManifest[Any]) -> dict[str, list[str]]:
    """Return the paths of each split's files of rows, in the order of the rows."""
    by_split: dict[str, list[str]] = {split: [] for split in _split_figures(manifest)}
    for path in manifest.shared_files:
        if path.endswith(".arrow"):
            by_split[path.partition("/")[0]].append(path)
    return by_split


def _dataset_dict(manifest: DerivedManifest[Any], *, from_snapshot_folder: bool) -> dict[str, bytes]:
    by_split = data_files(manifest)
    files = {SPLITS: to_json({"format_version": FORMAT_VERSION, "splits": list(by_split)})}
    for split, paths in by_split.items():
        if from_snapshot_folder:
            names = [f"../../../{path}" for path in paths]
        else:
            names = [path.removeprefix(f"{split}/") for path in paths]
        # A data file is named `SPLIT/data-HASH-NUMBER.arrow`, where the hash is that of all the split's rows.
        fingerprint = paths[0].split("-")[1]
        files[f"{split}/{STATE}"] = to_json(DatasetState.of(names, fingerprint))
        files[f"{split}/{INFO}"] = to_json({"format_version": FORMAT_VERSION})
    return files


def _card_data_files(manifest: DerivedManifest[Any], prefix: str) -> dict[str, list[str]]:
    """Return the data files for a card. A split without rows is left out, or `load_dataset` would fail on it."""
    figures = _split_figures(manifest)
    by_split = {}
    for split, paths in data_files(manifest).items():
        if figures[split]["rows"]:
            by_split[split] = [prefix + path for path in paths]
    return by_split


def _split_figures(manifest: DerivedManifest[Any]) -> dict[str, dict[str, Any]]:
    return dict(msgspec.to_builtins(manifest.figures)["splits"])
