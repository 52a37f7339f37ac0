"""The select job: the list of every document that is left out, and a report on them."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.corpus.items import place_name
from pipeline.jobs.job import Phase
from pipeline.jobs.pool import Report
from pipeline.jobs.work import Range, Receipt, WorkPhase
from pipeline.report.selection import Cluster, Example, Page, Shown, render_selection
from pipeline.selection.census import REASONS, Fate, verdicts_of
from pipeline.selection.documents import seeded_keys
from pipeline.selection.exchange import Exchange, in_passes
from pipeline.selection.job import DerivedJob, Files
from pipeline.selection.pairs import Pairing
from pipeline.selection.select import Choice, Selection
from pipeline.selection.sources import Span
from pipeline.stats.selection import SelectFigures
from pipeline.store.derived import DerivedFolder
from pipeline.store.parts import IDS, FileWriter, PartWriter
from pipeline.store.snapshot import REPORT

REMOVED = "removed.parquet"
_PLACE = {"name": pa.string(), "source": pa.string(), "row": pa.int64(), "id": pa.string()}
_MATCH = {f"match_{name}": kind for name, kind in _PLACE.items()}
_SCHEMA = pa.schema(_PLACE | {"reason": pa.string(), "match": pa.string()} | _MATCH)
_CLUSTERS = 10
_EXAMPLES = {Fate.BENCHMARK: 6, Fate.NEAR: 6, Fate.EXACT: 2}
_ROWS_AT_A_TIME = 1 << 16
_MOST_TOKENS_SHOWN = 100_000


class _Listed(Receipt, frozen=True, kw_only=True):
    """A span's largest `clusters` as (removed copies, number), and `examples` as (lot, fate, number, match)."""

    clusters: list[tuple[int, int]]
    examples: list[tuple[int, int, int, int]]


class SelectJob(DerivedJob[SelectFigures]):
    """Without `explains`, it only counts."""

    def __init__(self, folder: DerivedFolder[SelectFigures], selection: Selection, *, explains: bool) -> None:
        super().__init__(folder, selection, selection.settings())
        self._explains = explains

    def is_entry(self, name: str) -> bool:
        return name == REPORT

    def warn_of_leaks(self) -> None:
        """Nothing is trained on this folder."""

    def write(self, choice: Choice) -> Generator[Phase[Any], None, tuple[SelectFigures, Files]]:
        figures = choice.figures()
        if not self._explains:
            return figures, {}
        lister, spans = _Lister(choice), self.selection.sources.spans
        pairing, with_copies = Pairing(self.work, self.selection.sources), lister.spans_with_copies()
        asked = yield from pairing.deal("gathering copies", with_copies, lister.copies, by="match")
        named = yield from pairing.look_up("naming copies", asked, lister.matches, _MATCH)
        listed = yield from WorkPhase(
            self.work, "listing", spans, partial(lister.list_span, asked, named), _Listed
        ).run()
        task, report = Range("the report", 1), partial(_Reporter(choice).report, listed, figures)
        (receipt,) = yield from WorkPhase(self.work, "reporting", [task], report, Receipt, is_last=True).run()
        return figures, dict(zip((REMOVED, REPORT), receipt.files, strict=True))


