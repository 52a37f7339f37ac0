"""The summary of a snapshot that `tokenmill run` and `tokenmill stats` print.

Each topic has a label and a line or a few, and the findings come last, each after a `!`, with new ones before
those that the previous snapshot had too:

    Documents   9,990 of 10,000 records (4 empty, 6 rejected)
    Tokens      2,100,000 from 9.0 MB of text, 4.29 bytes a token
    ...
    ! 6 of 10,000 records could not be read.

It must fit one screen, so long lines are cut and lists are limited. report.html has the rest.
"""

import textwrap

from pipeline.errors import plural
from pipeline.progress import size
from pipeline.report.formatting import WHITESPACE_CLASS_LABELS, compact, one_line, percent, table, visible
from pipeline.stats.model import SpecialToken, Stats

# These limits keep the summary within a screen of 100 columns and 24 lines.
_WIDTH = 100
_LABEL_WIDTH = 12
_MAX_WHITESPACE_TOKENS = 6
_MAX_SPECIAL_TOKENS = 4
_MAX_TOKEN_CHARACTERS = 32
_MAX_FINDINGS = 3
_MAX_LINES_OF_A_FINDING = 2
# What a refresh has newly found is worth more than a short summary, so it may go beyond that screen.
_MAX_NEW_FINDINGS = 10
_MAX_LINES_OF_A_NEW_FINDING = 5


def summary(stats: Stats) -> list[str]:
    """Return the lines of the summary."""
    if not stats.documents:
        return [*_totals(stats), *_findings(stats)]
    return [
        *_totals(stats),
        *_lengths_and_vocabulary(stats),
        *_optional_topics(stats),
        *_whitespace(stats),
        *_special_tokens(stats.special_tokens),
        *_findings(stats),
    ]


def _line(label: str, text: str) -> str:
    line = label.ljust(_LABEL_WIDTH) + text
    return line if len(line) <= _WIDTH else line[: _WIDTH - 1] + "…"


def _totals(stats: Stats) -> list[str]:
    records = stats.records
    unused = f"{records.empty:,} empty, {records.rejected:,} rejected"
    if records.blocked:
        unused += f", {records.blocked:,} of them blocked"
    text_size = size(stats.text_bytes)
    return [
        _line("Documents", f"{stats.documents:,} of {records.read:,} records ({unused})"),
        _line("Tokens", f"{stats.tokens:,} from {text_size} of text, {stats.bytes_per_token:.2f} bytes a token"),
    ]


def _lengths_and_vocabulary(stats: Stats) -> list[str]:
    percentiles = stats.lengths.percentiles
    lengths = f"median {percentiles['p50']:,}, p99 {percentiles['p99']:,}, longest {stats.lengths.max:,}"
    vocabulary = stats.vocabulary
    usage = f"{vocabulary.used:,} of {vocabulary.size:,} entries used ({percent(vocabulary.coverage)})"
    if undertrained := vocabulary.undertrained:
        usage += f", {undertrained.rare:,} of them very rarely"
    if stats.unk:
        usage += f"; unk {stats.unk.rate:.3%}"
    return [_line("Lengths", lengths), _line("Vocabulary", usage)]


def _optional_topics(stats: Stats) -> list[str]:
    """Return the lines that only some snapshots have: on the change, the delivery, cleaning and conversations."""
    lines = []
    if change := stats.change:
        documents = change["documents"].now - change["documents"].before
        tokens = change["tokens"].now - change["tokens"].before
        lines.append(_line("Change", f"{documents:+,} in documents, {tokens:+,} in tokens since the previous snapshot"))
    if change and (delivery := stats.delivery) and delivery.tokens:
        rates = f"{delivery.bytes_per_token:.2f} bytes a token, {percent(delivery.whitespace_share)} whitespace"
        amount = f"{plural(delivery.files, 'file')}, {plural(delivery.documents, 'document')}"
        lines.append(_line("Delivery", f"{amount}, {rates}"))
    if dropped := stats.dropped_lines:
        amount = f"{plural(dropped['lines'], 'line')} with {size(dropped['bytes'])} of text"
        lines.append(_line("Dropped", f"{amount}; documents left empty: {dropped['emptied']:,}"))
    if stats.masked:
        lines.append(_line("Masked", ", ".join(f"{count:,} {kind}" for kind, count in stats.masked.items())))
    if chat := stats.chat:
        turns = ", ".join(f"{role.turns:,} {name}" for name, role in chat.roles.items())
        lines.append(_line("Chat", f"{percent(chat.trained_share)} of tokens trained on; turns: {turns}"))
        if chat.added_tokens:
            reason = "answers that need their own rows; chat.turns=one gives one row"
            lines.append(_line("Added", f"{chat.added_tokens:,} tokens for {reason}"))
    return lines


