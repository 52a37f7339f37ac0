"""The columns of an output's rows."""

from dataclasses import dataclass

IDS = "input_ids"
# What every row has, whatever its encoder.
ROW_COLUMNS = (IDS, "length", "source", "row", "id")


@dataclass(frozen=True)
class TokenColumn:
    """A further column with a value for each token. In a mix, a source that lacks it gets `absent` for every token."""

    name: str
    dtype: str
    absent: int


TOKEN_TYPES = TokenColumn("token_type_ids", "uint8", absent=0)
LOSS_MASK = TokenColumn("assistant_masks", "uint8", absent=1)
MASKS = LOSS_MASK.name
# The ids of a preference pair are its three columns end to end, and this has the number of each token's column.
PAIR_PARTS = TokenColumn("pair_parts", "uint8", absent=0)
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")


# What selection compares of a conversation: a struct of the next four.
COMPARED = "compared"
# Its own words, without the template's, the system messages and the tools. Null in all its rows but the first.
WORDS = "words"
# Hashes of all that it says, and of its first question.
DIGEST = "digest"
QUESTION = "question"
# A hash of its system messages and documents, if its own words are too few to tell it from another. Otherwise 0.
CONTEXT = "context"
