"""Rules that notice, from the names of the added tokens, that one seems to be missing.

Added tokens often come in pairs, like `<think>` and `</think>`, or in series, like `<|unused0|>`, `<|unused1|>` and so
on. A broken pair or a gap suggests that a token was lost when the list was edited. That is only a guess, so these rules
give warnings, and stay silent on patterns that real tokenizers have on purpose.
"""

import re
from collections import defaultdict
from itertools import pairwise

from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_names import closer_of, marker_pairs, opener_of
from pipeline.validation.rule import Occurrence, Problem, Subject, one_problem, rule

# Fewer tokens than this are not taken for a series.
_MIN_SERIES_LENGTH = 3
# A token with exactly one number in it, such as <|unused12|>.
_NUMBERED_TOKEN = re.compile(r"(?P<prefix>\D+)(?P<number>[0-9]{1,9})(?P<suffix>\D*)")


@rule("warning", "Add the missing marker, or correct its spelling.")
def unpaired_marker(subject: Subject) -> list[Problem]:
    """An opening marker has no closing one, such as `<|tel_start|>` without `<|tel_end|>`, or the reverse."""
    spec = subject.spec
    tokens = list(spec.declared)  # in the order in which the files list them
    pairs = marker_pairs(spec.declared)
    paired = {token for pair in pairs for token in pair}
    # A role's token needs no partner. Nor does </s>, which many tokenizers have as EOS without any <s>.
    exempt = paired | {role.token for role in spec.roles.values()} | {"</s>"}
    # Whether some pair is written like <a_start> and <a_end>, without a slash or bars.
    has_plain_suffix_pair = any("/" not in pair.closer and "|" not in pair.closer for pair in pairs)

    def expected_partner(index: int) -> str | None:
        """Return the token that should exist beside the one at this index, or None if that may well stand alone."""
        token = tokens[index]
        closer = closer_of(token)
        if closer is None:  # it opens nothing, but it may be a closing marker such as </a>
            return opener_of(token)
        if "/" in closer:
            # Any <a> could be closed by </a>. It counts as an opening marker only if it is listed among pairs.
            neighbours = [tokens[index - 1], *tokens[index + 1 : index + 2]]
            return closer if index > 0 and paired.issuperset(neighbours) else None
        # StarCoder's <issue_start> stands alone by design. It counts only if other tokens of its style are pairs.
        return closer if token.startswith("<|") or has_plain_suffix_pair else None

    details = []
    for index, token in enumerate(tokens):
        partner = None if token in exempt else expected_partner(index)
        if partner and partner not in spec.declared:
            details.append((token, f"{token!r} has no {partner!r}"))
    return one_problem(_occurrences(spec, details), "Some markers have no partner")


@rule("warning", "Add the missing tokens, if they were lost in an edit.")
def gap_in_numbered_series(subject: Subject) -> list[Problem]:
    """A series of tokens such as `<|unused0|>`, `<|unused1|>`, … skips a number."""
    spec = subject.spec
    # For each series, under a name like <|unusedN|>, its tokens by their number.
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for token in spec.declared:
        if match := _NUMBERED_TOKEN.fullmatch(token):
            series[f"{match['prefix']}N{match['suffix']}"][int(match["number"])] = token

    details = []
    for name, tokens in series.items():
        # Where each token is named after its id, the numbers that seem to be missing are the ids of other tokens.
        if all(spec.declared[token]["id"] == number for number, token in tokens.items()):
            continue
        first_token = min(tokens.values())
        details += [(first_token, f"{name} lacks {gap}") for gap in _gaps(set(tokens))]
    return one_problem(_occurrences(spec, details), "A series of numbered tokens has gaps")


@rule("warning", "Add the missing runs, if they were lost in an edit.")
def gap_in_whitespace_series(subject: Subject) -> list[Problem]:
    """The added tokens for runs of spaces, tabs or newlines skip a length."""
    spec = subject.spec
    # For each whitespace character, the tokens that are runs of it, by their length.
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for token in spec.declared:
        if len(set(token)) == 1 and token[0] in "▁ \t\n":
            series[token[0]][len(token)] = token

    details = []
    for character, tokens in series.items():
        first_token = min(tokens.values())
        details += [(first_token, f"there is no run of {gap} × {character!r}") for gap in _gaps(set(tokens))]
    return one_problem(_occurrences(spec, details), "The series of whitespace tokens has gaps")


def _gaps(numbers: set[int]) -> list[str]:
    """Return what is missing from a series that is mostly consecutive, such as ["3 to 4"] for 1, 2, 5, 6.

    If more than half of the steps skip a number, as in 2, 4, 8, 16, the series is meant to be so, and has no gaps.
    """
    if len(numbers) < _MIN_SERIES_LENGTH:
        return []
    gaps = []
    for low, high in pairwise(sorted(numbers)):
        if high == low + 2:
            gaps.append(str(low + 1))
        elif high > low + 2:
            gaps.append(f"{low + 1} to {high - 1}")
    step_count = len(numbers) - 1
    return [] if 2 * len(gaps) > step_count else gaps


def _occurrences(spec: Spec, details: list[tuple[str, str]]) -> list[Occurrence]:
    """Turn pairs of a token and a detail into occurrences, which point to the first declaration of each token."""
    first_declarations = {declaration.content: declaration for declaration in reversed(spec.declarations)}
    occurrences = []
    for token, detail in details:
        declaration = first_declarations[token]
        occurrences.append(Occurrence(declaration.kind, declaration.key, detail))
    return occurrences
