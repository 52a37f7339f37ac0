"""The work behind the commands that look after a folder: `verify`, `gc` and `purge`.

- `verify.py` finds the files of a snapshot that are missing or damaged.
- `gc.py` finds the files that no kept snapshot needs.
- `purge.py` finds the snapshots, packs and exports that hold a document which is to be purged.
"""
