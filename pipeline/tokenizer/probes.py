"""The probes: short test texts that show how a tokenizer treats whitespace and each script.

The rules encode and decode them to see what a tokenizer loses, and a fast engine must get their ids right before it is
used. Their ids are also hashed into the recipe of an output, to notice a library that begins to encode differently.
So changing a probe makes every existing output ask for a rebuild.
"""

# The keys are the words by which a finding names the probe.
WHITESPACE_PROBES = {
    "spaces between words": "one two",
    "runs of spaces": "one  two     three",
    "indentation": "if x:\n    if y:\n        return",
    "tabs": "one\ttwo\t\tthree",
    "newlines": "one\ntwo\n\nthree",
    "CRLF": "one\r\ntwo",
    "a leading space": " one",
    "a trailing space": "one ",
}
SCRIPT_PROBES = {
    "English": "The fox isn't lazy, and we'll SEE it: 1234567 times (3.14%)!",
    "accented Latin": "déjà vu über Straße año",
    "Cyrillic": "Привет мир",
    "Greek": "Καλημέρα κόσμε",
    "Arabic": "مرحبا بالعالم",
    "Devanagari": "नमस्ते दुनिया",
    "Chinese": "你好世界",
    "Japanese": "こんにちは",
    "Korean": "안녕하세요",
    "emoji": "ok 🙂🚀",
}
ALL_PROBES = [*WHITESPACE_PROBES.values(), *SCRIPT_PROBES.values()]
