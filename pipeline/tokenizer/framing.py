"""The tokens that are put around each document."""

from dataclasses import dataclass

import numpy as np

from pipeline.arrays import Ints, offsets_of
from pipeline.config import EncodeConfig
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Slot, template


@dataclass(frozen=True)
class Framed:
    """A batch of documents as flat ids, with the number of times each id was inserted."""

    ids: Ints
    offsets: Ints
    type_ids: Ints | None
    inserted: dict[int, int]


@dataclass(frozen=True)
class Framing:
    """`eos_if_absent`: the last slot is our own EOS, which a text that ends with EOS does without."""

    slots: tuple[Slot, ...]
    eos_if_absent: bool = False

    def describe(self) -> str:
        """Such as `<s>(1) A </s>(2)`. Part of the recipe."""
        words = [
            ("AB"[slot.text] if slot.text is not None else f"{slot.token}({slot.id})")
            + (f":{slot.type_id}" if slot.type_id else "")
            for slot in self.slots
        ]
        return " ".join(words) + ("?" if self.eos_if_absent else "")

    def apply(self, texts: list[list[Ints]], dtype: str) -> Framed:
        """Frame a batch. `texts` has the ids of every first text and, with pairs, of every second."""
        count, width = len(texts[0]), len(self.slots)
        pieces: list[Ints] = [np.empty(0, dtype)] * (count * width)
        for place, slot in enumerate(self.slots):
            filling = texts[slot.text] if slot.text is not None else [np.array([slot.id], dtype)] * count
            pieces[place::width] = filling
        if self.eos_if_absent:
            for place in range(width - 1, len(pieces), width):
                if len(pieces[place - 1]) and pieces[place - 1][-1] == self.slots[-1].id:
                    pieces[place] = pieces[place][:0]
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces)).reshape(count, width)
        inserted: dict[int, int] = {}
        for slot, total in zip(self.slots, lengths.sum(axis=0).tolist(), strict=True):
            if slot.id is not None:
                inserted[slot.id] = inserted.get(slot.id, 0) + total
        type_ids = None
        if len(texts) > 1:
            types = np.array([slot.type_id for slot in self.slots], np.uint8)
            type_ids = np.repeat(np.tile(types, count), lengths.ravel())
        ids = np.concatenate(pieces, dtype=dtype, casting="unsafe")
        return Framed(ids, offsets_of(lengths.sum(axis=1)), type_ids, inserted)


def choose_framing(spec: Spec, encode: EncodeConfig, *, pair: bool) -> Framing:
    """Start from the tokenizer's template, and add or remove BOS and EOS as asked."""
    slots = template(spec.stored, pair=pair)
    places = [place for place, slot in enumerate(slots) if slot.text is not None] or [0]
    head, body, tail = slots[: places[0]], slots[places[0] : places[-1] + 1], slots[places[-1] + 1 :]
    bos, eos = spec.role_id("bos"), spec.role_id("eos")
    if encode.bos is False:
        head = _without(head, bos)
    elif (encode.bos is True or spec.config.get("add_bos_token")) and _lacks(head, bos):
        head = [Slot(slots[0].type_id, token=spec.roles["bos"].token, id=bos), *head]
    eos_if_absent = False
    if encode.eos is False:
        tail = _without(tail, eos)
    elif _lacks(tail, eos):
        eos_if_absent = encode.eos == "auto" and encode.special_tokens == "match" and not tail
        tail = [*tail, Slot(slots[-1].type_id, token=spec.roles["eos"].token, id=eos)]
    return Framing((*head, *body, *tail), eos_if_absent)


def _lacks(slots: list[Slot], id: int | None) -> bool:
    return id is not None and all(slot.id != id for slot in slots)


def _without(slots: list[Slot], id: int | None) -> list[Slot]:
    """Where the role's token is not in the template, what is there plays its part ([CLS], [SEP])."""
    kept = [slot for slot in slots if slot.id != id]
    return kept if len(kept) < len(slots) else []