@dataclass(frozen=True)
class _Lister:
    choice: Choice

    def spans_with_copies(self) -> list[Span]:
        counts = [sum(census.documents[Fate.EXACT :]) for census in self.choice.censuses]
        return [span for span in self.choice.selection.sources.spans if any(counts[g.number] for g in span.groups)]

    def copies(self, span: Span) -> Iterator[tuple[Ints, Ints]]:
        verdicts = verdicts_of(span, self.choice.work, self.choice.censuses)
        own = np.flatnonzero(verdicts.fates >= Fate.EXACT)
        yield span.start + own, verdicts.matches[own]

    def _places(self, span: Span) -> pa.RecordBatch:
        sources, pieces = self.choice.selection.sources, []
        for group in span.groups:
            name = arrays.strings([sources.each[group.source].name])
            for _, rows in sources.batches(group):
                # A copy, since a view would keep the tokens in memory.
                own = arrays.take(rows.select(["source", "row", "id"]), np.arange(len(rows)))
                pieces.append(own.add_column(0, "name", arrays.take(name, np.zeros(len(rows), np.int64))))
        return pa.concat_batches(pieces)

    def matches(self, span: Span) -> pa.RecordBatch:
        return self._places(span).rename_columns(list(_MATCH))

    def list_span(self, asked: Exchange, named: Exchange, span: Span, stem: str, report: Report) -> _Listed:
        work, verdicts = self.choice.work, verdicts_of(span, self.choice.work, self.choice.censuses)
        removed, writer = np.flatnonzero(verdicts.fates >= Fate.LENGTH), PartWriter(work.storage, stem, 2**62, "zstd")
        if len(removed):
            places = self._places(span)
            # The first row is all null, for the documents that are no copies.
            nulls = pa.RecordBatch.from_arrays([pa.nulls(1, f.type) for f in named.schema], schema=named.schema)
            answers = pa.concat_batches([nulls, *named.read(span.number)])
            answer_of = np.zeros(span.cost, np.int64)
            answer_of[arrays.view(answers["number"][1:]) - span.start] = np.arange(1, len(answers))
            for some in np.split(removed, range(_ROWS_AT_A_TIME, len(removed), _ROWS_AT_A_TIME)):
                matches = arrays.take(answers.select(list(_MATCH)), answer_of[some])
                writer.add(
                    self._rows(arrays.take(places, some), verdicts.fates[some], verdicts.matches[some], matches), 0
                )
        sizes = np.zeros(span.cost, np.int64)
        for pairs in asked.read(span.number):
            np.add.at(sizes, arrays.view(pairs["match"]) - span.start, 1)
        largest = np.argsort(-sizes, kind="stable")[:_CLUSTERS].tolist()
        examples = []
        for fate, count in _EXAMPLES.items():
            own = np.flatnonzero(verdicts.fates == fate)
            lots = seeded_keys(0, span.start + own)
            for index in np.argsort(lots)[:count].tolist():
                examples.append(
                    (int(lots[index]), int(fate), span.start + int(own[index]), int(verdicts.matches[own[index]]))
                )
        report(span.cost, 0, 0)
        clusters = [(int(sizes[place]), span.start + place) for place in largest if sizes[place]]
        return _Listed(files=writer.finish(), clusters=clusters, examples=examples)

    def _rows(self, places: pa.RecordBatch, fates: Ints, numbers: Ints, matches: pa.RecordBatch) -> pa.RecordBatch:
        is_mix, index = self.choice.selection.sources.is_mix, self.choice.index
        words = [
            name and place_name(f"{name}:{source}" if is_mix else source, row, id)
            for name, source, row, id in zip(*(column.to_pylist() for column in matches.columns), strict=True)
        ]
        if index and len(leaks := np.flatnonzero(fates == Fate.BENCHMARK)):
            for leak, item in zip(leaks.tolist(), index.names(numbers[leaks]), strict=True):
                words[leak] = item
        reasons = arrays.take(arrays.strings([REASONS.get(fate, "") for fate in Fate]), fates)
        return pa.RecordBatch.from_arrays(
            [*places.columns, reasons, arrays.strings(words), *matches.columns], schema=_SCHEMA
        )


@dataclass(frozen=True)
class _Reporter:
    choice: Choice

    def report(self, listed: list[_Listed], figures: SelectFigures, task: Range, stem: str, report: Report) -> Receipt:
        import pyarrow.parquet as pq

        work = self.choice.work
        table, page = FileWriter(work.storage), FileWriter(work.storage)
        with pq.ParquetWriter(table, _SCHEMA, compression="zstd") as writer:
            for rows in in_passes(rows for receipt in listed for file in receipt.files for rows in work.read(file)):
                writer.write_batch(rows)
        page.write(render_selection(self._page(listed, figures)))
        return Receipt(files=[table.store(stem, "parquet"), page.store(stem, "html")])

    def _page(self, listed: list[_Listed], figures: SelectFigures) -> Page:
        clusters = sorted((c for receipt in listed for c in receipt.clusters), key=lambda c: (-c[0], c[1]))[:_CLUSTERS]
        drawn = sorted(example for receipt in listed for example in receipt.examples)
        pairs = [
            (fate, number, match)
            for fate, count in _EXAMPLES.items()
            for _, _, number, match in [example for example in drawn if example[1] == fate][:count]
        ]
        items = [match for fate, _, match in pairs if fate == Fate.BENCHMARK]
        numbers = {number for _, number in clusters} | {number for _, number, _ in pairs}
        shown = self._documents(numbers | {match for fate, _, match in pairs if fate != Fate.BENCHMARK})
        leaked: dict[int, Shown] = {}
        if items and (index := self.choice.index):
            leaked = dict(
                zip(items, map(Shown, index.names(np.array(items)), index.texts(np.array(items))), strict=True)
            )
        return Page(
            figures=figures,
            settings=self.choice.selection.settings().get("select", {}),
            clusters=[Cluster(copies, shown[number]) for copies, number in clusters],
            examples=[
                Example(REASONS[fate], shown[number], (leaked if fate == Fate.BENCHMARK else shown)[match])
                for fate, number, match in pairs
            ],
        )

    def _documents(self, numbers: set[int]) -> dict[int, Shown]:
        sources, shown, start = self.choice.selection.sources, {}, 0
        decode = sources.each[0].snapshot.spec().compiled.decode if numbers else None
        for source in sources.each:
            for part in source.snapshot.manifest.parts:
                first, start = start, start + part.rows
                for rows in source.snapshot.batches(parts=[part]) if any(first <= n < start for n in numbers) else ():
                    for number in (n for n in numbers if first <= n < first + len(rows)):
                        assert decode is not None
                        (row,) = rows.slice(number - first, 1).to_pylist()
                        file = f"{source.name}:{row['source']}" if sources.is_mix else row["source"]
                        text = decode(row[IDS][:_MOST_TOKENS_SHOWN], skip_special_tokens=not source.is_chat)
                        shown[number] = Shown(place_name(file, row["row"], row["id"]), text)
                    first += len(rows)
        return shown
