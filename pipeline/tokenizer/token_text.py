"""The text that each vocabulary entry stands for.

It comes from the entry itself, not from `decode`, which turns a lone `▁` into nothing.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache

from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps

# Unicode's White_Space. `str.isspace` also takes U+001C to U+001F.
WHITESPACE = (
    "\t\n\x0b\x0c\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on.
BYTE_ALPHABET = {byte: chr(byte) for byte in _PRINTABLE} | {b: chr(256 + n) for n, b in enumerate(_SHIFTED)}
_BYTE_OF = {character: byte for byte, character in BYTE_ALPHABET.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_RESERVED = re.compile(r"(unused|reserved|special|extra_id|place.?holder)\D*\d+", re.IGNORECASE)
_SUFFIXES = (("_start", "_end"), ("_begin", "_end"), ("_START", "_END"), ("_BEGIN", "_END"))
_MARKER = re.compile(r"(<\||<|\[)(/?)([\w-]+)(\|>|>|\])")


def to_alphabet(data: bytes) -> str:
    return data.decode("latin-1").translate(BYTE_ALPHABET)


def from_alphabet(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()


def is_whitespace(text: str) -> bool:
    return bool(text) and not text.strip(WHITESPACE)


class TokenText:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._byte_level = spec.byte_level
        self._space_mark = self._find_space_mark()

    @staticmethod
    @lru_cache(maxsize=2)
    def of_spec(spec: Spec) -> "TokenText":
        """Shared, since finding the whitespace tokens takes a pass over the vocabulary."""
        return TokenText(spec)

    def _find_space_mark(self) -> str:
        for step in (*steps(self._spec.stored.get("pre_tokenizer")), *steps(self._spec.stored.get("normalizer"))):
            if step["type"] == "Metaspace":
                return str(step.get("replacement", "▁"))
            if step["type"] == "Replace" and step.get("content") == "▁":
                return "▁"
        return " "

    def of(self, token: str) -> str:
        """The token's text. A byte that is only part of a character is written as `\\xNN`."""
        return self.bytes_of(token).decode("utf-8", "backslashreplace")

    def bytes_of(self, token: str) -> bytes:
        spec = self._spec
        if token in spec.special_texts or (self._byte_level and token in spec.added):
            return token.encode()
        if self._byte_level:
            return from_alphabet(token)
        if spec.model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace(self._space_mark, " ").encode()

    def decode(self, tokens: list[str]) -> str:
        """What the library's `decode` gives, without the seconds that a large vocabulary takes to compile."""
        if self._byte_level and self._spec.step_types("decoder") == ["ByteLevel"]:
            return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
        ids = {token: id for id, token in enumerate(dict.fromkeys(["", *tokens]))}
        model = {"type": "WordLevel", "vocab": ids, "unk_token": ""}
        small: Json = {
            "version": "1.0",
            "added_tokens": [],
            "model": model,
            "decoder": self._spec.stored.get("decoder"),
        }
        return compile_tokenizer(small).decode([ids[token] for token in tokens], skip_special_tokens=False)

    def word_bytes(self, tokens: Iterable[str]) -> Iterator[bytes]:
        """What each token adds to a text, as far as its words go. A special token or unk only parts two words."""
        spec = self._spec
        inner, last = (spec.model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix"))
        keeps_spaces = self._byte_level or self._space_mark != " " or last or " " in spec.model_vocab
        blank = spec.special_texts | {model_unk(spec.stored)}
        for token in tokens:
            if token in blank:
                yield b" "
            elif inner and token.startswith(inner):
                yield self.bytes_of(token.removeprefix(inner))
            elif last and token.endswith(last):
                yield self.bytes_of(token.removesuffix(last)) + b" "
            else:
                yield self.bytes_of(token) if keeps_spaces else b" " + self.bytes_of(token)

    def non_space_bytes(self, tokens: Collection[str]) -> Iterator[bytes]:
        """The same without whitespace. A special token stands for its own string, and unk for nothing."""
        named = self._spec.special_texts - {model_unk(self._spec.stored)}
        for token, spelling in zip(tokens, self.word_bytes(tokens), strict=True):
            yield b"".join((token.encode() if token in named else spelling).split())

    def spells_all_text(self) -> bool:
        """Whether nothing but whitespace can be lost. NFC only spells the same characters otherwise."""
        stored = self._spec.stored
        for step in steps(stored.get("normalizer")):
            if step["type"] not in ("NFC", "Prepend") and step.get("pattern") != {"String": " "}:
                return False
        for step in steps(stored.get("pre_tokenizer")):
            if step["type"] == "CharDelimiterSplit" or (step.get("behavior") == "Removed" and not step.get("invert")):
                return False
        return not self.missing_bytes()

    @cached_property
    def whitespace(self) -> dict[int, str]:
        """The surface of every whitespace token, by id."""
        parts = WHITESPACE + self._space_mark + to_alphabet(WHITESPACE.encode())
        shape = re.compile(f"[{re.escape(parts)}]+|<0x..>")
        candidates = filter(shape.fullmatch, self._spec.vocab)
        token_text = {self._spec.vocab[t]: self.of(t) for t in candidates if t not in self._spec.special}
        return {id: text for id, text in sorted(token_text.items()) if is_whitespace(text)}

    @cached_property
    def added_whitespace(self) -> dict[str, int]:
        ids = {token: self._spec.vocab[token] for token in self._spec.added}
        return {token: id for token, id in ids.items() if id in self.whitespace}

    def space_led(self) -> list[int]:
        """The ids of the ordinary tokens that start with a space."""
        marks = (" ", BYTE_ALPHABET[0x20] if self._byte_level else self._space_mark, "<0x20>")
        vocab = self._spec.vocab
        added = self._spec.added
        return [
            id
            for token, id in vocab.items()
            if token.startswith(marks)
            and (token not in added or (token not in self._spec.special and self.of(token)[0] == " "))
        ]

    def missing_bytes(self) -> list[int]:
        """The bytes of UTF-8 text that have no token of their own."""
        vocab = self._spec.model_vocab
        if self._byte_level:
            return [byte for byte in UTF8_BYTES if BYTE_ALPHABET[byte] not in vocab]
        if self._spec.model.get("byte_fallback"):
            return [b for b in UTF8_BYTES if f"<0x{b:02X}>" not in vocab and (b > 0x7F or chr(b) not in vocab)]
        return UTF8_BYTES

    def unk_id(self) -> int | None:
        """The id that stands for text which the model cannot spell, if there can be such text."""
        unk = model_unk(self._spec.stored)
        return self._spec.vocab.get(unk) if unk and self.missing_bytes() else None


def is_reserved(token: str) -> bool:
    return _RESERVED.search(token) is not None


def closer_of(token: str) -> str | None:
    """The token that would close this one."""
    match = _MARKER.fullmatch(token)
    if not match or match[2]:
        return None
    for start, end in _SUFFIXES:
        if match[3].endswith(start):
            return f"{match[1]}{match[3].removesuffix(start)}{end}{match[4]}"
    return f"{match[1]}/{match[3]}{match[4]}"


def opener_of(token: str) -> str | None:
    """The token that one like `</think>` would close."""
    match = _MARKER.fullmatch(token)
    return f"{match[1]}{match[3]}{match[4]}" if match and match[2] else None


def marker_pairs(tokens: Collection[str]) -> list[tuple[str, str]]:
    """Opening and closing markers. <s> and </s> are left out: they frame, and need not balance in a text."""
    closers = ((token, closer_of(token)) for token in tokens if token != "<s>")
    return [(token, closer) for token, closer in closers if closer is not None and closer in tokens]
