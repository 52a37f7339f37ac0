"""The table of the runs of words in evaluation data, which one task builds and every other one searches."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import CorpusConfig, SelectConfig
from pipeline.corpus.items import Item, list_benchmarks, read_items
from pipeline.corpus.shard import Identity, Shard, check_unchanged, identify
from pipeline.jobs.job import Phase
from pipeline.jobs.pool import Report
from pipeline.jobs.work import Range, Receipt, Work, WorkPhase
from pipeline.selection.sources import Source
from pipeline.stats.selection import BenchmarkFigures
from pipeline.store.parts import PartWriter
from pipeline.tokenizer.engine import TokenizersEngine
from pipeline.tokenizer.surfaces import Surfaces
from pipeline.words.fold import WORD
from pipeline.words.phrases import LEAST_WORDS, Phrases, phrases_of

_BATCH_CHARACTERS = 1 << 20


class _Indexed(Receipt, frozen=True, kw_only=True):
    """`files` has the phrases, the openings of the short strings, the items' names and their texts."""

    benchmarks: list[BenchmarkFigures]


@dataclass(frozen=True)
class Index:
    """Items are numbered through all files."""

    work: Work
    receipt: _Indexed
    overlap_words: int

    @cached_property
    def phrases(self) -> Phrases:
        table, openings = map(self.work.read_whole, self.receipt.files[:2])
        return Phrases(self.overlap_words, *map(arrays.view, (table["hash"], table["item"], openings["hash"])))

    def count_by_file(self, items: Ints) -> list[int]:
        ends = np.cumsum([file.items for file in self.receipt.benchmarks])
        counts: list[int] = np.bincount(np.searchsorted(ends, items, side="right"), minlength=len(ends)).tolist()
        return counts

    def figures(self, leaks: Iterable[list[int]]) -> list[BenchmarkFigures]:
        totals = sum(map(np.array, leaks), np.zeros(len(self.receipt.benchmarks), np.int64)).tolist()
        return [msgspec.structs.replace(b, removed=n) for b, n in zip(self.receipt.benchmarks, totals, strict=True)]

    def names(self, items: Ints) -> list[str]:
        names: list[str] = arrays.take(self.work.read_whole(self.receipt.files[2])["name"], items).to_pylist()
        return names

    def texts(self, items: Ints) -> list[str]:
        texts: list[str] = arrays.take(self.work.read_whole(self.receipt.files[3])["text"], items).to_pylist()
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

    def index(self, work: Work, source: Source) -> Generator[Phase[Any], None, Index]:
        task, build = Range("the benchmarks", 1), partial(self._build, work, source)
        (receipt,) = yield from WorkPhase(work, "reading benchmarks", [task], build, _Indexed).run()
        return Index(work, receipt, self.options.overlap_words)

    def _build(self, work: Work, source: Source, task: Range, stem: str, report: Report) -> _Indexed:
        reader, figures, first = _PhraseReader(source, self.options.overlap_words), dict[str, BenchmarkFigures](), 0
        names, texts = (PartWriter(work.storage, stem, 2**62, "zstd") for _ in range(2))
        for items in _in_batches(read_items(list(self.files), self.options.benchmark_fields)):
            owners = np.repeat(np.arange(len(items)), [len(item.strings) for item in items])
            too_short = reader.add([text for item in items for text in item.strings], first + owners)
            for item, count in zip(items, np.bincount(owners[too_short], minlength=len(items)).tolist(), strict=True):
                file = figures.get(item.file) or figures.setdefault(item.file, BenchmarkFigures(item.file))
                file.items += 1
                file.strings += len(item.strings)
                file.unchecked += count
            names.add(arrays.record_batch({"name": arrays.strings([item.name for item in items])}), 0)
            texts.add(arrays.record_batch({"text": arrays.strings(["\n".join(item.strings) for item in items])}), 0)
            first += len(items)
        for shard, identity in self.files.items():
            check_unchanged(shard, identity)
        phrases = reader.finish()
        table = {"hash": arrays.numbers(phrases.hashes), "item": arrays.numbers(phrases.labels)}
        files = [work.write(arrays.record_batch(c), stem) for c in (table, {"hash": arrays.numbers(phrases.openings)})]
        return _Indexed(files=[*files, *names.finish(), *texts.finish()], benchmarks=list(figures.values()))


def _in_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    held, size = [], 0
    for item in items:
        held.append(item)
        size += 64 + sum(map(len, item.strings))
        if size >= _BATCH_CHARACTERS:
            yield held
            held, size = [], 0
    if held:
        yield held


class _PhraseReader:
    """Strings go through the corpus's tokenizer, so that whatever it changes or loses is the same on both sides."""

    def __init__(self, source: Source, size: int) -> None:
        spec, self._words, self._size = source.snapshot.spec(), source.word_reader, size
        self._engine, self._unk = TokenizersEngine.of_spec(spec, "text"), Surfaces.of_spec(spec).unk_id()
        self._found: tuple[list[Ints], ...] = tuple([np.zeros(0, kind)] for kind in (np.uint64, np.int32, np.uint64))

    def add(self, strings: list[str], items: Ints) -> Ints:
        """Returns which of the strings are too short."""
        lengths = self._add(self._engine.encode(arrays.strings(strings)), items)
        for text, item in zip(strings, items.tolist(), strict=True) if self._unk is not None else ():
            if not text.isascii():
                self._add_around_unk(text, item)
        return np.flatnonzero(lengths < min(LEAST_WORDS, self._size))

    def _add_around_unk(self, text: str, item: int) -> None:
        """What becomes unk is gone, perhaps in only one letter case. Each run is sought as what is left of it."""
        cases = list({text, text.lower(), text.upper(), text.title()})
        ids = self._engine.encode(arrays.strings(cases))
        for case in (case for index, case in enumerate(cases) if self._unk in ids[index]):
            words = [found.span() for found in WORD.finditer(case)]
            runs = [case[a:b] for (a, _), (_, b) in zip(words, words[self._size - 1 :], strict=False)] or [case]
            self._add(self._engine.encode(arrays.strings(runs)), np.full(len(runs), item))

    def _add(self, ids: Ragged, items: Ints) -> Ints:
        lengths: list[Ints] = [np.zeros(0, np.int64)]
        start = 0
        for words in self._words.of_ids(ids):
            hashes, owners, openings = phrases_of(words, self._size)
            for found, values in zip(
                self._found, (hashes, items[start + owners].astype(np.int32), openings), strict=True
            ):
                found.append(values)
            lengths.append(words.hashes.lengths)
            start += len(words.hashes)
        return np.concatenate(lengths)

    def finish(self) -> Phrases:
        columns = list(map(np.concatenate, self._found))
        self._found = ()
        return Phrases.sorted(self._size, *columns)
