"""The column by which selection compares conversations, whatever template or date they were rendered with."""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.chat.conversations import Conversation
from pipeline.chat.pieces import SYSTEM_ROLES, Piece, own_words
from pipeline.output.columns import CONTEXT, DIGEST, QUESTION, WORDS

_FEW_CHARACTERS = 300


@dataclass(frozen=True, slots=True)
class Compared:
    words: str | None
    digest: bytes
    question: bytes
    context: int

    @classmethod
    def of(cls, talk: Conversation, pieces: dict[Piece, Any]) -> Self:
        words = own_words(talk, pieces)
        question = next((message["content"] for message in talk.messages if message["role"] == "user"), words)
        roles = [message["role"] for message in talk.messages]
        said = (roles, talk.trained, list(pieces.items()), talk.tools, talk.variables)
        digest = xxhash.xxh3_128_digest(msgspec.json.encode(said, order="sorted"))
        return cls(words, digest, xxhash.xxh3_64_digest(question.strip().encode()), _context(talk, words))

    def following(self) -> Self:
        return replace(self, words=None)


def _context(talk: Conversation, words: str) -> int:
    """As where the system message is a review, the question "Is it positive?" and the answer "Yes"."""
    if len(words) >= _FEW_CHARACTERS:
        return 0
    shared = [message["content"] for message in talk.messages if message["role"] in SYSTEM_ROLES]
    documents = talk.variables.get("documents")
    has_more = documents or sum(map(len, shared)) > len(words)
    return xxhash.xxh3_64_intdigest(msgspec.json.encode((shared, documents))) if has_more else 0


def compared_column(rows: list[Compared]) -> pa.Array:
    members = [
        arrays.strings([row.words for row in rows]),
        Ragged.from_bytes([row.digest for row in rows]).as_binary(),
        Ragged.from_bytes([row.question for row in rows]).as_binary(),
        arrays.numbers(np.array([row.context for row in rows], np.uint64)),
    ]
    return pa.StructArray.from_arrays(members, [WORDS, DIGEST, QUESTION, CONTEXT])
