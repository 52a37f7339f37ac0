"""The job of `tokenmill select`: write removed.parquet, which lists every document that is left out, and a report.

The list names each removed copy's *original*: its match, which stayed in its place. A selection knows the original
only by its number, and it may lie anywhere in a corpus that does not fit in memory. So the names are fetched through
exchanges (buckets on disk), with one bucket for each span of documents:

1. gathering copies: each span sends a pair (copy, original) to the bucket of the original's span.
2. naming copies: each span adds the file, row and id of its originals, and sends the pairs back to the copies' spans.
3. listing: each span writes its piece of the list, and picks candidates for the report's examples (see examples.py).
4. writing the list: the pieces are joined into Parquet files.
5. counting and reporting: the tokens that the model will see are counted, and one task renders the report.

An original is what `dedup/` calls a survivor. It has nothing to do with the original groups of `sources.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.execution.exchange import Exchange, in_large_batches
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.derived import DerivedFolder, Files
from pipeline.output.snapshot import REPORT
from pipeline.read.items import record_name
from pipeline.selection.dedup.pairs import Pairing, rows_at
from pipeline.selection.examples import Candidates, build_page, pick_candidates
from pipeline.selection.figures import Removed, SelectFigures
from pipeline.selection.filters import COPY_REASONS
from pipeline.selection.job import DerivedJob, Request
from pipeline.selection.report import render_selection
from pipeline.selection.seen import Seen, count_seen
from pipeline.selection.select import Selection
from pipeline.selection.sources import DocumentRange
from pipeline.selection.statuses import STATUS_OF, Decisions, Status, decisions_of
from pipeline.storage.parts import FileWriter, Part

# A longer list is written as several files, by several tasks.
ROWS_A_FILE = 100_000_000
_ROWS_AT_A_TIME = 1 << 16
# The columns that identify a document: its source's name in the mix, its file, its row there, and its own id.
_DOCUMENT_COLUMNS = {"name": pa.string(), "source": pa.string(), "row": pa.int64(), "id": pa.string()}
# The same for a copy's original.
_ORIGINAL_COLUMNS = {f"match_{name}": kind for name, kind in _DOCUMENT_COLUMNS.items()}
_LIST_SCHEMA = pa.schema(_DOCUMENT_COLUMNS | {"reason": pa.string(), "match": pa.string()} | _ORIGINAL_COLUMNS)


class SelectJob(DerivedJob[SelectFigures]):
    """Makes a selection for a person to inspect. `explains` is false without `select.dir`: it then only counts."""

    trains = False

    def __init__(self, folder: DerivedFolder[SelectFigures], request: Request, *, explains: bool) -> None:
        self._explains = explains
        self.is_temporary = not explains
        super().__init__(folder, request)

    def prepare(self) -> dict[str, Any]:
        """This job has no keys besides those of the selection."""
        return {}

    def is_entry(self, name: str) -> bool:
        return name == REPORT

    def write(self, selection: Selection) -> tuple[SelectFigures, Files]:
        figures = selection.figures()
        if not self._explains:
            return figures, {}
        lister = _Lister(selection)
        pairing = Pairing(self.work, selection.sources)
        by_original = pairing.partition("gathering copies", lister.spans_with_copies(), lister.copy_pairs, by="match")
        by_copy = pairing.look_up("naming copies", by_original, lister.name_originals, _ORIGINAL_COLUMNS)
        list_span = partial(lister.list_span, by_original, by_copy)
        listed = self.work.map("listing", selection.sources.spans, list_span, _ListedSpan)

        list_files = _plan_list_files(listed, figures.removed)
        written = self.work.map("writing the list", list_files, partial(_write_list_file, self.work), Part)
        files: Files = {task.name: file for task, file in zip(list_files, written, strict=True)}

        candidates = [span.candidates for span in listed]
        report = partial(_write_report, selection, figures, self.settings, candidates, count_seen(selection))
        files[REPORT] = self.work.run_one("reporting", report, Part, is_last=True)
        return figures, files


def list_pattern(removed: Removed) -> str:
    """Return the name of the list's file, with a `*` for the number if there are several."""
    return "removed-*.parquet" if removed.total() > ROWS_A_FILE else "removed.parquet"


class _ListedSpan(TaskReceipt, frozen=True, kw_only=True):
    """One span's piece of the list, as Arrow files, and what it offers for the report."""

    pieces: list[Part]
    candidates: Candidates


