r"""Find out in which form a chat template wants an answer's reasoning, and hand it that form.

A template that is given the wrong form rarely raises an error. It drops the reasoning, or writes it as part of the
final answer. So a probe is rendered in each form, and the first that reaches the text wins:

    a field       {"content": "4", "reasoning_content": "Add."}                           Qwen 3, gpt-oss
    a part        {"content": [{"type": "thinking", "thinking": "Add."}, {...}]}          Ministral 3 Reasoning
    a block       {"content": {"blocks": [{"type": "thoughts", "text": "Add."}, {...}]}}  Apertus
    the text      {"content": "<think>\nAdd.\n</think>\n\n4"}                             SmolLM3, OLMo 3 Think

Answers with tool calls are probed separately, since many templates treat them differently.

Some templates take reasoning only in the text, although their model has a *spelling* of its own for it. Kimi K2
Thinking writes an empty `<think></think>` before every final answer, and Gemma 4 writes its reasoning channel only
before a call. There, `ReasoningFormat.respell` corrects the rendered text to what the model itself writes:

    <think></think><think>\nAdd.\n</think>\n\n4      becomes      <think>Add.</think>4

Other templates drop reasoning in all four forms. DeepSeek R1's removes it from every answer, and Llama 3.1's writes
nothing but the call of an answer that has one. A served model writes it all the same, and only its history lacks it. So
`ReasoningFormat.insert` puts it into the rendered text of the last answer, and earlier answers get rows of their own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from pipeline.encode.chat import probes
from pipeline.encode.chat.markers import MARKER, are_a_pair
from pipeline.encode.chat.messages import (
    ASSISTANT,
    HAS_REASONING_PARTS,
    REASONING,
    REASONING_KEYS,
    THINK_END,
    THINK_START,
    Message,
)
from pipeline.encode.chat.tracing import Rendered

# An empty reasoning is no longer than this, with its markers and its whitespace.
_MAX_EMPTY_CHARACTERS = 64
# It matches `<think></think>Apricot`, and also `</think>Apricot`.
_EMPTY_TAGS_BEFORE_ANSWER = re.compile(
    rf"(?:{THINK_START}(?P<inside>\s*))?{THINK_END}(?P<after>\s*){probes.FIRST_ANSWER}"
)
# It matches `[THINK]Sloe[/THINK]`, and also `<|channel>thought Sloe <channel|>`, whose opener ends with a word.
_THOUGHT_BETWEEN_MARKERS = re.compile(
    rf"(?P<opener>(?P<first>{MARKER.pattern})[\w\s]*){probes.THOUGHT}(?P<closer>\s*(?P<second>{MARKER.pattern})\s*)"
)
# What a template may write between an answer's header and its content. It also matches where there is nothing.
_EMPTY_TAGS_OR_SPACE = re.compile(rf"(?:\s*(?:{THINK_START}\s*)?{THINK_END})?\s*")
_BETWEEN_TAGS = re.compile(f"{THINK_START}(.*?){THINK_END}", re.DOTALL)


class Form(Enum):
    """A way to hand reasoning to a template. They are tried in this order."""

    FIELD = auto()
    PART = auto()
    BLOCK = auto()
    TEXT = auto()
    NONE = auto()  # the template removes reasoning in every form, so it is not handed over


@dataclass(frozen=True)
class Spelling:
    """The text before a reasoning, and the text between it and the answer."""

    opener: str
    closer: str

    def around(self, reasoning: str) -> str:
        return self.opener + reasoning.strip() + self.closer

    def start_of_empty(self, text: str, end: int) -> int:
        """Return where the empty reasoning starts that ends at `end`. If there is none, return `end`."""
        empty = self._empty_at_end.search(text, max(0, end - _MAX_EMPTY_CHARACTERS), end)
        return empty.start() if empty else end

    @cached_property
    def _empty_at_end(self) -> re.Pattern[str]:
        """Matches an empty reasoning at the end of a text. Some templates write only its opener, or only its closer."""
        opener = re.escape(self.opener.strip())
        closer = re.escape(self.closer.strip())
        return re.compile(rf"(?:{opener}\s*{closer}|{opener}|{closer})\s*\Z")


_USUAL_SPELLING = Spelling(f"{THINK_START}\n", f"\n{THINK_END}\n\n")


class ReasoningFormat(NamedTuple):
    """How one template takes reasoning."""

    in_answers: Form
    in_calls: Form  # for an answer that has tool calls
    spelling: Spelling | None  # the model's own, if the probes show one

    def apply(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their reasoning in the template's form."""
        last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        # A template that reads blocks wants them in every answer of a conversation, or in none.
        uses_blocks = self.in_answers is Form.BLOCK and any(message.get(REASONING) for message in messages)
        handed = []
        for index, message in enumerate(messages):
            if message["role"] == ASSISTANT and uses_blocks:
                handed.append(_in_form({REASONING: ""} | message, Form.BLOCK))
            elif message["role"] == ASSISTANT and REASONING in message:
                form = self._form_for(message)
                # A model with its own spelling is served without the reasoning of answers before the last question.
                # Its template would keep reasoning that is in the text, so that is withheld.
                is_history = form is Form.TEXT and self.spelling and index < last_question
                # If the template reads blocks and `uses_blocks` is false, every reasoning is empty, and none is needed.
                if is_history or form is Form.BLOCK:
                    form = Form.NONE
                handed.append(_in_form(message, form))
            elif HAS_REASONING_PARTS in message and self.in_answers is Form.PART:
                handed.append(message | {"content": _as_parts(message["content"])})
            else:
                handed.append(message)
        return handed

    def respell(self, rendered: Rendered, messages: list[Message]) -> Rendered:
        """Give each reasoning that went into the text the model's spelling, in place of any empty one before it.

        `messages` are as they were before `apply`. The search goes backwards, since two answers may reason alike, and
        the later one is the one that is sure to be written.
        """
        spelling = self.spelling or _USUAL_SPELLING
        search_end = len(rendered.text)
        for message in reversed(messages):
            if message["role"] != ASSISTANT or REASONING not in message or self._form_for(message) is not Form.TEXT:
                continue
            handed = _tagged_reasoning(message)
            start = rendered.text.rfind(handed, 0, search_end)
            if start < 0:
                continue
            end = start + len(handed)
            # The replaced text starts here, with any empty reasoning. The next search ends here, too.
            search_end = spelling.start_of_empty(rendered.text, start)
            follows_empty = search_end < start
            if follows_empty or self.spelling:  # otherwise it was handed over in the right spelling
                rendered = rendered.with_replaced(search_end, end, spelling.around(message[REASONING]))
        return rendered

    def drops_reasoning_of(self, message: Message) -> bool:
        """Return whether this is an answer with a reasoning that the template drops in every form."""
        return bool(message.get(REASONING)) and message["role"] == ASSISTANT and self._form_for(message) is Form.NONE

    def insert(self, rendered: Rendered, position: int, answer: Message) -> Rendered:
        """Write an answer's reasoning at this position, in place of any empty one that the template has there."""
        spelling = self.spelling or _USUAL_SPELLING
        before_content = _EMPTY_TAGS_OR_SPACE.match(rendered.text, position)
        assert before_content is not None
        end = before_content.end()
        start = spelling.start_of_empty(rendered.text, end)
        return rendered.with_replaced(start, end, spelling.around(answer[REASONING]))

    def _form_for(self, answer: Message) -> Form:
        return self.in_calls if "tool_calls" in answer else self.in_answers


