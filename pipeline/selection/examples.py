"""Choose the documents that the report of a selection shows, and fetch their texts.

The report shows three kinds:

- for each reason, a few removed documents, drawn at random;
- the documents that have the most copies;
- for each rule with a threshold, the document closest to it on either side.

Each is the top of some order, so it can be found in two steps. `pick_candidates` runs in a task for each span, and
keeps that span's top few, by number. `build_page` then takes the top of those, and reads only the parts that hold them.
A random draw is such an order too: each document gets a key from its number, and the lowest keys win. So the report is
the same however the work was divided.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pipeline.arrays import Ints
from pipeline.output.columns import IDS
from pipeline.output.snapshot import STATS
from pipeline.read.items import record_name
from pipeline.selection.documents import seeded_keys
from pipeline.selection.figures import SelectFigures
from pipeline.selection.filters import COPY_REASONS, REASONS
from pipeline.selection.filters.filter import NO_MATCH, Filter
from pipeline.selection.report import Borderline, Cluster, Example, Page, Shown
from pipeline.selection.seen import Seen
from pipeline.selection.select import Selection
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.statuses import STATUS_OF, Decisions
from pipeline.stats.model import Stats

_CLUSTERS_SHOWN = 10
_WHITESPACE_TOKENS_SHOWN = 15
# Only the start of a huge document is decoded.
_MAX_DECODED_TOKENS = 100_000


class _Sampled(NamedTuple):
    """A removed document. These sort by their random key."""

    key: int
    reason: str
    number: int
    match: int


class _CloseCall(NamedTuple):
    """A document near a threshold. These sort by rule and side, and then with the closest first."""

    reason: str
    match: int
    fails: bool
    distance: float
    number: int
    value: float
    threshold: float


class Candidates(msgspec.Struct, frozen=True):
    """The documents of one span that the report may show."""

    sampled: list[_Sampled]
    # The count of removed copies, by the number of the document that stayed.
    clusters: dict[int, int]
    close_calls: list[_CloseCall]


def pick_candidates(selection: Selection, span: DocumentRange, decisions: Decisions, copy_counts: Ints) -> Candidates:
    """Return a span's candidates. `copy_counts` says how many copies of each of its documents were removed."""
    most_copied = np.argsort(-copy_counts, kind="stable")[:_CLUSTERS_SHOWN].tolist()
    return Candidates(
        sampled=list(_sample(span, decisions)),
        clusters={span.start + index: int(copy_counts[index]) for index in most_copied if copy_counts[index]},
        close_calls=_closest(_close_calls(selection, span, decisions)),
    )


def build_page(
    selection: Selection, figures: SelectFigures, settings: dict[str, Any], candidates: list[Candidates], seen: Seen
) -> Page:
    """Choose among the candidates of all spans, and return all that the report shows."""
    all_sampled = sorted(sample for span in candidates for sample in span.sampled)
    sampled = {}
    for reason in REASONS:
        sampled[reason] = [sample for sample in all_sampled if sample.reason == reason.name][: reason.examples]
    copy_counts = {number: count for span in candidates for number, count in span.clusters.items()}
    most_copied = sorted(copy_counts, key=lambda number: (-copy_counts[number], number))[:_CLUSTERS_SHOWN]
    close_calls = _closest(call for span in candidates for call in span.close_calls)

    numbers = {*most_copied, *(call.number for call in close_calls)}
    for reason, samples in sampled.items():
        numbers.update(sample.number for sample in samples)
        if reason in COPY_REASONS:
            # A copy is shown beside the document that stayed, whose number is its match.
            numbers.update(sample.match for sample in samples)
    documents = _read_documents(selection.sources, numbers)

    examples = []
    for reason, samples in sampled.items():
        for sample in samples:
            if reason in COPY_REASONS:
                other_side = documents[sample.match]
            else:
                each_filter = selection.filters[reason.name]
                other_side = Shown(_describe(each_filter, sample.match), each_filter.matched_text(sample.match))
            examples.append(Example(reason, documents[sample.number], other_side))

    borderline = []
    for call in close_calls:
        rule = _describe(selection.filters[call.reason], call.match)
        borderline.append(Borderline(call.reason, rule, call.threshold, call.fails, call.value, documents[call.number]))

    # The output's statistics say which tokens are special or whitespace. All sources have the same tokenizer.
    stats = selection.sources.inputs[0].snapshot.read_json(STATS, Stats)
    return Page(
        figures=figures,
        settings=settings,
        reasons=[each_filter.reason for each_filter in selection.filters.values()] + COPY_REASONS,
        clusters=[Cluster(copy_counts[number], documents[number]) for number in most_copied],
        examples=examples,
        borderline=borderline,
        special={token.token: int(seen.counts[token.id]) for token in stats.special_tokens},
        whitespace=_commonest_whitespace(stats, seen),
    )


def _sample(span: DocumentRange, decisions: Decisions) -> Iterator[_Sampled]:
    for reason in REASONS:
        removed = np.flatnonzero(decisions.statuses == STATUS_OF[reason.name])
        keys = seeded_keys(0, span.start + removed)
        for lowest in np.argsort(keys)[: reason.examples].tolist():
            index = int(removed[lowest])
            yield _Sampled(int(keys[lowest]), reason.name, span.start + index, int(decisions.matches[index]))


def _close_calls(selection: Selection, span: DocumentRange, decisions: Decisions) -> Iterator[_CloseCall]:
    group_start = 0
    for group in span.groups:
        source = selection.sources.inputs[group.source]
        of_group = decisions.rows(group_start, group_start + group.rows)
        for reason, each_filter in selection.filters.items():
            matches = np.where(of_group.statuses == STATUS_OF[reason], of_group.matches, NO_MATCH)
            for near in each_filter.near_thresholds(group, source, matches, of_group.stay):
                distance = abs(near.value - near.threshold)
                number = span.start + group_start + near.row
                yield _CloseCall(reason, near.match, near.fails, distance, number, near.value, near.threshold)
        group_start += group.rows


def _closest(calls: Iterable[_CloseCall]) -> list[_CloseCall]:
    """Keep the closest call on each side of each rule."""
    closest: dict[tuple[str, int, bool], _CloseCall] = {}
    for call in sorted(calls):
        closest.setdefault((call.reason, call.match, call.fails), call)
    return list(closest.values())


def _describe(each_filter: Filter, match: int) -> str:
    (description,) = each_filter.describe(np.array([match]))
    return description or each_filter.reason.label


def _commonest_whitespace(stats: Stats, seen: Seen) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for token in stats.whitespace.by_token:
        counts[token.text] += int(seen.counts[token.id])
    return {text: count for text, count in counts.most_common(_WHITESPACE_TOKENS_SHOWN) if count}


def _read_documents(sources: Sources, numbers: set[int]) -> dict[int, Shown]:
    """Return the name and the text of each of these documents. Only the parts that hold one are read."""
    documents = {}
    part_end = 0
    for group in sources.groups:
        source = sources.inputs[group.source]
        for part in group.parts:
            batch_start = part_end
            part_end += part.rows
            if not any(batch_start <= number < part_end for number in numbers):
                continue
            for rows in source.snapshot.batches(parts=[part]):
                for number in numbers.intersection(range(batch_start, batch_start + len(rows))):
                    (row,) = rows.slice(number - batch_start, 1).to_pylist()
                    file = f"{source.name}:{row['source']}" if sources.is_mix else row["source"]
                    text = source.reader.excerpt(row[IDS][:_MAX_DECODED_TOKENS])
                    documents[number] = Shown(record_name(file, row["row"], row["id"]), text)
                batch_start += len(rows)
    return documents
