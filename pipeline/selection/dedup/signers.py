"""The signatures by which copies are found. `selection/signatures.py` computes and stores them."""

from typing import Any

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Mask, Ragged
from pipeline.config import SelectConfig
from pipeline.read.identity import content_hashes
from pipeline.selection.signatures import Signer
from pipeline.selection.sources import MixInput
from pipeline.selection.words.of_rows import Chunk
from pipeline.selection.words.runs import Words
from pipeline.selection.words.sketches import MOST_BYTES_ONLY_MARKED, MOST_BYTES_WITH_MARKS, sketch


def dedup_signers(options: SelectConfig) -> list[Signer]:
    """Return the signers that `select.dedup` needs. Exact copies are removed before near ones are looked for."""
    signers: dict[str, list[Signer]] = {"off": [], "exact": [ExactSigner()], "near": [ExactSigner(), NearSigner()]}
    return signers[options.dedup_mode]


class ExactSigner(Signer):
    """Gives a 128-bit hash of each document."""

    kind = "exact"
    revision = 1
    reads_words = False

    def inputs(self, source: MixInput) -> list[Any]:
        return source.reader.framing_ids

    def columns(self, chunk: Chunk, source: MixInput) -> dict[str, pa.Array]:
        return {"exact": content_hashes(source.reader.contents(chunk.rows))}


class NearSigner(Signer):
    """Gives the two sketches that `words/sketches.py` describes. One that a document does not need is empty."""

    kind = "near"
    revision = 4

    def columns(self, chunk: Chunk, source: MixInput) -> dict[str, pa.Array]:
        words = chunk.words
        needs_words = words.sizes > MOST_BYTES_ONLY_MARKED
        needs_marks = words.sizes <= MOST_BYTES_WITH_MARKS
        with_marks = Words.of(chunk.texts.take(np.flatnonzero(needs_marks)), marks=True)
        return {
            "words": _spread(sketch(words.hashes).take(np.flatnonzero(needs_words)), needs_words),
            "marked": _spread(sketch(with_marks.hashes), needs_marks),
        }


def _spread(sketches: Ragged, has_sketch: Mask) -> pa.Array:
    """Return a column that has these sketches in the rows where `has_sketch` is true, and nothing in the others."""
    lengths = np.zeros(len(has_sketch), np.int64)
    lengths[has_sketch] = sketches.lengths
    return Ragged(sketches.values, arrays.offsets_of(lengths)).as_binary()
