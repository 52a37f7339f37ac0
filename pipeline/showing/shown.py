"""Rows as documents that a person can read."""

import codecs
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from pipeline.arrays import Ints, Ragged
from pipeline.output.snapshot import Snapshot
from pipeline.selection.documents import inside_framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText, is_whitespace
from pipeline.version import FORMAT_VERSION

Kind = Literal["text", "whitespace", "special"]


class Document(msgspec.Struct, kw_only=True):
    """`tokens` and `kinds` have an entry for each id.

    A piece of a packed row has the `name` of its source in the mix, the `start` of the piece in its
    document, and its `position` in the row. What a pack without an index does not say is None.
    """

    source: str | None
    row: int | None
    id: str | None
    text: str | None = None
    input_ids: list[int]
    tokens: list[str] = []
    kinds: list[Kind] = []
    assistant_masks: list[int] | None = None
    name: str | None = None
    start: int | None = None
    position: int = 0


class ShowResult(msgspec.Struct, frozen=True, kw_only=True):
    """`split`, `index` and `padding` are those of a packed row."""

    format_version: int = FORMAT_VERSION
    dir: str
    snapshot: int
    split: str | None = None
    index: int | None = None
    padding: int = 0
    documents: list[Document]


@dataclass(frozen=True)
class Decoder:
    snapshot: Snapshot
    spec: Spec

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Decoder":
        return cls(snapshot, snapshot.spec())

    def text(self, ids: Ints) -> str:
        """Without the tokens that frame it. Those of a conversation are its template's, and stay."""
        framing = [] if self.snapshot.manifest.is_chat else self.snapshot.manifest.framing_ids
        (start,), (end,) = inside_framing(Ragged(ids, np.array([0, len(ids)])), framing)
        return TokenText.of_spec(self.spec).decode(self.snapshot.vocabulary(ids[start:end].tolist()))

    def fill_in(self, document: Document) -> Document:
        """A token that is the start of a character is given as its bytes, and the last one gets the character."""
        token_text = TokenText.of_spec(self.spec)
        utf8 = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        document.text = self.text(np.array(document.input_ids, np.int64))
        for entry in self.snapshot.vocabulary(document.input_ids):
            token = utf8.decode(token_text.bytes_of(entry)) or token_text.of(entry)
            is_special = entry in self.spec.special_texts
            document.tokens.append(token)
            document.kinds.append("special" if is_special else "whitespace" if is_whitespace(token) else "text")
        return document
