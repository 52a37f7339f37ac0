"""Leave out documents that quote a test set of `select.benchmarks`. This is known as decontamination.

A test set consists of items, such as one question with its answers, and an item has one or more strings.

1. A task reads the items into a catalog (see `benchmark_catalog.py`).
2. Another builds an index of their phrases and short questions (see `benchmark_index.py`).
3. Each document is searched for those, and the output keeps what was found among its signatures.

So a later selection with the same test sets takes only the first step, unless the output has new parts.

A match is the index of the first item that a document quotes. Items are numbered through all files.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import CorpusConfig, SelectConfig
from pipeline.errors import redact, some
from pipeline.execution.work import TaskReceipt, Work
from pipeline.progress import log
from pipeline.read.items import list_benchmarks
from pipeline.read.shard import Identity, Shard, identify
from pipeline.selection.filters.benchmark_catalog import Catalog
from pipeline.selection.filters.benchmark_index import ItemCollector
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.signatures import Signatures, Signer
from pipeline.selection.sources import MixInput, PartGroup, Sources
from pipeline.selection.words.of_rows import Chunk
from pipeline.selection.words.phrases import NOT_FOUND, Phrases, lower_labels
from pipeline.selection.words.questions import Questions
from pipeline.selection.words.runs import Words
from pipeline.storage.parts import Part

if TYPE_CHECKING:
    from pipeline.selection.figures import SelectFigures

# The column that `add_columns` gives a batch.
_QUOTED_ITEM = "quoted item"


class BenchmarkFigures(msgspec.Struct):
    """The counts of one test set's file."""

    name: str
    items: int = 0
    strings: int = 0
    # The items that are too short to look for, even with their strings taken together.
    unchecked: int = 0
    # The documents that were left out for quoting it.
    removed: int = 0


