"""Plan a conversation's rows, so that each answer is trained on once, as the served model would write it.

A served model writes every answer as the last message. But many templates write an answer differently once later turns
follow it: they drop its reasoning, drop the `<think>` that the model is always given, or move the tools to a later
question. Such an answer gets a row of its own, which ends with it. With questions Q, reasoning R and answers A, and
brackets around what is trained on:

    Q1 [R1 A1]
    Q1 A1 Q2 [R2 A2]

A plan is made from the conversation's skeleton (see `pieces.py`), and not from its real text. So it depends only on the
conversation's *shape*, which is the order of its roles and pieces, and one plan serves all conversations of a shape.

A piece that a rendering of the whole conversation lacks is *recoverable* if a row that ends with its answer has it, and
otherwise *lost*. A lost piece rejects the record, unless `chat.allow_loss` has its kind.
"""

from typing import Any, NamedTuple

from pipeline.config import ChatConfig
from pipeline.encode.chat import probes
from pipeline.encode.chat.answers import AnswerFinder
from pipeline.encode.chat.conversations import Conversation, first_messages
from pipeline.encode.chat.messages import ASSISTANT, BadConversationError
from pipeline.encode.chat.pieces import NO_MESSAGE, SYSTEM_ROLES, Piece, pieces_of, skeleton


class RowPlan(NamedTuple):
    message_count: int  # how many messages the row has, from the start of the conversation
    answers: frozenset[int]  # the indices of those that it trains on
    known_missing: frozenset[Piece]  # the pieces that the row lacks, which planning has already dealt with


class Planner:
    """Decides which rows a conversation gives, or rejects it.

    If `as_served` is false, an answer gets its own row only to recover a piece. That is for the sides of a preference
    pair, each of which must be one text.
    """

    def __init__(self, options: ChatConfig, *, as_served: bool) -> None:
        self._options = options
        self._as_served = as_served
        self._trains_on_all = options.train_on == "all"
        self._probe_is_rewritten: dict[tuple[AnswerFinder, probes.Features], bool] = {}

    def plan(
        self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any], answers: tuple[int, ...]
    ) -> list[RowPlan]:
        """Return the rows that train on `answers`, the shortest first."""
        if not answers and not self._trains_on_all:
            raise BadConversationError(f"it has nothing to train on: {_why_no_answer(conversation)}")
        _reject_empty_messages(conversation, pieces, answers)

        trial = _SkeletonTrial(finder, conversation, pieces)
        missing = trial.missing_pieces(len(conversation.messages))
        recoverable = frozenset(filter(trial.is_written_in_last_answer, missing))
        lost = missing - recoverable
        self._require_allowed_losses(lost, conversation, answers)

        written_answers = frozenset(answers) & {piece.message for piece in pieces if piece not in lost}
        if not written_answers and not self._trains_on_all:
            raise BadConversationError("it has nothing to train on: the chat template leaves out every answer")
        full_row = RowPlan(len(conversation.messages), written_answers, missing)
        if self._options.turns == "one":  # the user wants a single row, and accepts what later turns drop from it
            return [full_row]
        if self._trains_on_all:  # several rows would train on the context twice
            if recoverable:
                raise BadConversationError(
                    f"later turns make the chat template leave out {min(recoverable).describe(conversation)}; "
                    "drop chat.train_on=all, or consent with chat.turns=one"
                )
            return [full_row]

        compares_text = self._as_served and self._may_rewrite(finder, conversation, pieces)
        rows = _split_into_rows(full_row, recoverable, trial, compares_text=compares_text)
        for row in rows:  # a shorter row may lack a piece that the whole conversation has
            only_lost_here = row.known_missing - missing
            self._require_allowed_losses(only_lost_here, conversation, tuple(row.answers))
        return rows

    def require_allowed_loss(self, piece: Piece, conversation: Conversation) -> None:
        """Reject the record for a piece that the template leaves out, unless the user has consented."""
        if piece.kind in self._options.allow_loss:
            return
        raise BadConversationError(
            f"the chat template leaves out {piece.describe(conversation)}; give another template as chat.template, "
            f"or consent with chat.allow_loss=[{piece.kind}]"
        )

    def _require_allowed_losses(
        self, lost: frozenset[Piece], conversation: Conversation, answers: tuple[int, ...]
    ) -> None:
        for piece in sorted(lost):
            # An answer that is not trained on is only context, and may lose its reasoning: a served model does not see
            # the reasoning of earlier answers either.
            is_context_reasoning = piece.kind == "reasoning" and piece.message not in answers
            if self._trains_on_all or not is_context_reasoning:
                self.require_allowed_loss(piece, conversation)

    def _may_rewrite(self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]) -> bool:
        """Return whether later turns might change how the template writes an answer of this conversation.

        To know it for certain takes a rendering for each answer, and in a corpus of tool calls nearly every record has
        a new shape. Most templates never rewrite, so a long probe with the same features is asked first.
        """
        features = _features_of(conversation, pieces)
        if features is None:
            return True
        if (finder, features) not in self._probe_is_rewritten:
            probe = finder.writer.probe(probes.long_conversation(features), with_tools=features.has_tools)
            self._probe_is_rewritten[finder, features] = _rewrites_an_answer(finder, probe)
        return self._probe_is_rewritten[finder, features]


