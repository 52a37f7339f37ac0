"""The columns of a packed row, as each kind of trainer wants them (`pack.layout`).

Take a conversation with the ids [5, 6, 7] and a loss on 7, and another with [8, 9] and a loss on 9:

    trl      input_ids        5    6    7    8    9    0     both in one row, here with one token of padding
             seq_lengths      3    2                         TRL builds the rest from these three columns
             assistant_masks  0    0    1    0    1    0

    labels   input_ids        5    6    7        8    9      a row for each
             labels           -100 -100 7        -100 9
             attention_mask   1    1    1        1    1

The `labels` layout never puts two documents in a row, because axolotl and LLaMA-Factory would let one attend to the
other.

A preference pair has a row to itself, with other columns:

    trl      prompt_ids, chosen_ids, rejected_ids
    reward   chosen_ids, rejected_ids, each with the prompt in front
    labels   chosen_input_ids, chosen_labels, chosen_attention_mask, the same three for rejected,
             and empty columns for media

`lay_out` writes these forms, and `unpack` reads any of them back. Both go by the columns that they are given, since a
pack can mix several kinds of row, and can be shown after its outputs are gone.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.encode.chat_readers import longer_side_lengths
from pipeline.output.columns import IDS, MASKS, PAIR_COLUMNS, PAIR_PARTS

Columns = dict[str, Ragged]
# The label that PyTorch's cross-entropy ignores.
_NO_LOSS = -100
# The values of the column `pair_parts`.
_PROMPT, _CHOSEN, _REJECTED = range(3)
# LLaMA-Factory looks these up in every pair, even for a model that reads only text.
_MEDIA_COLUMNS = ("images", "videos", "audios")


def lay_out(layout: str, tokens: Columns, piece_lengths: Ragged) -> pa.RecordBatch:
    """Return some packed rows as they are stored.

    `tokens` has the ids and every other column with a value for each token, padding included. `piece_lengths` has the
    lengths of each row's pieces. The layout `reward` has been refused already for anything but pairs.
    """
    has_pairs = PAIR_PARTS.name in tokens
    if has_pairs:
        columns = _preference_columns(layout, tokens[IDS], tokens[PAIR_PARTS.name].values)
    elif layout == "trl":
        columns = {IDS: tokens[IDS], "seq_lengths": piece_lengths} | tokens
    else:
        columns = _labelled_columns(tokens)
    stored = {name: column.as_lists() for name, column in columns.items()}
    if has_pairs and layout == "labels":
        stored |= dict.fromkeys(_MEDIA_COLUMNS, pa.nulls(len(piece_lengths)))
    return arrays.record_batch(stored)


def written_ids(layout: str, tokens: dict[str, Ints]) -> Ints:
    """Return every id that `lay_out` writes for these tokens, in any order, to count what the model will see.

    That is each id once, except that two of the layouts write a preference pair's prompt before both its answers.
    """
    ids = tokens[IDS]
    if PAIR_PARTS.name not in tokens or layout == "trl":
        return ids
    prompt_ids = ids[tokens[PAIR_PARTS.name] == _PROMPT]
    return np.concatenate([ids, prompt_ids])


def sequence_lengths(tokens: dict[str, Ints], row_offsets: Ints) -> Ints:
    """Return the length of the longest sequence that a trainer makes of each row, without padding."""
    if PAIR_PARTS.name in tokens:
        return longer_side_lengths(Ragged(tokens[PAIR_PARTS.name], row_offsets))
    return np.diff(row_offsets)


def _labelled_columns(tokens: Columns) -> Columns:
    """Return the `labels` layout of texts and conversations. Every token of a text has a loss."""
    ids = tokens[IDS]
    is_trained = tokens[MASKS].values > 0 if MASKS in tokens else np.ones(len(ids.values), bool)
    # The labels take the place of the loss mask. Any other column, such as token_type_ids, stays.
    return _with_labels(ids, is_trained) | {name: column for name, column in tokens.items() if name != MASKS}


def _preference_columns(layout: str, ids: Ragged, parts: Ints) -> Columns:
    if layout == "trl":
        return {name: ids.where(parts == part) for part, name in enumerate(PAIR_COLUMNS)}
    columns = {}
    for side, other_side in (("chosen", _REJECTED), ("rejected", _CHOSEN)):
        is_on_side = parts != other_side
        prompt_and_answer = ids.where(is_on_side)
        if layout == "reward":
            columns[f"{side}_ids"] = prompt_and_answer
            continue
        is_answer = parts[is_on_side] != _PROMPT
        for name, column in _with_labels(prompt_and_answer, is_answer).items():
            columns[f"{side}_{name}"] = column
    return columns


def _with_labels(ids: Ragged, is_trained: Mask) -> Columns:
    attention_mask = np.ones(len(is_trained), np.int32)
    labels = np.where(is_trained, ids.values.astype(np.int32), np.int32(_NO_LOSS))
    return {IDS: ids, "labels": Ragged(labels, ids.offsets), "attention_mask": Ragged(attention_mask, ids.offsets)}


class Unpacked(NamedTuple):
    """A packed row, in one form for all layouts. `lengths` are those of its pieces, and any further ids are padding."""

    ids: list[int]
    lengths: list[int]
    masks: list[int] | None = None
    pair_parts: list[int] | None = None


def unpack(row: dict[str, Any]) -> Unpacked:
    """Read a packed row of any layout, so that it can be shown."""
    if "seq_lengths" in row:
        return Unpacked(row[IDS], row["seq_lengths"], row.get(MASKS))
    if IDS in row:
        # Earlier releases put several pieces in such a row. The mask numbers them from 1, and padding has 0.
        lengths = np.bincount(row["attention_mask"])[1:].tolist()
        masks = [int(label != _NO_LOSS) for label in row["labels"]]
        return Unpacked(row[IDS], lengths, masks)
    return _unpack_preference(row)


def _unpack_preference(row: dict[str, Any]) -> Unpacked:
    prompt = row.get("prompt_ids", [])
    chosen = row["chosen_ids"] if "chosen_ids" in row else row["chosen_input_ids"]
    rejected = row["rejected_ids"] if "rejected_ids" in row else row["rejected_input_ids"]
    if not prompt:
        # Both sides have the prompt in front. Without labels, take their common start for it.
        if "chosen_labels" in row:
            prompt_length = row["chosen_labels"].count(_NO_LOSS)
        else:
            prompt_length = _first_difference(chosen, rejected)
        prompt = chosen[:prompt_length]
        chosen = chosen[prompt_length:]
        rejected = rejected[prompt_length:]
    parts = [_PROMPT] * len(prompt) + [_CHOSEN] * len(chosen) + [_REJECTED] * len(rejected)
    return Unpacked([*prompt, *chosen, *rejected], [len(parts)], pair_parts=parts)


def _first_difference(one: list[int], other: list[int]) -> int:
    """Return the first index at which two lists differ, or 0 if one is the start of the other."""
    for index, (one_id, other_id) in enumerate(zip(one, other, strict=False)):
        if one_id != other_id:
            return index
    return 0
