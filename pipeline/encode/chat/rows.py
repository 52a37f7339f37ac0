"""Turn a conversation into training rows, so that every piece reaches a row and every answer is trained on once.

Most conversations give one row. But Qwen 3 and others write an answer's reasoning only while it is the last answer.
Such an answer gets a separate row that ends with it. With questions Q, reasoning R and answers A, and brackets around
what is trained on:

    Q1 [R1 A1]
    Q1 A1 Q2 [R2 A2]

Each answer thus has the context that the served model would see. The steps are:

1. Plan the rows, by rendering the conversation's skeleton (see `pieces.py`). What a template drops depends on the order
   of roles and pieces, so one plan serves all conversations of the same shape.
2. Render each planned row, and check that the real pieces are in it.
3. Find the spans of the row's answers.

A piece that reaches no row rejects the record, unless `chat.allow_loss` has its kind.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.config import ChatConfig
from pipeline.encode.chat.answers import AnswerFinder
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.messages import ASSISTANT, BadConversationError
from pipeline.encode.chat.pieces import NO_MESSAGE, Piece, appears_in, skeleton
from pipeline.encode.chat.tracing import Rendered, TextSpan

# The remedy for a template that drops reasoning.
KEEP_REASONING = (
    "give a template that keeps it as chat.template, such as TRL's for training, in trl/chat_templates/*_training.jinja"
)
# Bounds the memory for plans, in a corpus where nearly every conversation has a different shape.
_MAX_CACHED_PLANS = 4096


@dataclass(frozen=True, slots=True)
class Row:
    """One training text, with the spans to train on."""

    rendered: Rendered
    trained: list[TextSpan]


class _RowPlan(NamedTuple):
    message_count: int  # how many messages the row has, from the start of the conversation
    answers: frozenset[int]  # the indices of those that it trains on
    known_missing: frozenset[Piece]  # the pieces that the row lacks, which planning has already dealt with


class RowMaker:
    """Makes the rows of conversations, and remembers the plan for each shape of conversation."""

    def __init__(self, options: ChatConfig) -> None:
        self._options = options
        self._trains_on_all = options.train_on == "all"
        self._plans: dict[object, list[_RowPlan]] = {}

    def rows(self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]) -> Iterator[Row]:
        """Yield the conversation's rows, the shortest first, or raise `BadConversationError`."""
        if not self._trains_on_all:
            finder.require_certainty(conversation)
        for message_count, answers, known_missing in self._cached_plan(finder, conversation, pieces):
            prefix = _first_messages(conversation, message_count)
            rendered = finder.render(prefix)
            for piece, value in pieces.items():
                is_expected = piece.message < message_count and piece not in known_missing
                if is_expected and not appears_in(value, rendered.text):
                    self._require_allowed_loss(piece, conversation)
            if self._trains_on_all:
                trained = [TextSpan(0, len(rendered.text))]
            else:
                trained = finder.spans(rendered, prefix.messages, answers)
            if not any(span.end > span.start for span in trained):
                raise BadConversationError("it has nothing to train on: the template marks no answer of the assistant")
            yield Row(rendered, trained)

    def _cached_plan(
        self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]
    ) -> list[_RowPlan]:
        answers = self._answers_to_train_on(conversation)
        roles = [message["role"] for message in conversation.messages]
        shape = (finder, answers, *roles, *pieces)
        plan = self._plans.get(shape)
        if plan is None:
            plan = self._plan(finder, conversation, pieces, answers)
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

    def _plan(
        self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any], answers: tuple[int, ...]
    ) -> list[_RowPlan]:
        """Decide which rows a conversation of this shape gives, or reject it."""
        if not answers and not self._trains_on_all:
            raise BadConversationError("it has nothing to train on: there is no answer of the assistant")
        if empty := set(answers) - {piece.message for piece in pieces}:
            raise BadConversationError(
                f"message {min(empty) + 1} is an empty answer, which would teach the model to say nothing"
            )

        # Find the pieces that the template drops when it renders the whole conversation. Such a piece is recoverable
        # if a shorter row, which ends with the piece's answer, has it. Otherwise it is lost.
        trial = _SkeletonTrial(finder, conversation, pieces)
        missing = trial.missing_pieces(len(conversation.messages))
        recoverable = {piece for piece in missing if trial.is_written_in_last_answer(piece)}
        lost = missing - recoverable
        for piece in sorted(lost):
            # An answer that is not trained on is only context, and may lose its reasoning: a served model does not see
            # the reasoning of earlier answers either.
            is_context_reasoning = piece.kind == "reasoning" and piece.message not in answers
            if self._trains_on_all or not is_context_reasoning:
                self._require_allowed_loss(piece, conversation)

        written_messages = {piece.message for piece in pieces if piece not in lost}
        written_answers = frozenset(written_messages.intersection(answers))
        if not written_answers and not self._trains_on_all:
            raise BadConversationError("it has nothing to train on: the chat template leaves out every answer")

        wants_one_row = self._options.turns == "one"
        if self._trains_on_all and recoverable and not wants_one_row:  # several rows would train on the context twice
            raise BadConversationError(
                f"later turns make the chat template leave out {min(recoverable).describe(conversation)}; "
                "drop chat.train_on=all, or consent with chat.turns=one"
            )
        full_row = _RowPlan(len(conversation.messages), written_answers, missing)
        if self._trains_on_all or wants_one_row:
            return [full_row]
        return _split_into_rows(full_row, recoverable, trial)

    def _require_allowed_loss(self, piece: Piece, conversation: Conversation) -> None:
        if piece.kind in self._options.allow_loss:
            return
        remedy = KEEP_REASONING if piece.kind == "reasoning" else "give another template as chat.template"
        raise BadConversationError(
            f"the chat template leaves out {piece.describe(conversation)}; {remedy}, "
            f"or consent with chat.allow_loss=[{piece.kind}]"
        )


