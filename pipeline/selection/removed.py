"""The select job: the list of every document that is left out, and a report on them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.corpus.items import place_name
from pipeline.jobs.exchange import Exchange, in_large_batches
from pipeline.jobs.work import TaskReceipt
from pipeline.output.columns import IDS
from pipeline.output.derived import DerivedFolder, Files
from pipeline.output.snapshot import REPORT, STATS
from pipeline.report.selection import Borderline, Cluster, Example, Page, Shown, render_selection
from pipeline.selection.dedup.pairs import Pairing, rows_at
from pipeline.selection.documents import seeded_keys
from pipeline.selection.filters.quality import RULES
from pipeline.selection.job import DerivedJob, Request
from pipeline.selection.seen import Seen, count_seen
from pipeline.selection.select import Selection
from pipeline.selection.sources import DocumentRange, Sources
from pipeline.selection.spec import SelectionSpec
from pipeline.selection.statuses import STATUS_OF, Decisions, Status, decisions_of
from pipeline.stats.model import Removed, SelectFigures, Stats
from pipeline.storage.parts import FileWriter, Part

ROWS_A_FILE = 100_000_000
_PLACE = {"name": pa.string(), "source": pa.string(), "row": pa.int64(), "id": pa.string()}
_MATCH = {f"match_{name}": kind for name, kind in _PLACE.items()}
_SCHEMA = pa.schema(_PLACE | {"reason": pa.string(), "match": pa.string()} | _MATCH)
_CLUSTERS = 10
_EXAMPLES = {"where": 3, "domain": 3, "benchmark": 6, "near": 6, "exact": 2}
_SHOWN_WHITESPACE = 15
_ROWS_AT_A_TIME = 1 << 16
_MOST_TOKENS_SHOWN = 100_000


class _Drawn(NamedTuple):
    """An example. Those with the lowest keys are shown."""

    key: int
    reason: str
    number: int
    match: int


class _Close(NamedTuple):
    """A document near a quality rule's threshold, on one side of it."""

    rule: int
    fails: bool
    distance: float
    number: int
    value: float


class _Listed(TaskReceipt, frozen=True, kw_only=True):
    """`clusters` has the count of removed copies for some documents of a span, by number."""

    pieces: list[Part]
    clusters: dict[int, int]
    examples: list[_Drawn]
    close: list[_Close]


class SelectJob(DerivedJob[SelectFigures]):
    """Without `explains`, it only counts."""

    trains = False

    def __init__(self, folder: DerivedFolder[SelectFigures], request: Request, *, explains: bool) -> None:
        self._explains = explains
        self.is_temporary = not explains
        super().__init__(folder, request)

    def prepare(self) -> dict[str, Any]:
        return {}

    def is_entry(self, name: str) -> bool:
        return name == REPORT

    def write(self, selection: Selection) -> tuple[SelectFigures, Files]:
        figures = selection.figures()
        if not self._explains:
            return figures, {}
        lister = _Lister(selection)
        spans = self.spec.sources.spans
        pairing = Pairing(self.work, self.spec.sources)
        with_copies = lister.spans_with_copies()
        asked = pairing.partition("gathering copies", with_copies, lister.copies, by="match")
        named = pairing.look_up("naming copies", asked, lister.matches, _MATCH)
        listed = self.work.map("listing", spans, partial(lister.list_span, asked, named), _Listed)
        tasks = _list_files(listed, figures)
        written = self.work.map("writing the list", tasks, lister.write, Part)
        files: Files = {task.name: file for task, file in zip(tasks, written, strict=True)}
        report = partial(_report, selection, listed, figures, count_seen(selection))
        return figures, files | {REPORT: self.work.run_one("reporting", report, Part, is_last=True)}


@dataclass(frozen=True)
class _ListFile:
    """A task: one file of the list, from the pieces of consecutive spans."""

    name: str
    cost: int
    pieces: list[Part]


def list_pattern(removed: Removed) -> str:
    """The name of the list, with a `*` for the number if it has several files."""
    return "removed-*.parquet" if sum(msgspec.structs.astuple(removed)) > ROWS_A_FILE else "removed.parquet"


def _list_files(listed: list[_Listed], figures: SelectFigures) -> list[_ListFile]:
    pattern = list_pattern(figures.removed)
    pieces = [file for receipt in listed for file in receipt.pieces]
    groups = in_groups(pieces, attrgetter("rows"), ROWS_A_FILE) if "*" in pattern else [pieces]
    return [
        _ListFile(pattern.replace("*", f"{number:05}"), sum(piece.rows for piece in group), group)
        for number, group in enumerate(groups)
    ]


