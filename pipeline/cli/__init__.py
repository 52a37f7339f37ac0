"""The command line: from the words that a user types to a printed result and an exit code.

    app.py           runs a command line from start to end, and turns errors and signals into exit codes
    arguments.py     sorts the words into a command, Hydra's flags, and `key=value` pairs
    overrides.py     rewrites each `key=value` in Hydra's grammar, by the key's type
    config_files.py  finds and checks a user's YAML file
    compose.py       runs Hydra, which merges defaults, files and overrides into a `Config`
    keys.py          says when a key is unknown or has no effect
    forked.py        calls a function in a forked process, which is where Hydra runs
    help.py          the text of `--help`
    text.py          turns a command's result into text or JSON, and an exit code
    text_derived.py  the text for `select`, `pack` and `export`
    text_trainers.py the settings for trainers that `pack` prints
    text_history.py  the text for `history` and `rollback`

No other package imports Hydra. The rest of tokenmill sees only the `Config`.
"""
