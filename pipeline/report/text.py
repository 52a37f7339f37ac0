"""Make tokens and excerpts readable: whitespace visible, control characters spelled out."""

import re

_SIGNS = {" ": "·", "\t": "→", "\n": "↵"}
CLASS_NAMES = {
    "spaces": "spaces",
    "tabs": "tabs",
    "newlines": "newlines",
    "crlf": "CRLF",
    "other_unicode": "other Unicode",
    "mixed": "mixed",
}


def _sign(character: str) -> str:
    return _SIGNS.get(character) or (character if character.isprintable() else ascii(character)[1:-1])


def visible(token: str) -> str:
    """A token with its whitespace shown, and long runs counted: `↵·×8`."""
    runs = (match[0] for match in re.finditer(r"(\s)\1{3,}|.", token, re.DOTALL))
    return "".join(_sign(run[0]) + (f"×{len(run)}" if len(run) > 1 else "") for run in runs)


def one_line(text: str) -> str:
    """Prose or a file name, with only its spaces left as they are."""
    return "".join(character if character == " " else _sign(character) for character in text)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def compact(count: float) -> str:
    for limit, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k")):
        if count >= limit:
            return f"{count / (1e3 if unit == 'k' else limit):.1f}{unit}"
    return f"{count:,.0f}"
