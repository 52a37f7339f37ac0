"""Turn a tally into stats.json, whose fields docs/statistics.md describes."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.stats import sample
from pipeline.stats.attention import attention
from pipeline.stats.counts import Int64s, Sighting, Tally
from pipeline.stats.sources import by_folder, describe, ratio, to_parquet
from pipeline.tokenizer.markers import is_reserved, marker_pairs
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import Surfaces
from pipeline.version import FORMAT_VERSION

Stats = dict[str, Any]
WHITESPACE_CLASSES = ("spaces", "tabs", "newlines", "crlf", "other_unicode", "mixed")
_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_TOP_TOKENS = 30


def summarize(tally: Tally, spec: Spec, special_tokens: str, previous: Stats | None) -> Stats:
    total, surfaces = tally.total(), Surfaces(spec)
    unk = surfaces.unk_id()
    sources = sorted(tally.sources.values(), key=lambda source: source.source)
    stats: Stats = {
        "format_version": FORMAT_VERSION,
        "documents": total.documents,
        "tokens": total.tokens,
        "text_bytes": total.text_bytes,
        "bytes_per_token": ratio(total.text_bytes, total.tokens),
        "records": {
            "read": total.documents + total.empty + total.rejected,
            "empty": total.empty,
            "rejected": total.rejected,
        },
        "kept_fields": dict(tally.kept_fields),
        "special_tokens_mode": special_tokens,
        "special_tokens": _special_tokens(tally, spec),
        "unk": None
        if unk is None
        else {"id": unk, "tokens": total.unk_tokens, "rate": ratio(total.unk_tokens, total.tokens)},
        "markers": _markers(tally, spec) if special_tokens == "match" else [],
        "doubled": {"bos": tally.events["doubled_bos"], "eos": tally.events["doubled_eos"]},
        "whitespace": _whitespace(tally, surfaces, total.tokens),
        "estimates": _estimates(tally, bool(surfaces.added_whitespace), total.tokens),
        "lengths": _lengths(tally, total.tokens),
        "vocabulary": _vocabulary(tally, spec, surfaces, total.tokens),
        "sources": describe(sources),
        "folders": describe(by_folder(sources)),
    }
    stats["change"] = _change(headline(previous), headline(stats)) if previous else None
    stats["attention"] = attention(stats)
    return msgspec.to_builtins(stats)  # type: ignore[no-any-return]


def headline(stats: Stats) -> dict[str, float]:
    """The figures by which snapshots and outputs are compared."""
    return {
        "documents": stats["documents"],
        "tokens": stats["tokens"],
        "text_bytes": stats["text_bytes"],
        "bytes_per_token": stats["bytes_per_token"],
        "whitespace_share": stats["whitespace"]["share"],
        "special_inserted": sum(token["inserted"] for token in stats["special_tokens"]),
        "special_from_text": sum(token["from_text"] for token in stats["special_tokens"]),
        "special_literals": sum(token["literals"] for token in stats["special_tokens"]),
        "unk_rate": stats["unk"]["rate"] if stats["unk"] else 0.0,
        "rejected": stats["records"]["rejected"],
    }


def histogram_parquet(tally: Tally, spec: Spec) -> bytes:
    """One row for each entry of the vocabulary."""
    tokens = sorted(spec.vocab, key=spec.vocab.__getitem__)
    ids = np.fromiter(map(spec.vocab.__getitem__, tokens), np.int64)
    inserted = np.zeros_like(tally.tokens)
    inserted[list(tally.inserted)] = list(tally.inserted.values())
    return to_parquet(
        {
            "id": arrays.numbers(ids),
            "token": arrays.strings(tokens),
            "count": arrays.numbers(tally.tokens[ids]),
            "inserted": arrays.numbers(inserted[ids]),
        }
    )


def _special_tokens(tally: Tally, spec: Spec) -> list[Stats]:
    rows = []
    for token, id in spec.special.items():
        seen = tally.literals.get(id, Sighting())
        rows.append(
            {
                "id": id,
                "token": token,
                "roles": [name for name, role in spec.roles.items() if role.token == token],
                "reserved": is_reserved(token),
                "used": bool(tally.tokens[id]),
                "inserted": tally.inserted[id],
                "from_text": int(tally.tokens[id]) - tally.inserted[id],
                "literals": seen.count,
                "documents": seen.documents,
                "places": seen.places,
            }
        )
    return rows


def _markers(tally: Tally, spec: Spec) -> list[Stats]:
    rows = []
    for opener, closer in marker_pairs(spec.special):
        seen = tally.unbalanced.get(spec.special[opener], Sighting())
        rows.append({"open": opener, "close": closer, "unbalanced_documents": seen.documents, "places": seen.places})
    return rows


def whitespace_class(text: str) -> str:
    for name, unit in (("spaces", " "), ("tabs", "\t"), ("newlines", "\n"), ("crlf", "\r\n")):
        if not text.replace(unit, ""):
            return name
    if not text.strip("\r"):  # many vocabularies spell CRLF as two tokens
        return "crlf"
    return "mixed" if set(text) & set(" \t\r\n") else "other_unicode"


def _whitespace(tally: Tally, surfaces: Surfaces, tokens: int) -> Stats:
    added = set(surfaces.added_whitespace.values())
    by_token: list[Stats] = [
        {"id": id, "text": text, "count": int(tally.tokens[id]), "added": id in added}
        for id, text in surfaces.whitespace.items()
    ]
    by_class: Counter[str] = Counter()
    by_length: Counter[int] = Counter()
    for row in by_token:
        by_class[whitespace_class(row["text"])] += row["count"]
        by_length[len(row["text"])] += row["count"]

    def figures(count: int) -> Stats:
        return {"tokens": count, "share": ratio(count, tokens)}

    return {
        **figures(by_class.total()),
        "by_class": {name: figures(by_class[name]) for name in WHITESPACE_CLASSES},
        "by_run_length": [{"length": length, **figures(count)} for length, count in sorted(by_length.items())],
        "split_runs": {"runs": tally.events["split_runs"], **figures(tally.events["split_run_tokens"])},
        "space_led": figures(int(tally.tokens[surfaces.space_led()].sum())),
        "by_token": by_token,
    }


def _estimates(tally: Tally, has_added_whitespace: bool, tokens: int) -> Stats:
    trial = tally.sample()
    saved = {
        "tokens": round(ratio(trial.tokens_saved, trial.tokens) * (tokens - tally.inserted.total())),
        "share": ratio(trial.tokens_saved, trial.tokens + trial.tokens_saved),
    }
    return {
        "estimate": True,
        "seed": sample.SEED,
        "sampled_documents": trial.documents,
        "saved_by_added_whitespace": saved if has_added_whitespace else None,
        "whitespace_loss": {"sampled": trial.whitespace_loss, "share": ratio(trial.whitespace_loss, trial.documents)},
        "other_loss": {"sampled": trial.other_loss, "share": ratio(trial.other_loss, trial.documents)},
    }


def _lengths(tally: Tally, tokens: int) -> Stats:
    long = sorted(tally.long_lengths)
    short = np.flatnonzero(tally.lengths)
    lengths: Int64s = np.concatenate([short, np.array(long, np.int64)])
    counts = np.concatenate([tally.lengths[short], np.array([tally.long_lengths[n] for n in long], np.int64)])
    if not len(lengths):
        return {"min": 0, "max": 0, "mean": 0.0, "percentiles": {}, "histogram": []}
    below = np.cumsum(counts)
    documents = int(below[-1])
    buckets: Counter[int] = Counter()
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        buckets[length.bit_length()] += count
    return {
        "min": int(lengths[0]),
        "max": int(lengths[-1]),
        "mean": tokens / documents,
        # Nearest rank: the least length that p% of the documents do not exceed.
        "percentiles": {f"p{p}": int(lengths[np.searchsorted(below, -(-documents * p // 100))]) for p in _PERCENTILES},
        "histogram": [
            {"from": 2**bits // 2, "to": 2**bits - 1, "documents": buckets[bits]}
            for bits in range(min(buckets), max(buckets) + 1)
        ],
    }


def _vocabulary(tally: Tally, spec: Spec, surfaces: Surfaces, tokens: int) -> Stats:
    used = int(np.count_nonzero(tally.tokens))
    top = [
        {"id": id, "text": surfaces.of(spec.compiled.id_to_token(id) or ""), "count": count, "share": count / tokens}
        for id in np.argsort(-tally.tokens, kind="stable")[:_TOP_TOKENS].tolist()
        if (count := int(tally.tokens[id]))
    ]
    return {"size": len(spec.vocab), "used": used, "coverage": used / len(spec.vocab), "top": top}


def _change(before: dict[str, float], now: dict[str, float]) -> Stats:
    return {
        name: {"before": before[name], "now": value, "relative": value / before[name] - 1 if before[name] else None}
        for name, value in now.items()
    }