class _SkeletonTrial:
    """Renders the first messages of one conversation's skeleton, to see what the template does to them."""

    def __init__(self, finder: AnswerFinder, conversation: Conversation, pieces: dict[Piece, Any]) -> None:
        self._finder = finder
        self._conversation = conversation
        self._pieces = pieces
        self._skeleton = skeleton(conversation, pieces)
        self._texts: dict[int, str | None] = {}  # by the number of messages
        self._served_texts: dict[int, str] = {}  # by the index of the last answer

    def missing_pieces(self, message_count: int) -> frozenset[Piece]:
        """Return the pieces that a row of this many messages should have, and would lack."""
        text = self.text(message_count)
        if text is None:
            # The template has raised an error for the skeleton. Render the real messages just to see whether they fail
            # too, since theirs is the error to report. If not, the template objects only to the placeholders. A loss
            # is then left to `rows.py` to find, which looks for the real pieces.
            self._finder.render(first_messages(self._conversation, message_count))
            return frozenset()
        expected = [piece for piece in self._pieces if piece.message < message_count]
        return frozenset(piece for piece in expected if piece.placeholder not in text)

    def is_written_in_last_answer(self, piece: Piece) -> bool:
        """Return whether the piece belongs to an answer, and is written when that answer is the last message."""
        if piece.message == NO_MESSAGE or self._conversation.messages[piece.message]["role"] != ASSISTANT:
            return False
        text = self.text(piece.message + 1)
        if text is None:  # `missing_pieces` then raises the real messages' error, or else counts no piece as missing
            return piece not in self.missing_pieces(piece.message + 1)
        return piece.placeholder in text

    def is_rewritten(self, answer: int, message_count: int) -> bool:
        """Return whether the later messages in a row of this many change the text up to the end of this answer.

        If they do not, the row starts with the very text that the template writes when the answer is the last message.
        """
        last = self.last_consecutive_answer(answer)
        if last + 1 >= message_count:
            return False
        text = self.text(message_count)
        return text is not None and not text.startswith(self._served_text(last))

    def last_consecutive_answer(self, answer: int) -> int:
        """Return the last of the answers that follow this one directly, which a served model writes in one go."""
        messages = self._conversation.messages
        while answer + 1 < len(messages) and messages[answer + 1]["role"] == ASSISTANT:
            answer += 1
        return answer

    def text(self, message_count: int) -> str | None:
        """Return the text of this many messages, or None if the template raises an error."""
        if message_count not in self._texts:
            try:
                self._texts[message_count] = self._finder.render(first_messages(self._skeleton, message_count)).text
            except BadConversationError:
                self._texts[message_count] = None
        return self._texts[message_count]

    def _served_text(self, answer: int) -> str:
        """Return the text up to the end of an answer that is the last message, or "" if there is no such text."""
        if answer not in self._served_texts:
            try:
                self._served_texts[answer] = self._render_as_served(answer)
            except BadConversationError:
                self._served_texts[answer] = ""
        return self._served_texts[answer]

    def _render_as_served(self, answer: int) -> str:
        served = first_messages(self._skeleton, answer + 1)
        rendered = self._finder.render(served)
        self._texts[answer + 1] = rendered.text
        trained = self._finder.spans(rendered, served.messages, [answer])
        end = trained[-1].end if trained else 0
        if rendered.message_spans:  # an EOS that follows the last turn ends the conversation, and not the answer
            end = min(end, rendered.message_spans[-1].end)
        return rendered.text[:end].rstrip()