def probe_reasoning_format(render: Callable[[Message], str]) -> ReasoningFormat:
    """Find a template's format. `render` returns the text of a question with the given answer, or "" if it fails."""
    answer = probes.PLAIN[probes.FIRST_ANSWER_INDEX]
    call = probes.WITH_CALL[probes.FIRST_ANSWER_INDEX]
    in_answers, answer_text = _first_form_that_is_written(answer, render)
    spelling = _spelling_of_empty_tags(render(answer))
    if in_answers is Form.NONE:
        # The model is served without earlier reasoning, even if its template forgets to remove that before a call.
        return ReasoningFormat(Form.NONE, Form.NONE, spelling)
    in_calls, call_text = _first_form_that_is_written(call, render)
    # What the template itself writes around a real reasoning shows the spelling better than empty tags do.
    for form, text in ((in_answers, answer_text), (in_calls, call_text)):
        if form in (Form.FIELD, Form.PART):
            spelling = _spelling_around_thought(text) or spelling
    return ReasoningFormat(in_answers, in_calls, spelling)


def _first_form_that_is_written(answer: Message, render: Callable[[Message], str]) -> tuple[Form, str]:
    for form in (Form.FIELD, Form.PART, Form.BLOCK, Form.TEXT):
        text = render(_in_form(answer | {REASONING: probes.THOUGHT}, form))
        # A template that expects a string prints parts or blocks as Python or JSON, with the reasoning in quotes.
        is_quoted = f"'{probes.THOUGHT}'" in text or f'"{probes.THOUGHT}"' in text
        # Some templates write a message's text after its calls, which is too late for reasoning.
        before_call, _, _ = text.partition(probes.ARGUMENT)
        if probes.THOUGHT in before_call and not (form in (Form.PART, Form.BLOCK) and is_quoted):
            return form, text
    return Form.NONE, ""