@dataclass(frozen=True)
class _Lister:
    selection: Selection

    def spans_with_copies(self) -> list[DocumentRange]:
        counts = [
            counted.documents[STATUS_OF["exact"]] + counted.documents[STATUS_OF["near"]]
            for counted in self.selection.counts
        ]
        return [span for span in self.selection.sources.spans if any(counts[g.number] for g in span.groups)]

    def copies(self, span: DocumentRange) -> Iterator[tuple[Ints, Ints]]:
        decisions = decisions_of(span, self.selection.work, self.selection.counts)
        own = np.flatnonzero(decisions.are_copies)
        yield span.start + own, decisions.matches[own]

    def _places(self, span: DocumentRange, places: Ints) -> pa.RecordBatch:
        sources = self.selection.sources
        batches = (
            rows.select(["source", "row", "id"]).add_column(0, "name", arrays.take(name, np.zeros(len(rows), np.int64)))
            for group in span.groups
            for name in [arrays.strings([sources.inputs[group.source].name])]
            for _, rows in sources.batches(group)
        )
        return rows_at(batches, places)

    def matches(self, span: DocumentRange, places: Ints) -> pa.RecordBatch:
        return self._places(span, places).rename_columns(list(_MATCH))

    def list_span(self, asked: Exchange, named: Exchange, span: DocumentRange, stem: str) -> _Listed:
        decisions = decisions_of(span, self.selection.work, self.selection.counts)
        writer = self.selection.work.writer(stem)
        if len(removed := np.flatnonzero(decisions.statuses >= len(Status))):
            places = self._places(span, removed)
            # The first row is all null, for the documents that are no copies.
            nulls = pa.RecordBatch.from_arrays([pa.nulls(1, f.type) for f in named.schema], schema=named.schema)
            answers = pa.concat_batches([nulls, *named.read(span.number)])
            answer_of = np.zeros(span.cost, np.int64)
            answer_of[arrays.view(answers["number"][1:]) - span.start] = np.arange(1, len(answers))
            for start in range(0, len(removed), _ROWS_AT_A_TIME):
                some = removed[start : start + _ROWS_AT_A_TIME]
                copies = arrays.take(answers.select(list(_MATCH)), answer_of[some])
                writer.add(
                    self._rows(
                        places.slice(start, len(some)), decisions.statuses[some], decisions.matches[some], copies
                    )
                )
        return _Listed(
            pieces=writer.finish(),
            clusters=_clusters(asked, span),
            examples=_examples(decisions, span),
            close=_closest(self._close_to_thresholds(decisions, span)),
        )

    def write(self, task: _ListFile, stem: str) -> Part:
        import pyarrow.parquet as pq

        work = self.selection.work
        file = FileWriter(work.storage)
        with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
            for rows in in_large_batches(chain.from_iterable(map(work.read, task.pieces))):
                writer.write_batch(rows)
        return file.store(stem, "parquet")

    def _close_to_thresholds(self, decisions: Decisions, span: DocumentRange) -> Iterator[_Close]:
        selection = self.selection
        for group, start in zip(span.groups, accumulate((g.rows for g in span.groups), initial=0), strict=False):
            thresholds = selection.quality.thresholds.get(selection.sources.inputs[group.source].name)
            for measures in selection.measures.read([group], "quality") if thresholds else ():
                own = decisions.rows(start, start + len(measures))
                for rule, threshold in (thresholds or {}).items():
                    values = RULES[rule].values(measures)
                    failing = (own.statuses == STATUS_OF["quality"]) & (own.matches == rule)
                    for fails, side in ((True, failing), (False, own.stay & ~np.isnan(values))):
                        if len(places := np.flatnonzero(side)):
                            place = int(places[np.argmin(abs(values[places] - threshold))])
                            value = float(values[place])
                            yield _Close(rule, fails, abs(value - threshold), span.start + start + place, value)
                start += len(measures)

    def _rows(self, places: pa.RecordBatch, statuses: Ints, matches: Ints, copies: pa.RecordBatch) -> pa.RecordBatch:
        is_mix = self.selection.sources.is_mix
        words = [
            name and place_name(f"{name}:{source}" if is_mix else source, row, id)
            for name, source, row, id in zip(*(column.to_pylist() for column in copies.columns), strict=True)
        ]
        for reason, filter in self.selection.filters.items():
            own = np.flatnonzero(statuses == STATUS_OF[reason])
            for place, found in zip(own.tolist(), filter.describe(matches[own]), strict=True):
                words[place] = found
        reasons = arrays.take(arrays.strings(list(STATUS_OF)), statuses - len(Status))
        columns = [*places.columns, reasons, arrays.strings(words), *copies.columns]
        return pa.RecordBatch.from_arrays(columns, schema=_SCHEMA)


