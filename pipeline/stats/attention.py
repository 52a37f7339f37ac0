"""Pick out the few things in the statistics that a person should act on, and say each in plain words with advice.

These *findings* are the `attention` of stats.json. They open the report, and the first few are printed after a run.
Unlike a gate, a finding stops nothing. They come in this order:

1. those about the delivery (`delivery_findings.py`);
2. those about the whole corpus that are *new*, because the previous snapshot had none such, or had fewer cases;
3. those that stood before.

Each check of the whole corpus is a function that yields its findings. To add one, write it and list it in `_checks`.
If it counts cases, list the count in `_cases` too.
"""

from collections.abc import Iterator

from pipeline.errors import plural, some
from pipeline.stats.delivery_findings import delivery_findings
from pipeline.stats.model import Attention, SpecialToken, Stats
from pipeline.stats.sources import folder_of, rates

# It is a finding if more than this share of all tokens is unk.
_MAX_UNK_RATE = 0.001
# It is a finding if more than this share is in runs of whitespace that take several tokens each.
_MAX_SPLIT_RUN_SHARE = 0.05
# Text looks rendered by a template if this share of the documents has one special token's string.
_MIN_RENDERED_SHARE = 0.9
# How many special tokens a finding names.
_MAX_NAMED_TOKENS = 3


def attention(stats: Stats, missing_id_field: str | None, previous: Stats | None) -> list[Attention]:
    """Return the findings. `missing_id_field` is `corpus.id_field`, if no record has that field."""
    findings = _checks(stats, missing_id_field)
    for finding in findings:
        finding.new = previous is None or _is_new(finding.topic, stats, previous)
    findings.sort(key=lambda finding: not finding.new)
    return [*delivery_findings(stats.delivery), *findings] if stats.delivery else findings


def _is_new(topic: str, stats: Stats, previous: Stats) -> bool:
    if topic == "outliers":
        known = _outlier_names(previous)
        # If a file has been reported, it is no news that its folder stands out too.
        known |= set(map(folder_of, known))
        return not _outlier_names(stats) <= known
    if all(finding.topic != topic for finding in previous.attention):
        return True
    return _cases(stats).get(topic, 0) > _cases(previous).get(topic, 0)


def _outlier_names(stats: Stats) -> set[str]:
    return {row.source for row in (*stats.sources.listed, *stats.folders.listed) if row.outlier}


def _cases(stats: Stats) -> dict[str, int]:
    """Return for each topic that counts cases how many there are. The other topics are about shares."""
    return {
        "rejects": stats.records.rejected - stats.records.blocked,
        "special-tokens": sum(token.documents for token in stats.special_tokens),
        "reserved-tokens": sum(token.documents for token in stats.special_tokens if token.reserved),
        "markers": sum(pair.unbalanced_documents for pair in stats.markers),
        "framing": stats.doubled.bos + stats.doubled.eos,
    }


def _checks(stats: Stats, missing_id_field: str | None) -> list[Attention]:
    """Return the findings about the whole corpus, the gravest first."""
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
        elif any(_looks_rendered(token, stats.documents) for token in found):
            advice = "They stayed ordinary text. If this is rendered chat data, set encode.special_tokens=match."
        else:
            advice = "They stayed ordinary text, which is safe. They may be a sign of generated or badly joined text."
        yield Attention("special-tokens", f"The text holds the strings of special tokens: {_named(found)}.", advice)
    elif reserved:
        yield Attention(
            "reserved-tokens",
            f"Reserved tokens turn up in the data: {_named(reserved)}.",
            "The model will be trained on them. Remove them from the corpus, unless you have given them a meaning.",
        )


def _looks_rendered(token: SpecialToken, documents: int) -> bool:
    """Whether a template seems to have written this string. To turn a leaked one into the token would do harm."""
    if token.documents < _MIN_RENDERED_SHARE * documents:
        return False
    # A BOS or an EOS in the middle of each document is rather what joining several texts leaves.
    excerpts = [place.excerpt.strip() for place in token.places]
    is_at_an_edge = all(text.startswith(token.token) or text.endswith(token.token) for text in excerpts)
    return is_at_an_edge or not {"bos", "eos"}.intersection(token.roles)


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


def _in_words(figure: str) -> str:
    return figure.replace("_", " ")
