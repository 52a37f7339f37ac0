"""The folders that tokenmill writes, and how their results are published.

There are two sorts of folder. An *output* holds a tokenized corpus. A *derived folder* holds a pack, an export or a
selection, which is made from outputs. Both keep their results as numbered snapshots, by one mechanism. Start with
`store.py`, which explains it.

An output is made in *units* of work. Each leaves its rows in files called *parts*, and then a *receipt*. `receipts.py`
explains their names.

- Shared by both: `store.py`, `state.py` (the file that commits), `marker.py` and `padding.py`.
- An output: `output.py` opens it, `snapshot.py` reads a snapshot, and `publish.py` adds one. `manifest.py`,
  `receipts.py`, `recipe.py` and `columns.py` describe what is stored.
- A derived folder: `derived/`.
- Takedowns: `ledger.py` records the removed documents, and `purged_in.py` looks for them in a derived folder.
- `legacy.py` reads what earlier releases wrote.
"""
