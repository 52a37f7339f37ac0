"""The table of the runs of words in evaluation data, which one task builds and every other one searches."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged, in_groups
from pipeline.config import CorpusConfig, SelectConfig
from pipeline.corpus.items import Item, list_benchmarks, read_items
from pipeline.corpus.shard import Identity, Shard, check_unchanged, identify
from pipeline.jobs.work import TaskReceipt, Work
from pipeline.selection.sources import MixInput
from pipeline.stats.model import BenchmarkFigures
from pipeline.storage.parts import Part
from pipeline.tokenizer.engines.reference import TokenizersEngine
from pipeline.tokenizer.token_text import TokenText
from pipeline.words.fold import WORD
from pipeline.words.phrases import Phrases, phrases_of

_BATCH_CHARACTERS = 1 << 20


class _Indexed(TaskReceipt, frozen=True, kw_only=True):
    """The files have the phrases, the openings of the short strings, the items' names and their texts."""

    phrases: Part
    openings: Part
    names: Part
    texts: Part
    benchmarks: list[BenchmarkFigures]
    odd_sizes: list[int]


@dataclass(frozen=True)
class Index:
    """The filter for leaks. Items are numbered through all files."""

    reason: ClassVar[str] = "benchmark"
    work: Work
    receipt: _Indexed
    overlap_words: int

    @cached_property
    def phrases(self) -> Phrases:
        table, openings = map(self.work.read_whole, (self.receipt.phrases, self.receipt.openings))
        return Phrases(
            self.overlap_words,
            self.receipt.odd_sizes,
            *map(arrays.view, (table["hash"], table["item"], openings["hash"])),
        )

    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        return np.concatenate([self.phrases.search(words) for words in source.words(rows, candidates)])

    def describe(self, matches: Ints) -> list[str | None]:
        return list(arrays.take(self.work.read_whole(self.receipt.names)["name"], matches).to_pylist())

    def figures(self, leaks: Counter[int]) -> list[BenchmarkFigures]:
        """`leaks` counts the documents that quote each item."""
        files = self.receipt.benchmarks
        owners = np.searchsorted(np.cumsum([file.items for file in files]), list(leaks), side="right")
        totals = np.bincount(owners, list(leaks.values()), len(files))
        return [msgspec.structs.replace(file, removed=int(n)) for file, n in zip(files, totals, strict=True)]

    def texts(self, items: Ints) -> list[str]:
        texts: list[str] = arrays.take(self.work.read_whole(self.receipt.texts)["text"], items).to_pylist()
        return texts


@dataclass(frozen=True)
class Benchmarks:
    """The files as they were when the job was planned."""

    paths: list[str]
    files: dict[Shard, Identity]
    options: SelectConfig

    @classmethod
    def of(cls, options: SelectConfig) -> "Benchmarks":
        paths = CorpusConfig(path=options.benchmarks).paths()
        return cls(paths, {shard: identify(shard) for shard in list_benchmarks(paths)}, options)

    @property
    def digests(self) -> dict[str, str]:
        return {shard.source: identity.digest for shard, identity in self.files.items()}

    def index(self, work: Work, source: MixInput) -> Index:
        receipt = work.run_one("reading benchmarks", partial(self._build, work, source), _Indexed)
        return Index(work, receipt, self.options.overlap_words)

    def _build(self, work: Work, source: MixInput, stem: str) -> _Indexed:
        reader = _PhraseReader(source, self.options.overlap_words)
        figures: dict[str, BenchmarkFigures] = {}
        first = 0
        names = work.writer(stem)
        texts = work.writer(stem)
        for items in in_groups(
            read_items(list(self.files), self.options.benchmark_fields), _size_of, _BATCH_CHARACTERS
        ):
            owners = np.repeat(np.arange(len(items)), [len(item.strings) for item in items])
            too_short = reader.add([text for item in items for text in item.strings], first + owners)
            for item, count in zip(items, np.bincount(owners[too_short], minlength=len(items)).tolist(), strict=True):
                file = figures.get(item.file) or figures.setdefault(item.file, BenchmarkFigures(item.file))
                file.items += 1
                file.strings += len(item.strings)
                file.unchecked += count
            names.add(arrays.record_batch({"name": arrays.strings([item.name for item in items])}))
            texts.add(arrays.record_batch({"text": arrays.strings(["\n".join(item.strings) for item in items])}))
            first += len(items)
        check_unchanged(self.files)
        phrases = reader.finish()
        (names_file,) = names.finish()
        (texts_file,) = texts.finish()
        return _Indexed(
            phrases=work.write_numbers(stem, hash=phrases.hashes, item=phrases.labels),
            openings=work.write_numbers(stem, hash=phrases.openings),
            names=names_file,
            texts=texts_file,
            benchmarks=list(figures.values()),
            odd_sizes=phrases.odd_sizes,
        )


def _size_of(item: Item) -> int:
    return 64 + sum(map(len, item.strings))


class _PhraseReader:
    """Strings go through the corpus's tokenizer, so that whatever it changes or loses is the same on both sides."""

    def __init__(self, source: MixInput, size: int) -> None:
        spec = source.snapshot.spec()
        self._words = source.word_reader
        self._size = size
        self._engine = TokenizersEngine.of_spec(spec, "text")
        self._unk = TokenText.of_spec(spec).unk_id()
        self._odd_sizes: set[int] = set()
        self._found: tuple[list[Ints], ...] = tuple([np.zeros(0, kind)] for kind in (np.uint64, np.int32, np.uint64))

    def add(self, strings: list[str], items: Ints) -> Ints:
        """Returns which of the strings are too short."""
        is_too_short = self._add(self._engine.encode(arrays.strings(strings)), items)
        for text, item in zip(strings, items.tolist(), strict=True):
            if self._unk is not None and not text.isascii():
                self._add_around_unk(text, item)
        return np.flatnonzero(is_too_short)

    def _add_around_unk(self, text: str, item: int) -> None:
        """What becomes unk is gone, perhaps in only one letter case. Each run is sought as what is left of it."""
        cases = list({text, text.lower(), text.upper(), text.title()})
        ids = self._engine.encode(arrays.strings(cases))
        for case in (case for index, case in enumerate(cases) if self._unk in ids[index]):
            words = [found.span() for found in WORD.finditer(case)]
            runs = [case[a:b] for (a, _), (_, b) in zip(words, words[self._size - 1 :], strict=False)] or [case]
            self._add(self._engine.encode(arrays.strings(runs)), np.full(len(runs), item))

    def _add(self, ids: Ragged, items: Ints) -> Mask:
        is_too_short = [np.zeros(0, bool)]
        start = 0
        for words in self._words.of_ids(ids):
            found = phrases_of(words, self._size)
            labels = items[start + found.owners].astype(np.int32)
            for column, values in zip(self._found, (found.hashes, labels, found.openings), strict=True):
                column.append(values)
            self._odd_sizes |= found.odd_sizes
            is_too_short.append(found.is_too_short)
            start += len(words.hashes)
        return np.concatenate(is_too_short)

    def finish(self) -> Phrases:
        columns = list(map(np.concatenate, self._found))
        self._found = ()
        return Phrases.sorted(self._size, sorted(self._odd_sizes), *columns)
