r"""Find the assistant's answers in a rendered conversation. They are the text that the model is trained on.

An answer includes the marker that ends it, so that the model learns to stop. It excludes the header, which a served
model is given and never writes.

If the template has `{% generation %}` tags, they say where the answers are. Most templates have none, and then:

1. `tracing.py` tells what the template wrote for each message:   <|im_start|>assistant\nHello<|im_end|>\n
2. The header is learned once, from a probe. It is what the probe's answers and the generation prompt all start
   with:                                                          <|im_start|>assistant\n
3. The answer is the rest, without trailing whitespace:                                  Hello<|im_end|>

The probes also reveal three quirks, each of which has a correction here:

- *Open-ended answers* (GLM): nothing follows the content, and the next turn's marker is what ends the answer.
- *A late end of results* (DeepSeek V3): the marker that closes the tools' results is written as the start of the next
  answer's turn. It is no part of that answer, so it is skipped.
- *Inline results* (Gemma 4): a tool's result is written with the call, between two markers.

This method is trusted only as far as it works on the probes, which `certainty.py` checks. The usual alternative,
comparing the renderings of ever longer prefixes, fails on templates that rewrite earlier turns, as Qwen 3's does.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from pipeline.encode.chat import probes
from pipeline.encode.chat.call_format import probe_call_format
from pipeline.encode.chat.certainty import UNCERTAIN_REMEDY, doubt_about_plain_answers, doubt_about_tool_answers
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.markers import MARKER, NEXT_MARKER, are_a_pair, common_prefix
from pipeline.encode.chat.messages import ASSISTANT, BadConversationError, Message
from pipeline.encode.chat.tracing import Rendered, Template, TextSpan
from pipeline.errors import TokenizerError


class _MarkerPair(NamedTuple):
    opener: str
    closer: str


class _PlainProbe(NamedTuple):
    rendered: Rendered
    tools: list[Any] | None  # the tools that the template needed to render it, if any


class AnswerFinder:
    """Renders conversations with one template, and finds their answers. It probes the template when it is built."""

    def __init__(self, template: Template, variables: dict[str, Any]) -> None:
        """Probe the template. `variables` are a record's boolean template variables, such as `enable_thinking`."""
        self.template = template
        self._variables = variables
        # `probes.PLAIN` as this template renders it, and the tools that it needed for that, if any.
        self.probe, self.tools = _render_plain_probe(template, variables)
        answer_turns = [
            self.probe.text[span.start : span.end]
            for span in self.probe.message_spans
            if span.message_index in probes.ANSWER_INDICES
        ]
        self._header = common_prefix([self._generation_prompt(), *answer_turns])
        # Answers are open-ended if the template writes no marker after their content.
        self._is_open_ended = bool(answer_turns) and answer_turns[0].rstrip().endswith(probes.FIRST_ANSWER)
        self._call_format, self._call_probe = probe_call_format(template, variables)
        self._late_end_of_results = self._find_late_end_of_results()
        self._inline_result_markers = self._find_inline_result_markers()

    def render(self, conversation: Conversation) -> Rendered:
        """Render a conversation as `transformers` does, with one exception.

        An open-ended answer is ended by the next turn's marker, and the last answer has no next turn. So that marker
        is appended, or the model would not learn to stop there.
        """
        messages = list(map(self._call_format.apply, conversation.messages))
        rendered = self.template.render(messages, conversation.tools, conversation.variables)
        last = conversation.messages[-1]
        if self._is_open_ended and last["role"] == ASSISTANT and not self.template.has_generation_tags:
            return self._with_last_answer_ended(rendered, is_call="tool_calls" in last)
        return rendered

    def spans(self, rendered: Rendered, messages: list[Message], answers: Collection[int]) -> list[TextSpan]:
        """Return the spans to train on for the messages whose indices are in `answers`."""
        if self.template.has_generation_tags:
            return _generation_blocks_of(rendered, messages, answers)
        spans = []
        for index, start, end in rendered.message_spans:
            if index not in answers:
                continue
            span = self._answer_within(rendered.text, start, end)
            if self._inline_result_markers:
                spans += _without_inline_results(rendered.text, span, self._inline_result_markers)
            else:
                spans.append(span)
        return [span for span in spans if span.end > span.start]

    def require_certainty(self, conversation: Conversation) -> None:
        """Stop the run if the template's answers cannot be found in conversations of this kind.

        Reject the record if its content could be mistaken for the markers around a tool's result.
        """
        if self.doubt:
            raise self._uncertain("", self.doubt)
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in conversation.messages)
        if has_calls and self._doubt_with_tools:
            raise self._uncertain(" in a conversation with tools", self._doubt_with_tools)
        for marker in self._inline_result_markers or ():
            if marker in str(conversation.messages):
                raise BadConversationError(
                    f"a message contains {marker}, which the chat template uses to mark the results of tools"
                )

    @cached_property
    def probe_answers(self) -> list[str]:
        """The texts that would be trained on in the plain probe."""
        return self._answer_texts(self.probe, probes.PLAIN)

    @cached_property
    def call_answers(self) -> list[str]:
        """The texts that would be trained on in the probe with a tool call."""
        return self._answer_texts(self._call_probe, probes.WITH_CALL) if self._call_probe else []

    @cached_property
    def doubt(self) -> str | None:
        """Why the answers of a plain conversation cannot be found with certainty, or None if they can."""
        return doubt_about_plain_answers(self.probe.text, self.probe_answers, self.template.has_generation_tags)

    @cached_property
    def _doubt_with_tools(self) -> str | None:
        if self._call_probe is None or self.template.has_generation_tags:
            return None
        return doubt_about_tool_answers(self._call_probe.text, self.call_answers, self.probe_answers)

    def _uncertain(self, situation: str, doubt: str) -> TokenizerError:
        return TokenizerError(
            f"With the chat template {self.template.name}, the assistant's tokens{situation} "
            f"cannot be told for certain: {doubt}.",
            UNCERTAIN_REMEDY,
        )

    def _answer_texts(self, rendered: Rendered, messages: list[Message]) -> list[str]:
        return [rendered.text[start:end] for start, end in self.spans(rendered, messages, probes.ANSWER_INDICES)]

    def _answer_within(self, text: str, start: int, end: int) -> TextSpan:
        """Return the answer in `text[start:end]`, which is all that the template wrote for an assistant's message."""
        if self._late_end_of_results and text.startswith(self._late_end_of_results, start):
            start += len(self._late_end_of_results)
        turn = text[start:end]
        header = self._header
        if not turn.startswith(header):  # a tool call, for example, may have only the first part of the header
            header = common_prefix([header, turn])
        if self._is_open_ended and (next_marker := NEXT_MARKER.match(text, end)):
            return TextSpan(start + len(header), next_marker.end())
        return TextSpan(start + len(header), start + len(turn.rstrip()))

    def _with_last_answer_ended(self, rendered: Rendered, *, is_call: bool) -> Rendered:
        """Append the marker that follows the first answer of a probe, unless something follows the last message."""
        if not rendered.message_spans or rendered.text[rendered.message_spans[-1].end :].strip():
            return rendered
        probe = self._call_probe if is_call and self._call_probe else self.probe
        for span in probe.message_spans:
            if span.message_index == probes.FIRST_ANSWER_INDEX:
                marker = NEXT_MARKER.match(probe.text, span.end)
                return replace(rendered, text=rendered.text + marker[0]) if marker else rendered
        return rendered

    def _generation_prompt(self) -> str:
        """Return what the template appends to ask a served model for an answer."""
        messages = probes.PLAIN[: probes.LAST_ANSWER_INDEX]
        try:
            bare = self.template.render(messages, self.tools, self._variables | {"add_generation_prompt": False})
            prompted = self.template.render(messages, self.tools, self._variables | {"add_generation_prompt": True})
        except BadConversationError:
            return ""
        return prompted.text.removeprefix(common_prefix([bare.text, prompted.text]))

    def _call_probe_turn(self, message_index: int) -> str:
        return "".join(self._call_probe.texts_of(message_index)) if self._call_probe else ""

    def _find_late_end_of_results(self) -> str:
        """Return the marker that closes the tools' results, if the template writes it in the next answer's turn.

        It is recognized as a marker that starts that turn, and that the plain probe lacks. If there is none, return "".
        """
        opening = NEXT_MARKER.match(self._call_probe_turn(probes.LAST_ANSWER_INDEX))
        if opening and opening[0].strip() not in self.probe.text:
            return opening[0]
        return ""

    def _find_inline_result_markers(self) -> _MarkerPair | None:
        """Return the markers around a tool's result, if the template writes the result with the call."""
        _, _, after_call = self._call_probe_turn(probes.FIRST_ANSWER_INDEX).partition(probes.ARGUMENT)
        before_result, result, after_result = after_call.partition(probes.RESULT)
        if not result:
            return None
        for opener, closer in product(MARKER.findall(before_result), MARKER.findall(after_result)):
            if are_a_pair(opener, closer):
                return _MarkerPair(opener, closer)
        return None


