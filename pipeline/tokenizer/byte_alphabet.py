"""Convert between bytes and the letters with which a byte-level vocabulary writes them.

A byte-level model, such as GPT-2's, works on the UTF-8 bytes of a text. Its entries must be printable strings, so each
byte has a letter. A byte that is printable in Latin-1 stands for itself, and the others get the letters from U+0100 on.
That is why the entry for " the" is "Ġthe", and the one for "é" is "Ã©".
"""

import codecs

# The bytes that can occur in valid UTF-8.
UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
# The letter of each byte.
BYTE_ALPHABET = {
    **{byte: chr(byte) for byte in _PRINTABLE_BYTES},
    **{byte: chr(0x100 + index) for index, byte in enumerate(_OTHER_BYTES)},
}
# The reverse, in the form in which Python's own one-byte encodings keep it.
_BYTE_OF_LETTER = codecs.charmap_build("".join(BYTE_ALPHABET[byte] for byte in range(256)))


def to_alphabet(data: bytes) -> str:
    return data.decode("latin-1").translate(BYTE_ALPHABET)


def from_alphabet(token: str) -> bytes:
    """Return the bytes that an entry stands for. One that is not written in the alphabet stands for its own text."""
    try:
        return codecs.charmap_encode(token, "strict", _BYTE_OF_LETTER)[0]
    except UnicodeEncodeError:
        return token.encode()
