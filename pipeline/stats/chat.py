"""The statistics of conversations: turns and tokens by role, and one example with its mask."""

from itertools import pairwise

import numpy as np

from pipeline.corpus.batch import Batch
from pipeline.stats.counts import Example, Tally, with_command
from pipeline.stats.model import Chat, Role
from pipeline.stats.sources import ratio
from pipeline.tokenizer.framing import Framed
from pipeline.tokenizer.spec import Spec

_EXAMPLE_CHARACTERS = 400
_EXAMPLE_STRETCHES = 12


def count_chat(tally: Tally, batch: Batch, framed: Framed, spec: Spec) -> None:
    if framed.chat is None:
        return
    tally.events.update(framed.chat.events)
    if tally.example is None:
        ids = framed.ids[0]
        mask = framed.chat.mask[: framed.ids.offsets[1]]
        borders = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(ids)][: _EXAMPLE_STRETCHES + 1]
        texts = [
            (spec.compiled.decode(ids[a:b].tolist(), skip_special_tokens=False), bool(mask[a]))
            for a, b in pairwise(borders)
            if a < b
        ]
        tally.example = Example(*batch.place(0), [(_shortened(text), is_trained) for text, is_trained in texts])


def _shortened(text: str) -> str:
    half = _EXAMPLE_CHARACTERS // 2
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def summarize_chat(tally: Tally, tokens: int) -> Chat | None:
    if tally.example is None:
        return None
    names = [key.removeprefix("turns.") for key in sorted(tally.events) if key.startswith("turns.")]
    return Chat(
        roles={name: Role(tally.events[f"turns.{name}"], tally.events[f"tokens.{name}"]) for name in names},
        trained_tokens=tally.events["trained"],
        trained_share=ratio(tally.events["trained"], tokens),
        rows=int(tally.lengths.sum()) + tally.long_lengths.total(),
        example=with_command(tally.example),
    )