@dataclass(frozen=True)
class _Lister:
    """The tasks of the first three phases. An index here counts from the start of its span."""

    selection: Selection

    def spans_with_copies(self) -> list[DocumentRange]:
        def has_copies(group_number: int) -> bool:
            documents = self.selection.counts[group_number].documents
            return any(documents[STATUS_OF[reason.name]] for reason in COPY_REASONS)

        return [span for span in self.selection.sources.spans if any(has_copies(g.number) for g in span.groups)]

    def copy_pairs(self, span: DocumentRange) -> Iterator[tuple[Ints, Ints]]:
        """Yield the numbers of the span's removed copies, and those of their originals."""
        decisions = self._decisions(span)
        copies = np.flatnonzero(decisions.are_copies)
        yield span.start + copies, decisions.matches[copies]

    def name_originals(self, span: DocumentRange, indices: Ints) -> pa.RecordBatch:
        return self._identify(span, indices).rename_columns(list(_ORIGINAL_COLUMNS))

    def list_span(self, by_original: Exchange, by_copy: Exchange, span: DocumentRange, prefix: str) -> _ListedSpan:
        decisions = self._decisions(span)
        writer = self.selection.work.writer(prefix)
        removed = np.flatnonzero(decisions.are_removed)
        if len(removed):
            documents = self._identify(span, removed)
            originals, original_row_of = _read_originals(by_copy, span)
            for start in range(0, len(removed), _ROWS_AT_A_TIME):
                indices = removed[start : start + _ROWS_AT_A_TIME]
                rows = self._list_rows(
                    documents=documents.slice(start, len(indices)),
                    statuses=decisions.statuses[indices],
                    matches=decisions.matches[indices],
                    originals=arrays.take(originals, original_row_of[indices]),
                )
                writer.add(rows)
        candidates = pick_candidates(self.selection, span, decisions, _count_copies(by_original, span))
        return _ListedSpan(pieces=writer.finish(), candidates=candidates)

    def _list_rows(
        self, documents: pa.RecordBatch, statuses: Ints, matches: Ints, originals: pa.RecordBatch
    ) -> pa.RecordBatch:
        """Return rows of the list. The column `match` has a copy's original, or what a filter found, in words."""
        descriptions: list[str | None] = []
        for name, file, row, record_id in zip(*(column.to_pylist() for column in originals.columns), strict=True):
            if name is None:
                descriptions.append(None)
            else:
                file = f"{name}:{file}" if self.selection.sources.is_mix else file
                descriptions.append(record_name(file, row, record_id))
        for reason, each_filter in self.selection.filters.items():
            filtered = np.flatnonzero(statuses == STATUS_OF[reason])
            for index, description in zip(filtered.tolist(), each_filter.describe(matches[filtered]), strict=True):
                descriptions[index] = description

        reason_indices = statuses - len(Status)  # The statuses of removed documents are numbered after `Status`'s.
        reasons = arrays.take(arrays.strings(list(STATUS_OF)), reason_indices)
        columns = [*documents.columns, reasons, arrays.strings(descriptions), *originals.columns]
        return pa.RecordBatch.from_arrays(columns, schema=_LIST_SCHEMA)

    def _identify(self, span: DocumentRange, indices: Ints) -> pa.RecordBatch:
        """Return the `_DOCUMENT_COLUMNS` of the documents at these sorted indices."""
        return rows_at(self._document_columns(span), indices)

    def _document_columns(self, span: DocumentRange) -> Iterator[pa.RecordBatch]:
        sources = self.selection.sources
        for group in span.groups:
            name = arrays.strings([sources.inputs[group.source].name])
            for _, rows in sources.batches(group):
                repeated_name = arrays.take(name, np.zeros(len(rows), np.int64))
                yield rows.select(["source", "row", "id"]).add_column(0, "name", repeated_name)

    def _decisions(self, span: DocumentRange) -> Decisions:
        return decisions_of(span, self.selection.work, self.selection.counts)


def _read_originals(by_copy: Exchange, span: DocumentRange) -> tuple[pa.RecordBatch, Ints]:
    """Return a table of the originals of a span's copies, and each document's row in that table.

    Row 0 is all null, and is the row of every document that is not a copy.
    """
    null_row = pa.RecordBatch.from_arrays([pa.nulls(1, field.type) for field in by_copy.schema], schema=by_copy.schema)
    pairs = pa.concat_batches([null_row, *by_copy.read(span.number)])
    row_of_document = np.zeros(span.end - span.start, np.int64)
    row_of_document[arrays.view(pairs["number"][1:]) - span.start] = np.arange(1, len(pairs))
    return pairs.select(list(_ORIGINAL_COLUMNS)), row_of_document


def _count_copies(by_original: Exchange, span: DocumentRange) -> Ints:
    """Return, for each document of a span, how many copies of it were removed."""
    counts = np.zeros(span.end - span.start, np.int64)
    for pairs in by_original.read(span.number):
        np.add.at(counts, arrays.view(pairs["match"]) - span.start, 1)
    return counts


@dataclass(frozen=True)
class _ListFile:
    """A task that writes one file of the list. `name` is the file's, and `cost` is its count of rows."""

    name: str
    cost: int
    pieces: list[Part]


def _plan_list_files(listed: list[_ListedSpan], removed: Removed) -> list[_ListFile]:
    pattern = list_pattern(removed)
    pieces = [piece for span in listed for piece in span.pieces]
    # An empty list is still written, as one file without rows.
    pieces_of_files = in_groups(pieces, lambda piece: piece.rows, ROWS_A_FILE) if "*" in pattern else [pieces]
    files = []
    for number, file_pieces in enumerate(pieces_of_files):
        name = pattern.replace("*", f"{number:05}")
        files.append(_ListFile(name, sum(piece.rows for piece in file_pieces), file_pieces))
    return files


def _write_list_file(work: Work, task: _ListFile, prefix: str) -> Part:
    import pyarrow.parquet as pq  # It is slow to import, and few tasks need it.

    file = FileWriter(work.storage)
    batches = chain.from_iterable(map(work.read, task.pieces))
    with pq.ParquetWriter(file, _LIST_SCHEMA, compression="zstd") as writer:
        for rows in in_large_batches(batches):
            writer.write_batch(rows)
    return file.store(prefix, "parquet")


def _write_report(
    selection: Selection,
    figures: SelectFigures,
    settings: dict[str, Any],
    candidates: list[Candidates],
    seen: Seen,
    prefix: str,
) -> Part:
    file = FileWriter(selection.work.storage)
    file.write(render_selection(build_page(selection, figures, settings.get("select", {}), candidates, seen)))
    return file.store(prefix, "html")