def _render_plain_probe(template: Template, variables: dict[str, Any]) -> _PlainProbe:
    """Render the plain probe in the simplest way that works, and leave `template.needs_content_parts` set for it.

    Some templates raise without tools, and some read content only as a list of parts.
    """
    errors = []
    for needs_content_parts in (False, True):
        template.needs_content_parts = needs_content_parts
        for tools in (None, probes.TOOLS):
            try:
                return _PlainProbe(template.render(probes.PLAIN, tools, variables), tools)
            except BadConversationError as error:
                errors.append(error)
    raise TokenizerError(
        f"The chat template {template.name} cannot render a plain conversation: {errors[0]}.",
        "Give what it needs as chat.variables.NAME, or give another template as chat.template=FILE.",
    )


def _generation_blocks_of(rendered: Rendered, messages: list[Message], answers: Collection[int]) -> list[TextSpan]:
    """Return the template's generation blocks, without those of assistant's messages that are not in `answers`."""
    blocks = rendered.generation_blocks
    assistant_indices = [index for index, message in enumerate(messages) if message["role"] == ASSISTANT]
    untrained = set(assistant_indices).difference(answers)
    if not untrained:
        return list(blocks)
    if rendered.message_spans:
        # A block belongs to the last message that starts at or before it, or to none (-1).
        starts = [span.start for span in rendered.message_spans]
        indices = [-1] + [span.message_index for span in rendered.message_spans]
        block_messages = [indices[bisect_right(starts, block.start)] for block in blocks]
    elif len(blocks) == len(assistant_indices):
        # The loop could not be traced, but there is one block for each answer.
        block_messages = assistant_indices
    else:
        raise BadConversationError("only some answers are trained on, and the template does not tell them apart")
    return [block for block, index in zip(blocks, block_messages, strict=True) if index not in untrained]


def _without_inline_results(text: str, span: TextSpan, markers: _MarkerPair) -> list[TextSpan]:
    """Cut each run of tools' results out of a span.

    The run's first opener stays in the span: the model writes it to end its call, and the result is then filled in.
    """
    run_of_results = re.compile(f"(?:{re.escape(markers.opener)}.*?{re.escape(markers.closer)})+", re.DOTALL)
    remaining = []
    start = span.start
    for results in run_of_results.finditer(text, span.start, span.end):
        remaining.append(TextSpan(start, results.start() + len(markers.opener)))
        start = results.end()
    remaining.append(TextSpan(start, span.end))
    return remaining
