"""Preference pairs: a prompt with a chosen answer and a rejected one, cut where TRL's `DPOTrainer` cuts them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.chat.conversations import conversation, is_plain_text, pair_of
from pipeline.chat.messages import BadConversationError
from pipeline.chat.records import context_fields, prompt_fields, values_of
from pipeline.config import CorpusConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Field, Fields
from pipeline.encoders.chat import ChatEncoder
from pipeline.encoders.encoder import TAKEN_NAMES
from pipeline.encoders.rendering import Text
from pipeline.output.columns import COMPARED, PAIR_COLUMNS, PAIR_PARTS, TokenColumn
from pipeline.output.recipe import Settings
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.framing import Framed


class PreferenceEncoder(ChatEncoder):
    name: ClassVar[str] = "preference"
    columns: ClassVar[tuple[TokenColumn, ...]] = (PAIR_PARTS,)

    @staticmethod
    def fields(corpus: CorpusConfig) -> Fields:
        sides = (
            Field("corpus.chosen_field", (str(corpus.chosen_field),), as_json=True),
            Field("corpus.rejected_field", (str(corpus.rejected_field),), as_json=True),
        )
        # A prompt that is passed over would be lost without a sign, so its usual name is read too.
        is_default = corpus.text_field == "text" and corpus.text_template is None
        own = replace(corpus, text_field=["prompt", "text"]) if is_default else corpus
        wanted = (*prompt_fields(own, is_optional=True), *sides, *context_fields(corpus))
        return Fields(wanted, corpus, (*TAKEN_NAMES, *PAIR_COLUMNS, PAIR_PARTS.name, COMPARED))

    @staticmethod
    def training_texts(batch: Batch, corpus: CorpusConfig) -> Iterator[str]:
        for prompt, chosen, rejected, *context in values_of(batch, corpus):
            with suppress(BadConversationError):
                for record in pair_of(prompt, chosen, rejected, context):
                    yield from (message["content"] for message in conversation(record).messages)

    def recipe(self) -> Settings:
        corpus = self._options.corpus
        sides = {"corpus.chosen_field": corpus.chosen_field, "corpus.rejected_field": corpus.rejected_field}
        return {**super().recipe(), **sides}

    def encode(self, batch: Batch, engine: Engine, dtype: str) -> tuple[Batch, Framed]:
        texts: list[Text] = []
        rejects: dict[int, str] = {}
        events: Counter[str] = Counter()
        for document, values in enumerate(values_of(batch, self._options.corpus)):
            try:
                texts += self._texts(values, events)
            except BadConversationError as error:
                rejects[document] = str(error)
        ids = self._renderer.encode(texts, arrays.strings([text.plain for text in texts]), engine)
        wholes = self.framing.apply([ids], dtype)
        pieces = _cut(wholes.ids, wholes.lengths[:, : 1 + wholes.text_pieces[0]].sum(axis=1))
        parts = np.repeat(np.tile(np.arange(3, dtype=np.uint8), len(pieces) // 3), pieces.lengths)
        rows = Ragged(pieces.values, pieces.offsets[::3])
        added = {piece.id for piece in self.framing.pieces if piece.id is not None}
        framed = Framed(
            rows,
            [0],
            {id: int(np.count_nonzero(rows.values == id)) for id in added},
            rows.lengths[:, None],
            {PAIR_PARTS.name: parts},
            row_columns={name: rows.where(parts == number).as_lists() for number, name in enumerate(PAIR_COLUMNS)},
        )
        events.update({"tokens.user": int((parts == 0).sum()), "tokens.assistant": int((parts > 0).sum())})
        pairs = [_joined(*texts[start : start + 3]) for start in range(0, len(texts), 3)]
        kept = replace(batch.reject_unusable(rejects), texts=[arrays.strings([pair.text for pair in pairs])])
        return kept, self._with_counts(framed, (parts > 0).view(np.uint8), pairs, events)

    def _texts(self, values: list[Any], events: Counter[str]) -> list[Text]:
        """The prompt, and the prompt with each answer."""
        turns: Counter[str] = Counter({"turns.assistant": 1})
        if self.chat and is_plain_text(*values[:3]):
            raise BadConversationError(
                "it has no prompt (see corpus.text_field) to make a question of; to take its two strings as they are, "
                "set chat.template=none"
            )
        chosen, rejected = pair_of(values[0], values[1], values[2], values[3:])
        texts = self._renderer.texts(chosen, turns, with_prompt=True)
        prompt, *others = self._renderer.texts(rejected, Counter(), with_prompt=True)
        if len(texts) != 2 or len(others) != 1:
            raise BadConversationError(
                "the chat template leaves out the reasoning of a side's earlier answer; consent with chat.turns=one"
            )
        if prompt.plain != texts[0].plain or others[0].plain == texts[1].plain:
            raise BadConversationError("its two sides must have the same prompt, and different answers")
        events += turns
        return texts + others


def _cut(ids: Ragged, without_end: Ints) -> Ragged:
    """From each prompt and its two wholes, the three pieces. `without_end` has the length of a row before its EOS."""
    starts = ids.offsets[:-1].copy()
    ends = ids.offsets[1:].copy()
    for row in range(0, len(ids), 3):
        same = min(without_end[row], len(ids[row + 1]) - 1, len(ids[row + 2]) - 1)
        differs = (ids[row][:same] != ids[row + 1][:same]) | (ids[row][:same] != ids[row + 2][:same])
        same = np.argmax(differs) if differs.any() else same
        ends[row] = starts[row] + same
        starts[row + 1 : row + 3] += same
    return ids.slices(starts, ends)


def _joined(prompt: Text, chosen: Text, rejected: Text) -> Text:
    """What the statistics and selection see of a pair."""
    known = set((chosen.compared.words or "").split("\n"))
    extra = [line for line in (rejected.compared.words or "").split("\n") if line not in known]
    compared = replace(
        chosen.compared,
        words="\n".join([chosen.compared.words or "", *extra]),
        digest=xxhash.xxh3_128_digest(chosen.compared.digest + rejected.compared.digest),
    )
    text = chosen.plain + rejected.plain.removeprefix(prompt.plain)
    return Text(text, [], [], compared, chosen.literals or rejected.literals)
