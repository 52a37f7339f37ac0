"""A *derived folder*: a pack, an export or a selection, which is made from the snapshots of outputs.

It keeps its results as numbered snapshots, as `output/store.py` explains. This is a pack:

    tokenmill.json               a copy of the current snapshot's manifest
    train/data-HASH-00000.arrow  shared files, which are named after their content
    train/state.json, ...        files of fixed name, by which a trainer opens the current snapshot
    README.md                    the dataset card
    snapshots/history.json       the state file
    snapshots/000001/            a snapshot's manifest, and the files by which a trainer opens that snapshot
    .tokenmill/work/             the files of a job that has not committed yet

The data of an export or a selection has fixed names, such as `corpus.bin`, so snapshots cannot share it. To keep an
earlier result would double the space. Such a folder therefore keeps only its current snapshot, whose files lie at the
top, and the pinned ones, whose files `pin` copies into their folders.

- `manifest.py` defines a snapshot's manifest, and `folder.py` reads the folder.
- `publish.py` adds a snapshot, and `garbage.py` finds what to delete.
- `pack_files.py` and `card.py` write the small files that `datasets` reads.
- `origins.py` leads from a derived folder to its outputs, and back.
"""

from pipeline.output.derived.folder import WORK, WORK_ORIGINS, DerivedFolder
from pipeline.output.derived.manifest import DerivedManifest, Files, Origin
from pipeline.output.derived.origins import find_outputs, register, registered

__all__ = [
    "WORK",
    "WORK_ORIGINS",
    "DerivedFolder",
    "DerivedManifest",
    "Files",
    "Origin",
    "find_outputs",
    "register",
    "registered",
]
