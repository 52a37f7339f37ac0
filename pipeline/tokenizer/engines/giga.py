"""The fast engine for BPE tokenizers, built on the gigatoken library.

gigatoken does not take every tokenizer.json, and does not always give the ids of `tokenizers`. So it is loaded with an
adapted copy of the tokenizer, and the router keeps from it the text that needs fallback. `giga_workarounds.py` decides
both. This file calls the library, with two measures of its own:

- A batch is encoded in one call. The texts are joined with a separator, which is an added token, and the ids are split
  at that token's id. The library's `encode_batch` is no faster, and imports `awkward`, which takes 0.3 s.
- The library caches every word that it sees, without a limit. So it is loaded afresh when the process has grown.
"""

import os
import re
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import psutil

from pipeline.arrays import Ints, Ragged
from pipeline.tokenizer.engines.families import Prefix, prefix_of
from pipeline.tokenizer.engines.giga_workarounds import SEPARATOR, Workarounds
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import is_whitespace

# How much a process may grow before the library is loaded afresh, which empties its cache.
_MAX_GROWTH_BYTES = 140 << 20
# How much text is encoded between two looks at the size of the process.
_CHECK_EVERY_BYTES = 4 << 20
# A regular expression that matches no text.
_NEVER_MATCHES = "(?!)"


class GigatokenEngine:
    """A `FastEngine` for the tokenizers to which `families.gigatoken_obstacle` has no objection."""

    name = "gigatoken"

    def __init__(self, spec: Spec, special_tokens: str) -> None:
        workarounds = Workarounds(spec, special_tokens)
        self._fallback_finder = workarounds.fallback_finder()
        self._separator_id = workarounds.separator_id
        self._tokenizer = workarounds.adapted_tokenizer()
        self._backend = self._load_backend()

        prefix = None if spec.byte_level else prefix_of(spec)
        # Where only the start of a text gets a `▁`, joining ["a", "b"] would give "b" none.
        self._can_join_texts = prefix is not Prefix.FIRST_UNLESS_THERE
        # Counting bypasses the library's normalizer and its added tokens, so both must be simple to imitate.
        self.can_count_without_whitespace_tokens = prefix is Prefix.NEVER and workarounds.supports_every_matched_token
        self._matched_tokens = list(workarounds.matched_tokens)

        self._bytes_since_check = 0
        # The size at which to reload, by process id, since each forked worker starts from a size of its own.
        self._memory_limits: dict[int, int] = {}

    def fallback_offsets(self, utf8: Ints) -> Ints:
        return self._fallback_finder.find(utf8)

    def encode(self, texts: Ragged) -> Ragged:
        return self.encode_ended(texts, end=0).without_last()  # Any id would do, since it is removed again.

    def encode_ended(self, texts: Ragged, end: int) -> Ragged:
        """Return the ids of each text with `end` after them. That costs no copy: it overwrites the separator's id."""
        self._limit_cache(len(texts.values))
        if not self._can_join_texts:
            rows = list(map(self._backend.encode, texts.as_binary().to_pylist()))
            return Ragged.from_rows(rows, np.uint32).ended(end)
        ids = self._backend.encode(texts.terminated(SEPARATOR.encode()))
        separators = np.flatnonzero(ids == self._separator_id)
        ids[separators] = end
        return Ragged(ids, np.append(0, separators + 1))

    def count_without_whitespace_tokens(self, text: str) -> int:
        """Return how many tokens the text would have if no whitespace were an added token.

        The count is right only if `can_count_without_whitespace_tokens` is true.
        """
        segments = self._non_whitespace_tokens.split(text)
        count = len(segments) - 1  # one added token stands between each two segments
        for segment in segments:
            count += len(self._backend.encode_no_normalize(segment.replace(" ", "▁")))
        return count

    @cached_property
    def _non_whitespace_tokens(self) -> re.Pattern[str]:
        """This is compiled on first use, since few tokenizers need it, and thousands of tokens take seconds."""
        return _pattern_of_non_whitespace_tokens(self._matched_tokens)

    def _load_backend(self) -> Any:
        from gigatoken.gigatoken_rs import load_hf_json

        return load_hf_json(msgspec.json.encode(self._tokenizer))

    def _limit_cache(self, text_bytes: int) -> None:
        """Load the library afresh if the process has grown too much, as it does on text whose words never repeat."""
        self._bytes_since_check += text_bytes
        if self._bytes_since_check < _CHECK_EVERY_BYTES:
            return
        self._bytes_since_check = 0
        resident = _resident_bytes()
        limit = self._memory_limits.setdefault(os.getpid(), resident + _MAX_GROWTH_BYTES)
        if resident <= limit:
            return
        self._backend = None  # free the old one before the new one is built
        self._backend = self._load_backend()
        # The allocator may keep the freed memory. Leave room above that, or every check would reload.
        self._memory_limits[os.getpid()] = max(limit, _resident_bytes() + _MAX_GROWTH_BYTES // 4)


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _pattern_of_non_whitespace_tokens(tokens: list[str]) -> re.Pattern[str]:
    """Return a pattern that matches those of the tokens that are not whitespace, the longest first."""
    escaped = [re.escape(token) for token in tokens if not is_whitespace(token.replace("▁", " "))]
    longest_first = sorted(escaped, key=len, reverse=True)
    return re.compile("|".join(longest_first) or _NEVER_MATCHES)
