"""Work out the text that each entry of a vocabulary stands for.

Each family of tokenizers writes its entries in its own way:

    byte-level BPE   "Ġthe" is " the", in the letters of `byte_alphabet.py`
    SentencePiece    "▁the" is " the", and "<0x0A>" is the byte of a line break
    WordPiece        "the" starts a word, and "##ing" continues one

The statistics, the filters and the search need that text, so that they can work on ids without decoding documents. It
is read from the entry itself, because the library's `decode` loses some of it: a lone "▁" decodes to nothing.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache

from pipeline.tokenizer.byte_alphabet import BYTE_ALPHABET, UTF8_BYTES, from_alphabet, to_alphabet
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import Compiled, compile_tokenizer, try_encode
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec

# The characters with Unicode's property White_Space. `str.isspace` would also take U+001C to U+001F.
WHITESPACE = (
    "\t\n\x0b\x0c\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
# The entry for one byte, in a model that falls back on bytes for the characters that it lacks.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def is_whitespace(text: str) -> bool:
    """Return whether the text is not empty, and has nothing but whitespace."""
    return bool(text) and not text.strip(WHITESPACE)


class TokenText:
    """Answers questions about the text of one tokenizer's entries."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._byte_level = spec.byte_level
        self._space_mark = _space_mark_of(spec)

    @staticmethod
    @lru_cache(maxsize=2)
    def of_spec(spec: Spec) -> "TokenText":
        """Return a shared instance, since finding the whitespace tokens takes a pass over the vocabulary."""
        return TokenText(spec)

    # The text of given tokens

    def of(self, token: str) -> str:
        """Return the token's text. A byte that is only part of a character is written as `\\xNN`."""
        return self.bytes_of(token).decode("utf-8", "backslashreplace")

    def bytes_of(self, token: str) -> bytes:
        """Return the token's text as bytes. A special token stands for its own string."""
        spec = self._spec
        if token in spec.special_texts:
            return token.encode()
        if self._byte_level:
            # An added token is matched in the raw text, so it is not written in the byte alphabet.
            return token.encode() if token in spec.added else from_alphabet(token)
        if spec.model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace(self._space_mark, " ").encode()

    def decode(self, tokens: list[str]) -> str:
        """Return what the library's `decode` would, without the seconds that a large vocabulary takes to compile."""
        if self._byte_level and self._spec.step_types("decoder") == ["ByteLevel"]:
            return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
        # Run the real decoder in a tokenizer whose vocabulary is only these tokens, and "" as its unk.
        ids = {token: id for id, token in enumerate(dict.fromkeys(["", *tokens]))}
        small_tokenizer: Json = {
            "version": "1.0",
            "added_tokens": [],
            "model": {"type": "WordLevel", "vocab": ids, "unk_token": ""},
            "decoder": self._spec.stored.get("decoder"),
        }
        return compile_tokenizer(small_tokenizer).decode([ids[token] for token in tokens], skip_special_tokens=False)

    def word_bytes(self, tokens: Iterable[str]) -> Iterator[bytes]:
        """Yield bytes for each token such that those of a document, joined, are its words with whitespace between.

        For WordPiece, "walk" gives " walk" and "##ing" gives "ing". A special token or unk gives only a space.
        """
        spec = self._spec
        continuation_prefix = spec.model.get("continuing_subword_prefix") or ""
        end_of_word_suffix = spec.model.get("end_of_word_suffix") or ""
        # Where no entry shows a space, every entry starts a word unless it is marked as a continuation.
        has_entry_for_space = self._byte_level or self._space_mark != " " or " " in spec.model_vocab
        shows_spaces = has_entry_for_space or bool(end_of_word_suffix)
        separators = spec.special_texts | {model_unk(spec.stored)}
        for token in tokens:
            if token in separators:
                yield b" "
            elif continuation_prefix and token.startswith(continuation_prefix):
                yield self.bytes_of(token.removeprefix(continuation_prefix))
            elif end_of_word_suffix and token.endswith(end_of_word_suffix):
                yield self.bytes_of(token.removesuffix(end_of_word_suffix)) + b" "
            elif shows_spaces:
                yield self.bytes_of(token)
            else:
                yield b" " + self.bytes_of(token)

    def non_space_bytes(self, tokens: Collection[str]) -> Iterator[bytes]:
        """Yield each token's text without ASCII whitespace. A special token gives its own string, and unk nothing."""
        special_but_not_unk = self._spec.special_texts - {model_unk(self._spec.stored)}
        for token, word_bytes in zip(tokens, self.word_bytes(tokens), strict=True):
            text = token.encode() if token in special_but_not_unk else word_bytes
            yield b"".join(text.split())

    # The whitespace in the vocabulary

    @cached_property
    def whitespace(self) -> dict[int, str]:
        """The text of every token that is only whitespace, by id and in order of id."""
        spec = self._spec
        # A pattern picks the candidates, which is much faster than working out the text of every entry.
        letters = WHITESPACE + self._space_mark + to_alphabet(WHITESPACE.encode())
        candidate = re.compile(f"[{re.escape(letters)}]+|<0x..>")
        candidates = filter(candidate.fullmatch, spec.vocab)
        texts = {spec.vocab[token]: self.of(token) for token in candidates if token not in spec.special}
        return {id: text for id, text in sorted(texts.items()) if is_whitespace(text)}

    @cached_property
    def added_whitespace(self) -> dict[str, int]:
        """The id of each added token that is only whitespace, such as a run of four spaces."""
        ids = {token: self._spec.vocab[token] for token in self._spec.added}
        return {token: id for token, id in ids.items() if id in self.whitespace}

    def ids_with_leading_space(self) -> list[int]:
        """Return the ids of the tokens that start with a space, apart from special ones."""
        spec = self._spec
        space_in_entries = BYTE_ALPHABET[ord(" ")] if self._byte_level else self._space_mark
        prefixes = (" ", space_in_entries, "<0x20>")
        added = spec.added
        ids = []
        for token, id in spec.vocab.items():
            if not token.startswith(prefixes):
                continue
            # In an added token, "Ġ" is that letter and not a space.
            if token in added and (token in spec.special or not self.of(token).startswith(" ")):
                continue
            ids.append(id)
        return ids

    # The text that the tokenizer can lose

    def missing_bytes(self) -> list[int]:
        """Return the bytes of UTF-8 that have no token. That is all of them for a model that has only characters."""
        vocab = self._spec.model_vocab
        if self._byte_level:
            return [byte for byte in UTF8_BYTES if BYTE_ALPHABET[byte] not in vocab]
        if not self._spec.model.get("byte_fallback"):
            return UTF8_BYTES
        missing = []
        for byte in UTF8_BYTES:
            is_ascii_entry = byte < 0x80 and chr(byte) in vocab
            if f"<0x{byte:02X}>" not in vocab and not is_ascii_entry:
                missing.append(byte)
        return missing

    def unk_id(self) -> int | None:
        """Return the id of the model's unk token, or None if no text can become that token."""
        unk = model_unk(self._spec.stored)
        return self._spec.vocab.get(unk) if unk and self.missing_bytes() else None

    def added_prefix(self) -> str | None:
        """Return the spaces that encoding puts before a text: " " for Llama 2, and "" for GPT-2.

        To get a text back, join the bytes of its tokens and remove this prefix. The result is None if that does not
        work, as for BERT's tokenizer, which loses letter case and line ends.
        """
        probe = "Aa b.\n\nCc d\nE"
        compiled = self._without_merges()
        tokens = [compiled.id_to_token(id) or "" for id in try_encode(compiled, probe)]
        decoded = b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
        return decoded.removesuffix(probe) if decoded.lstrip(" ") == probe else None

    def _without_merges(self) -> Compiled:
        """Return a tokenizer whose tokens spell the same text as this one's, and which compiles at once if it is BPE.

        Merges only join tokens, so the entries for single characters and bytes are enough.
        """
        spec = self._spec
        if spec.model_type != "BPE" or spec.has_subword_affixes:
            return spec.compiled
        unk = model_unk(spec.stored)
        entries = [token for token in spec.model_vocab if len(token) == 1 or token == unk or token.startswith("<0x")]
        ids = {token: id for id, token in enumerate(dict.fromkeys([*entries, *spec.added]))}
        model = spec.effective["model"] | {"vocab": ids, "merges": []}
        added_tokens = [token | {"id": ids[content]} for content, token in spec.added.items()]
        return compile_tokenizer(
            spec.effective | {"model": model, "added_tokens": added_tokens, "post_processor": None}
        )

    def loses_only_whitespace(self) -> bool:
        """Return whether it is certain that encoding loses nothing but whitespace."""
        for step in self._spec.steps("normalizer"):
            # NFC writes the same characters in another way, and Prepend only adds. The last case replaces spaces.
            is_harmless = step["type"] in ("NFC", "Prepend") or step.get("pattern") == {"String": " "}
            if not is_harmless:
                return False
        for step in self._spec.steps("pre_tokenizer"):
            removes_matches = step.get("behavior") == "Removed" and not step.get("invert")
            if removes_matches or step["type"] == "CharDelimiterSplit":
                return False
        return not self.missing_bytes()


def _space_mark_of(spec: Spec) -> str:
    """Return the character that the tokenizer turns a space into: "▁" for SentencePiece, and otherwise a space."""
    for step in spec.steps("pre_tokenizer") + spec.steps("normalizer"):
        if step["type"] == "Metaspace":
            return str(step.get("replacement", "▁"))
        if step["type"] == "Replace" and step.get("content") == "▁":
            return "▁"
    return " "
