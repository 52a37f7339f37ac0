"""Draw a seeded sample from across a corpus, and stream it. Vocabularies are learned and compared on such a sample.

The idea is to give each piece of text a random score, and to take the pieces with the highest scores until the sample
is full. A sample for training may be larger than memory, so one reading finds the score that is needed, and a second
yields the text:

1. Long documents are cut into *passages*, so that one book cannot fill the sample. Each passage gets its score, a
   *level*, from a seeded hash of its text. Half of the passages reach level 64, a quarter level 128, and so on.
2. `plan_sample` reads the corpus, and adds up the bytes at each level. That shows the lowest level from which on the
   passages fit into the sample.
3. `Sample.batches` reads the corpus again, and yields the passages of that level and above.

`hold_sample` gives the same sample from one reading, if it fits in memory.

A passage's chance does not depend on where it stands, so the sample is fair even if a file is sorted. Up to
`_REMEMBERED_PASSAGES`, it is also the same however the corpus is divided into files.

A *balanced* sample gives each group, such as a language, a share in proportion to the square root of its size. Groups
of 900 MB and 9 MB then stand at 10 to 1, and not at 100 to 1. A group that is smaller than its share is repeated.

Reading terabytes twice would take days. Of a huge corpus, only evenly spaced units are read, each from start to end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.errors import ConfigError, CorpusError
from pipeline.progress import Progress
from pipeline.read.batch import Batch, Reject
from pipeline.read.fields import Fields
from pipeline.read.reader import in_batches, read_unit, spans_of
from pipeline.read.spans import FileRange
from pipeline.read.units import Unit

# The value of `balance_by` that groups documents by their top-level folder. Any other value names a field.
BY_FOLDER = "folder"

# A corpus is huge if it has several times this many units, and several times this many stored bytes.
_MIN_UNITS_READ = 128
_MIN_BYTES_READ = 2_000_000_000
# The units that are read also have at least this many times the sample's size.
_MIN_READ_FACTOR = 8

# A passage has about this size, and at most twice that.
_PASSAGE_BYTES = 16_000
# Each further level is reached by about 1% fewer passages, so that is how closely a sample is filled.
_LEVELS_PER_HALVING = 64
_LEVEL_COUNT = 32 * _LEVELS_PER_HALVING
# How many different passages are remembered at a time, to tell their copies apart.
_REMEMBERED_PASSAGES = 200_000

# A field with more values than this is not a label, and each group takes 16 kB to count.
_MAX_GROUPS = 5000
# A tiny group is not repeated more often, or each of its words would become a token.
_MAX_REPEATS = 32

# The name of a group. None is that of documents without the field, and of all documents if nothing is balanced.
Group = str | None
Prepare = Callable[[Batch], Batch]


def plan_sample(
    units: list[Unit],
    fields: Fields,
    *,
    megabytes: float,
    seed: int,
    balance_by: str | None = None,
    prepare: Prepare | None = None,
    whole_documents: bool = False,
) -> "Sample":
    """Read the corpus once, and return a sample of up to `megabytes` of its text, or of one passage if that is more.

    `prepare` changes each batch before it is sampled, to drop documents or mask them. With `whole_documents`, each
    document is one passage, as a pair or a conversation always is. Raises CorpusError if there is no text.
    """
    if balance_by and balance_by != BY_FOLDER:
        keep_fields = list(dict.fromkeys([*fields.corpus.keep_fields, balance_by]))
        fields = replace(fields, corpus=replace(fields.corpus, keep_fields=keep_fields))
    max_bytes = megabytes * 1e6
    cuts_documents = not whole_documents and _can_be_cut(fields)
    reader = _PassageReader(_choose_units(units, max_bytes, seed), fields, seed, balance_by, prepare, cuts_documents)
    groups = _measure_groups(reader)
    shares = _shares(groups, max_bytes)
    quotas = {name: group.quota(shares[name]) for name, group in groups.items()}
    return Sample(
        text_bytes=sum(quota.text_bytes for quota in quotas.values()),
        corpus_bytes=sum(group.corpus_bytes for group in groups.values()),
        _reader=reader,
        _quotas=quotas,
    )


class HeldSample(NamedTuple):
    """A sample that is in memory. The fields mean what those of `Sample` do."""

    batches: list[Batch]
    text_bytes: int
    corpus_bytes: int


def hold_sample(
    units: list[Unit],
    fields: Fields,
    *,
    megabytes: float,
    seed: int,
    prepare: Prepare | None = None,
    whole_documents: bool = False,
) -> HeldSample:
    """Return the sample that `plan_sample` would give without balancing, and read the corpus only once.

    The level that a passage needs can only rise as more is read. So this keeps the passages that reach the level so
    far, and in the end drops those below the final one. If the corpus is 100 times as large as the sample, what is kept
    meanwhile is about six times as large.
    """
    max_bytes = megabytes * 1e6
    cuts_documents = not whole_documents and _can_be_cut(fields)
    reader = _PassageReader(_choose_units(units, max_bytes, seed), fields, seed, None, prepare, cuts_documents)
    shortlist: list[tuple[Batch, Ints]] = []

    def keep_the_likely(passages: _Passages, groups: dict[Group, _GroupSize]) -> None:
        rows = np.flatnonzero(passages.levels >= groups[None].level_needed(max_bytes))
        shortlist.append((passages.batch.take(rows), passages.levels[rows]))

    corpus = _measure_groups(reader, keep_the_likely)[None]
    level = corpus.level_needed(max_bytes)
    batches = [batch.take(np.flatnonzero(levels >= level)) for batch, levels in shortlist if np.any(levels >= level)]
    return HeldSample(batches, int(corpus.bytes_by_level[level:].sum()), corpus.corpus_bytes)


def _can_be_cut(fields: Fields) -> bool:
    return fields.are_strings and len(fields.texts) == 1


@dataclass(frozen=True)
class Sample:
    """A sample that is planned, and can be read any number of times. It can be pickled if its `prepare` can."""

    text_bytes: int
    corpus_bytes: int  # the text of the entire corpus, which is an estimate if the corpus is huge
    _reader: "_PassageReader"
    _quotas: dict[Group, "_Quota"]

    @property
    def stored_bytes(self) -> int:
        """The size of the files that `batches` reads."""
        return self._reader.stored_bytes

    def batches(self, on_read: Callable[[int], None] = lambda count: None) -> Iterator[Batch]:
        """Yield the sample in the order of the corpus, with a row for each passage. No batch is empty.

        The counts given to `on_read` add up to `stored_bytes`.
        """
        for passages in self._reader.read(on_read):
            copies = np.zeros(len(passages.batch), np.int64)
            for name, rows in passages.rows_by_group.items():
                if quota := self._quotas.get(name):  # a file may have changed since the sample was planned
                    copies[rows] = quota.repeats + (passages.levels[rows] >= quota.min_level)
            # One batch for each copy, so that repeating a group does not make a batch larger.
            for copy in range(copies.max(initial=0)):
                yield passages.batch.take(np.flatnonzero(copies > copy))


# How much each group gets


class _Quota(NamedTuple):
    """What a group gives: all its passages `repeats` times, and once more those that reach `min_level`."""

    repeats: int
    min_level: int
    text_bytes: int


class _GroupSize:
    """The text of one group."""

    def __init__(self) -> None:
        self.bytes_by_level = np.zeros(_LEVEL_COUNT, np.int64)
        self.corpus_bytes = 0  # this includes an estimate for the units that are not read

    @property
    def read_bytes(self) -> int:
        return int(self.bytes_by_level.sum())

    def quota(self, share: float) -> _Quota:
        """Return the quota that comes closest to `share` bytes from below, and that gives at least one passage."""
        wanted_bytes = min(round(share), _MAX_REPEATS * self.read_bytes)
        repeats, rest = divmod(wanted_bytes, self.read_bytes)
        # The bytes at each level and above: [5, 3, 1] gives [9, 4, 1, 0]. The last entry stands for taking nothing.
        bytes_from_level = np.append(np.cumsum(self.bytes_by_level[::-1])[::-1], 0)
        levels_that_fit = np.flatnonzero(bytes_from_level <= rest)
        min_level = int(levels_that_fit[0])
        if not repeats:
            highest_level = int(np.flatnonzero(self.bytes_by_level)[-1])
            min_level = min(min_level, highest_level)
        return _Quota(repeats, min_level, repeats * self.read_bytes + int(bytes_from_level[min_level]))

    def level_needed(self, max_bytes: float) -> int:
        """Return the level that a passage must reach to be in a sample of this size, in which nothing is repeated."""
        return 0 if self.read_bytes <= round(max_bytes) else self.quota(max_bytes).min_level


def _measure_groups(
    reader: "_PassageReader", on_measured: Callable[["_Passages", dict[Group, _GroupSize]], None] | None = None
) -> dict[Group, _GroupSize]:
    """Read the corpus, and return the size of each group. `on_measured` gets each batch, with the sizes so far."""
    groups: dict[Group, _GroupSize] = defaultdict(_GroupSize)
    first_reject: Reject | None = None
    with Progress("sampling", reader.stored_bytes) as progress:
        for passages in reader.read(progress.advance):
            batch = passages.batch
            if first_reject is None and batch.rejects:
                first_reject = batch.rejects[0]
            for name, rows in passages.rows_by_group.items():
                np.add.at(groups[name].bytes_by_level, passages.levels[rows], batch.sizes[rows])
                groups[name].corpus_bytes += int(batch.sizes[rows].sum()) * passages.weight
            if len(groups) > _MAX_GROUPS:
                raise ConfigError(
                    f"train.balance_by={reader.balance_by} gives more than {_MAX_GROUPS:,} groups.",
                    "Name a field that has few values, such as the language.",
                )
            if on_measured:
                on_measured(passages, groups)
    groups = {name: group for name, group in groups.items() if group.read_bytes}
    if not groups:
        message = "The corpus has no text to take a sample of."
        if first_reject:
            message += f" The first bad record is {first_reject.source}:{first_reject.line}: {first_reject.reason}"
        raise CorpusError(message, "Check corpus.path and corpus.text_field.")
    if reader.balance_by and list(groups) == [None]:
        raise ConfigError(
            f"No record has the field {reader.balance_by}, which train.balance_by names.",
            f"Name a field of the records, or use train.balance_by={BY_FOLDER}.",
        )
    return groups


def _shares(groups: dict[Group, _GroupSize], max_bytes: float) -> dict[Group, float]:
    """Return the bytes that each group is to give, in proportion to the square root of its size.

    They add up to `max_bytes`, or to less if the largest group would otherwise have to be repeated.
    """
    roots = {name: math.sqrt(group.corpus_bytes) for name, group in groups.items()}
    largest = max(groups, key=roots.__getitem__)
    bytes_per_root = min(max_bytes / sum(roots.values()), groups[largest].read_bytes / roots[largest])
    return {name: root * bytes_per_root for name, root in roots.items()}


# Which units are read


class _ChosenUnit(NamedTuple):
    unit: Unit
    weight: int  # how many units of the corpus it stands for


def _choose_units(units: list[Unit], sample_bytes: float, seed: int) -> list[_ChosenUnit]:
    """Return all units or, of a huge corpus, every n-th of each top-level folder, so that no folder is missed.

    A least number of bytes and of units must be read. The folders share those by the square roots of their sizes, as
    the groups of a balanced sample do. A folder's n, its *stride*, is the largest that still gives its share of both.
    """
    by_folder = defaultdict(list)
    for unit in units:
        by_folder[_folder_of(unit.shards[0].source)].append(unit)
    costs = {folder: sum(unit.cost for unit in its_units) for folder, its_units in by_folder.items()}
    sum_of_roots = sum(map(math.sqrt, costs.values()))
    min_bytes = max(_MIN_BYTES_READ, _MIN_READ_FACTOR * sample_bytes)

    chosen = []
    for folder, its_units in by_folder.items():
        share = math.sqrt(costs[folder]) / sum_of_roots
        stride_by_bytes = int(costs[folder] / (share * min_bytes))
        stride_by_count = len(its_units) // math.ceil(share * _MIN_UNITS_READ)
        stride = max(1, min(stride_by_bytes, stride_by_count))
        # The seed decides at which unit the counting starts.
        first = xxhash.xxh3_64_intdigest(folder.encode(), seed) % stride
        chosen += [_ChosenUnit(unit, stride) for unit in its_units[first::stride]]
    return chosen


def _folder_of(source: str) -> str:
    folder, slash, _ = source.partition("/")
    return folder if slash else "."


# Reading passages


class _Passages(NamedTuple):
    """A batch with a row for each passage."""

    batch: Batch
    levels: Ints
    rows_by_group: dict[Group, Ints]
    weight: int  # that of the unit


@dataclass(frozen=True)
class _PassageReader:
    """Reads the chosen units. Every reading gives the same passages the same levels."""

    units: list[_ChosenUnit]
    fields: Fields
    seed: int
    balance_by: str | None
    prepare: Prepare | None
    cuts_documents: bool

    @property
    def stored_bytes(self) -> int:
        return sum(chosen.unit.size for chosen in self.units)

    def read(self, on_read: Callable[[int], None]) -> Iterator[_Passages]:
        lottery = _Lottery(self.seed)
        spans_by_source: dict[str, list[FileRange | None]] = {}
        for unit, weight in self.units:
            span = self._span_of(unit, spans_by_source)
            for batch in in_batches(read_unit(unit, span, self.fields, on_read), self.fields):
                if self.prepare:
                    batch = self.prepare(batch)
                if self.cuts_documents:
                    batch = _cut_into_passages(batch)
                yield _Passages(batch, lottery.levels(batch, weight), self._rows_by_group(batch), weight)

    def _span_of(self, unit: Unit, cache: dict[str, list[FileRange | None]]) -> FileRange | None:
        if unit.pieces == 1:
            return None
        source = unit.shards[0].source
        if source not in cache:
            cache[source] = spans_of(unit, self.fields)
        return cache[source][unit.piece]

    def _rows_by_group(self, batch: Batch) -> dict[Group, Ints]:
        if not self.balance_by:
            return {None: np.arange(len(batch))}
        if self.balance_by == BY_FOLDER:
            folders = arrays.strings([_folder_of(source) for source in batch.sources])
            labels = folders.take(batch.origins["source"])
        else:
            labels = batch.metadata[self.fields.kept_column(self.balance_by)]
        encoded = labels.dictionary_encode(null_encoding="encode")
        indices = arrays.view(encoded.indices)
        rows = Ragged(np.argsort(indices, kind="stable"), arrays.offsets_of(np.bincount(indices)))
        return {name: rows[index] for index, name in enumerate(encoded.dictionary.to_pylist())}


class _Lottery:
    """Gives each passage its level.

    By the hash of the text alone, a passage with a million copies would be left out or flood the sample. So the copies
    are numbered, and the number goes into the hash. When too many passages are remembered, all are forgotten, and the
    numbers go on from one that no copy has had.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._last_numbers: dict[int, int] = {}  # by the hash of the text
        self._first_number = 0
        self._passages_seen = 0

    def levels(self, batch: Batch, weight: int) -> Ints:
        """Return the level of each row. A unit that stands for several has that many times the chance at each level."""
        hashes: Ints = np.zeros(len(batch), np.uint64)
        for column in batch.texts:
            hashes = arrays.scramble(hashes) ^ arrays.row_hashes(column, self._seed)
        draws = arrays.scramble(hashes + self._copy_numbers(hashes))
        # A draw becomes a fraction between 0 and 1. The fraction 1/2 is level 64, 1/4 is level 128, and so on.
        fractions = (draws + 1.0) / 2.0**64 / weight
        levels: Ints = np.minimum(-np.log2(fractions) * _LEVELS_PER_HALVING, _LEVEL_COUNT - 1).astype(np.int64)
        return levels

    def _copy_numbers(self, hashes: Ints) -> Ints:
        if len(self._last_numbers) > _REMEMBERED_PASSAGES:
            self._last_numbers.clear()
            self._first_number = self._passages_seen
        self._passages_seen += len(hashes)
        numbers = []
        for hash in hashes.tolist():
            number = self._last_numbers.get(hash, self._first_number) + 1
            self._last_numbers[hash] = number
            numbers.append(number)
        return np.array(numbers, np.uint64)