def _spelling_of_empty_tags(text: str) -> Spelling | None:
    """Return the spelling of the empty tags that a template writes before an answer that has no reasoning."""
    tags = _EMPTY_TAGS_BEFORE_ANSWER.search(text)
    if tags is None:
        return None
    line_end = "\n" if tags["inside"] else ""
    return Spelling(THINK_START + line_end, line_end + THINK_END + tags["after"])


def _spelling_around_thought(text: str) -> Spelling | None:
    found = _THOUGHT_BETWEEN_MARKERS.search(text)
    if found and are_a_pair(found["first"], found["second"]):
        return Spelling(found["opener"], found["closer"])
    return None


def _in_form(answer: Message, form: Form) -> Message:
    handed = dict(answer)
    reasoning = handed.pop(REASONING)
    content = answer["content"]
    if form is Form.TEXT:
        handed["content"] = _tagged_reasoning(answer) + content
    elif form is Form.FIELD and reasoning:
        handed.update(dict.fromkeys(REASONING_KEYS, reasoning))  # templates differ in the key that they read
    elif form is Form.PART and reasoning:
        handed["content"] = [_reasoning_part(reasoning), *([_text_part(content)] if content else [])]
    elif form is Form.BLOCK:
        blocks = [{"type": "thoughts", "text": reasoning}] if reasoning else []
        if content or not reasoning:
            blocks.append({"type": "response", "text": content})
        handed["content"] = {"blocks": blocks}
    return handed


def _tagged_reasoning(answer: Message) -> str:
    """Return what goes before an answer's content in `Form.TEXT`."""
    tagged = _USUAL_SPELLING.around(answer[REASONING])
    return tagged if answer["content"].strip() else tagged.rstrip()


def _as_parts(content: str) -> list[Message]:
    """Make a list of parts again of a message that `messages.py` has joined, with its reasoning between tags."""
    # The texts that `split` returns are by turns outside the tags and between them.
    texts = _BETWEEN_TAGS.split(content)
    return [_reasoning_part(text) if index % 2 else _text_part(text) for index, text in enumerate(texts) if text]


def _reasoning_part(text: str) -> Message:
    return {"type": "thinking", "thinking": text}


def _text_part(text: str) -> Message:
    return {"type": "text", "text": text}
