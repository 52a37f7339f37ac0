"""Replace several files on a disk in one atomic step.

A rename replaces one file, but a trainer opens several by their fixed names, such as `corpus.bin` and `corpus.idx`.
It must never get one of the old result and one of the new. So for a moment, every name goes through one symbolic link:

1. Copy the old files to `old/` and the new ones to `new/`, inside `.tokenmill/switch`. The copies are hard links.
2. Point the symbolic link `current` at `old/`.
3. Replace each file by a symbolic link to `current/NAME`. Readers still get the old content.
4. Point `current` at `new/`. This one rename switches every file.
5. Turn the links back into plain files, and delete `.tokenmill/switch`.

A crash before step 4 leaves the old files readable, and a later crash the new ones. The next switch begins with
step 5, which finishes an interrupted one on the side where it stood.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pipeline.storage.disk_support import NO_LINKS, make_folder, sync
from pipeline.storage.storage import PRIVATE, Storage, write

_SWITCH = f"{PRIVATE}/switch"
# The paths that may be symbolic links at the moment, separated by null bytes.
_SWITCHED_PATHS = f"{_SWITCH}/paths"


def switch_files(storage: Storage, folder: Path, sources: dict[str, str], obsolete: Collection[str]) -> bool:
    """Do `Storage.replace_together` for a storage whose files lie in `folder`."""
    _restore_plain_files(storage, folder)
    if not sources and not obsolete:
        return True
    switch = folder / _SWITCH
    # Step 2 comes first, so that nothing is copied on a disk that has no symbolic links.
    try:
        _set_link(folder, switch / "current", switch / "old")
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        _restore_plain_files(storage, folder)
        return False

    paths = [*sources, *obsolete]
    for path, source in sources.items():
        storage.copy(source, f"{_SWITCH}/new/{path}")
    for path in paths:
        with suppress(FileNotFoundError):
            storage.copy(path, f"{_SWITCH}/old/{path}")
    write(storage, _SWITCHED_PATHS, "\0".join(paths).encode())

    for path in paths:
        _set_link(folder, folder / path, switch / "current" / path)
    _set_link(folder, switch / "current", switch / "new")
    _restore_plain_files(storage, folder)
    return True


def _set_link(folder: Path, link: Path, target: Path) -> None:
    """Atomically make `link` a symbolic link. It is relative, so that the folder can be moved."""
    make_folder(folder / _SWITCH)
    make_folder(link.parent)
    new_link = folder / _SWITCH / "link"
    new_link.unlink(missing_ok=True)
    new_link.symlink_to(os.path.relpath(target, link.parent))
    os.replace(new_link, link)
    sync(link.parent)


def _restore_plain_files(storage: Storage, folder: Path) -> None:
    listed = storage.read(_SWITCHED_PATHS)
    for path in listed.decode().split("\0") if listed else []:
        link = folder / path
        if not link.is_symlink():
            continue
        if link.exists():
            storage.copy(path, path)  # This reads through the link, and puts a plain file in its place.
        else:
            link.unlink()  # The file does not exist on this side of the switch.
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / _SWITCH)
