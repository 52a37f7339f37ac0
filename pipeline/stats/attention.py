"""Pick out the few things in the statistics that a person should act on, and say each in plain words with advice.

These *findings* open the report, and the first few are printed after a run. Unlike a gate, a finding stops nothing.
Each check is a function that yields its findings. To add one, write it and list it in `attention`.
"""

from collections.abc import Iterator

from pipeline.errors import plural, some
from pipeline.stats.model import Attention, SpecialToken, Stats
from pipeline.stats.sources import rates

# It is a finding if more than this share of all tokens is unk.
_MAX_UNK_RATE = 0.001
# It is a finding if more than this share is in runs of whitespace that take several tokens each.
_MAX_SPLIT_RUN_SHARE = 0.05
# A change since the previous snapshot is a finding if it is larger than this fraction, in one of these figures.
_MAX_CHANGE = 0.2
_WATCHED_FIGURES = ("tokens", "bytes_per_token", "whitespace_share")
# How many special tokens a finding names.
_MAX_NAMED_TOKENS = 3


def attention(stats: Stats, missing_id_field: str | None) -> list[Attention]:
    """Return the findings, the gravest first. `missing_id_field` is `corpus.id_field`, if no record has that field."""
    return [
        *_rejects(stats),
        *_unk(stats),
        *_round_trip_losses(stats),
        *_missing_fields(stats, missing_id_field),
        *_literals(stats),
        *_unbalanced_markers(stats),
        *_doubled_framing(stats),
        *_split_whitespace(stats),
        *_outliers(stats),
        *_large_changes(stats),
    ]


def _rejects(stats: Stats) -> Iterator[Attention]:
    records = stats.records
    if bad_records := records.rejected - records.blocked:
        yield Attention(
            "rejects",
            f"{bad_records:,} of {plural(records.read, 'record')} could not be read.",
            "rejects.jsonl has the file, line and reason of each.",
        )


def _unk(stats: Stats) -> Iterator[Attention]:
    if stats.unk and stats.unk.rate > _MAX_UNK_RATE:
        yield Attention(
            "unk",
            f"{stats.unk.rate:.2%} of the tokens are unk, which stands for text that the tokenizer cannot spell.",
            "Use a tokenizer that covers these scripts and symbols, or leave those sources out.",
        )


def _round_trip_losses(stats: Stats) -> Iterator[Attention]:
    estimates = stats.estimates
    losses = {"lose or change characters": estimates.other_loss}
    # In a conversation, SentencePiece puts a space after each of the template's markers. Nothing is lost by that.
    if not stats.chat:
        losses["lose whitespace"] = estimates.whitespace_loss
    for what_happens, loss in losses.items():
        if loss.sampled:
            yield Attention(
                "round-trip",
                f"About {loss.share:.0%} of the documents {what_happens} when encoded "
                f"({loss.sampled:,} of {estimates.sampled_documents:,} sampled).",
                "The model never sees what is lost. `tokenmill validate` names the cause.",
            )


def _missing_fields(stats: Stats, missing_id_field: str | None) -> Iterator[Attention]:
    if missing := [field for field, documents in stats.kept_fields.items() if not documents]:
        yield Attention(
            "fields", f"No record has the field {some(missing)}.", "Check the spelling in corpus.keep_fields."
        )
    if missing_id_field is not None:
        yield Attention(
            "fields", f"No record has the field {missing_id_field}.", "Check the spelling in corpus.id_field."
        )


def _literals(stats: Stats) -> Iterator[Attention]:
    """Report any literal that stayed text.

    If literals are meant to become tokens, report only those of reserved tokens: spare slots such as `<|unused7|>`.
    """
    found = [token for token in stats.special_tokens if token.literals]
    found.sort(key=lambda token: -token.literals)
    reserved = [token for token in found if token.reserved]
    if stats.special_tokens_mode == "text" and found:
        if stats.chat:
            advice = "They stayed ordinary text, so the model cannot mistake them for the start or end of a turn."
        else:
            advice = "They stayed ordinary text. If this is rendered chat data, set encode.special_tokens=match."
        yield Attention("special-tokens", f"The text holds the strings of special tokens: {_named(found)}.", advice)
    elif reserved:
        yield Attention(
            "reserved-tokens",
            f"Reserved tokens turn up in the data: {_named(reserved)}.",
            "The model will be trained on them. Remove them from the corpus, unless you have given them a meaning.",
        )


def _named(tokens: list[SpecialToken]) -> str:
    return some((f"{token.token} in {plural(token.documents, 'document')}" for token in tokens), _MAX_NAMED_TOKENS)


def _unbalanced_markers(stats: Stats) -> Iterator[Attention]:
    pairs = []
    for pair in stats.markers:
        if pair.unbalanced_documents:
            pairs.append(f"{pair.open}…{pair.close} in {plural(pair.unbalanced_documents, 'document')}")
    if pairs:
        yield Attention(
            "markers",
            f"Markers are opened and not closed, or closed and not opened: {some(pairs, _MAX_NAMED_TOKENS)}.",
            "Look for turns that were cut short or rendered wrongly.",
        )


def _doubled_framing(stats: Stats) -> Iterator[Attention]:
    for role, edge, documents in (("bos", "start", stats.doubled.bos), ("eos", "end", stats.doubled.eos)):
        if documents:
            yield Attention(
                "framing",
                f"{role.upper()} is doubled at the {edge} of {plural(documents, 'document')}, "
                "because the text already has one.",
                f"Leave encode.{role} at auto or, if every document has it, set it to false.",
            )


def _split_whitespace(stats: Stats) -> Iterator[Attention]:
    split_runs = stats.whitespace.split_runs
    if split_runs.share > _MAX_SPLIT_RUN_SHARE:
        avoidable_share = (split_runs.tokens - split_runs.runs) / stats.tokens
        yield Attention(
            "whitespace",
            f"{split_runs.share:.0%} of all tokens go to runs of whitespace that take several tokens each.",
            f"A tokenizer with one token for each such run would need {avoidable_share:.0%} fewer tokens.",
        )


def _outliers(stats: Stats) -> Iterator[Attention]:
    """Report the folders that are outliers or, if there are none, the files."""
    if stats.folders.outliers:
        breakdown = stats.folders
        noun = "folder"
    elif stats.sources.outliers:
        breakdown = stats.sources
        noun = "file"
    else:
        return
    largest = breakdown.listed[0]  # the list starts with the outliers, the largest first
    rate = largest.outlier[0]
    value = rates(largest)[rate]
    shown_value = f"{value:.2f}" if rate == "bytes_per_token" else f"{value:.1%}"
    if breakdown.outliers == 1:
        opening = f"1 {noun} differs sharply from the rest; it is"
    else:
        opening = f"{breakdown.outliers:,} {noun}s differ sharply from the rest; the largest is"
    yield Attention(
        "outliers",
        f"{opening} {largest.source} ({_in_words(rate)}: {shown_value}).",
        "Look for encoded blobs, tables, markup or another language.",
    )


def _large_changes(stats: Stats) -> Iterator[Attention]:
    if not stats.change:
        return
    changes = []
    for figure in _WATCHED_FIGURES:
        relative = stats.change[figure].relative
        if relative is not None and abs(relative) > _MAX_CHANGE:
            changes.append(f"{_in_words(figure)} {relative:+.0%}")
    if changes:
        yield Attention(
            "change",
            f"The corpus has changed sharply since the previous snapshot: {', '.join(changes)}.",
            "Check that you meant to change it so much.",
        )


def _in_words(figure: str) -> str:
    return figure.replace("_", " ")
