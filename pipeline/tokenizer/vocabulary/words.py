"""Cut texts into the words that a tokenizer's model would be given.

Version 1 of `tokenizers` cannot run a normalizer or a pre-tokenizer alone, and gives no offsets. So we run both in
front of a model that has no merges. It gives each byte its value as an id, and adds 256 to the last byte of a word:

    "Hi you"   72 361 32 121 111 373   "Hi", " you"

That follows any normalizer and pre-tokenizer exactly, since it is the library that applies them.
"""

from collections.abc import Collection, Iterable, Iterator

import ahocorasick_rs
import numpy as np

from pipeline.arrays import Ragged, in_groups
from pipeline.errors import TokenizerError
from pipeline.tokenizer.byte_alphabet import BYTE_ALPHABET
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import compile_tokenizer

_END_OF_WORD = "</w>"
_LAST_BYTE_OFFSET = 256
# How much text the library gets in one call.
_BATCH_CHARACTERS = 1 << 19


def between_tokens(texts: Iterable[str], added_tokens: Collection[str]) -> Iterator[str]:
    """Yield the text between added tokens, which is all that a model sees. Like the library, prefer a longer token."""
    if not added_tokens:
        yield from texts
        return
    finder = ahocorasick_rs.AhoCorasick(list(added_tokens), matchkind=ahocorasick_rs.MatchKind.LeftmostLongest)
    for text in texts:
        offset = 0
        for _index, start, end in finder.find_matches_as_indexes(text):
            if offset < start:
                yield text[offset:start]
            offset = end
        if offset < len(text):
            yield text[offset:]


def split_into_words(texts: Iterable[str], normalizer: Json | None, pre_tokenizer: Json) -> Iterator[Ragged]:
    """Yield batches of words, with the bytes of one word in each row. The pre-tokenizer must have a ByteLevel step."""
    vocab = {letter: byte for byte, letter in BYTE_ALPHABET.items()}
    vocab |= {letter + _END_OF_WORD: byte + _LAST_BYTE_OFFSET for byte, letter in BYTE_ALPHABET.items()}
    tokenizer: Json = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "end_of_word_suffix": _END_OF_WORD},
    }
    try:
        compiled = compile_tokenizer(tokenizer)
        for batch in in_groups(texts, len, _BATCH_CHARACTERS):
            ids = compiled.encode_batch(batch, as_text=True).values
            word_ends = np.flatnonzero(ids >= _LAST_BYTE_OFFSET) + 1
            yield Ragged((ids % _LAST_BYTE_OFFSET).astype(np.uint8), np.append(0, word_ends))
    except ValueError as error:
        raise TokenizerError(
            f"The tokenizer cannot split text into words: {error}",
            "Correct the normalizer or the pre-tokenizer in tokenizer.json.",
        ) from None
