"""The few things in the statistics that a person should act on, in plain words, the gravest first."""

from collections.abc import Iterator

from pipeline.errors import plural, some
from pipeline.stats.model import Attention, SpecialToken, Stats
from pipeline.stats.sources import rates

_UNK_RATE = 0.001
_SPLIT_RUN_SHARE = 0.05
_DRIFT = 0.2


def attention(stats: Stats, absent_id: str | None) -> list[Attention]:
    """`absent_id` is the id field, if the user named one that no record has."""
    checks = [_losses(stats), _fields(stats, absent_id), _special_tokens(stats), _framing(stats)]
    return [Attention(*item) for check in (*checks, _whitespace(stats), _corpus(stats)) for item in check]


def _losses(stats: Stats) -> Iterator[tuple[str, str, str]]:
    records = stats.records
    estimates = stats.estimates
    if bad := records.rejected - records.blocked:
        message = f"{bad:,} of {plural(records.read, 'record')} could not be read."
        yield "rejects", message, "rejects.jsonl has the file, line and reason of each."
    if stats.unk and stats.unk.rate > _UNK_RATE:
        message = f"{stats.unk.rate:.2%} of the tokens are unk: text that the tokenizer cannot spell."
        yield ("unk", message, "Use a tokenizer that covers these scripts and symbols, or leave those sources out.")
    for loss, what in (
        (estimates.other_loss, "lose or change characters"),
        (estimates.whitespace_loss, "lose whitespace"),
    ):
        # SentencePiece puts a space after each marker of a template, and nothing is lost by that.
        if loss.sampled and not (stats.chat and loss is estimates.whitespace_loss):
            message = (
                f"About {loss.share:.0%} of the documents {what} when encoded "
                f"({loss.sampled:,} of {estimates.sampled_documents:,} sampled)."
            )
            yield ("round-trip", message, "The model never sees what is lost. `tokenmill validate` names the cause.")


def _fields(stats: Stats, absent_id: str | None) -> Iterator[tuple[str, str, str]]:
    if absent := [field for field, count in stats.kept_fields.items() if not count]:
        yield "fields", f"No record has the field {some(absent)}.", "Check the spelling in corpus.keep_fields."
    if absent_id is not None:
        yield "fields", f"No record has the field {absent_id}.", "Check the spelling in corpus.id_field."


def _special_tokens(stats: Stats) -> Iterator[tuple[str, str, str]]:
    seen = sorted((t for t in stats.special_tokens if t.literals), key=lambda token: -token.literals)

    def names(tokens: list[SpecialToken]) -> str:
        return some((f"{token.token} in {plural(token.documents, 'document')}" for token in tokens), 3)

    if stats.special_tokens_mode == "text":
        if seen:
            advice = "They stayed ordinary text. If this is rendered chat data, set encode.special_tokens=match."
            advice = "They stayed ordinary text, and so forge no turn." if stats.chat else advice
            yield "special-tokens", f"The text holds the strings of special tokens: {names(seen)}.", advice
    elif reserved := [token for token in seen if token.reserved]:
        advice = "The model will be trained on them. Clean them out, unless they have been given a meaning."
        yield "reserved-tokens", f"Reserved tokens turn up in the data: {names(reserved)}.", advice
    if broken := [marker for marker in stats.markers if marker.unbalanced_documents]:
        pairs = (f"{m.open}…{m.close} in {plural(m.unbalanced_documents, 'document')}" for m in broken)
        yield (
            "markers",
            f"Markers are left unbalanced: {some(pairs, 3)}.",
            "Look for turns that were cut short or rendered wrongly.",
        )


def _framing(stats: Stats) -> Iterator[tuple[str, str, str]]:
    for role, verb, count in (("bos", "start", stats.doubled.bos), ("eos", "end", stats.doubled.eos)):
        if count:
            message = f"{role.upper()} is doubled at the {verb} of {plural(count, 'document')}: the text has its own."
            yield "framing", message, f"Leave encode.{role} at auto or, if every document has it, set it to false."


def _whitespace(stats: Stats) -> Iterator[tuple[str, str, str]]:
    runs = stats.whitespace.split_runs
    if runs.share > _SPLIT_RUN_SHARE:
        spare = (runs.tokens - runs.runs) / stats.tokens
        message = f"{runs.share:.0%} of all tokens go to runs of whitespace that take several tokens each."
        yield (
            "whitespace",
            message,
            f"A tokenizer with one token for each such run would need {spare:.0%} fewer tokens.",
        )


def _corpus(stats: Stats) -> Iterator[tuple[str, str, str]]:
    for breakdown, noun in ((stats.folders, "folder"), (stats.sources, "file")):
        if count := breakdown.outliers:
            row = breakdown.listed[0]
            figure = row.outlier[0]
            value = format(rates(row)[figure], ".2f" if figure == "bytes_per_token" else ".1%")
            message = (
                f"{plural(count, noun)} {'differs' if count == 1 else 'differ'} sharply from the rest; "
                f"{'it' if count == 1 else 'the largest'} is {row.source} ({figure.replace('_', ' ')}: {value})."
            )
            yield "outliers", message, "Look for encoded blobs, tables, markup or another language."
            break
    moved = [
        f"{name.replace('_', ' ')} {stats.change[name].relative:+.0%}"
        for name in ("tokens", "bytes_per_token", "whitespace_share")
        if stats.change and abs(stats.change[name].relative or 0) > _DRIFT
    ]
    if moved:
        yield (
            "change",
            f"Since the previous snapshot: {', '.join(moved)}.",
            "Check that the change in the corpus was meant.",
        )