def _closest(found: Iterable[_Close]) -> list[_Close]:
    """The one on each side of each rule."""
    return [next(own) for _, own in groupby(sorted(found), lambda close: (close.rule, close.fails))]


def _clusters(asked: Exchange, span: DocumentRange) -> dict[int, int]:
    sizes = np.zeros(span.cost, np.int64)
    for pairs in asked.read(span.number):
        np.add.at(sizes, arrays.view(pairs["match"]) - span.start, 1)
    largest = np.argsort(-sizes, kind="stable")[:_CLUSTERS].tolist()
    return {span.start + place: int(sizes[place]) for place in largest if sizes[place]}


def _examples(decisions: Decisions, span: DocumentRange) -> list[_Drawn]:
    examples = []
    for reason, count in _EXAMPLES.items():
        own = np.flatnonzero(decisions.statuses == STATUS_OF[reason])
        keys = seeded_keys(0, span.start + own)
        for index in np.argsort(keys)[:count].tolist():
            place = int(own[index])
            examples.append(_Drawn(int(keys[index]), reason, span.start + place, int(decisions.matches[place])))
    return examples


def _report(selection: Selection, listed: list[_Listed], figures: SelectFigures, seen: Seen, stem: str) -> Part:
    page = FileWriter(selection.work.storage)
    page.write(render_selection(_page(selection, listed, figures, seen)))
    return page.store(stem, "html")


def _page(selection: Selection, listed: list[_Listed], figures: SelectFigures, seen: Seen) -> Page:
    sizes = {number: size for receipt in listed for number, size in receipt.clusters.items()}
    largest = sorted(sizes, key=lambda number: (-sizes[number], number))[:_CLUSTERS]
    drawn = sorted(example for receipt in listed for example in receipt.examples)
    chosen = [e for reason, count in _EXAMPLES.items() for e in [e for e in drawn if e.reason == reason][:count]]
    close = _closest(close for receipt in listed for close in receipt.close)
    copied = [example.match for example in chosen if example.reason not in selection.filters]
    numbers = {*largest, *copied, *(example.number for example in chosen), *(own.number for own in close)}
    shown = _documents(selection.sources, numbers)

    def match_of(example: _Drawn) -> Shown:
        if example.reason not in selection.filters:
            return shown[example.match]
        match = np.array([example.match])
        text = selection.index.texts(match)[0] if selection.index and example.reason == "benchmark" else ""
        return Shown(str(selection.filters[example.reason].describe(match)[0]), text)

    thresholds = selection.quality.in_force
    special, whitespace = _tokens_seen(selection.sources, seen)
    return Page(
        figures=figures,
        settings=SelectionSpec(selection.sources, selection.options, selection.mix).settings().get("select", {}),
        clusters=[Cluster(sizes[number], shown[number]) for number in largest],
        examples=[Example(example.reason, shown[example.number], match_of(example)) for example in chosen],
        borderline=[
            Borderline(RULES[own.rule].name, thresholds[own.rule], own.fails, own.value, shown[own.number])
            for own in close
        ],
        special=special,
        whitespace=whitespace,
    )


def _tokens_seen(sources: Sources, seen: Seen) -> tuple[dict[str, int], dict[str, int]]:
    """The count of each special token, and of the commonest whitespace tokens. The output's statistics name them."""
    stats = sources.inputs[0].snapshot.read_json(STATS, Stats)
    special = {token.token: int(seen.counts[token.id]) for token in stats.special_tokens}
    whitespace = Counter[str]()
    for token in stats.whitespace.by_token:
        whitespace[token.text] += int(seen.counts[token.id])
    return special, dict((+whitespace).most_common(_SHOWN_WHITESPACE))


def _documents(sources: Sources, numbers: set[int]) -> dict[int, Shown]:
    if not numbers:
        return {}
    decode = sources.inputs[0].snapshot.spec().compiled.decode
    shown = {}
    end = 0
    for source in sources.inputs:
        for part in source.snapshot.manifest.parts:
            start = end
            end += part.rows
            if not any(start <= number < end for number in numbers):
                continue
            for rows in source.snapshot.batches(parts=[part]):
                for number in numbers.intersection(range(start, start + len(rows))):
                    (row,) = rows.slice(number - start, 1).to_pylist()
                    file = f"{source.name}:{row['source']}" if sources.is_mix else row["source"]
                    text = decode(row[IDS][:_MOST_TOKENS_SHOWN], skip_special_tokens=not source.is_chat)
                    shown[number] = Shown(place_name(file, row["row"], row["id"]), text)
                start += len(rows)
    return shown