def _whitespace(stats: Stats) -> list[str]:
    whitespace = stats.whitespace
    shares = [f"{percent(whitespace.share)} of tokens"]
    for name, of_class in whitespace.by_class.items():
        if of_class.tokens:
            shares.append(f"{WHITESPACE_CLASS_LABELS[name]} {percent(of_class.share)}")
    lines = [_line("Whitespace", ", ".join(shares))]

    if most_used := whitespace.most_used(_MAX_WHITESPACE_TOKENS):
        lines.append(_line("", "   ".join(f"{visible(token.text)} {compact(token.count)}" for token in most_used)))

    if saved := stats.estimates.saved_by_added_whitespace:
        added = [token for token in whitespace.by_token if token.added]
        used = sum(token.count > 0 for token in added)
        if saved.share < 0:  # an added token can take the space that the next word's token would have had
            effect = f"cost this vocabulary an estimated {percent(-saved.share)} more tokens"
        else:
            effect = f"save this vocabulary an estimated {percent(saved.share)}"
        lines.append(_line("", f"{used} of {len(added)} added whitespace tokens used; they {effect}"))
    return lines


def _special_tokens(tokens: list[SpecialToken]) -> list[str]:
    """Return how many special tokens are used, and a table of those that are seen most, as tokens or as strings."""

    def sightings(token: SpecialToken) -> int:
        return token.inserted + token.from_text + token.literals

    seen = sorted(filter(sightings, tokens), key=sightings, reverse=True)
    heading = f"{sum(token.used for token in tokens)} of {len(tokens)} tokens used"
    if len(seen) > _MAX_SPECIAL_TOKENS:
        heading += f"; {len(seen) - _MAX_SPECIAL_TOKENS} more in the report"
    lines = [_line("Special", heading)]
    if seen:
        rows = [["", "inserted", "from text", "literals"]]
        for token in seen[:_MAX_SPECIAL_TOKENS]:
            label = f"{visible(token.token)[:_MAX_TOKEN_CHARACTERS]} {'/'.join(token.roles)}"
            rows.append([label, f"{token.inserted:,}", f"{token.from_text:,}", f"{token.literals:,}"])
        lines += [_line("", line) for line in table(rows)]
    return lines


def _findings(stats: Stats) -> list[str]:
    findings = stats.attention
    # New findings are set apart only after a refresh. In a first snapshot all are new, and the statistics of an earlier
    # release do not say which are.
    marks_new = stats.change is not None and stats.delivery is not None
    new_count = sum(finding.new for finding in findings) if marks_new else 0
    shown = findings[: max(_MAX_FINDINGS, min(new_count, _MAX_NEW_FINDINGS))]
    lines = []
    for finding in shown:
        lines += textwrap.wrap(
            one_line(finding.message),
            _WIDTH,
            initial_indent="! As before: " if marks_new and not finding.new else "! ",
            subsequent_indent="  ",
            max_lines=_MAX_LINES_OF_A_NEW_FINDING if marks_new and finding.new else _MAX_LINES_OF_A_FINDING,
            break_on_hyphens=False,
        )
    if len(findings) > len(shown):
        lines.append(f"! and {len(findings) - len(shown)} more, in the report")
    return lines
