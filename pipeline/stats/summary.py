"""Turn a tally into the statistics of a snapshot."""

from collections import Counter

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.stats import model, spot_checks
from pipeline.stats.attention import attention
from pipeline.stats.chat import summarize_chat
from pipeline.stats.counts import Occurrences, Tally, with_command
from pipeline.stats.model import Share, Stats
from pipeline.stats.sources import by_folder, describe, ratio, to_parquet
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText, is_reserved, marker_pairs

WHITESPACE_CLASSES = ("spaces", "tabs", "newlines", "crlf", "other_unicode", "mixed")
_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_TOP_TOKENS = 30


def summarize(tally: Tally, spec: Spec, special_tokens: str, id_field: str, previous: Stats | None) -> Stats:
    total = tally.total()
    token_text = TokenText.of_spec(spec)
    unk = token_text.unk_id()
    sources = sorted(tally.sources.values(), key=lambda source: source.source)
    stats = Stats(
        documents=total.documents,
        tokens=total.tokens,
        text_bytes=total.text_bytes,
        bytes_per_token=ratio(total.text_bytes, total.tokens),
        records=model.Records(
            total.documents + total.empty + total.rejected, total.empty, total.rejected, total.blocked
        ),
        kept_fields=dict(tally.kept_fields),
        special_tokens_mode=special_tokens,
        special_tokens=_special_tokens(tally, spec),
        unk=None if unk is None else model.Unk(unk, total.unk_tokens, ratio(total.unk_tokens, total.tokens)),
        markers=_markers(tally, spec) if special_tokens == "match" else [],
        doubled=model.Doubled(tally.events["doubled_bos"], tally.events["doubled_eos"]),
        whitespace=_whitespace(tally, token_text, total.tokens),
        estimates=_estimates(tally, bool(token_text.added_whitespace), total.tokens),
        lengths=_lengths(tally, total.tokens),
        vocabulary=_vocabulary(tally, spec, token_text, total.tokens),
        sources=describe(sources),
        folders=describe(by_folder(sources)),
        masked={
            key.partition(".")[2]: count for key, count in sorted(tally.events.items()) if key.startswith("masked.")
        },
        chat=summarize_chat(tally, total.tokens),
    )
    stats.change = _change(previous.headline(), stats.headline()) if previous else None
    # Many a corpus has no `id`. Any other name is the user's, and should match something.
    unmatched = id_field != "id" and 0 < total.documents == tally.events["without_id"]
    stats.attention = attention(stats, id_field if unmatched else None)
    return stats


def histogram_parquet(tally: Tally, spec: Spec) -> bytes:
    """One row for each entry of the vocabulary."""
    ids, tokens = spec.entries
    inserted = np.zeros_like(tally.tokens)
    inserted[list(tally.inserted)] = list(tally.inserted.values())
    return to_parquet(
        {
            "id": arrays.numbers(ids),
            "token": tokens,
            "count": arrays.numbers(tally.tokens[ids]),
            "inserted": arrays.numbers(inserted[ids]),
        }
    )


def _special_tokens(tally: Tally, spec: Spec) -> list[model.SpecialToken]:
    rows = []
    for token, id in spec.special.items():
        seen = tally.literals.get(id, Occurrences())
        row = model.SpecialToken(
            id=id,
            token=token,
            roles=[name for name, role in spec.roles.items() if role.token == token],
            reserved=is_reserved(token),
            used=bool(tally.tokens[id]),
            inserted=tally.inserted[id],
            from_text=int(tally.tokens[id]) - tally.inserted[id],
            literals=seen.count,
            documents=seen.documents,
            places=list(map(with_command, seen.places)),
        )
        rows.append(row)
    return rows


def _markers(tally: Tally, spec: Spec) -> list[model.MarkerPair]:
    rows = []
    for opener, closer in marker_pairs(spec.special):
        seen = tally.unbalanced.get(spec.special[opener], Occurrences())
        rows.append(model.MarkerPair(opener, closer, seen.documents, list(map(with_command, seen.places))))
    return rows


