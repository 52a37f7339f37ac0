"""Turn spans of a rendered text into spans of its tokens, and those into a loss mask.

The engines that encode text (`tokenizer/engines/`) return ids without offsets, since that is much faster. So the
offsets are rebuilt from the ids:

1. Look up each token's length in bytes. The running sum is each token's offset (`ByteOffsets.of_tokens`).
2. Convert each span's *edges*, its start and its end, from characters to bytes (`utf8_offsets`).
3. Find the tokens that overlap each span, by binary search (`overlapping_tokens`), and set them to 1 (`mask_of`).

For example, the tokens `Hi`, `<|bot|>`, `Hel` and `lo` have the offsets 0, 2, 9, 12 and 14. The span of bytes 9 to 14
overlaps the last two, so the mask is 0 0 1 1.

Step 2 holds only if the tokens spell the text byte for byte. A tokenizer that normalizes or drops characters shifts the
offsets, and such a row takes the slow way, `ByteOffsets.by_encoding_prefixes`.
"""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.arrays import Ints, Ragged, offsets_of
from pipeline.tokenizer.engines.families import Prefix, prefix_of
from pipeline.tokenizer.spec import Spec


class TokenSpans(NamedTuple):
    """Spans of tokens, as the index of each one's first token and the index after its last."""

    starts: Ints
    ends: Ints


class ByteOffsets:
    """Computes byte offsets from the ids of one tokenizer."""

    def __init__(self, spec: Spec) -> None:
        self._byte_lengths = np.zeros(spec.size, np.int32)
        self._byte_lengths[list(spec.vocab.values())] = [_byte_length(token, spec) for token in spec.vocab]
        self._is_added = np.zeros(spec.size, bool)
        self._is_added[[spec.vocab[token] for token in spec.added]] = True

        # SentencePiece tokenizers may put a `▁` before the text. This is None for every other kind.
        space_prefix = None if spec.byte_level else prefix_of(spec)
        self._prefixes_every_segment = space_prefix is Prefix.EVERY_SEGMENT
        # A tokenizer with a `space_prefix` only turns spaces into `▁`, so its normalizer needs no further care.
        normalizers = spec.step_types("normalizer") if space_prefix is None else []
        self._applies_nfc = normalizers == ["NFC"]
        # The quick test for an unchanged text is that its tokens have as many bytes as it has. That fails if bytes are
        # added in one place and dropped in another. A byte-level or SentencePiece tokenizer may add bytes, such as a
        # space before the text, or drop those that its vocabulary lacks, but one tokenizer does not do both. NFC can do
        # both, so `match_utf8` checks it for each text.
        is_known_kind = spec.byte_level or space_prefix is not None
        self._changes_show_in_total = is_known_kind and normalizers in ([], ["NFC"])

    def of_tokens(self, ids: Ragged) -> Ints:
        """Return the byte offset of each token of a batch, and that of the end. All count from the batch's start."""
        lengths = self._byte_lengths.take(ids.values)
        if self._prefixes_every_segment:
            # A segment starts with each row and after each added token. The `▁` before it stands for no text.
            is_added = self._is_added.take(ids.values)
            starts_segment = np.append(True, is_added)
            starts_segment[ids.offsets] = True
            has_prefix = starts_segment[:-1] & ~is_added
            lengths -= has_prefix  # one byte less for each such token
        return offsets_of(lengths)

    def match_utf8(self, text: str) -> bool:
        """Return whether the tokens' offsets are sure to be offsets into the text's UTF-8.

        The caller must have checked that the tokens have as many bytes in all as the text.
        """
        if not self._changes_show_in_total:
            return False
        return not self._applies_nfc or text.isascii() or unicodedata.is_normalized("NFC", text)

    def by_encoding_prefixes(self, text: str, edges: list[int], encode: Callable[[list[str]], Ragged]) -> Ints:
        """Return the byte offset of each edge, by encoding all the text before it and adding up the tokens' lengths.

        A prefix may be cut into other tokens than the whole text is, but that does not change their total length.
        """
        distinct_edges = sorted(set(edges))
        ids = encode([text[:edge] for edge in distinct_edges])
        prefix_lengths = np.diff(self.of_tokens(ids)[ids.offsets])
        return prefix_lengths[np.searchsorted(distinct_edges, edges)]


def utf8_offsets(text: str, edges: list[int]) -> list[int]:
    """Convert offsets in characters, in any order, to offsets in UTF-8 bytes."""
    if text.isascii():
        return edges
    byte_offsets = {}
    previous_edge = 0
    byte_offset = 0
    for edge in sorted(set(edges)):
        byte_offset += len(text[previous_edge:edge].encode())
        byte_offsets[edge] = byte_offset
        previous_edge = edge
    return [byte_offsets[edge] for edge in edges]


def overlapping_tokens(token_offsets: Ints, byte_starts: Ints, byte_ends: Ints) -> TokenSpans:
    """Return the tokens that overlap each span of bytes."""
    containing_start = np.searchsorted(token_offsets, byte_starts, side="right") - 1
    # Tokens of no length, such as a lone prefix `▁`, share an offset with the next. They belong to the span too.
    first_at_start = np.searchsorted(token_offsets, byte_starts)
    return TokenSpans(np.minimum(containing_start, first_at_start), np.searchsorted(token_offsets, byte_ends))


def mask_of(token_count: int, starts: Ints, ends: Ints) -> Ints:
    """Return a mask with 1 inside these spans of tokens, and 0 elsewhere. The spans must be in order."""
    borders = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [token_count]])
    # Two spans may share a token. The second then starts where the first ends.
    borders = np.maximum.accumulate(borders)
    # The ranges between the borders are by turns outside a span (0) and inside one (1).
    alternating = (np.arange(len(borders) - 1) % 2).astype(np.uint8)
    return np.repeat(alternating, np.diff(borders))


def _byte_length(token: str, spec: Spec) -> int:
    """Return how many bytes of text a vocabulary entry stands for."""
    if token in spec.added:
        return len(token.encode())
    if spec.byte_level:  # each character stands for one byte
        return len(token)
    if len(token) == len("<0x0A>") and token.startswith("<0x") and spec.model.get("byte_fallback"):
        return 1
    return len(token.replace("▁", " ").encode())
