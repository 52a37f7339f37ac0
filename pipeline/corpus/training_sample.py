"""Draw a seeded, bounded sample of text from across a corpus, to train a vocabulary on."""

import heapq
from collections.abc import Callable, Iterable

import xxhash

from pipeline.config import TrainConfig
from pipeline.corpus.batch import Batch, Reject
from pipeline.corpus.fields import Fields
from pipeline.corpus.reader import in_batches, read_unit, spans_of
from pipeline.corpus.units import FileRange, Unit
from pipeline.errors import CorpusError
from pipeline.progress import Progress

_MOST_UNITS = 256
_LEAST_SCAN_BYTES = 2_000_000_000
_PIECE_CHARACTERS = 16_000


def draw_sample(
    units: list[Unit], fields: Fields, texts_of: Callable[[Batch], Iterable[str]], train: TrainConfig
) -> list[bytes]:
    """The pieces of text with the lowest seeded hashes, up to `train.sample_mb`.

    A hash gives the same sample however the corpus is sharded, and takes a repeated piece once.
    Of a very large corpus, only the start of a seeded choice of units is read.
    """
    budget = int(train.sample_mb * 1e6)
    chosen = sorted(units, key=lambda unit: xxhash.xxh3_64_intdigest(unit.name.encode(), train.seed))[:_MOST_UNITS]
    chosen.sort(key=lambda unit: unit.size)  # what the small ones leave unused goes to the large ones
    scan = max(_LEAST_SCAN_BYTES, 8 * budget)
    lowest = _Lowest(budget, train.seed)
    spans: dict[str, list[FileRange | None]] = {}
    rejects: list[Reject] = []
    with Progress("sampling", sum(unit.size for unit in chosen)) as progress:
        for place, unit in enumerate(chosen):
            source = unit.shards[0].source
            floor = scan - scan // (len(chosen) - place)
            if unit.pieces > 1 and source not in spans:
                spans[source] = spans_of(unit, fields)
            span = spans[source][unit.piece] if unit.pieces > 1 else None
            for batch in in_batches(read_unit(unit, span, fields, progress.advance), fields):
                read = sum(map(lowest.offer, texts_of(batch)))
                rejects = rejects or batch.rejects
                scan -= read
                progress.advance(0, read)
                if scan <= floor:
                    break
    if not lowest.pieces:
        first = (
            f" The first bad record is {rejects[0].source}:{rejects[0].line}: {rejects[0].reason}" if rejects else ""
        )
        raise CorpusError(f"The corpus has no text to train on.{first}", "Check corpus.path and corpus.text_field.")
    return [lowest.pieces[key] for key in sorted(lowest.pieces)]


class _Lowest:
    def __init__(self, budget: int, seed: int) -> None:
        self.pieces: dict[int, bytes] = {}
        self._room = budget
        self._seed = seed
        self._ceiling = 2**64
        self._heap: list[int] = []

    def offer(self, text: str) -> int:
        """Consider a text in pieces that end at line ends, so that one book cannot fill the sample."""
        start = size = 0
        while start < len(text):
            end = start + _PIECE_CHARACTERS
            end = text.find("\n", end, end + _PIECE_CHARACTERS) + 1 or end
            piece = text[start:end].encode()
            start = end
            size += len(piece)
            key = xxhash.xxh3_64_intdigest(piece, self._seed)
            if key < self._ceiling and key not in self.pieces:
                self.pieces[key] = piece
                self._room -= len(piece)
                heapq.heappush(self._heap, -key)
                while self._room < 0 and len(self._heap) > 1:
                    self._ceiling = -heapq.heappop(self._heap)
                    self._room += len(self.pieces.pop(self._ceiling))
        return size
