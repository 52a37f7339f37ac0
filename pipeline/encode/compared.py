"""The column `compared`, by which selection compares conversations.

A conversation's ids are a poor basis for comparison. They change with the chat template and with the date that it
writes, and the template's boilerplate makes any two short conversations look alike. So the encoder also stores what the
record itself says, and deduplication, the search for benchmarks and the validation split use that.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.pieces import SYSTEM_ROLES, Piece, background_text, compared_text
from pipeline.output.columns import BACKGROUND, CONTEXT, DIGEST, QUESTION, WORDS

# A conversation with at least this many characters is told apart from others by its words alone.
_DISTINCTIVE_CHARACTERS = 300


@dataclass(frozen=True, slots=True)
class Compared:
    """The value of the `compared` column for one row."""

    # The text of the messages, without the system messages and tools that many records share. Near copies are
    # found in it. It is None in all rows of a conversation but the first.
    words: str | None
    # The text of the system messages and the documents. The search for benchmarks reads it before `words`.
    background: str
    # A hash of everything in the conversation. Exact copies have the same one.
    digest: bytes
    # A hash of the first user message, which decides between train and validation.
    question: bytes
    # A hash that two conversations must also share to be near copies. See `_context_hash`.
    context: int

    @classmethod
    def of(cls, conversation: Conversation, pieces: dict[Piece, Any]) -> Self:
        """Describe a conversation. `pieces` has all that its messages say: contents, reasoning, tool calls."""
        words = compared_text(conversation, pieces)
        roles = [message["role"] for message in conversation.messages]
        everything = (roles, conversation.trained, list(pieces.items()), conversation.tools, conversation.variables)
        user_messages = (message["content"] for message in conversation.messages if message["role"] == "user")
        question = next(user_messages, words)
        return cls(
            words=words,
            background=background_text(conversation, pieces),
            digest=xxhash.xxh3_128_digest(msgspec.json.encode(everything, order="sorted")),
            question=xxhash.xxh3_64_digest(question.strip().encode()),
            context=_context_hash(conversation, words),
        )

    def for_continuation(self) -> Self:
        """Return the value for a later row of the same conversation."""
        return replace(self, words=None, background="")


def _context_hash(conversation: Conversation, words: str) -> int:
    """Return a hash of the system messages and documents if they carry the conversation's substance, or else 0.

    They do if `words` is short, and the conversation has either documents or a system text longer than `words`.

    Some data sets put a product review in the system message, ask "Is it positive?" and answer "Yes". By their words
    alone, all those records would be copies of each other.
    """
    if len(words) >= _DISTINCTIVE_CHARACTERS:
        return 0
    system_texts = [message["content"] for message in conversation.messages if message["role"] in SYSTEM_ROLES]
    documents = conversation.variables.get("documents")
    if not documents and sum(map(len, system_texts)) <= len(words):
        return 0
    return xxhash.xxh3_64_intdigest(msgspec.json.encode((system_texts, documents)))


def compared_column(rows: list[Compared]) -> pa.Array:
    """Return the values of a batch as an Arrow struct column."""
    members = {
        WORDS: arrays.strings([row.words for row in rows]),
        BACKGROUND: arrays.strings([row.background for row in rows]),
        DIGEST: Ragged.from_bytes([row.digest for row in rows]).as_binary(),
        QUESTION: Ragged.from_bytes([row.question for row in rows]).as_binary(),
        CONTEXT: arrays.numbers(np.array([row.context for row in rows], np.uint64)),
    }
    return pa.StructArray.from_arrays(list(members.values()), list(members))
