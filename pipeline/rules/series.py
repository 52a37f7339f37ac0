"""Rules on families of added tokens: pairs of markers, numbered series and runs of whitespace."""

import re
from collections import defaultdict
from itertools import pairwise

from pipeline.rules.rule import Problem, Subject, grouped, rule
from pipeline.tokenizer.token_text import closer_of, marker_pairs, opener_of

_LEAST_SERIES = 3


def _gaps(numbers: set[int]) -> list[str]:
    """What is missing from a series that is otherwise consecutive; 2, 4, 8, 16 has no gap."""
    spans = [(low + 1, high - 1) for low, high in pairwise(sorted(numbers)) if high > low + 1]
    if len(numbers) < _LEAST_SERIES or 2 * len(spans) > len(numbers) - 1:
        return []
    return [str(low) if low == high else f"{low} to {high}" for low, high in spans]


def _place(subject: Subject, token: str) -> tuple[str, str]:
    return next((item.kind, item.key) for item in subject.spec.declarations if item.content == token)


@rule("warning", "Add the missing marker, or correct its spelling.")
def unpaired_marker(subject: Subject) -> list[Problem]:
    """An opening marker has no closing one (`<|tel_start|>` without `<|tel_end|>`), or the reverse."""
    spec = subject.spec
    roles = {role.token for role in spec.roles.values()}
    tokens = [token for token in dict.fromkeys(item.content for item in spec.declarations) if token]
    pairs = marker_pairs(tokens)
    paired = {token for pair in pairs for token in pair}
    seen = []
    for place, token in enumerate(tokens):
        if token in roles or token in paired or token == "</s>":
            continue
        partner = opener_of(token)
        if closer := closer_of(token):
            # Any <x> could be closed by </x>, and StarCoder's <issue_start> stands alone by design.
            # So a name counts as an opener only where its style or its neighbours say so.
            if "/" in closer:
                likely = place > 0 and {tokens[place - 1], *tokens[place + 1 : place + 2]} <= paired
            else:
                likely = token.startswith("<|") or any("/" not in b and "|" not in b for _, b in pairs)
            partner = closer if likely else None
        if partner and partner not in tokens:
            seen.append((*_place(subject, token), f"{token!r} has no {partner!r}"))
    return grouped(seen, "markers without a partner")


@rule("warning", "Add the missing tokens, if they were lost in an edit.")
def gap_in_numbered_series(subject: Subject) -> list[Problem]:
    """A series such as `<|unused0|>`, `<|unused1|>`, … skips a number."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for token in subject.spec.declared:
        if match := re.fullmatch(r"(\D+)([0-9]{1,9})(\D*)", token):
            series[f"{match[1]}N{match[3]}"][int(match[2])] = token
    seen = [
        (*_place(subject, min(members.values())), f"{name} lacks {gap}")
        for name, members in series.items()
        # Where the numbers are the ids, other tokens hold those that seem to be missing.
        if any(subject.spec.declared[token]["id"] != number for number, token in members.items())
        for gap in _gaps(set(members))
    ]
    return grouped(seen, "gaps in numbered tokens")


@rule("warning", "Add the missing runs, if they were lost in an edit.")
def gap_in_whitespace_series(subject: Subject) -> list[Problem]:
    """The added runs of spaces, tabs or newlines skip a length."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for token in subject.spec.declared:
        if len(set(token)) == 1 and token[0] in "▁ \t\n":
            series[token[0]][len(token)] = token
    seen = [
        (*_place(subject, min(members.values())), f"no run of {gap} × {character!r}")
        for character, members in series.items()
        for gap in _gaps(set(members))
    ]
    return grouped(seen, "gaps in whitespace tokens")
