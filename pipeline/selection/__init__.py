"""Choose which documents of one or more outputs are trained on, and how often.

An output holds every document of its corpus once, already tokenized. The commands `select`, `pack` and `export` all
start with a selection among those rows. It stores a few numbers for each document and copies no token, so another
threshold or mix is cheap. Start with spec.py, which runs the steps in order:

    sources.py                  opens the snapshots, and divides their documents among tasks
    filters/, too_long.py       leave documents out for what they are; words/ reads the words that some need
    split.py                    draws a share for validation
    filtering.py, statuses.py   apply the filters and the split, and store each document's status
    dedup/, signatures.py       leave out copies, by hashes that an output keeps for its parts
    held_out.py                 keeps copies and earlier validation documents out of train, with holdout_ledger.py
    mixing.py                   decides which documents each stage takes, with quotas.py, strata.py and cuts.py
    select.py, figures.py       are the result: a `Selection`, and its counts

The rest is for the commands:

    job.py                      what their jobs share; losses.py refuses a result that is empty or has shrunk
    stage_snapshots.py          keeps a folder with stages on the snapshots that it was made from
    documents.py, seen.py       the chosen documents in memory, and the count of each token in them
    removed.py                  the job of `select`; examples.py and report.py make its report
"""
