"""The columns of a packed row, as each kind of trainer wants them."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.arrays import Ints, Mask, Ragged, offsets_of, ranks
from pipeline.output.columns import IDS, MASKS, PAIR_COLUMNS, PAIR_PARTS

Columns = dict[str, Ragged]
_NO_LOSS = -100


def lay_out(layout: str, tokens: Columns, pieces: Ragged, *, is_packed: bool) -> Columns:
    """`tokens` has each row's ids and what else there is for each token. `pieces` has the lengths of its pieces."""
    if PAIR_PARTS.name in tokens:
        return _of_pairs(layout, tokens[IDS], tokens[PAIR_PARTS.name].values)
    if layout == "trl":
        return {IDS: tokens[IDS], "seq_lengths": pieces} | tokens
    ids = tokens[IDS]
    used = np.diff(offsets_of(pieces.values)[pieces.offsets])
    is_real = ranks(ids.lengths) < np.repeat(used, ids.lengths)
    numbers, positions = np.zeros((2, len(is_real)), np.int32)
    numbers[is_real] = np.repeat(1 + ranks(pieces.lengths), pieces.values)
    positions[is_real] = ranks(pieces.values)
    is_trained = is_real & (tokens[MASKS].values > 0) if MASKS in tokens else is_real
    columns = _with_labels(ids, is_trained, numbers) | {name: own for name, own in tokens.items() if name != MASKS}
    return columns | {"position_ids": Ragged(positions, ids.offsets)} if is_packed else columns


def written_ids(layout: str, tokens: dict[str, Ints]) -> Ints:
    """Without padding, and in no order. All layouts of pairs but `trl` have the prompt before each answer."""
    ids = tokens[IDS]
    if PAIR_PARTS.name not in tokens or layout == "trl":
        return ids
    return np.concatenate([ids, ids[tokens[PAIR_PARTS.name] == 0]])


def _with_labels(ids: Ragged, is_trained: Mask, attention: Ints) -> Columns:
    labels = np.where(is_trained, ids.values.astype(np.int32), np.int32(_NO_LOSS))
    return {IDS: ids, "labels": Ragged(labels, ids.offsets), "attention_mask": Ragged(attention, ids.offsets)}


def _of_pairs(layout: str, ids: Ragged, parts: Ints) -> Columns:
    if layout == "trl":
        return {name: ids.where(parts == number) for number, name in enumerate(PAIR_COLUMNS)}
    columns = {}
    for side, other in (("chosen", 2), ("rejected", 1)):
        whole = ids.where(parts != other)
        if layout == "reward":
            columns[f"{side}_ids"] = whole
        else:
            own = _with_labels(whole, parts[parts != other] > 0, np.ones(len(whole.values), np.int32))
            columns |= {f"{side}_{name}": column for name, column in own.items()}
    return columns


class Unpacked(NamedTuple):
    ids: list[int]
    lengths: list[int]
    masks: list[int] | None = None
    pair_parts: list[int] | None = None


def unpack(row: dict[str, Any]) -> Unpacked:
    """A row of any layout, to be shown. If a pair has neither a prompt nor labels, its common start is the prompt."""
    if "seq_lengths" in row:
        return Unpacked(row[IDS], row["seq_lengths"], row.get(MASKS))
    if IDS in row:
        lengths = np.bincount(row["attention_mask"])[1:].tolist()
        return Unpacked(row[IDS], lengths, [int(label != _NO_LOSS) for label in row["labels"]])
    prompt, chosen, rejected = (row.get(name, row.get(name.replace("_ids", "_input_ids"), [])) for name in PAIR_COLUMNS)
    if not prompt:
        same = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
        same = row["chosen_labels"].count(_NO_LOSS) if "chosen_labels" in row else same
        prompt, chosen, rejected = chosen[:same], chosen[same:], rejected[same:]
    parts = [number for number, own in enumerate((prompt, chosen, rejected)) for _ in own]
    return Unpacked([*prompt, *chosen, *rejected], [len(parts)], None, parts)
