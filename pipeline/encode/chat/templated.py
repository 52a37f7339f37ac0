"""Recognize a prompt that a chat template has rendered already, such as `<|im_start|>user ...`.

Such a prompt would be wrapped in a second turn, and its markers would be spelled in letters. But a single prompt
that starts with a marker may be a question about templates, so none is rejected. `encode/rendering.py` counts the
prompts that start with one of `opening_markers`, and `stats/chat.py` stops the run if most do.
"""

from contextlib import suppress

from pipeline.encode.chat import probes
from pipeline.encode.chat.conversations import Conversation, Record
from pipeline.encode.chat.markers import MARKER
from pipeline.encode.chat.messages import BadConversationError
from pipeline.encode.chat.writer import Writer


def opening_markers(writer: Writer) -> tuple[str, ...]:
    """Return the markers with which a rendered prompt may start.

    Those are the first two that the template writes, since a dataset may have left out BOS, and the last two before the
    first question, since it may have left out the system prompt.
    """
    markers = []
    question = probes.PLAIN[0]
    for messages in ([question], [probes.SYSTEM, question]):
        with suppress(BadConversationError):
            before_question, _, _ = writer.prompt_text(writer.probe(messages)).partition(probes.FIRST_QUESTION)
            found = MARKER.findall(before_question)
            markers += found[:2] + found[-2:]
    return tuple(dict.fromkeys(markers))


def starts_with_marker(record: Record, conversation: Conversation, markers: tuple[str, ...]) -> bool:
    """Return whether a record's prompt, or the first user message of its conversation, starts with one of `markers`."""
    # A prompt that is a string need not be the first user message, since Alpaca's history comes before it.
    if isinstance(record.turns, str) and record.turns.lstrip().startswith(markers):
        return True
    questions = (message["content"] for message in conversation.messages if message["role"] == "user")
    return next(questions, "").lstrip().startswith(markers)
