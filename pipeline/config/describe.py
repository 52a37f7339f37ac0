"""Put a key's declaration into words. `--help` and the manual both use these, so they cannot disagree."""

import json

from pipeline.config.catalog import Key


def description(key: Key) -> str:
    """Return the key's meaning, followed by the values that it may have."""
    declared = key.declared
    sentences = [declared.meaning]
    choices = [f"`{choice}`" for choice in declared.choices]
    # A meaning that explains each choice needs no list of them.
    if not all(choice in declared.meaning for choice in choices):
        sentences.append(f"The choices are {enumerate_words(choices)}.")
    if declared.limits:
        sentences.append(f"It must be {declared.limits}.")
    if declared.formats:
        formats = enumerate_words([f"`{name}`" for name in declared.formats])
        sentences.append(f"It applies only to {formats} files.")
    return " ".join(sentences)


def default_as_typed(key: Key) -> str:
    """Return the key's default as one would type it on the command line."""
    return key.default if isinstance(key.default, str) else json.dumps(key.default)


def enumerate_words(words: list[str]) -> str:
    """Join words as a sentence would: "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
