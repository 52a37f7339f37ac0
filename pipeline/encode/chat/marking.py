r"""Find the turns in a rendered text by rendering marked content, for a template whose loop cannot be traced.

`tracing.py` needs a loop whose items are the messages themselves. But a template may count positions, loop over tidied
copies, or gather its text in a variable. This method needs nothing but the text that comes out:

1. Put a *mark*, a word that no text has, at the end of what each message says, and render that.

       <|user|>Hi MARK0<|end|><|bot|>Hello MARK1<|end|><|user|>Bye MARK2<|end|>

   Without its marks, this text must be the real one. So content cannot forge a mark, or be changed by one.
2. What follows a mark is the end of its turn, and then the start of the next. To tell them apart, render the
   conversation only up to that message. The *ending* that then follows the mark, `<|end|>`, is still the message's.
3. A turn starts where the turn before it ends.

Endings are remembered, so most conversations are rendered twice. Tracing renders them once, which is why this is not
the only method.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pipeline.encode.chat.conversations import Conversation, first_messages
from pipeline.encode.chat.markers import MARKER, NEXT_MARKER, common_prefix
from pipeline.encode.chat.messages import ASSISTANT, REASONING, BadConversationError, Message
from pipeline.encode.chat.tracing import MessageSpan

# A mark has the index of its message, and a number: 0 after the content, and from 1 on after the name of each call.
_MARK = re.compile(r"zqmark(\d+)n\d+z")
_UNCLEAR = "its answers cannot be told from its other messages in what the chat template writes"


class _Mark(NamedTuple):
    position: int  # in the text without marks
    message_index: int
    word: str


class MarkedTurns:
    """Finds the turns for one template. `render` returns the text of a conversation."""

    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render = render
        # The last ending that was seen, by the roles of a message and of the next one.
        self._endings: dict[tuple[str, ...], str] = {}

    def find(self, conversation: Conversation, text: str) -> list[MessageSpan]:
        """Return the span of each message that is written in `text`, which is the conversation's real rendering."""
        messages = conversation.messages
        marked = replace(conversation, messages=[_with_marks(message, index) for index, message in enumerate(messages)])
        marked_text = self._render(marked)
        if _MARK.sub("", marked_text) != text:
            raise BadConversationError(_UNCLEAR)

        marks = _closing_marks(marked_text)
        # A message whose marks have another message's between them has no single span.
        is_any_message_split = len({mark.message_index for mark in marks}) < len(marks)
        # A turn starts where the one before it ends, so an answer that comes first has no known start.
        starts_with_answer = bool(marks) and marks[0].message_index in conversation.trained
        if is_any_message_split or starts_with_answer:
            raise BadConversationError(_UNCLEAR)

        spans: list[MessageSpan] = []
        for mark in marks:
            message = messages[mark.message_index]
            end = self._end_of_turn(marked, mark, text)
            # The first turn starts with its content, so that it leaves out a system prompt that the template adds.
            start = spans[-1].end if spans else max(0, mark.position - len(message["content"].strip()))
            spans.append(MessageSpan(mark.message_index, start, max(start, end)))
        return spans

    def _end_of_turn(self, marked: Conversation, mark: _Mark, text: str) -> int:
        """Return where the turn that has this mark ends in the real text, which is usually after its ending."""
        message, *following = marked.messages[mark.message_index : mark.message_index + 2]
        roles = tuple(neighbour["role"] for neighbour in (message, *following))
        # A call is marked after its name, so its ending includes its arguments, and would fit no other call.
        is_reusable = "tool_calls" not in message
        ending = self._endings.get(roles) if is_reusable else None
        if not ending or not text.startswith(ending, mark.position):
            # The mask depends only on the borders of answers. Any other border may be inexact.
            ending = self._ending_when_last(marked, mark, must_be_known=ASSISTANT in roles)
            if is_reusable:
                self._endings[roles] = ending
        if text.startswith(ending, mark.position):
            return mark.position + len(ending)
        # Two messages of one role may be joined into one turn, and then the first has no end of its own.
        return _end_of_other_ending(text, mark.position, ending, has_own_end=len(set(roles)) > 1)

    def _ending_when_last(self, marked: Conversation, mark: _Mark, *, must_be_known: bool) -> str:
        """Return what follows the mark if the conversation stops after its message."""
        try:
            text = self._render(first_messages(marked, mark.message_index + 1))
        except BadConversationError:  # many templates refuse a system message that stands alone
            text = ""
        _, found, ending = text.partition(mark.word)
        if not found and must_be_known:
            raise BadConversationError(_UNCLEAR)
        return _MARK.sub("", ending)


def _end_of_other_ending(text: str, position: int, ending: str, *, has_own_end: bool) -> int:
    """Return where a turn ends, if the template ends it differently when more turns follow.

    `ending` is what the turn has when it is the last, such as `<|return|>`. At `position`, the text has something else,
    such as `<|end|>`. The turn keeps the start that the two share. If that has no marker, as here, a turn that
    `has_own_end` also takes the next marker of the text.
    """
    shared = common_prefix([ending, text[position : position + len(ending)]])
    end = position + len(shared)
    if has_own_end and not MARKER.search(shared) and (other_end := NEXT_MARKER.match(text, end)):
        return other_end.end()
    return end


def _with_marks(message: Message, index: int) -> Message:
    """Mark the end of the content, and of each call's name. An answer with neither has its reasoning marked."""
    marked = dict(message)
    calls = message.get("tool_calls", ())
    has_content = bool(message["content"].strip())
    if has_content or not calls:
        key = "content" if has_content or not message.get(REASONING) else REASONING
        # The mark goes before any trailing whitespace, which the template may trim.
        words = message[key].rstrip()
        marked[key] = f"{words}zqmark{index}n0z{message[key][len(words) :]}"
    if calls:
        marked["tool_calls"] = []
    for number, call in enumerate(calls, 1):
        name = f"{call['function']['name']}zqmark{index}n{number}z"
        marked["tool_calls"].append(call | {"function": call["function"] | {"name": name}})
    return marked


def _closing_marks(marked_text: str) -> list[_Mark]:
    """Return the marks in the order of the text. Of consecutive marks of one message, only the last is returned."""
    marks: list[_Mark] = []
    seen = set()
    removed_characters = 0
    for match in _MARK.finditer(marked_text):
        mark = _Mark(match.start() - removed_characters, int(match[1]), match[0])
        removed_characters += len(mark.word)
        if mark.word in seen:  # a template may repeat a call's name above its result
            continue
        seen.add(mark.word)
        if marks and marks[-1].message_index == mark.message_index:
            marks.pop()
        marks.append(mark)
    return marks
