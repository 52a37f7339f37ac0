r"""Format numbers, users' text and tables, in the same way for terminals and for pages.

Text from a corpus or a tokenizer goes through `one_line` or `visible`. Both spell out control characters, such as
`\x1b`, so that the text can neither drive a terminal nor hide from the reader.
"""

import re

# How reports name the classes of whitespace tokens in stats.json.
WHITESPACE_CLASS_LABELS = {
    "spaces": "spaces",
    "tabs": "tabs",
    "newlines": "newlines",
    "crlf": "CRLF",
    "other_unicode": "other Unicode",
    "mixed": "mixed",
}
_WHITESPACE_SYMBOLS = {" ": "·", "\t": "→", "\n": "↵"}
# One whitespace character four times or more, or else any single character.
_RUN_OR_CHARACTER = re.compile(r"(\s)\1{3,}|.", re.DOTALL)


def table(rows: list[list[str]]) -> list[str]:
    """Return the lines of a table whose first column is aligned left, and whose others are aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *values in rows:
        cells = [value.rjust(width) for value, width in zip(values, widths[1:], strict=True)]
        lines.append("  ".join([label.ljust(widths[0]), *cells]).rstrip())
    return lines


def visible(token: str) -> str:
    """Show a token with symbols for all its whitespace, and with long runs counted: `↵·×8`."""
    shown = []
    for match in _RUN_OR_CHARACTER.finditer(token):
        run = match[0]
        shown.append(_symbol(run) if len(run) == 1 else f"{_symbol(run[0])}×{len(run)}")
    return "".join(shown)


def one_line(text: str) -> str:
    """Show prose or a file name on one line. Spaces stay as they are, and other whitespace gets symbols."""
    return "".join(character if character == " " else _symbol(character) for character in text)


def percent(share: float) -> str:
    """Show a fraction as a percentage. A small one is "<0.1%", so that "0.0%" always means none."""
    would_round_to_zero = 0 < share < 0.0005
    return "<0.1%" if would_round_to_zero else f"{share:.1%}"


def compact(count: float) -> str:
    """Show a count briefly: 9,999, 12.3k, 4.5M, 6.7B or 8.9T."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    if count >= 10_000:
        return f"{count / 1000:.1f}k"
    return f"{count:,.0f}"


def _symbol(character: str) -> str:
    if character in _WHITESPACE_SYMBOLS:
        return _WHITESPACE_SYMBOLS[character]
    if character.isprintable():
        return character
    return ascii(character).strip("'")
