"""Draw a seeded sample of text from across a corpus, to train a vocabulary on.

1. Choose up to 256 units by the seeded hashes of their names.
2. Read each from its start, until it has used its share of a limit on the text that is scanned.
3. Cut each text into passages, and keep those with the lowest seeded hashes, up to `train.sample_mb`.

Choosing by hash (bottom-k sampling) takes a repeated passage only once. As long as the corpus is small enough to be
scanned in full, it also gives the same sample however the corpus is sharded.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator

import xxhash

from pipeline.config import TrainConfig
from pipeline.errors import CorpusError
from pipeline.progress import Progress
from pipeline.read.batch import Batch, Reject
from pipeline.read.fields import Fields
from pipeline.read.reader import in_batches, read_unit, spans_of
from pipeline.read.spans import FileRange
from pipeline.read.units import Unit

# These bound the time that sampling takes on a huge corpus. The scan covers 2 GB, or eight times the sample's size.
_MAX_UNITS = 256
_MIN_SCAN_BYTES = 2_000_000_000
_SCAN_FACTOR = 8
# Texts are sampled in passages of about this length, so that one book cannot fill the sample.
_PASSAGE_CHARACTERS = 16_000


def draw_sample(
    units: list[Unit], fields: Fields, texts_of: Callable[[Batch], Iterable[str]], train: TrainConfig
) -> list[bytes]:
    """Return the sampled passages as UTF-8, in the order of their hashes. `texts_of` gives a batch's texts."""
    sample_bytes = int(train.sample_mb * 1e6)
    sample = _LowestHashSample(sample_bytes, train.seed)
    chosen = _choose_units(units, train.seed)
    scan_bytes_left = max(_MIN_SCAN_BYTES, _SCAN_FACTOR * sample_bytes)
    spans_by_source: dict[str, list[FileRange | None]] = {}
    first_reject: Reject | None = None
    with Progress("sampling", sum(unit.size for unit in chosen)) as progress:
        for index, unit in enumerate(chosen):
            share = scan_bytes_left // (len(chosen) - index)
            scanned = 0
            span = _span_of(unit, fields, spans_by_source)
            for batch in in_batches(read_unit(unit, span, fields, progress.advance), fields):
                text_bytes = sum(map(sample.offer, texts_of(batch)))
                progress.advance(0, text_bytes)
                if first_reject is None and batch.rejects:
                    first_reject = batch.rejects[0]
                scanned += text_bytes
                if scanned >= share:
                    break
            scan_bytes_left -= scanned
    if not sample.passages:
        raise _no_text_error(first_reject)
    return [sample.passages[key] for key in sorted(sample.passages)]


def _choose_units(units: list[Unit], seed: int) -> list[Unit]:
    """Return a seeded choice of units, smallest first, so that what they leave of their shares goes to the larger."""
    shuffled = sorted(units, key=lambda unit: xxhash.xxh3_64_intdigest(unit.name.encode(), seed))
    return sorted(shuffled[:_MAX_UNITS], key=lambda unit: unit.size)


def _span_of(unit: Unit, fields: Fields, cache: dict[str, list[FileRange | None]]) -> FileRange | None:
    if unit.pieces == 1:
        return None
    source = unit.shards[0].source
    if source not in cache:
        cache[source] = spans_of(unit, fields)
    return cache[source][unit.piece]


def _no_text_error(first_reject: Reject | None) -> CorpusError:
    message = "The corpus has no text to train on."
    if first_reject:
        message += f" The first bad record is {first_reject.source}:{first_reject.line}: {first_reject.reason}"
    return CorpusError(message, "Check corpus.path and corpus.text_field.")


class _LowestHashSample:
    """Keeps the passages with the lowest hashes that fit into `max_bytes`, and always at least one."""

    def __init__(self, max_bytes: int, seed: int) -> None:
        self.passages: dict[int, bytes] = {}  # By their hashes.
        self._free_bytes = max_bytes
        self._seed = seed
        # The lowest hash that was evicted. Nothing above it is admitted, or the sample would depend on the order.
        self._hash_limit = 2**64
        self._negated_hashes: list[int] = []  # A heap, with the highest hash on top.

    def offer(self, text: str) -> int:
        """Consider each passage of a text for the sample, and return the text's size in bytes."""
        size = 0
        for passage in _passages_of(text):
            size += len(passage)
            key = xxhash.xxh3_64_intdigest(passage, self._seed)
            if key < self._hash_limit and key not in self.passages:
                self._add(key, passage)
        return size

    def _add(self, key: int, passage: bytes) -> None:
        self.passages[key] = passage
        self._free_bytes -= len(passage)
        heapq.heappush(self._negated_hashes, -key)
        while self._free_bytes < 0 and len(self._negated_hashes) > 1:
            self._hash_limit = -heapq.heappop(self._negated_hashes)
            self._free_bytes += len(self.passages.pop(self._hash_limit))


def _passages_of(text: str) -> Iterator[bytes]:
    """Cut a text into passages. Each runs on to the next line end, unless that would more than double its length."""
    start = 0
    while start < len(text):
        end = start + _PASSAGE_CHARACTERS
        line_end = text.find("\n", end, end + _PASSAGE_CHARACTERS)
        if line_end != -1:
            end = line_end + 1
        yield text[start:end].encode()
        start = end
