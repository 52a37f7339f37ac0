r"""Find the assistant's answers in a rendered conversation. They are the text that the model is trained on.

An answer includes the marker that ends it, so that the model learns to stop. It excludes the header, which a served
model is given and never writes.

If the template has `{% generation %}` tags, they say where the answers are. Most templates have none, and then:

1. `writer.py` tells what the template wrote for each message:    <|im_start|>assistant\nHello<|im_end|>\n
2. The header is as much of the generation prompt as that turn
   starts with:                                                   <|im_start|>assistant\n
3. The answer is the rest, without trailing whitespace:                                  Hello<|im_end|>

The *generation prompt* is what the template appends to ask a served model for an answer.

A *probe* is a small sample conversation from `probes.py`, which is rendered to see how the template behaves. The probes
reveal four quirks, each of which has a correction here:

- *Open-ended answers* (GLM): nothing follows the content, and the next turn's marker is what ends the answer.
- *An unfinished last answer* (Hunyuan 3): each answer has its end, except the last. It is given the same one.
- *A late end of results* (DeepSeek V3, Apertus): what closes the tools' results is written as the start of the next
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
from pipeline.encode.chat.certainty import (
    UNCERTAIN_REMEDY,
    doubt_about_marked_answers,
    doubt_about_plain_answers,
    doubt_about_tool_answers,
)
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.markers import MARKER, NEXT_MARKER, are_a_pair, common_prefix
from pipeline.encode.chat.messages import ASSISTANT, REASONING, BadConversationError, Message
from pipeline.encode.chat.tracing import MessageSpan, Rendered, Template, TextSpan
from pipeline.encode.chat.writer import Writer
from pipeline.errors import TokenizerError


class _MarkerPair(NamedTuple):
    opener: str
    closer: str


class AnswerFinder:
    """Finds the answers in what one template writes. It probes the template when it is built."""

    def __init__(self, template: Template, switches: dict[str, Any]) -> None:
        """Probe the template. `switches` are the variables that choose its mode, such as `enable_thinking`."""
        self.template = template
        self.writer = Writer(template, switches)
        # `probes.PLAIN` and `probes.WITH_CALL`, as this template renders them. The latter is None on an error.
        self.probe = self._render_plain_probe()
        self._call_probe = self._render_call_probe()
        self._generation_prompt = self._find_generation_prompt()
        # The four quirks that the module's docstring describes.
        self._missing_last_end = self._find_missing_last_end()
        self.probe = self._with_last_end(self.probe)  # The remaining quirks are looked for in the corrected probe.
        self._end_of_open_answer, self._end_of_open_call = self._find_ends_of_open_answers()
        self._late_end_of_results = self._find_late_end_of_results()
        self._inline_result_markers = self._find_inline_result_markers()

    def render(self, conversation: Conversation) -> Rendered:
        """Render a conversation for training, and add to its last answer what only the served model writes.

        - Its reasoning, if the template drops reasoning in whichever form it is given.
        - Its end, if it is unfinished or open-ended. The next turn's marker ends an open-ended answer, and the last one
          has no next turn. Without an end, the model would not learn to stop there.
        """
        rendered = self.writer.render(conversation)
        last = conversation.messages[-1]
        if self.writer.reasoning_format.drops_reasoning_of(last):
            rendered = self._with_last_reasoning(rendered, conversation.messages)
        if last["role"] == ASSISTANT:
            rendered = self._with_last_end(rendered)
        end = self._end_of_open_call if "tool_calls" in last else self._end_of_open_answer
        if end and last["role"] == ASSISTANT and not _text_after_last_turn(rendered).strip():
            return replace(rendered, text=rendered.text + end)
        return rendered

    def spans(self, rendered: Rendered, messages: list[Message], answers: Collection[int]) -> list[TextSpan]:
        """Return the spans to train on for the messages whose indices are in `answers`."""
        if self.template.has_generation_tags:
            blocks = _generation_blocks_of(rendered, messages, answers)
            if any(REASONING in messages[index] for index in answers):
                return sorted(blocks + self._untagged_reasoning(rendered, messages, answers))
            return blocks
        spans = []
        for index, start, end in rendered.message_spans:
            if index not in answers:
                continue
            span = self._answer_within(rendered.text, start, end, is_call="tool_calls" in messages[index])
            if self._inline_result_markers:
                spans += _without_inline_results(rendered.text, span, self._inline_result_markers)
            else:
                spans.append(span)
        return [span for span in spans if span.end > span.start]

    def require_certainty(self, conversation: Conversation) -> None:
        """Stop the run if the template's answers cannot be found in conversations of this kind.

        That raises `TokenizerError`. If only this record is at fault, because its content could be mistaken for the
        markers around a tool's result, it raises `BadConversationError`, which rejects the record.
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
        # `uses_marks` means that `marking.py` finds the turns, because the template's loop cannot be traced.
        if self.writer.uses_marks and not self._generation_prompt:
            first_question_turn = "".join(self.probe.texts_of(0))
            if doubt := doubt_about_marked_answers(self.probe.text, first_question_turn):
                return doubt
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

    def _answer_within(self, text: str, start: int, end: int, *, is_call: bool) -> TextSpan:
        """Return the answer in `text[start:end]`, which is all that the template wrote for an assistant's message."""
        if self._late_end_of_results and text.startswith(self._late_end_of_results, start):
            start += len(self._late_end_of_results)
        turn = text[start:end]
        header = self._generation_prompt
        if not turn.startswith(header):  # the prompt may go on with `<think>`, for example, and this turn may not
            header = common_prefix([header, turn[: len(header)]])
        end_if_open = self._end_of_open_call if is_call else self._end_of_open_answer
        if end_if_open and (next_marker := NEXT_MARKER.match(text, end)):
            return TextSpan(start + len(header), next_marker.end())
        return TextSpan(start + len(header), start + len(turn.rstrip()))

    def _with_last_reasoning(self, rendered: Rendered, messages: list[Message]) -> Rendered:
        """Write the last answer's reasoning after its header. If its turn is unknown, `planning.py` reports that."""
        for index, start, end in rendered.message_spans:
            if index == len(messages) - 1:
                after_header = self._answer_within(rendered.text, start, end, is_call=False).start
                return self.writer.reasoning_format.insert(rendered, after_header, messages[index])
        return rendered

    def _with_last_end(self, rendered: Rendered) -> Rendered:
        """Finish the last turn, which is an answer, if the template leaves it unfinished."""
        end = self._missing_last_end
        if not end or not rendered.message_spans or rendered.text.rstrip().endswith(end.strip()):
            return rendered
        *earlier, last = rendered.message_spans
        text = rendered.text + end
        return Rendered(text, [*earlier, last._replace(end=len(text))], rendered.generation_blocks)

    def _untagged_reasoning(
        self, rendered: Rendered, messages: list[Message], answers: Collection[int]
    ) -> list[TextSpan]:
        """Return the reasonings that lie before their answers' generation blocks.

        A template may put its generation tags around the content alone, and write the reasoning before them. If a
        record has reasoning, the model must learn to write that too.
        """
        spans = []
        block_starts = [block.start for block in rendered.generation_blocks if block.end > block.start]
        for index, start, end in rendered.message_spans:
            reasoning = messages[index].get(REASONING, "").strip()
            first_block = next((position for position in block_starts if start <= position < end), None)
            if index in answers and reasoning and first_block is not None:
                after_header = self._answer_within(rendered.text, start, end, is_call=False).start
                if reasoning in rendered.text[after_header:first_block]:
                    spans.append(TextSpan(after_header, first_block))
        return spans

    def _render_plain_probe(self) -> Rendered:
        probe = self.writer.probe(probes.PLAIN)
        try:
            return self.writer.render(probe)
        except BadConversationError:  # its turns cannot be found, which `doubt` then reports
            return Rendered(self.writer.text(probe), [], [])

    def _render_call_probe(self) -> Rendered | None:
        try:
            return self.writer.render(self.writer.probe(probes.WITH_CALL, with_tools=True))
        except BadConversationError:
            return None

    def _find_generation_prompt(self) -> str:
        """Return what the template appends to ask a served model for an answer."""
        unanswered = self.writer.probe(probes.PLAIN[: probes.LAST_ANSWER_INDEX])
        not_prompted = replace(unanswered, variables=unanswered.variables | {"add_generation_prompt": False})
        try:
            bare = self.writer.render(not_prompted)
            prompted = self.writer.prompt_text(unanswered)
        except BadConversationError:
            return ""
        if prompted == bare.text:  # the template has no such prompt, or always appends it
            return _text_after_last_turn(bare)
        if prompted.startswith(bare.text):
            return prompted.removeprefix(bare.text)
        return prompted.removeprefix(common_prefix([bare.text, prompted]))

    def _find_missing_last_end(self) -> str:
        """Return the end that the template writes after every answer but the last, or "" if it has no such quirk.

        For `<user>Q<bot>A<eos><user>Q<bot>A`, that is `<eos>`.
        """
        if self.template.has_generation_tags or not self.probe.text.rstrip().endswith(probes.LAST_ANSWER):
            return ""
        _, _, end = "".join(self.probe.texts_of(probes.FIRST_ANSWER_INDEX)).partition(probes.FIRST_ANSWER)
        return end.rstrip()

    def _find_ends_of_open_answers(self) -> tuple[str, str]:
        """Return the next turn's marker that ends an answer, and the one that ends a call. "" means that none does.

        In `<user>Q<bot>A<user>Q<bot>A`, no answer has an end of its own, so the marker that ends one is `<user>`.
        """
        first_turn = "".join(self.probe.texts_of(probes.FIRST_ANSWER_INDEX))
        if self.template.has_generation_tags or not first_turn.rstrip().endswith(probes.FIRST_ANSWER):
            return "", ""
        return _marker_after_first_answer(self.probe), _marker_after_first_answer(self._call_probe or self.probe)

    def _call_probe_turn(self, message_index: int) -> str:
        return "".join(self._call_probe.texts_of(message_index)) if self._call_probe else ""

    def _find_late_end_of_results(self) -> str:
        """Return the text that closes the tools' results, if the template writes it in the next answer's turn.

        It is recognized in one of two ways. If neither finds it, the result is "".

        - The turn starts with a marker that the plain probe lacks, as DeepSeek V3's does with the end of its outputs.
        - The turn starts with what the template also appends if a conversation stops after a result: `]` for Apertus.
        """
        turn = self._call_probe_turn(probes.LAST_ANSWER_INDEX)
        opening = NEXT_MARKER.match(turn)
        if opening and opening[0].strip() not in self.probe.text:
            return opening[0]
        unanswered = self.writer.probe(probes.WITH_CALL[: probes.LAST_ANSWER_INDEX], with_tools=True)
        try:
            appended = _text_after_last_turn(self.writer.render(unanswered))
        except BadConversationError:
            return ""
        return appended if turn.startswith(appended) and appended != self._generation_prompt else ""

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


