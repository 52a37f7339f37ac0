"""Count and summarize conversations: turns and tokens by role, and one example that shows the loss mask.

Only the encoder knows which tokens belong to which message, so it does the counting and passes it on in `Framed.chat`.
The example lets a person see at a glance whether the right text is trained on.
"""

from itertools import pairwise

import numpy as np

from pipeline.arrays import Ints
from pipeline.errors import CorpusError
from pipeline.read.batch import Batch
from pipeline.stats.examples import ChatChunk, ChatExample, with_command
from pipeline.stats.model import Chat, Role
from pipeline.stats.sources import ratio
from pipeline.stats.tally import Tally
from pipeline.tokenizer.framing import Framed
from pipeline.tokenizer.spec import Spec

# The example is stored in every receipt, so it is bounded, and the middle of a long chunk is cut out. A chunk is a run
# of tokens that are all trained on or all not, so twelve are six questions with their answers.
_MAX_EXAMPLE_CHUNKS = 12
_MAX_CHUNK_CHARACTERS = 400


def count_chat(tally: Tally, batch: Batch, framed: Framed, spec: Spec) -> None:
    """Add the encoder's counts, and take the first row as the example. Do nothing if the rows are plain text."""
    if framed.chat is None:
        return
    tally.events.update(framed.chat.events)
    if tally.example is None:
        ids = framed.ids[0]
        source, row = batch.source_and_row(0)
        tally.example = ChatExample(source, row, _chunks(ids, framed.chat.mask[: len(ids)], spec))


def summarize_chat(tally: Tally, total_tokens: int) -> Chat | None:
    """Return the statistics of conversations, or None if the corpus has none."""
    if tally.example is None:
        return None
    roles = {}
    for role, turns in tally.events_under("turns.").items():
        roles[role] = Role(turns=turns, tokens=tally.events[f"tokens.{role}"])
    return Chat(
        roles=roles,
        trained_tokens=tally.events["trained"],
        trained_share=ratio(tally.events["trained"], total_tokens),
        rows=int(tally.lengths.sum()) + tally.long_lengths.total(),
        example=with_command(tally.example),
        added_tokens=tally.events["added_by_rows"],
    )


def refuse_templated_prompts(tally: Tally) -> None:
    """Stop the run if most prompts had been rendered with the chat template before, and so were wrapped twice."""
    templated = tally.events["prompts.templated"]
    prompts = tally.events["prompts.all"]
    if 2 * templated <= prompts:
        return
    as_they_are = "set chat.template=none and encode.special_tokens=match"
    if tally.events["prompts.templated_in_messages"]:
        remedy = (
            "Take the markers out of the messages, so that each has only what its speaker wrote. Or store each whole "
            "prompt and each answer as a plain string, name their fields with corpus.text_field and "
            "corpus.completion_field (for pairs, corpus.chosen_field and corpus.rejected_field), leave out "
            f"corpus.messages_field, and {as_they_are}."
        )
    else:
        remedy = f"To take them as they are, {as_they_are}."
    raise CorpusError(
        f"{templated:,} of {prompts:,} prompts start with a marker of the chat template, so they seem to be "
        "rendered already, and the template would wrap them again.",
        remedy,
    )


def _chunks(ids: Ints, mask: Ints, spec: Spec) -> list[ChatChunk]:
    """Cut a row wherever its mask changes, and decode the first chunks."""
    if not len(ids):
        return []
    mask_changes = np.flatnonzero(np.diff(mask)) + 1
    borders = [0, *mask_changes.tolist(), len(ids)]
    chunks = []
    for start, end in pairwise(borders[: _MAX_EXAMPLE_CHUNKS + 1]):
        text = spec.compiled.decode(ids[start:end].tolist(), skip_special_tokens=False)
        chunks.append(ChatChunk(_shortened(text), is_trained=bool(mask[start])))
    return chunks


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHUNK_CHARACTERS:
        return text
    half = _MAX_CHUNK_CHARACTERS // 2
    return f"{text[:half]} […] {text[-half:]}"
