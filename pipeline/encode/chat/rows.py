"""Turn a conversation into training rows. Most conversations give one.

1. Get the plan of the rows from `planning.py`, or from an earlier conversation of the same shape.
2. Render each planned row, and check that the real pieces are in it. The plan was made with placeholders, so it cannot
   know of a loss that depends on the content.
3. Find the spans of the row's answers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.config import ChatConfig
from pipeline.encode.chat.answers import AnswerFinder
from pipeline.encode.chat.conversations import Conversation, first_messages
from pipeline.encode.chat.messages import BadConversationError
from pipeline.encode.chat.pieces import Piece, appears_in
from pipeline.encode.chat.planning import Planner, RowPlan
from pipeline.encode.chat.tracing import Rendered, TextSpan

# Bounds the memory for plans, in a corpus where nearly every conversation has a different shape.
_MAX_CACHED_PLANS = 4096


@dataclass(frozen=True, slots=True)
class Row:
    """One training text, with the spans to train on."""

    rendered: Rendered
    trained: list[TextSpan]


class RowMaker:
    """Makes the rows of conversations, and remembers the plan for each shape. `Planner` explains `as_served`."""

    def __init__(self, options: ChatConfig, *, as_served: bool) -> None:
        self._options = options
        self._trains_on_all = options.train_on == "all"
        self._planner = Planner(options, as_served=as_served)
        self._plans: dict[object, list[RowPlan]] = {}

    def rows(self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]) -> Iterator[Row]:
        """Yield the conversation's rows, the shortest first, or raise `BadConversationError`."""
        if not self._trains_on_all:
            finder.require_certainty(conversation)
        for message_count, answers, known_missing in self._cached_plan(finder, conversation, pieces):
            prefix = first_messages(conversation, message_count)
            rendered = finder.render(prefix)
            for piece, value in pieces.items():
                is_expected = piece.message < message_count and piece not in known_missing
                if is_expected and not appears_in(value, rendered.text):
                    self._planner.require_allowed_loss(piece, conversation)
            if self._trains_on_all:
                trained = [TextSpan(0, len(rendered.text))]
            else:
                trained = finder.spans(rendered, prefix.messages, answers)
            if not any(span.end > span.start for span in trained):
                raise BadConversationError(
                    "it has nothing to train on: the chat template marks no answer of the assistant"
                )
            yield Row(rendered, trained)

    def _cached_plan(self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]) -> list[RowPlan]:
        answers = self._answers_to_train_on(conversation)
        roles = [message["role"] for message in conversation.messages]
        # The finder stands for the template, and for the record's variables that choose among its modes.
        shape = (finder, answers, *roles, *pieces)
        plan = self._plans.get(shape)
        if plan is None:
            plan = self._planner.plan(finder, conversation, pieces, answers)
            if len(self._plans) > _MAX_CACHED_PLANS:
                self._plans.clear()
            self._plans[shape] = plan
        return plan

    def _answers_to_train_on(self, conversation: Conversation) -> tuple[int, ...]:
        """Apply `chat.train_on=last`, which keeps the answers and calls after the last question that is answered."""
        answers = conversation.trained
        if self._options.train_on != "last" or not answers:
            return answers
        questions = [index for index in range(answers[-1]) if conversation.messages[index]["role"] == "user"]
        last_question = max(questions, default=-1)
        return tuple(index for index in answers if index > last_question)
