"""Leave out documents that quote a test set of `select.benchmarks`. This is known as decontamination.

A test set consists of items, such as one question with its answers, and an item has one or more strings. One task reads
all items and builds an index of their phrases and their short questions (see `benchmark_index.py`). The workers then
search each document for those.

A match is the index of the first item that a document quotes. Items are numbered through all files.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, in_groups
from pipeline.config import CorpusConfig, SelectConfig
from pipeline.errors import redact, some
from pipeline.execution.work import TaskReceipt, Work
from pipeline.progress import log
from pipeline.read.items import Item, list_benchmarks, read_items
from pipeline.read.shard import Identity, Shard, check_unchanged, identify
from pipeline.selection.filters.benchmark_index import ItemCollector
from pipeline.selection.filters.filter import NO_MATCH, Filter, Reason
from pipeline.selection.sources import MixInput, Sources
from pipeline.selection.words.phrases import NOT_FOUND, Phrases, lower_labels
from pipeline.selection.words.questions import Questions
from pipeline.selection.words.runs import Words
from pipeline.storage.parts import Part

if TYPE_CHECKING:
    from pipeline.selection.figures import SelectFigures

# Items are indexed in batches of about this many characters. Each item counts for a few more than it has, so that
# tiny ones do not make a huge batch.
_BATCH_CHARACTERS = 1 << 20
_ITEM_OVERHEAD = 64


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
    index: "_BenchmarkIndex | None" = None

    @classmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        if not options.benchmarks:
            return None
        for source in sources.inputs:
            source.reader.require_words()
        paths = CorpusConfig(path=options.benchmarks).paths()  # From Python, one path may be given without a list.
        return cls(paths, {shard: identify(shard) for shard in list_benchmarks(paths)}, options)

    def settings(self) -> dict[str, Any]:
        return {
            "benchmarks": list(map(redact, self.paths)),
            "benchmark_digests": {shard.source: identity.digest for shard, identity in self.files.items()},
            "benchmark_revision": 2,
        }

    def prepare(self, work: Work, sources: Sources) -> Self:
        # All sources have the same tokenizer.
        build = partial(self._build_index, work, sources.inputs[0])
        files = work.run_one("reading benchmarks", build, _IndexFiles)
        return replace(self, index=_BenchmarkIndex(work, files, self.options.overlap_words))

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        items = np.concatenate([self._index.search(words) for words in source.words.of(rows, candidates)])
        return np.where(items == NOT_FOUND, NO_MATCH, items)

    def describe(self, matches: Ints) -> list[str | None]:
        return list(self._index.item_names(matches))

    def matched_text(self, match: int) -> str:
        return self._index.item_text(match)

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """Single items are not listed. `figures` counts the leaks of each file."""
        return []

    def figures(self, counts: Counter[int]) -> dict[str, Any]:
        files = self._index.files.benchmarks
        file_ends = np.cumsum([file.items for file in files])
        file_of_item = np.searchsorted(file_ends, list(counts), side="right")
        leaks_of_file = np.bincount(file_of_item, list(counts.values()), len(files))
        counted = zip(files, leaks_of_file, strict=True)
        return {"benchmarks": [msgspec.structs.replace(file, removed=int(leaks)) for file, leaks in counted]}

    def warn(self, figures: "SelectFigures") -> None:
        unchecked = [file.name for file in figures.benchmarks if file.unchecked == file.items]
        if unchecked:
            log.warning("no item is long enough to be looked for in %s", some(unchecked))

    @property
    def _index(self) -> "_BenchmarkIndex":
        assert self.index is not None
        return self.index

    def _build_index(self, work: Work, source: MixInput, prefix: str) -> "_IndexFiles":
        """Read all items, and write the files of the index. This is a task."""
        collector = ItemCollector(source, self.options.overlap_words)
        figures: dict[str, BenchmarkFigures] = {}
        names = work.writer(prefix)
        texts = work.writer(prefix)
        items_before = 0
        all_items = read_items(list(self.files), self.options.benchmark_fields)
        for items in in_groups(all_items, _size_of, _BATCH_CHARACTERS):
            is_unchecked = collector.add(items, first_label=items_before)
            for item, unchecked in zip(items, is_unchecked.tolist(), strict=True):
                if item.file not in figures:
                    figures[item.file] = BenchmarkFigures(item.file)
                figures[item.file].items += 1
                figures[item.file].strings += len(item.strings)
                figures[item.file].unchecked += unchecked
            names.add(arrays.record_batch({"name": arrays.strings([item.name for item in items])}))
            texts.add(arrays.record_batch({"text": arrays.strings(["\n".join(item.strings) for item in items])}))
            items_before += len(items)
        # The fingerprint has the files' digests, so what was read must be what was hashed.
        check_unchanged(self.files)

        phrases = collector.phrases()
        (names_file,) = names.finish()
        (texts_file,) = texts.finish()
        return _IndexFiles(
            phrases=work.write_numbers(prefix, hash=phrases.hashes, item=phrases.labels),
            openings=work.write_numbers(prefix, hash=phrases.openings),
            other_sizes=phrases.other_sizes,
            questions=work.write_numbers(prefix, **collector.question_columns()),
            item_names=names_file,
            item_texts=texts_file,
            benchmarks=list(figures.values()),
        )


def _size_of(item: Item) -> int:
    return _ITEM_OVERHEAD + sum(map(len, item.strings))


class _IndexFiles(TaskReceipt, frozen=True, kw_only=True):
    # These three are the fields of a `Phrases`, which words/phrases.py explains.
    phrases: Part
    openings: Part
    other_sizes: list[int]
    # The columns of a `Questions`.
    questions: Part
    # These two have a row for each item.
    item_names: Part
    item_texts: Part
    benchmarks: list[BenchmarkFigures]


@dataclass(frozen=True)
class _BenchmarkIndex:
    """Reads the files of the index."""

    work: Work
    files: _IndexFiles
    overlap_words: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the loaded table, which can be large."""
        return _BenchmarkIndex, (self.work, self.files, self.overlap_words)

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
        table = self.work.read_numbers(self.files.phrases)
        openings = self.work.read_numbers(self.files.openings)
        return Phrases(self.overlap_words, self.files.other_sizes, table["hash"], table["item"], openings["hash"])

    def item_names(self, items: Ints) -> list[str]:
        names = self.work.read_whole(self.files.item_names)["name"]
        return list(arrays.take(names, items).to_pylist())

    def item_text(self, item: int) -> str:
        return str(self.work.read_whole(self.files.item_texts)["text"][item].as_py())