def _cut_into_passages(batch: Batch) -> Batch:
    """Return a batch of single texts with several rows in place of each long one."""
    texts = Ragged.of(batch.texts[0])
    cuts = []
    for row in np.flatnonzero(texts.lengths > 2 * _PASSAGE_BYTES).tolist():
        cuts += [texts.offsets[row] + cut for cut in _cuts_in(texts[row].tobytes())]
    if not cuts:
        return batch
    documents = np.sort(np.concatenate([np.arange(len(texts)), texts.owners(np.array(cuts))]))
    passages = Ragged(texts.values, np.sort(np.concatenate([texts.offsets, cuts])))
    # The texts are left out of `take`, which would copy a long document once for each of its passages.
    without_texts = replace(batch, texts=[]).take(documents)
    return replace(without_texts, texts=[passages.as_strings()])


def _cuts_in(text: bytes) -> Iterator[int]:
    """Yield where to cut a long text: after a line, or else before a space, or else between two characters."""
    cut = 0
    while len(text) - cut > 2 * _PASSAGE_BYTES:
        earliest = cut + _PASSAGE_BYTES
        latest = earliest + _PASSAGE_BYTES
        if (line_end := text.find(b"\n", earliest, latest)) != -1:
            cut = line_end + 1
        elif (space := text.find(b" ", earliest, latest)) != -1:
            cut = space
        else:
            cut = earliest
            while text[cut] & 0xC0 == 0x80:  # a continuation byte of UTF-8
                cut += 1
        yield cut
