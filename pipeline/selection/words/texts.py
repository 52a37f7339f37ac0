"""Turn token ids or UTF-8 into `Texts`, which have one number for each character."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.selection.words.compiled import Bytes, Int64s, Uint32s, helper, kernel

# How many code points Unicode has, and so the size of a table that has an entry for every character.
CODE_POINTS = 0x110000
_ASCII = 0x80
_REPLACEMENT_CHARACTER = 0xFFFD
BLOCK_BYTES = 8


@dataclass(frozen=True)
class Texts:
    """The text of some documents."""

    # A row for each document, with the code point of each character.
    characters: Ragged
    # The distinct code points that may occur. Classifying all of Unicode would take seconds, so the tables of
    # characters are filled in only for these.
    alphabet: Ints

    @classmethod
    def of_utf8(cls, utf8: Ragged) -> "Texts":
        characters, offsets, alphabet = _decode_utf8(utf8.values, utf8.offsets)
        return cls(Ragged(characters, offsets), np.concatenate([np.arange(_ASCII), alphabet]))

    @classmethod
    def of_strings(cls, strings: Sequence[str]) -> "Texts":
        return cls.of_utf8(Ragged.of(arrays.strings(strings)))

    def __len__(self) -> int:
        return len(self.characters)

    def without_leading_spaces(self, count: int) -> "Texts":
        """Drop `count` spaces from each document that starts with as many."""
        if not count:
            return self
        starts, ends = self.characters.offsets[:-1], self.characters.offsets[1:]
        spaced = np.flatnonzero(ends - starts >= count)
        for index in range(count):
            spaced = spaced[self.characters.values[starts[spaced] + index] == ord(" ")]
        starts = starts.copy()
        starts[spaced] += count
        return Texts(self.characters.slices(starts, ends), self.alphabet)

    def take(self, documents: Ints) -> "Texts":
        """Return the documents with these indices, which must be distinct and ascending."""
        return self if len(documents) == len(self) else Texts(self.characters.take(documents), self.alphabet)


class Decoder:
    """Decodes the ids of one tokenizer. `token_bytes` has, for each id, what it adds to a text."""

    def __init__(self, token_bytes: Iterable[bytes]) -> None:
        # The last row is no token. It is there because `_join_tokens` reads past a token's end.
        table = Ragged.from_bytes([*token_bytes, bytes(BLOCK_BYTES)])
        self._bytes = table.values
        self._offsets = table.offsets[:-1].astype(np.uint32)

    def decode(self, ids: Ragged) -> Texts:
        return Texts.of_utf8(Ragged(*_join_tokens(ids.values, ids.offsets, self._bytes, self._offsets)))


@kernel
def _join_tokens(ids: Uint32s, offsets: Int64s, token_bytes: Bytes, token_offsets: Uint32s) -> tuple[Bytes, Int64s]:
    """Return the bytes of all tokens end to end, and the offset of each document in them."""
    total = 0
    for id in ids:
        if id + 1 >= len(token_offsets):
            raise IndexError("a token id is not in the vocabulary")
        total += token_offsets[id + 1] - token_offsets[id]

    utf8 = np.empty(total + BLOCK_BYTES, np.uint8)
    utf8_offsets = np.zeros(len(offsets), np.int64)
    end = np.uint64(0)
    for document in range(len(offsets) - 1):
        for id in ids[offsets[document] : offsets[document + 1]]:
            start = np.uint64(token_offsets[id])
            size = token_offsets[id + 1] - start
            # Copying one whole block is much faster than copying just enough, since the processor cannot guess where
            # each token ends. The next token overwrites the surplus.
            _write_block(utf8, end, read_block(token_bytes, start))
            if size > BLOCK_BYTES:
                for index in range(np.uint64(BLOCK_BYTES), size):
                    utf8[end + index] = token_bytes[start + index]
            end += size
        utf8_offsets[document + 1] = end
    return utf8[:end], utf8_offsets


@helper
def read_block(data: Bytes, start: np.uint64) -> np.uint64:
    """Return eight bytes as a little-endian number. The compiler makes one instruction of this loop."""
    block = np.uint64(0)
    for index in range(np.uint64(BLOCK_BYTES)):
        block |= np.uint64(data[start + index]) << np.uint64(8 * index)
    return block


@helper
def _write_block(data: Bytes, start: np.uint64, block: np.uint64) -> None:
    for index in range(np.uint64(BLOCK_BYTES)):
        data[start + index] = np.uint8(block >> np.uint64(8 * index))


@kernel
def _decode_utf8(utf8: Bytes, offsets: Int64s) -> tuple[Uint32s, Int64s, Uint32s]:
    """Return the code points, the offset of each document in them, and the distinct ones outside ASCII.

    A document that was cut to a length may start or end inside a character. Such a remainder becomes U+FFFD.
    """
    characters = np.empty(len(utf8), np.uint32)
    character_offsets = np.zeros(len(offsets), np.int64)
    count = 0
    alphabet = np.empty(len(utf8), np.uint32)
    alphabet_size = 0
    is_in_alphabet = np.zeros(CODE_POINTS, np.uint8)

    for document in range(len(offsets) - 1):
        index = offsets[document]
        end = offsets[document + 1]
        while index < end:
            code_point = np.int64(utf8[index])
            index += 1
            if code_point >= _ASCII:
                # A first byte 110xxxxx, 1110xxxx or 11110xxx is followed by one, two or three bytes 10xxxxxx.
                is_first_byte = code_point >= 0xC0
                missing = int(is_first_byte) + int(code_point >= 0xE0) + int(code_point >= 0xF0)
                code_point &= 0x3F >> missing
                while missing and index < end and utf8[index] & 0xC0 == 0x80:
                    code_point = (code_point << 6) | (utf8[index] & 0x3F)
                    index += 1
                    missing -= 1
                if missing or not is_first_byte or code_point >= CODE_POINTS:
                    code_point = np.int64(_REPLACEMENT_CHARACTER)
                if not is_in_alphabet[code_point]:
                    is_in_alphabet[code_point] = True
                    alphabet[alphabet_size] = code_point
                    alphabet_size += 1
            characters[count] = code_point
            count += 1
        character_offsets[document + 1] = count
    return characters[:count], character_offsets, alphabet[:alphabet_size]
