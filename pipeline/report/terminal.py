"""Statistics as plain lines that fit one screen, with whitespace visible and control characters spelled out."""

import re
import textwrap

from pipeline.progress import size
from pipeline.stats.model import SpecialToken, Stats

_WIDTH = 100
_SPECIAL_ROWS = 4
_ATTENTION_ROWS = 3
_SIGNS = {" ": "·", "\t": "→", "\n": "↵"}
CLASS_NAMES = {
    "spaces": "spaces",
    "tabs": "tabs",
    "newlines": "newlines",
    "crlf": "CRLF",
    "other_unicode": "other Unicode",
    "mixed": "mixed",
}


def table(rows: list[list[str]]) -> list[str]:
    """The first column is set left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _line(label: str, text: str) -> str:
    line = f"{label:<12}{text}"
    return line if len(line) <= _WIDTH else line[: _WIDTH - 1] + "…"


def summary(stats: Stats) -> list[str]:
    records = stats.records
    lengths = stats.lengths
    vocabulary = stats.vocabulary
    rejected = f"{records.rejected:,} rejected" + (f", {records.blocked:,} of them blocked" if records.blocked else "")
    lines = [
        _line(
            "Documents",
            f"{stats.documents:,} of {records.read:,} records ({records.empty:,} empty, {rejected})",
        ),
        _line(
            "Tokens",
            f"{stats.tokens:,} from {size(stats.text_bytes)} of text, {stats.bytes_per_token:.2f} bytes a token",
        ),
    ]
    if not stats.documents:
        return lines
    unk = f"; unk {stats.unk.rate:.3%}" if stats.unk else ""
    lines += [
        _line(
            "Lengths",
            f"median {lengths.percentiles['p50']:,}, p99 {lengths.percentiles['p99']:,}, longest {lengths.max:,}",
        ),
        _line(
            "Vocabulary",
            f"{vocabulary.used:,} of {vocabulary.size:,} entries used ({percent(vocabulary.coverage)}){unk}",
        ),
    ]
    if change := stats.change:
        gaps = [f"{change[name].now - change[name].before:+,} in {name}" for name in ("documents", "tokens")]
        lines.append(_line("Change", ", ".join(gaps) + " since the previous snapshot"))
    if stats.masked:
        lines.append(_line("Masked", ", ".join(f"{count:,} {kind}" for kind, count in stats.masked.items())))
    if chat := stats.chat:
        turns = ", ".join(f"{role.turns:,} {name}" for name, role in chat.roles.items())
        lines.append(_line("Chat", f"{percent(chat.trained_share)} of tokens trained on; turns: {turns}"))
    lines += _whitespace(stats) + _special_tokens(stats.special_tokens)
    for item in stats.attention[:_ATTENTION_ROWS]:
        lines += textwrap.wrap(one_line(item.message), _WIDTH, initial_indent="! ", subsequent_indent="  ", max_lines=2)
    if len(stats.attention) > _ATTENTION_ROWS:
        lines.append(f"! and {len(stats.attention) - _ATTENTION_ROWS} more, in the report")
    return lines


def _whitespace(stats: Stats) -> list[str]:
    whitespace = stats.whitespace
    saved = stats.estimates.saved_by_added_whitespace
    classes = [f"{CLASS_NAMES[name]} {percent(row.share)}" for name, row in whitespace.by_class.items() if row.tokens]
    lines = [_line("Whitespace", ", ".join([f"{percent(whitespace.share)} of tokens", *classes]))]
    if top := whitespace.most_used(6):
        lines.append(_line("", "   ".join(f"{visible(row.text)} {compact(row.count)}" for row in top)))
    if saved:
        added = [row for row in whitespace.by_token if row.added]
        used = sum(row.count > 0 for row in added)
        lines.append(
            _line(
                "",
                f"{used} of {len(added)} added whitespace tokens used; "
                f"they {'cost' if saved.share < 0 else 'save'} this vocabulary an estimated {percent(abs(saved.share))}"
                f"{' more tokens' if saved.share < 0 else ''}",
            )
        )
    return lines


def _special_tokens(tokens: list[SpecialToken]) -> list[str]:
    def counts(token: SpecialToken) -> tuple[int, ...]:
        return token.inserted, token.from_text, token.literals

    active = sorted((token for token in tokens if any(counts(token))), key=lambda token: -sum(counts(token)))
    unused = sum(not token.used for token in tokens)
    more = f"; {len(active) - _SPECIAL_ROWS} more in the report" if len(active) > _SPECIAL_ROWS else ""
    rows = [
        [f"{visible(t.token)[:32]} {'/'.join(t.roles)}", *(f"{count:,}" for count in counts(t))]
        for t in active[:_SPECIAL_ROWS]
    ]
    shown = table([["", "inserted", "from text", "literals"], *rows]) if rows else []
    return [
        _line("Special", f"{len(tokens) - unused} of {len(tokens)} tokens used{more}"),
        *(_line("", row) for row in shown),
    ]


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
