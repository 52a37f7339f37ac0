"""Run the tasks of a job, on one machine or on a cluster, so that no finished work is ever lost.

A job, such as `pack`, is ordinary code that reads from top to bottom. Where it has work to spread, it calls

    results = work.map("packing", tasks, function, ResultType)

One such call is a *phase*. Each task writes files that never change, and then a *receipt*, which holds its result.
`map` looks for the receipts, and has the *executor* run the tasks that have none. An executor that leaves those tasks
to other processes, as Slurm's does, raises `Deferred`. Whoever continues the job then *replays* it: it runs the job
from the top, and every `map` whose receipts exist returns at once. Resuming after a crash is the same replay.

When all phases are complete, the job *commits*: it publishes its result. A *share* is a run of consecutive tasks that
one of several processes takes on. The *driver* is the process that runs the job's own code, and hands tasks to workers.

    work.py       `Work.map`, and the folder in which tasks keep their files and receipts
    phase.py      a phase as an executor sees it, and how one machine runs its tasks
    runner.py     takes the lock, runs a job, and commits it
    executors/    where tasks run: on this machine, in one share of many, on Slurm, or on Ray
    pool.py       the worker processes of one machine
    cpus.py       how many of those there should be
    exchange.py   phases that group rows into buckets on disk, for shuffles and joins
    scan.py       a job of one phase that only reads files, such as `verify`
"""
