"""Split a preference pair into two records: the prompt with the chosen answer, and the prompt with the rejected one.

The two answers are the pair's *sides*. Many datasets have no separate prompt, or repeat it in both sides. The prompt
is then what the sides start with, as in TRL: "The sky is blue" and "The sky is green" give the prompt "The sky is",
and the answers " blue" and " green". Sides that are lists of messages are cut between messages in the same way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.encode.chat.conversations import (
    Record,
    as_messages,
    end_of_repeated_prompt,
    holds_messages,
    read_conversation,
)
from pipeline.encode.chat.messages import ASSISTANT, BadConversationError


class PairRecords(NamedTuple):
    chosen: Record
    rejected: Record


def split_pair(prompt: Any, chosen: Any, rejected: Any, context: list[Any]) -> PairRecords:
    """Return a record for each side. `context` has the values that both share: `Record`'s fields after `completion`."""
    if _is_absent(prompt) or (_repeats_prompt(chosen, prompt) and _repeats_prompt(rejected, prompt)):
        chosen = _as_sequence(chosen)
        rejected = _as_sequence(rejected)
        cut = _shared_prompt_length(chosen, rejected)
        prompt = chosen[:cut]
        chosen = chosen[cut:]
        rejected = rejected[cut:]
    records = PairRecords(Record(prompt, chosen, *context), Record(prompt, rejected, *context))
    for record in records:
        _check_side(record)
    return records


def is_plain_text(prompt: Any, chosen: Any, rejected: Any) -> bool:
    """Return whether a pair has no prompt, and sides that are not both messages.

    A chat template cannot render such a pair, since nothing says which part of the text is the user's.
    """
    return _is_absent(prompt) and not (holds_messages(chosen) and holds_messages(rejected))


def _is_absent(prompt: Any) -> bool:
    return prompt in (None, "")


def _repeats_prompt(side: Any, prompt: Any) -> bool:
    if not holds_messages(side):
        return False
    return end_of_repeated_prompt(as_messages(prompt, "user"), as_messages(side, ASSISTANT)) > 0


def _as_sequence(side: Any) -> Sequence[Any]:
    """Return a side as a sequence of messages or of characters."""
    return as_messages(side, ASSISTANT) if holds_messages(side) else str(side)


def _shared_prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Return how many messages or characters both sides start with, leaving each side one at least."""
    max_length = min(len(chosen), len(rejected)) - 1
    length = 0
    while length < max_length and chosen[length] == rejected[length]:
        length += 1
    if length and chosen[length - 1] == " ":  # in plain text, tokenizers attach a space to the word after it
        length -= 1
    if not length:
        raise BadConversationError(
            "it has no prompt (see corpus.text_field and corpus.messages_field), and its two sides start differently"
        )
    return length


def _check_side(record: Record) -> None:
    """Reject a side that a trainer would misread. A pair has no loss mask, so all that follows the prompt counts."""
    conversation = read_conversation(record)
    messages = conversation.messages
    if messages[conversation.prompt_end]["role"] != ASSISTANT:
        raise BadConversationError("its two sides must have the same prompt, and start with an answer")
    for index in range(conversation.prompt_end, len(messages)):
        if messages[index]["role"] == ASSISTANT and index not in conversation.trained:
            raise BadConversationError(
                "a side has an answer that is marked as not to be learned, and a pair has no mask to leave it out"
            )
