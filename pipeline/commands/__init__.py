"""The function behind each command. Each takes a `Config`, checks it, and returns a result.

These functions only connect the packages below them, and print nothing. The command line prints what they return, and
Python programs call them as `pipeline.run`, `pipeline.pack` and so on. `pipeline/config/commands.py` says which
function belongs to which command.

    tokenize.py     `run`, `tokenize`, `plan` and `validate`
    train.py        `train`
    derive.py       `select`, `pack` and `export`
    inspect.py      `show`, `stats` and `compare`
    history.py      `history` and `rollback`
    maintain.py     `gc`, `pin`, `unpin` and `verify`; `folders.py` opens the folders that they work on
    purge.py        `purge`
    load.py         `pipeline.load`, which is for Python only and takes a path
    results.py      the structs that most commands return

The longer work behind some of these commands is in subfolders:

    showing/        for `show`: finds documents and packed rows, and lays out their tokens
    comparing/      for `compare`: measures several tokenizers on one sample of a corpus
    maintenance/    for `verify`, `gc` and `purge`: finds what is damaged, and what is to be deleted
"""