def _text_after_last_turn(rendered: Rendered) -> str:
    return rendered.text[rendered.message_spans[-1].end :] if rendered.message_spans else ""


def _marker_after_first_answer(probe: Rendered) -> str:
    for span in probe.message_spans:
        if span.message_index == probes.FIRST_ANSWER_INDEX and (marker := NEXT_MARKER.match(probe.text, span.end)):
            return marker[0]
    return ""


def _generation_blocks_of(rendered: Rendered, messages: list[Message], answers: Collection[int]) -> list[TextSpan]:
    """Return the template's generation blocks, without those of assistant's messages that are not in `answers`."""
    blocks = rendered.generation_blocks
    assistant_indices = [index for index, message in enumerate(messages) if message["role"] == ASSISTANT]
    untrained = set(assistant_indices).difference(answers)
    if not untrained:
        return list(blocks)
    if rendered.message_spans:
        block_messages = [_message_at(block.start, rendered.message_spans) for block in blocks]
    elif len(blocks) == len(assistant_indices):
        # `tracing.py` could not follow the template's loop over the messages, but each answer has one block.
        block_messages = assistant_indices
    else:
        raise BadConversationError("only some answers are trained on, and the chat template does not tell them apart")
    return [block for block, index in zip(blocks, block_messages, strict=True) if index not in untrained]


def _message_at(position: int, spans: list[MessageSpan]) -> int:
    """Return the index of the last message that starts at or before a position, or -1 if none does."""
    started = bisect_right(spans, position, key=lambda span: span.start)
    return spans[started - 1].message_index if started else -1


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
