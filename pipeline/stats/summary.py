"""Turn the tally of a whole corpus into a snapshot's statistics: stats.json and tokens.parquet.

The tally holds only counts, because those add up. Whatever does not, such as a share, a percentile or an outlier, is
derived here, once. Each topic's module summarizes its own section. This one puts them together, and adds the lengths,
the vocabulary and the change since the previous snapshot.
"""

import math
from collections import Counter

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.memory import release_memory
from pipeline.stats import model
from pipeline.stats.attention import attention
from pipeline.stats.chat import summarize_chat
from pipeline.stats.delivery_findings import DELIVERY_TOPICS
from pipeline.stats.model import Stats
from pipeline.stats.outliers import breakdown
from pipeline.stats.sources import by_folder, ratio, to_parquet
from pipeline.stats.special_tokens import summarize_markers, summarize_special_tokens
from pipeline.stats.spot_checks import summarize_estimates
from pipeline.stats.tally import Tally
from pipeline.stats.whitespace import summarize_whitespace
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# The percentiles of the rows' lengths that stats.json gives.
_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
# How many of the most frequent tokens it lists. tokens.parquet has all.
_TOP_TOKENS = 30
# An entry is very rare if it occurs fewer than ten times or, in a large corpus, less than once in ten million tokens.
_MIN_RARE_BELOW = 10
_TOKENS_PER_RARE_OCCURRENCE = 10_000_000
_LONGEST_RARE_TOKENS = 50


def summarize(
    tally: Tally,
    spec: Spec,
    special_tokens_mode: str,
    id_field: str,
    previous: Stats | None,
    delivery: model.Delivery | None,
) -> Stats:
    """Return the content of stats.json.

    `special_tokens_mode` is the value of `encode.special_tokens`, and `previous` has the last snapshot's statistics.
    """
    total = tally.total()
    token_text = TokenText.of_spec(spec)
    unk_id = token_text.unk_id()
    sources = tally.sorted_sources()
    stats = Stats(
        documents=total.documents,
        tokens=total.tokens,
        text_bytes=total.text_bytes,
        bytes_per_token=ratio(total.text_bytes, total.tokens),
        records=model.Records(read=total.records, empty=total.empty, rejected=total.rejected, blocked=total.blocked),
        kept_fields=dict(tally.kept_fields),
        special_tokens_mode=special_tokens_mode,
        special_tokens=summarize_special_tokens(tally, spec),
        unk=None if unk_id is None else model.Unk(unk_id, total.unk_tokens, ratio(total.unk_tokens, total.tokens)),
        markers=summarize_markers(tally, spec) if special_tokens_mode == "match" else [],
        doubled=model.Doubled(bos=tally.events["doubled_bos"], eos=tally.events["doubled_eos"]),
        whitespace=summarize_whitespace(tally, token_text, total.tokens),
        estimates=summarize_estimates(tally, token_text, total.tokens),
        lengths=_summarize_lengths(tally, total.tokens),
        vocabulary=_summarize_vocabulary(tally, spec, token_text, total.tokens),
        sources=breakdown(sources),
        folders=breakdown(by_folder(sources)),
        dropped_lines=tally.events_under("dropped_lines."),
        masked=tally.events_under("masked."),
        chat=summarize_chat(tally, total.tokens),
        delivery=delivery,
    )
    if previous:
        stats.change = _changes(previous.headline(), stats.headline())

    # `corpus.id_field` defaults to `id`, which many corpora lack. Any other name is the user's, and should exist.
    no_document_has_an_id = total.documents > 0 and tally.events["without_id"] == total.documents
    missing_id_field = id_field if no_document_has_an_id and id_field != "id" else None
    stats.attention = attention(stats, missing_id_field, previous)
    return stats


def without_news(stats: Stats, previous: Stats | None) -> Stats:
    """Return a snapshot's statistics for a later run that has the same rows, and so no delivery and no new finding."""
    standing = [finding for finding in stats.attention if finding.topic not in DELIVERY_TOPICS]
    return msgspec.structs.replace(
        stats,
        delivery=None,
        change=_changes(previous.headline(), stats.headline()) if previous else None,
        attention=[msgspec.structs.replace(finding, new=False) for finding in standing],
    )


