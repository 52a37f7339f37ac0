r"""Find out in which form a chat template wants an answer's reasoning, and hand it that form.

A template that is given the wrong form rarely raises an error. It drops the reasoning, or writes it as part of the
final answer. So a probe is rendered in each form, and the first that reaches the text wins:

    a field       {"content": "4", "reasoning_content": "Add."}                           Qwen 3, gpt-oss
    a part        {"content": [{"type": "thinking", "thinking": "Add."}, {...}]}          Ministral 3 Reasoning
    the text      {"content": "<think>\nAdd.\n</think>\n\n4"}                             SmolLM3, OLMo 3 Think

Answers with tool calls are probed separately, since many templates treat them differently.

Some templates take reasoning only in the text, although their model has a *spelling* of its own for it. Kimi K2
Thinking writes an empty `<think></think>` before every final answer, and Gemma 4 writes its reasoning channel only
before a call. There, `ReasoningFormat.respell` corrects the rendered text to what the model itself writes:

    <think></think><think>\nAdd.\n</think>\n\n4      becomes      <think>Add.</think>4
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
_EMPTY_TAGS_BEFORE_ANSWER = re.compile(
    rf"(?:{THINK_START}(?P<inside>\s*))?{THINK_END}(?P<after>\s*){probes.FIRST_ANSWER}"
)
_THOUGHT_BETWEEN_MARKERS = re.compile(
    rf"(?P<opener>(?P<first>{MARKER.pattern})[\w\s]*){probes.THOUGHT}(?P<closer>\s*(?P<second>{MARKER.pattern})\s*)"
)
_BETWEEN_TAGS = re.compile(f"{THINK_START}(.*?){THINK_END}", re.DOTALL)


class Form(Enum):
    """A way to hand reasoning to a template. They are tried in this order."""

    FIELD = auto()
    PART = auto()
    TEXT = auto()
    NONE = auto()  # the template removes reasoning in every form, so it is not handed over


@dataclass(frozen=True)
class Spelling:
    """The text before a reasoning, and the text between it and the answer."""

    opener: str
    closer: str

    def around(self, reasoning: str) -> str:
        return self.opener + reasoning.strip() + self.closer

    @cached_property
    def empty_at_end(self) -> re.Pattern[str]:
        """Matches an empty reasoning at the end of a text. Some templates write only its closer."""
        return re.compile(rf"(?:{re.escape(self.opener.strip())}\s*)?{re.escape(self.closer.strip())}\s*\Z")


_USUAL_SPELLING = Spelling(f"{THINK_START}\n", f"\n{THINK_END}\n\n")


class ReasoningFormat(NamedTuple):
    """How one template takes reasoning."""

    in_answers: Form
    in_calls: Form  # for an answer that has tool calls
    spelling: Spelling | None  # the model's own, if the probes show one

    def apply(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their reasoning in the template's form."""
        last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        handed = []
        for index, message in enumerate(messages):
            if message["role"] == ASSISTANT and REASONING in message:
                form = self._form_for(message)
                # A model with its own spelling is served without the reasoning of earlier turns.
                if form is Form.TEXT and self.spelling and index < last_question:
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
            if empty := spelling.empty_at_end.search(rendered.text, max(0, start - _MAX_EMPTY_CHARACTERS), start):
                start = empty.start()
            if empty or self.spelling:
                rendered = rendered.with_replaced(start, end, spelling.around(message[REASONING]))
            search_end = start
        return rendered

    def _form_for(self, answer: Message) -> Form:
        return self.in_calls if "tool_calls" in answer else self.in_answers


def probe_reasoning_format(render: Callable[[Message], str]) -> ReasoningFormat:
    """Find a template's format. `render` returns the text of a question with the given answer, or "" if it fails."""
    answer = probes.PLAIN[probes.FIRST_ANSWER_INDEX]
    call = probes.WITH_CALL[probes.FIRST_ANSWER_INDEX]
    in_answers, answer_text = _first_form_that_is_written(answer, render)
    if in_answers is Form.NONE:  # what such a template lets through before a call is an oversight
        return ReasoningFormat(Form.NONE, Form.NONE, None)
    in_calls, call_text = _first_form_that_is_written(call, render)
    spelling = _spelling_of_empty_tags(render(answer))
    for form, text in ((in_answers, answer_text), (in_calls, call_text)):
        if form in (Form.FIELD, Form.PART):
            spelling = _spelling_around_thought(text) or spelling
    return ReasoningFormat(in_answers, in_calls, spelling)


def _first_form_that_is_written(answer: Message, render: Callable[[Message], str]) -> tuple[Form, str]:
    for form in (Form.FIELD, Form.PART, Form.TEXT):
        text = render(_in_form(answer | {REASONING: probes.THOUGHT}, form))
        # A template that expects a string prints a list of parts as Python or JSON, with the reasoning in quotes.
        is_quoted = f"'{probes.THOUGHT}'" in text or f'"thinking": "{probes.THOUGHT}"' in text
        # Some templates write a message's text after its calls, which is too late for reasoning.
        before_call, _, _ = text.partition(probes.ARGUMENT)
        if probes.THOUGHT in before_call and not (form is Form.PART and is_quoted):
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