class _SkeletonTrial:
    """Renders the first messages of one conversation's skeleton, to see which pieces the template drops."""

    def __init__(self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]) -> None:
        self._finder = finder
        self._conversation = conversation
        self._pieces = pieces
        self._skeleton = skeleton(conversation, pieces)

    def missing_pieces(self, message_count: int) -> frozenset[Piece]:
        """Return the pieces that a row of this many messages should have, and would lack."""
        try:
            text = self._finder.render(_first_messages(self._skeleton, message_count)).text
        except BadConversationError:
            # If the real messages fail too, theirs is the error to report. If not, the template objects only to the
            # placeholders, and only the later check of the real pieces can find a loss.
            self._finder.render(_first_messages(self._conversation, message_count))
            return frozenset()
        expected = [piece for piece in self._pieces if piece.message < message_count]
        return frozenset(piece for piece in expected if piece.placeholder not in text)

    def is_written_in_last_answer(self, piece: Piece) -> bool:
        """Return whether the piece belongs to an answer, and is written when that answer is the last message."""
        if piece.message == NO_MESSAGE or self._conversation.messages[piece.message]["role"] != ASSISTANT:
            return False
        return piece not in self.missing_pieces(piece.message + 1)


def _split_into_rows(full_row: _RowPlan, recoverable: set[Piece], trial: _SkeletonTrial) -> list[_RowPlan]:
    """Return rows in which each answer is trained on once, with all its recoverable pieces.

    Starting from the whole conversation, a row trains on the answers that are complete in it. The others are left
    for a shorter row, which ends with the last of them.
    """
    rows = []
    row = full_row
    while True:
        incomplete = row.answers & {piece.message for piece in row.known_missing & recoverable}
        if complete := row.answers - incomplete:
            rows.append(row._replace(answers=complete))
        if not incomplete:
            return rows[::-1]
        message_count = max(incomplete) + 1
        row = _RowPlan(message_count, incomplete, trial.missing_pieces(message_count))


def _first_messages(conversation: Conversation, count: int) -> Conversation:
    if count == len(conversation.messages):
        return conversation
    return replace(conversation, messages=conversation.messages[:count])