@dataclass(frozen=True)
class BenchmarkFilter(Filter):
    """Leaves out the documents that quote an item of a test set."""

    reason: ClassVar[Reason] = Reason(
        "benchmark", "benchmark leaks", examples=6, examples_note="What both sides have is marked."
    )

    paths: list[str]
    # The files under those paths, as they were when the job was planned.
    files: dict[Shard, Identity]
    options: SelectConfig
    # This is set by `prepare`.
    catalog: Catalog | None = None
    # This is set by `with_signatures`.
    quotes: Signatures | None = None

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        if not options.benchmarks:
            return None
        for source in sources.inputs:
            source.reader.require_words()
            source.reader.require_background()
        paths = CorpusConfig(path=options.benchmarks).paths()  # From Python, one path may be given without a list.
        return cls(paths, {shard: identify(shard) for shard in list_benchmarks(paths)}, options)

    def settings(self) -> dict[str, Any]:
        return {
            "benchmarks": list(map(redact, self.paths)),
            "benchmark_digests": {shard.source: identity.digest for shard, identity in self.files.items()},
            "benchmark_revision": _QuoteSigner.revision,
        }

    def prepare(self, work: Work, sources: Sources) -> Self:
        return replace(self, catalog=Catalog.read(work, self.files, self.options.benchmark_fields))

    def signer(self) -> Signer:
        return _QuoteSigner(self.files, self.options.benchmark_fields, self.options.overlap_words, self.catalog)

    def with_signatures(self, signatures: Signatures) -> Self:
        return replace(self, quotes=signatures.only(_QuoteSigner.kind))

    def add_columns(self, group: PartGroup, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        assert self.quotes is not None
        for rows, quotes in zip(batches, self.quotes.read([group], _QuoteSigner.kind), strict=True):
            yield rows.append_column(_QUOTED_ITEM, quotes["item"])

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        items = arrays.view(rows[_QUOTED_ITEM])[candidates]
        return np.where(items == NOT_FOUND, NO_MATCH, items)

    def describe(self, matches: Ints) -> list[str | None]:
        return self._catalog.names(matches)

    def matched_text(self, match: int) -> str:
        return "\n".join(self._catalog.item(match).strings)

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """Single items are not listed. `figures` counts the leaks of each file."""
        return []

    def figures(self, counts: Counter[int]) -> dict[str, Any]:
        assert self.quotes is not None
        files = self._catalog.files.counts
        file_ends = np.cumsum([file.items for file in files])
        file_of_item = np.searchsorted(file_ends, list(counts), side="right")
        leaks_of_file = np.bincount(file_of_item, list(counts.values()), len(files))
        unchecked_of_file = self.quotes.figures(_QuoteSigner.kind) or [0] * len(files)
        counted = []
        for file, unchecked, leaks in zip(files, unchecked_of_file, leaks_of_file, strict=True):
            counted.append(BenchmarkFigures(file.name, file.items, file.strings, unchecked, int(leaks)))
        return {"benchmarks": counted}

    def warn(self, figures: "SelectFigures") -> None:
        unchecked = [file.name for file in figures.benchmarks if file.unchecked == file.items]
        if unchecked:
            log.warning("no item is long enough to be looked for in %s", some(unchecked))

    @property
    def _catalog(self) -> Catalog:
        assert self.catalog is not None
        return self.catalog


@dataclass(frozen=True)
class _QuoteSigner(Signer):
    """Gives the first item that each document quotes, or NOT_FOUND."""

    kind = "quotes"
    revision = 3
    compression = "zstd"

    files: dict[Shard, Identity]
    fields: list[str]
    overlap_words: int
    catalog: Catalog | None
    # This is set by `prepare`.
    index: "_Index | None" = None

    def inputs(self, source: MixInput) -> list[Any]:
        # A file's name decides how it is read, and the order of the files how the items are numbered.
        files = [(shard.source, identity.digest) for shard, identity in self.files.items()]
        return [*super().inputs(source), files, self.fields, self.overlap_words]

    def prepare(self, work: Work, sources: Sources) -> Self:
        # All sources have the same tokenizer.
        build = partial(self._build_index, work, sources.inputs[0])
        files = work.run_one("indexing benchmarks", build, _IndexFiles)
        return replace(self, index=_Index(work, files, self.overlap_words))

    def figures(self) -> list[int]:
        assert self.index is not None
        return self.index.files.unchecked

    def columns(self, chunk: Chunk, source: MixInput) -> dict[str, pa.Array]:
        assert self.index is not None
        return {"item": arrays.numbers(self.index.search(chunk.words_with_background()))}

    def _build_index(self, work: Work, source: MixInput, prefix: str) -> "_IndexFiles":
        """Write the files of the index. This is a task."""
        assert self.catalog is not None
        collector = ItemCollector(source, self.overlap_words)
        unchecked_of_file: Counter[str] = Counter()
        items_before = 0
        for items in self.catalog.batches():
            is_unchecked = collector.add(items, first_label=items_before)
            for item, unchecked in zip(items, is_unchecked.tolist(), strict=True):
                unchecked_of_file[item.file] += unchecked
            items_before += len(items)
        phrases = collector.phrases()
        return _IndexFiles(
            phrases=work.write_numbers(prefix, hash=phrases.hashes, item=phrases.labels),
            openings=work.write_numbers(prefix, hash=phrases.openings),
            other_sizes=phrases.other_sizes,
            questions=work.write_numbers(prefix, **collector.question_columns()),
            unchecked=list(unchecked_of_file.values()),
        )


class _IndexFiles(TaskReceipt, frozen=True, kw_only=True):
    # These three are the fields of a `Phrases`, which words/phrases.py explains.
    phrases: Part
    openings: Part
    other_sizes: list[int]
    # The columns of a `Questions`.
    questions: Part
    # For each file, how many of its items are too short to look for.
    unchecked: list[int]


@dataclass(frozen=True)
class _Index:
    """Reads the files of the index."""

    work: Work
    files: _IndexFiles
    overlap_words: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the loaded table, which can be large."""
        return _Index, (self.work, self.files, self.overlap_words)

    def search(self, words: Words) -> Ints:
        """Return, for each document, the first item that it quotes, or NOT_FOUND."""
        items = self._phrases.search(words)
        by_question = self._questions.search(words)
        documents = np.flatnonzero(by_question != NOT_FOUND)
        lower_labels(items, documents, by_question[documents])
        return items

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self.overlap_words, self.work.read_numbers(self.files.questions))

    @cached_property
    def _phrases(self) -> Phrases:
        # The file has a single batch. `read_numbers` would copy it.
        table = next(self.work.read(self.files.phrases))
        hashes, items = arrays.view(table["hash"]), arrays.view(table["item"])
        openings = self.work.read_numbers(self.files.openings)
        return Phrases(self.overlap_words, self.files.other_sizes, hashes, items, openings["hash"])
