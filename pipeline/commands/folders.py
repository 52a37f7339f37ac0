"""Open the folders that `verify`, `gc`, `pin` and `unpin` work on.

These commands take an output, a pack, an export or a selection. One config file often serves all commands, so it may
name several folders, and some that are not made yet. The rules are:

- `output.dir` comes first, and may itself be any of those folders.
- Beside `output.dir`, a `pack.dir`, `export.dir` or `select.dir` that has no result yet is passed over.
- The key `snapshot` refers to the first folder.
"""

from typing import Any

from pipeline.config import MARKER, Config
from pipeline.errors import ConfigError
from pipeline.output.derived import DerivedFolder
from pipeline.output.output import Output

Folder = Output | DerivedFolder[Any]


def open_folders(config: Config, *, takes_snapshot: bool) -> list[Folder]:
    """Open the folders that the config names. `takes_snapshot` says whether the command has the key `snapshot`."""
    derived = {"pack.dir": config.pack.dir, "export.dir": config.export.dir, "select.dir": config.select.dir}
    root = config.output.dir
    folders: list[Folder] = []
    if root:
        folders.append(DerivedFolder.open(root, "output.dir") or Output(root))
    elif not any(derived.values()):
        raise ConfigError("No folder is given.", "Set output.dir, or pack.dir, export.dir or select.dir.")
    for key, location in derived.items():
        if not location:
            continue
        folder = DerivedFolder.open(location, key)
        if folder is not None and _has_result(folder):
            folders.append(folder)
        elif not root:
            # A path such as `packed/snapshots/3` gets an error of its own, which names the folder to give.
            Output(location, key).refuse_snapshot_folder(can_choose=takes_snapshot)
            raise ConfigError(f"There is no pack or export in {location}.", f"Check {key}.")
    return folders


def _has_result(folder: DerivedFolder[Any]) -> bool:
    """A folder whose first job was killed before its commit has none."""
    return folder.storage.read(MARKER) is not None or folder.head().current is not None
