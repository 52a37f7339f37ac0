r"""Take an answer's reasoning out of its text, so that all reasoning has one form.

Datasets spell reasoning in three ways: as a field, as a part of the content, or in the text between two tags.
`messages.py` has read the first two into the key `reasoning_content`. This module does so for the third:

    {"content": "<think>\nAdd.\n</think>\n\n4"}   becomes   {"content": "4", "reasoning_content": "Add."}

It is a separate step, because a completion that no template renders keeps its text as it is. `reasoning_format.py`
later puts the reasoning into the form that a template reads.
"""

import re
from dataclasses import replace

from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.messages import ASSISTANT, REASONING, THINK_END, THINK_START, BadConversationError, Message

# What separates the closing tag from the answer: blank lines, or else spaces. Code keeps its indentation.
_SEPARATOR = re.compile(r"\s*\n|[ \t]*")
# A closing tag that follows one of these is being talked about, as in "close it with </think>".
_BEFORE_A_MENTION = (" ", "`", '"', "'")


def with_reasoning_apart(conversation: Conversation) -> Conversation:
    """Return the conversation with the reasoning of each answer under `REASONING`, and not in its content.

    Tags with nothing between them give the reasoning "", so that a template that takes tags in the text keeps them.
    """
    messages = [_split(message) if message["role"] == ASSISTANT else message for message in conversation.messages]
    return replace(conversation, messages=messages)


def _split(answer: Message) -> Message:
    """Move an answer's reasoning out of its text. Without tags, it gets no `REASONING` key, not even an empty one."""
    before, closing_tag, after = answer["content"].partition(THINK_END)
    is_opened = before.lstrip().startswith(THINK_START)
    if not closing_tag or not (is_opened or _is_reasoning_without_opening_tag(before, answer)):
        return answer
    in_text = before.strip().removeprefix(THINK_START).strip()
    in_field = answer.get(REASONING, "")
    if in_text and in_field and in_text != in_field.strip():
        raise BadConversationError("a message has two different reasonings, one in its text and one in a field")
    return answer | {"content": _SEPARATOR.sub("", after, count=1), REASONING: in_field or in_text}


def _is_reasoning_without_opening_tag(text: str, answer: Message) -> bool:
    """Judge the text before a closing tag. A model whose prompt ends with the opening tag writes only the other one."""
    is_mention = THINK_START in text or text.endswith(_BEFORE_A_MENTION)
    return not is_mention and REASONING not in answer


def require_closed_reasoning(conversation: Conversation) -> None:
    """Reject a record in which an answer to train on was cut off while it reasoned.

    The conversation must have been through `with_reasoning_apart`.
    """
    for index in conversation.trained:
        content = conversation.messages[index]["content"]
        if content.lstrip().startswith(THINK_START) and THINK_END not in content:
            raise BadConversationError(f"message {index + 1} is cut off: it opens {THINK_START} and never closes it")