def _split_into_rows(
    full_row: RowPlan, recoverable: frozenset[Piece], trial: _SkeletonTrial, *, compares_text: bool
) -> list[RowPlan]:
    """Return rows in which each answer is trained on once.

    Starting from the whole conversation, a row trains on the answers that later turns have left as they were. The
    others are postponed to a shorter row, which ends with the last of them.
    """
    rows = []
    row = full_row
    while True:
        with_missing_piece = {piece.message for piece in row.known_missing & recoverable}
        # Each postponed answer, with the number of messages in the row that it needs.
        postponed: dict[int, int] = {}
        for answer in row.answers:
            if answer in with_missing_piece:
                postponed[answer] = answer + 1
            elif compares_text and trial.is_rewritten(answer, row.message_count):
                postponed[answer] = trial.last_consecutive_answer(answer) + 1
        if unchanged := row.answers.difference(postponed):
            rows.append(row._replace(answers=unchanged))
        if not postponed:
            return rows[::-1]
        message_count = max(postponed.values())
        row = RowPlan(message_count, frozenset(postponed), trial.missing_pieces(message_count))


def _why_no_answer(conversation: Conversation) -> str:
    if any(message["role"] == ASSISTANT for message in conversation.messages[conversation.prompt_end :]):
        return "no answer is left, since each is marked as not to be learned"
    return (
        "there is no answer of the assistant (if it is the prompt of a preference pair, set corpus.chosen_field and "
        "corpus.rejected_field too)"
    )


def _reject_empty_messages(conversation: Conversation, pieces: dict[Piece, Any], answers: tuple[int, ...]) -> None:
    """Reject an empty answer, and an answer to an empty question."""
    messages = conversation.messages
    non_empty = {piece.message for piece in pieces}
    for answer in answers:
        if answer not in non_empty:
            raise BadConversationError(
                f"message {answer + 1} is an empty answer, which would teach the model to say nothing"
            )
        question = answer - 1
        if question < 0 or question in non_empty or messages[question]["role"] != "user":
            continue
        # Some datasets put the whole task into the system message, and leave the question after it empty.
        follows_task = question > 0 and question - 1 in non_empty and messages[question - 1]["role"] in SYSTEM_ROLES
        if not follows_task:
            raise BadConversationError(f"message {question + 1} is an empty question, so its answer answers nothing")


def _features_of(conversation: Conversation, pieces: dict[Piece, Any]) -> probes.Features | None:
    """Return what a probe needs to resemble the conversation, or None if it has something that no probe has."""
    roles = [message["role"] for message in conversation.messages]
    has_system = roles[0] == "system"
    later_roles = set(roles[1:] if has_system else roles)
    kinds = {piece.kind for piece in pieces}
    if "documents" in kinds or not later_roles <= {"user", ASSISTANT, "tool"}:
        return None
    return probes.Features(
        has_system=has_system,
        has_tools=bool(conversation.tools),
        has_calls="calls" in kinds or "tool" in later_roles,
        has_reasoning="reasoning" in kinds,
    )


def _rewrites_an_answer(finder: AnswerFinder, probe: Conversation) -> bool:
    """Return whether the template rewrites an answer of the probe. If it cannot render the probe, assume so."""
    trial = _SkeletonTrial(finder, probe, pieces_of(probe))
    message_count = len(probe.messages)
    if trial.text(message_count) is None:
        return True
    answers = [index for index, message in enumerate(probe.messages) if message["role"] == ASSISTANT]
    return any(trial.is_rewritten(answer, message_count) for answer in answers)
