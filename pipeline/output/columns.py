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
