"""The names of the columns in an output's rows. docs/output.md describes them for users."""

from dataclasses import dataclass

IDS = "input_ids"
# The columns that every row has, whichever encoder made it.
ROW_COLUMNS = (IDS, "length", "source", "row", "id")


@dataclass(frozen=True)
class TokenColumn:
    """An optional column that has one value for each token.

    In a mix, only some sources may have the column. The tokens of the others get the value `absent`.
    """

    name: str
    dtype: str
    absent: int


# For a pair of texts: which of the two a token belongs to.
TOKEN_TYPES = TokenColumn("token_type_ids", "uint8", absent=0)
# For a conversation: 1 for a token to train on. Plain text is trained on in full.
LOSS_MASK = TokenColumn("assistant_masks", "uint8", absent=1)
MASKS = LOSS_MASK.name  # for code that needs only the column's name, as with IDS
# A preference pair is stored as its prompt, its chosen answer and its rejected answer, end to end in `input_ids`.
# `pair_parts` says which of the three a token belongs to, as an index into PAIR_COLUMNS.
PAIR_PARTS = TokenColumn("pair_parts", "uint8", absent=0)
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")

# Conversations share much of their text, such as the template and the system prompt. Deduplication and the split
# therefore compare this column in place of the tokens. It is a struct with the five fields below.
COMPARED = "compared"
# The words of the messages, without the template, the system messages and the tools. A conversation that has several
# rows has them in its first row only, and null in the others.
WORDS = "words"
# The text of its system messages and documents, likewise in its first row only. It is searched for benchmarks.
BACKGROUND = "background"
# A hash of the whole conversation.
DIGEST = "digest"
# A hash of its first question.
QUESTION = "question"
# A hash of its system messages and documents, if its words are too few to tell it from others. Otherwise 0.
CONTEXT = "context"