def whitespace_class(text: str) -> str:
    for name, unit in (("spaces", " "), ("tabs", "\t"), ("newlines", "\n"), ("crlf", "\r\n")):
        if not text.replace(unit, ""):
            return name
    if not text.strip("\r"):  # many vocabularies spell CRLF as two tokens
        return "crlf"
    return "mixed" if set(text) & set(" \t\r\n") else "other_unicode"


def _whitespace(tally: Tally, token_text: TokenText, tokens: int) -> model.Whitespace:
    added = set(token_text.added_whitespace.values())
    by_token = [
        model.WhitespaceToken(id, text, int(tally.tokens[id]), id in added)
        for id, text in token_text.whitespace.items()
    ]
    by_class: Counter[str] = Counter()
    by_length: Counter[int] = Counter()
    for token in by_token:
        by_class[whitespace_class(token.text)] += token.count
        by_length[len(token.text)] += token.count

    def share(count: int) -> tuple[int, float]:
        return count, ratio(count, tokens)

    return model.Whitespace(
        *share(by_class.total()),
        by_class={name: Share(*share(by_class[name])) for name in WHITESPACE_CLASSES},
        by_run_length=[model.RunLength(*share(count), length) for length, count in sorted(by_length.items())],
        split_runs=model.SplitRuns(*share(tally.events["split_run_tokens"]), tally.events["split_runs"]),
        space_led=Share(*share(int(tally.tokens[token_text.space_led()].sum()))),
        by_token=by_token,
    )


def _estimates(tally: Tally, has_added_whitespace: bool, tokens: int) -> model.Estimates:
    found = tally.sample()
    saved = Share(
        round(ratio(found.tokens_saved, found.tokens) * (tokens - tally.inserted.total())),
        ratio(found.tokens_saved, found.tokens + found.tokens_saved),
    )
    return model.Estimates(
        estimate=True,
        seed=spot_checks.SEED,
        sampled_documents=found.documents,
        saved_by_added_whitespace=saved if has_added_whitespace else None,
        whitespace_loss=model.Sampled(found.whitespace_loss, ratio(found.whitespace_loss, found.documents)),
        other_loss=model.Sampled(found.other_loss, ratio(found.other_loss, found.documents)),
        losses=list(map(with_command, tally.sampled_losses())),
    )


def _lengths(tally: Tally, tokens: int) -> model.Lengths:
    long = sorted(tally.long_lengths)
    short = np.flatnonzero(tally.lengths)
    lengths = np.concatenate([short, np.array(long, np.int64)])
    counts = np.concatenate([tally.lengths[short], np.array([tally.long_lengths[n] for n in long], np.int64)])
    if not len(lengths):
        return model.Lengths(0, 0, 0.0, {}, [])
    below = np.cumsum(counts)
    documents = int(below[-1])
    buckets: Counter[int] = Counter()
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        buckets[length.bit_length()] += count
    return model.Lengths(
        min=int(lengths[0]),
        max=int(lengths[-1]),
        mean=tokens / documents,
        # Nearest rank: the least length that p% of the documents do not exceed.
        percentiles={f"p{p}": int(lengths[np.searchsorted(below, -(-documents * p // 100))]) for p in _PERCENTILES},
        histogram=[
            model.LengthBucket(2**bits // 2, 2**bits - 1, buckets[bits])
            for bits in range(min(buckets), max(buckets) + 1)
        ],
    )


def _vocabulary(tally: Tally, spec: Spec, token_text: TokenText, tokens: int) -> model.Vocabulary:
    used = int(np.count_nonzero(tally.tokens))
    top = [
        model.FrequentToken(id, token_text.of(spec.compiled.id_to_token(id) or ""), count, count / tokens)
        for id in np.argsort(-tally.tokens, kind="stable")[:_TOP_TOKENS].tolist()
        if (count := int(tally.tokens[id]))
    ]
    return model.Vocabulary(len(spec.vocab), used, used / len(spec.vocab), top)


def _change(before: model.Headline, now: model.Headline) -> dict[str, model.Change]:
    return {
        name: model.Change(old, new, new / old - 1 if old else None)
        for (name, old), new in zip(msgspec.structs.asdict(before).items(), msgspec.structs.astuple(now), strict=True)
    }
