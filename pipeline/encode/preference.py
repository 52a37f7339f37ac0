"""The encoder of preference pairs, for DPO and reward models: a prompt with a chosen answer and a rejected one.

A token can merge the end of the prompt with the start of an answer, so the answers cannot be tokenized on their own.
As in TRL's `DPOTrainer`, three texts are rendered and tokenized, and the prompt is what their ids have in common:

    the prompt alone          1 2 3          prompt_ids     1 2
    with the chosen answer    1 2 4 5    ->  chosen_ids     4 5
    with the rejected answer  1 2 3 6        rejected_ids   3 6

A row stores those three columns. Its `input_ids` are the three end to end, and `pair_parts` says for each token which
of them it is from, so that selection and packing can move a pair like any other row.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.config import CorpusConfig
from pipeline.encode.chat.conversations import read_conversation
from pipeline.encode.chat.messages import BadConversationError
from pipeline.encode.chat.pairs import is_plain_text, split_pair
from pipeline.encode.chat.records import context_fields, prompt_fields, record_values
from pipeline.encode.chat_readers import PreferenceReader
from pipeline.encode.conversation import ChatEncoder
from pipeline.encode.encoder import RESERVED_COLUMNS
from pipeline.encode.reader import RowReader
from pipeline.encode.rendering import RenderedRow
from pipeline.output.columns import COMPARED, PAIR_COLUMNS, PAIR_PARTS
from pipeline.output.recipe import Settings
from pipeline.output.snapshot import Snapshot
from pipeline.read.batch import Batch
from pipeline.read.fields import Field, Fields
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed


class _RenderedPair(NamedTuple):
    """The three texts of a pair. `chosen` and `rejected` both start with the prompt."""

    prompt: RenderedRow
    chosen: RenderedRow
    rejected: RenderedRow


class PreferenceEncoder(ChatEncoder):
    """Makes one row of each preference pair. `encoder.Encoder` says what each member is for."""

    name: ClassVar[str] = "preference"
    revision: ClassVar[int] = ChatEncoder.revision  # both render alike, so a correction to one changes the other's rows

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        wanted = (
            *_prompt_fields(corpus),
            Field("corpus.chosen_field", (str(corpus.chosen_field),), as_json=True),
            Field("corpus.rejected_field", (str(corpus.rejected_field),), as_json=True),
            *context_fields(corpus),
        )
        return Fields(wanted, corpus, (*RESERVED_COLUMNS, *PAIR_COLUMNS, PAIR_PARTS.name, COMPARED))

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        for prompt, chosen, rejected, *context in record_values(batch, corpus):
            with suppress(BadConversationError):
                for record in split_pair(prompt, chosen, rejected, context):
                    for message in read_conversation(record).messages:
                        yield message["content"]

    @staticmethod
    def reader(snapshot: Snapshot) -> RowReader:
        return PreferenceReader(snapshot)

    def recipe(self) -> Settings:
        corpus = self._options.corpus
        return {
            **super().recipe(),
            "corpus.chosen_field": corpus.chosen_field,
            "corpus.rejected_field": corpus.rejected_field,
        }

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        pairs: list[_RenderedPair] = []
        rejects: dict[int, str] = {}
        events: Counter[str] = Counter()
        for index, values in enumerate(record_values(batch, self._options.corpus)):
            try:
                pairs.append(self._render_pair(values, events))
            except BadConversationError as error:
                rejects[index] = str(error)

        texts = [text for pair in pairs for text in pair]
        ids = self._renderer.encode(texts, arrays.strings([text.plain_text for text in texts]), engine)
        complete = self.framing.apply([ids], dtype)
        # `lengths` has a column for each piece of the framing, such as BOS, the text and EOS. Sum up to the text.
        text_piece = complete.text_pieces[0]
        lengths_without_eos = complete.lengths[:, : text_piece + 1].sum(axis=1)
        framed = self._join_parts(_split_off_prompts(complete.ids, lengths_without_eos))

        is_answer = framed.columns[PAIR_PARTS.name] > 0
        events["tokens.user"] += int((~is_answer).sum())
        events["tokens.assistant"] += int(is_answer.sum())
        rows = [_as_one_row(pair) for pair in pairs]
        accepted = replace(batch.reject(rejects), texts=[arrays.strings([row.text for row in rows])])
        return accepted, self._finish(framed, is_answer.view(np.uint8), rows, events)

    def _render_pair(self, values: list[Any], events: Counter[str]) -> _RenderedPair:
        """Render one record, whose values are in the order of `fields`, and count its messages in `events`."""
        prompt, chosen, rejected, *context = values
        if self.chat and is_plain_text(prompt, chosen, rejected):
            raise BadConversationError(
                "it has no prompt (see corpus.text_field and corpus.messages_field) to make a question of; to take its "
                "two strings as they are, set chat.template=none"
            )
        chosen_record, rejected_record = split_pair(prompt, chosen, rejected, context)
        # The messages of the chosen side are counted, and one more for the rejected answer.
        turns = Counter({"turns.assistant": 1})
        chosen_prompt, *chosen_rows = self._renderer.render(chosen_record, turns, with_prompt=True)
        rejected_prompt, *rejected_rows = self._renderer.render(rejected_record, Counter(), with_prompt=True)
        if len(chosen_rows) != 1 or len(rejected_rows) != 1:
            raise BadConversationError(
                "the chat template leaves out the reasoning of a side's earlier answer; consent with chat.turns=one"
            )
        pair = _RenderedPair(chosen_prompt, chosen_rows[0], rejected_rows[0])
        if rejected_prompt.plain_text != pair.prompt.plain_text or pair.rejected.plain_text == pair.chosen.plain_text:
            raise BadConversationError("its two sides must have the same prompt, and different answers")
        events += turns
        return pair

    def _join_parts(self, parts: Ragged) -> Framed:
        """Make one row of every three of `parts`: a prompt, a chosen answer and a rejected answer."""
        rows = Ragged(parts.values, parts.offsets[::3])
        part_of_token = np.repeat(np.tile(np.arange(3, dtype=np.uint8), len(rows)), parts.lengths)
        framing_ids = {piece.id for piece in self.framing.pieces if piece.id is not None}
        part_columns = {name: rows.where(part_of_token == part).as_lists() for part, name in enumerate(PAIR_COLUMNS)}
        return Framed(
            ids=rows,
            text_pieces=[0],
            inserted={token_id: int(np.count_nonzero(rows.values == token_id)) for token_id in framing_ids},
            lengths=rows.lengths[:, None],
            columns={PAIR_PARTS.name: part_of_token},
            row_columns=part_columns,
        )


def _prompt_fields(corpus: CorpusConfig) -> list[Field]:
    if corpus.messages_field is not None:
        return [Field("corpus.messages_field", (corpus.messages_field,), as_json=True)]
    # The prompt is optional, so one in a field that we do not read would be lost without an error. Unless the user
    # names its field, look under the usual name `prompt` as well.
    if corpus.text_field == "text" and corpus.text_template is None:
        corpus = replace(corpus, text_field=["prompt", "text"])
    return prompt_fields(corpus, is_optional=True)


def _split_off_prompts(ids: Ragged, lengths_without_eos: Ints) -> Ragged:
    """Cut every three rows of `ids` down to the shared prompt and the two answers, as the module's example shows."""
    starts = ids.offsets[:-1].copy()
    ends = ids.offsets[1:].copy()
    for row in range(0, len(ids), 3):
        prompt = ids[row]
        chosen = ids[row + 1]
        rejected = ids[row + 2]
        # The prompt's own EOS is never shared, and each answer keeps at least one token.
        shared = min(lengths_without_eos[row], len(chosen) - 1, len(rejected) - 1)
        differs = (prompt[:shared] != chosen[:shared]) | (prompt[:shared] != rejected[:shared])
        if differs.any():
            shared = np.argmax(differs)
        ends[row] = starts[row] + shared
        starts[row + 1 : row + 3] += shared
    return ids.slices(starts, ends)


def _as_one_row(pair: _RenderedPair) -> RenderedRow:
    """Return what the statistics and selection see of a pair: the prompt once, and then both answers."""
    prompt, chosen, rejected = pair
    chosen_words = chosen.compared.words or ""
    rejected_words = rejected.compared.words or ""
    chosen_lines = set(chosen_words.split("\n"))
    new_lines = [line for line in rejected_words.split("\n") if line not in chosen_lines]
    compared = replace(
        chosen.compared,
        words="\n".join([chosen_words, *new_lines]),
        digest=xxhash.xxh3_128_digest(chosen.compared.digest + rejected.compared.digest),
    )
    text = chosen.plain_text + rejected.plain_text.removeprefix(prompt.plain_text)
    return RenderedRow(text, compared, record_text=chosen.record_text or rejected.record_text)