def histogram_parquet(tally: Tally, spec: Spec) -> bytes:
    """Return the content of tokens.parquet, which has a row for each entry of the vocabulary."""
    ids, tokens = spec.entries
    # With a large vocabulary, what that has freed and what Arrow is about to take would add up to the run's peak.
    release_memory()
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


def _summarize_lengths(tally: Tally, total_tokens: int) -> model.Lengths:
    short_lengths = np.flatnonzero(tally.lengths)
    rows_by_length = dict(zip(short_lengths.tolist(), tally.lengths[short_lengths].tolist(), strict=True))
    rows_by_length.update(sorted(tally.long_lengths.items()))
    if not rows_by_length:
        return model.Lengths(min=0, max=0, mean=0.0, percentiles={}, histogram=[])
    lengths = list(rows_by_length)  # in ascending order
    rows_up_to_length = np.cumsum(list(rows_by_length.values()))
    row_count = int(rows_up_to_length[-1])

    percentiles = {}
    for percent in _PERCENTILES:
        # The nearest rank: the least length that this share of the rows does not exceed.
        rank = math.ceil(row_count * percent / 100)
        percentiles[f"p{percent}"] = lengths[np.searchsorted(rows_up_to_length, rank)]
    return model.Lengths(
        min=lengths[0],
        max=lengths[-1],
        mean=total_tokens / row_count,
        percentiles=percentiles,
        histogram=_buckets_by_power_of_two(rows_by_length),
    )


def _buckets_by_power_of_two(rows_by_length: dict[int, int]) -> list[model.LengthBucket]:
    """Return the buckets 0, 1, 2 to 3, 4 to 7 and so on, from the first that has rows to the last."""
    rows_by_bits: Counter[int] = Counter()
    for length, rows in rows_by_length.items():
        rows_by_bits[length.bit_length()] += rows
    buckets = []
    for bits in range(min(rows_by_bits), max(rows_by_bits) + 1):
        buckets.append(model.LengthBucket(start=2**bits // 2, end=2**bits - 1, documents=rows_by_bits[bits]))
    return buckets


def _summarize_vocabulary(tally: Tally, spec: Spec, token_text: TokenText, total_tokens: int) -> model.Vocabulary:
    used = int(np.count_nonzero(tally.tokens))
    most_frequent_first = np.argsort(-tally.tokens, kind="stable")
    top = []
    for token_id in most_frequent_first[: min(used, _TOP_TOKENS)].tolist():
        text = token_text.of(spec.compiled.id_to_token(token_id) or "")
        count = int(tally.tokens[token_id])
        top.append(model.FrequentToken(id=token_id, text=text, count=count, share=count / total_tokens))
    undertrained = _summarize_undertrained(tally, spec, token_text, total_tokens)
    return model.Vocabulary(
        size=len(spec.vocab), used=used, coverage=used / len(spec.vocab), top=top, undertrained=undertrained
    )


def _summarize_undertrained(tally: Tally, spec: Spec, token_text: TokenText, total_tokens: int) -> model.Undertrained:
    """Count the unused and the very rare entries, and list the longest, which are often junk such as user names."""
    rare_below = max(_MIN_RARE_BELOW, total_tokens // _TOKENS_PER_RARE_OCCURRENCE)
    entries = list(spec.vocab)
    ids = np.fromiter(spec.vocab.values(), np.int64, len(entries))
    counts = tally.tokens[ids]
    unused = int(np.count_nonzero(counts == 0))
    is_undertrained = counts < rare_below

    # Special tokens have a section of their own, and hundreds of spare ones would fill the list.
    listable = np.flatnonzero(is_undertrained & ~np.isin(ids, list(spec.special.values())))
    lengths = np.fromiter(map(len, entries), np.int64, len(entries))
    longest_first = listable[np.lexsort((ids[listable], -lengths[listable]))]
    longest = []
    for index in longest_first[:_LONGEST_RARE_TOKENS].tolist():
        longest.append(model.RareToken(int(ids[index]), token_text.of(entries[index]), int(counts[index])))
    rare = int(np.count_nonzero(is_undertrained)) - unused
    return model.Undertrained(unused=unused, rare=rare, rare_below=rare_below, longest=longest)


def _changes(before: model.Headline, now: model.Headline) -> dict[str, model.Change]:
    changes = {}
    for name, old in msgspec.structs.asdict(before).items():
        new = getattr(now, name)
        changes[name] = model.Change(before=old, now=new, relative=new / old - 1 if old else None)
    return changes
