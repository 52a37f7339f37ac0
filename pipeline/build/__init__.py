"""The job that turns a corpus into an output, and keeps the output up to date.

The corpus is divided into *units* of work. A worker turns a unit into *parts*, which are Arrow files of token rows, and
then writes a *receipt* with the unit's counts. A *snapshot* is a published list of units. The *recipe* is every setting
that decides the rows. A unit is named after the recipe and its input, so a run tokenizes only what the output lacks.

A *shard* is a file of the corpus as it was listed, and its `source` is its name. A *share* is a process that tokenizes
only its portion of the units, as on one machine of a cluster, and leaves the publishing to another.

In the order of a run:

    plan.py             loads the tokenizer, lists the corpus, and builds the job
      tokenizer.py        loads and validates the tokenizer; checked.py caches that
      vocabulary.py       trains or extends a vocabulary once, by a method from learning.py
      changes.py          compares the corpus with the last snapshot's, and refuses large losses
    job.py              works out the recipe and the units, and runs the next two steps
    phase.py            hands the missing units to an executor
      inventory.py        finds the units that the output has; digests.py caches the hashes of the corpus files
      worker.py           tokenizes one unit; writer.py stores it
    commit.py           checks the totals, and publishes the snapshot; gather.py adds up the receipts
      evidence.py         collects what is needed to judge the new and changed files
      history.py          records the run in history.jsonl
    metrics.py          tells a monitoring system how the run has ended

`rollback.py` publishes an earlier snapshot again, without any of those steps.

A *takedown* keeps a document out of the output for good. The output's *ledger* lists takedowns by the document's
*name*: its id or, without one, its file or `FILE:ROW`. A name is *blocked* once `corpus.blocklist` has listed it, and
records with that name are dropped. If it is *purged* as well, so are copies of its text. Three files see to that:

    pending_ledger.py   joins the stored ledger with this run's blocklist, and stores the result
    takedowns.py        drops the matching records in a worker
    part_search.py      finds them in the parts that exist already
"""
