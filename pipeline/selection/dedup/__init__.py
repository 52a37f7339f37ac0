"""Find exact and near copies among the documents of all sources, without ever holding all documents in memory.

    duplicates.py   the steps in order: start here
    signers.py      computes the hashes and the sketches that an output keeps for them
    pairs.py        finds the documents that share a key, by way of buckets on disk
    survivors.py    decides which of the similar documents stay
    best.py         lets the best of each set of copies stay in place of the first, for `select.keep_best`

Documents are *numbered* from 0 through all sources of a mix. A *span* is a range of those numbers, and is the task of
most phases here. `Decisions` holds arrays with a value for each document of a span, among them its status and, if it
is a copy, its *match*: the number of the document that stays in its place, which is also called its survivor.
"""
