"""Write a conversation with one chat template, in the forms that this template reads.

Templates disagree on what they are given, so a `Writer` first renders probes to learn:

- whether content must be a list of parts, as for LLaVA, and whether the template fails without a list of tools, or
  without a key for each answer's reasoning;
- the form of tools (`tool_format.py`), of their calls (`call_format.py`) and of the calls' ids (`call_ids.py`);
- the form of reasoning (`reasoning_format.py`), and the place of the system message (`system_format.py`);
- whether its loop over the messages can be traced (`tracing.py`), or the turns must be found by marks (`marking.py`).
"""

from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from pipeline.encode.chat import probes
from pipeline.encode.chat.call_format import probe_call_format
from pipeline.encode.chat.call_ids import with_strict_ids
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.marking import MarkedTurns
from pipeline.encode.chat.messages import ASSISTANT, REASONING, BadConversationError, Message, is_plain
from pipeline.encode.chat.reasoning_format import probe_reasoning_format
from pipeline.encode.chat.system_format import probe_system_separator, with_system_in_last_question
from pipeline.encode.chat.tool_format import corrected, probe_corrections
from pipeline.encode.chat.tracing import Rendered, Template
from pipeline.errors import TokenizerError


class Writer:
    """Renders conversations with one template, and says which text belongs to which message."""

    def __init__(self, template: Template, switches: dict[str, Any]) -> None:
        """Probe the template. `switches` are a record's variables that choose among its modes."""
        self._template = template
        self._switches = switches
        self._needs_content_parts = False
        self._needs_reasoning_key = False
        # The tools that every probe is given. That is None, unless the template fails without a list of tools.
        self._probe_tools: list[Any] | None = None
        plain = self._find_how_to_render_plain_probe()
        self._call_format = probe_call_format(lambda messages: self._probe_text(messages, probes.TOOLS))
        self._needs_strict_ids = self._probe_needs_strict_ids()
        self._tool_corrections = probe_corrections(lambda tools: self._probe_text(probes.PLAIN, tools))
        self._system_separator = probe_system_separator(lambda messages: self._probe_text(messages, self._probe_tools))
        self.reasoning_format = probe_reasoning_format(self._text_with_answer)

        is_traced = len({span.message_index for span in plain.message_spans}) == len(probes.PLAIN)
        # Generation tags say where the answers are, so a template that has them is spared the second rendering.
        self.uses_marks = not is_traced and not template.has_generation_tags
        self._marked_turns = MarkedTurns(self.text)

    def render(self, conversation: Conversation) -> Rendered:
        """Return the conversation's text, with the span of each message."""
        try:
            rendered = self._render_in_forms(conversation)
        except BadConversationError as error:
            raise BadConversationError(self._explained(error, conversation.messages)) from None
        if self.uses_marks:
            return replace(rendered, message_spans=self._marked_turns.find(conversation, rendered.text))
        return rendered

    def text(self, conversation: Conversation) -> str:
        return self._render_in_forms(conversation).text

    def prompt_text(self, conversation: Conversation) -> str:
        """Return the text that a served model is given, to answer this conversation."""
        return self.text(replace(conversation, variables=conversation.variables | {"add_generation_prompt": True}))

    def probe(self, messages: list[Message], *, with_tools: bool = False) -> Conversation:
        """Return a conversation of made-up messages, with all else that the template needs to render it."""
        return Conversation(messages, probes.TOOLS if with_tools else self._probe_tools, variables=self._switches)

    def _render_in_forms(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        tools = conversation.tools
        if tools is None and self._probe_tools is not None:
            tools = []  # the template loops over the tools without asking whether there are any
        if tools and self._tool_corrections:
            tools = [corrected(tool, self._tool_corrections) for tool in tools]
        if self._system_separator is not None:
            messages = with_system_in_last_question(messages, self._system_separator)
        if all(map(is_plain, messages)):
            return self._run_template(messages, tools, conversation.variables)
        handed = list(map(self._call_format.apply, self.reasoning_format.apply(messages)))
        if self._needs_strict_ids:
            handed = with_strict_ids(handed)
        rendered = self._run_template(handed, tools, conversation.variables)
        return self.reasoning_format.respell(rendered, messages)

    def _explained(self, error: BadConversationError, messages: list[Message]) -> str:
        """Put the cause before a template's error, if it is something that this template can never write.

        Its own words often mislead. For a tool's result, Gemma 3 says that the roles must alternate.
        """
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages) and not self._takes_calls:
            return f"the chat template cannot write tool calls; give another as chat.template ({error})"
        if messages[0]["role"] == "system" and not self._takes_system:
            return (
                "the chat template cannot write a system message; move it into the first question, or give another "
                f"template as chat.template ({error})"
            )
        return str(error)

    @cached_property
    def _takes_calls(self) -> bool:
        return bool(self._probe_text(list(map(self._call_format.apply, probes.WITH_CALL)), probes.TOOLS))

    @cached_property
    def _takes_system(self) -> bool:
        return bool(self._probe_text([probes.SYSTEM, *probes.PLAIN], self._probe_tools))

    def _run_template(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> Rendered:
        if self._needs_content_parts:
            messages = list(map(_with_content_parts, messages))
        if self._needs_reasoning_key:
            messages = [{REASONING: ""} | message if message["role"] == ASSISTANT else message for message in messages]
        return self._template.render(messages, tools, variables)

    def _probe_text(self, messages: list[Message], tools: list[Any] | None) -> str:
        """Render messages exactly as they are given. Return "" if the template raises an error."""
        try:
            return self._run_template(messages, tools, self._switches).text
        except BadConversationError:
            return ""

    def _probe_needs_strict_ids(self) -> bool:
        """Return whether the template takes a call's id of nine characters, and raises an error for a longer one."""
        question, call, _, _ = map(self._call_format.apply, probes.WITH_CALL)
        with_long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": probes.LONG_CALL_ID}]}
        takes_strict_id = bool(self._probe_text([question, call], probes.TOOLS))
        return takes_strict_id and not self._probe_text([question, with_long_id], probes.TOOLS)

    def _text_with_answer(self, answer: Message) -> str:
        tools = probes.TOOLS if "tool_calls" in answer else self._probe_tools
        return self._probe_text([probes.PLAIN[0], self._call_format.apply(answer)], tools)

    def _find_how_to_render_plain_probe(self) -> Rendered:
        """Find the least that the template needs to render the plain probe, remember it, and return the rendering.

        A template that wants parts may raise an error for a string, or silently write nothing for it.
        """
        problems = []
        for needs in product((False, True), (False, True), (None, probes.TOOLS)):
            self._needs_reasoning_key, self._needs_content_parts, self._probe_tools = needs
            try:
                rendered = self._run_template(probes.PLAIN, self._probe_tools, self._switches)
            except BadConversationError as error:
                problems.append(str(error))
                continue
            if probes.LAST_QUESTION in rendered.text or probes.LAST_ANSWER in rendered.text:
                return rendered
            problems.append("it leaves out the messages")
        raise TokenizerError(
            f"The chat template {self._template.name} cannot render a plain conversation: {problems[0]}.",
            "Give what it needs as chat.variables.NAME, or give another template as chat.template=FILE.",
        )


def _with_content_parts(message: Message) -> Message:
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}
