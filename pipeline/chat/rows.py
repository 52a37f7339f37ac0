"""The rows of a conversation. Each piece of it reaches a row and each answer is trained on once, or it is rejected."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.chat.answers import AnswerFinder
from pipeline.chat.conversations import Conversation
from pipeline.chat.messages import ASSISTANT, BadConversationError
from pipeline.chat.pieces import NO_MESSAGE, Piece, is_in, skeleton
from pipeline.chat.sandbox import Rendered, TextSpan
from pipeline.config import ChatConfig

KEEP_REASONING = (
    "give a template that keeps it as chat.template, such as TRL's for training, in trl/chat_templates/*_training.jinja"
)
_MOST_PLANS = 4096


@dataclass(frozen=True, slots=True)
class Row:
    rendered: Rendered
    trained: list[TextSpan]


class _Planned(NamedTuple):
    """A row of the first `end` messages. It trains on these `answers`, and is known to lack the pieces `absent`."""

    end: int
    answers: frozenset[int]
    absent: frozenset[Piece]


class RowMaker:
    """What a template loses depends on the order of roles and pieces, so a plan serves all records of that shape."""

    def __init__(self, options: ChatConfig) -> None:
        self._options = options
        self._plans: dict[object, list[_Planned]] = {}

    def rows(self, finder: AnswerFinder, talk: Conversation, pieces: dict[Piece, Any]) -> Iterator[Row]:
        trains_all = self._options.train_on == "all"
        if not trains_all:
            finder.require_certainty(talk)
        answers = self._answers(talk)
        shape = (finder, answers, *(message["role"] for message in talk.messages), *pieces)
        if (plan := self._plans.get(shape)) is None:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[shape] = self._plan(finder, talk, pieces, answers)
        for end, own, absent in plan:
            part = _first(talk, end)
            rendered = finder.render(part)
            for piece, value in pieces.items():
                if piece.message < end and piece not in absent and not is_in(value, rendered.text):
                    self._require_consent(piece, talk)
            trained = [(0, len(rendered.text))] if trains_all else finder.spans(rendered, part.messages, own)
            if not any(stop > start for start, stop in trained):
                raise BadConversationError("it has nothing to train on: the template marks no answer of the assistant")
            yield Row(rendered, trained)

    def _answers(self, talk: Conversation) -> tuple[int, ...]:
        if self._options.train_on != "last" or not talk.trained:
            return talk.trained
        questions = (place for place in range(talk.trained[-1]) if talk.messages[place]["role"] == "user")
        last_question = max(questions, default=-1)
        return tuple(place for place in talk.trained if place > last_question)

    def _plan(
        self, finder: AnswerFinder, talk: Conversation, pieces: dict[Piece, Any], answers: tuple[int, ...]
    ) -> list[_Planned]:
        options = self._options
        trains_all = options.train_on == "all"
        if not answers and not trains_all:
            raise BadConversationError("it has nothing to train on: there is no answer of the assistant")
        if empty := set(answers) - {piece.message for piece in pieces}:
            raise BadConversationError(f"message {min(empty) + 1} is an empty answer, which would teach only to stop")
        bones = skeleton(talk, pieces)

        def absent(end: int) -> frozenset[Piece]:
            try:
                text = finder.render(_first(bones, end)).text
            except BadConversationError:
                finder.render(_first(talk, end))  # its own error, if it has one
                return frozenset()
            return frozenset(piece for piece in pieces if piece.message < end and piece.marker not in text)

        end = len(talk.messages)
        missing = absent(end)
        # Some pieces of an answer are there as long as it is the last message.
        stripped = {p for p in missing if _is_of_an_answer(p, talk) and p not in absent(p.message + 1)}
        for piece in sorted(missing - stripped):
            if piece.kind != "reasoning" or piece.message in answers or trains_all:
                self._require_consent(piece, talk)
        left = {piece.message for piece in pieces.keys() - (missing - stripped)}.intersection(answers)
        if not left and not trains_all:
            raise BadConversationError("it has nothing to train on: the chat template leaves out every answer")
        if trains_all and stripped and options.turns != "one":
            raise BadConversationError(
                f"later turns make the chat template leave out {min(stripped).describe(talk)}; "
                "drop chat.train_on=all, or consent with chat.turns=one"
            )
        if trains_all or options.turns == "one":
            return [_Planned(end, frozenset(left), missing)]
        plan = []
        while left:
            broken = left & {piece.message for piece in missing & stripped}
            if left - broken:
                plan.append(_Planned(end, frozenset(left - broken), missing))
            if left := broken:
                end = max(left) + 1
                missing = absent(end)
        return plan[::-1]

    def _require_consent(self, piece: Piece, talk: Conversation) -> None:
        if piece.kind not in self._options.allow_loss:
            way = KEEP_REASONING if piece.kind == "reasoning" else "give another as chat.template"
            raise BadConversationError(
                f"the chat template leaves out {piece.describe(talk)}; {way}, "
                f"or consent with chat.allow_loss=[{piece.kind}]"
            )


def _is_of_an_answer(piece: Piece, talk: Conversation) -> bool:
    return piece.message != NO_MESSAGE and talk.messages[piece.message]["role"] == ASSISTANT


def _first(talk: Conversation, count: int) -> Conversation:
    return talk if count == len(talk.messages) else replace(talk, messages=talk.messages[:count])
