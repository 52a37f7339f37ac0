"""The folders that tokenmill writes, and how their results are published.

There are two sorts of folder. An *output* holds a tokenized corpus. A *derived folder* holds a pack, an export or a
selection, which is made from outputs. Both keep their results as numbered snapshots, by one mechanism. Start with
`store.py`, which explains it.

A *pack* has documents laid end to end in rows for a trainer. An *export* has whole documents in a trainer's own files.
A *selection* says which documents the filters and the split would keep, without their tokens.

Four commands look after these folders. `gc` deletes old snapshots, and `pin` keeps one from that. `verify` checks the
files. `purge` removes listed documents from an output, and deletes every snapshot that held them.

An output is made in *units* of work. Each leaves its rows in files called *parts*, and then a *receipt*. `receipts.py`
explains their names.

- Shared by both: `store.py`, `state.py` (the file that commits), `marker.py` and `padding.py`.
- An output: `output.py` opens it, `snapshot.py` reads a snapshot, and `publish.py` adds one. `manifest.py`,
  `receipts.py`, `recipe.py` and `columns.py` describe what is stored.
- A derived folder: `derived/`.
- Takedowns: `ledger.py` records the removed documents, and `purged_in.py` looks for them in a derived folder.
- `legacy.py` reads what earlier releases wrote.
"""
