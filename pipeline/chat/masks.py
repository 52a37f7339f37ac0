"""From places in a text to places among its tokens, with no offsets: each id has a length in bytes."""

import unicodedata
from collections.abc import Callable

import numpy as np

from pipeline.arrays import Ints, Ragged
from pipeline.tokenizer.engines.families import Prefix, prefix_of
from pipeline.tokenizer.spec import Spec


class ByteOffsets:
    def __init__(self, spec: Spec) -> None:
        def length(token: str) -> int:
            if token in spec.added:
                return len(token.encode())
            if spec.byte_level:
                return len(token)
            is_byte = len(token) == 6 and token.startswith("<0x") and spec.model.get("byte_fallback")
            return 1 if is_byte else len(token.replace("▁", " ").encode())

        self._lengths = np.zeros(spec.size, np.int32)
        self._is_added = np.zeros(spec.size, bool)
        self._lengths[list(spec.vocab.values())] = list(map(length, spec.vocab))
        self._is_added[[spec.vocab[token] for token in spec.added]] = True
        prefix = None if spec.byte_level else prefix_of(spec)
        self._has_prefixes = prefix is Prefix.EVERY_STRETCH
        self._normalizers = spec.step_types("normalizer") if prefix is None else []
        # These only ever add bytes, or only drop them, so a row whose sum is right has no place shifted.
        self._is_steady = spec.byte_level or prefix is not None

    def places(self, ids: Ragged) -> Ints:
        """The bytes before each token of a batch, and after the last."""
        lengths = self._lengths.take(ids.values)
        if self._has_prefixes:  # the `▁` at the start of a stretch stands for no text
            is_added = self._is_added.take(ids.values)
            starts = np.append(True, is_added)
            starts[ids.offsets] = True
            lengths -= starts[:-1] & ~is_added
        places = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=places[1:])
        return places

    def keeps(self, text: str) -> bool:
        """Whether a row's places are those of its UTF-8, given that its sum is."""
        if not self._is_steady or self._normalizers not in ([], ["NFC"]):
            return False
        return not self._normalizers or text.isascii() or unicodedata.is_normalized("NFC", text)

    def measure(self, text: str, edges: list[int], encode: Callable[[list[str]], Ragged]) -> Ints:
        """Where the tokenizer changes the text, an edge is found by encoding all before it. That is slow."""
        distinct = sorted(set(edges))
        ids = encode([text[:edge] for edge in distinct])
        return np.diff(self.places(ids)[ids.offsets])[np.searchsorted(distinct, edges)]


def utf8_places(text: str, edges: list[int]) -> list[int]:
    if text.isascii():
        return edges
    places = {}
    before = 0
    size = 0
    for edge in sorted(set(edges)):
        before, size = edge, size + len(text[before:edge].encode())
        places[edge] = size
    return [places[edge] for edge in edges]


def overlapping(places: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The first token that overlaps each span, and the one after the last."""
    first = np.minimum(np.searchsorted(places, starts, side="right") - 1, np.searchsorted(places, starts))
    return first, np.searchsorted(places, ends)


def mask_of(size: int, firsts: Ints, ends: Ints) -> Ints:
    """The spans must be in order. Two may share a token."""
    borders = np.maximum.accumulate(np.concatenate([[0], np.column_stack([firsts, ends]).ravel(), [size]]))
    return np.repeat((np.arange(len(borders) - 1) % 2).astype(np.uint8), np.diff(borders))
