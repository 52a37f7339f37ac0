"""Write a conversation with one chat template, in the forms that this template reads.

Templates disagree on what they are given, so a `Writer` first renders probes to learn:

- whether content must be a list of parts, as for LLaVA, and whether the template needs tools to run at all;
- the form of tool calls (`call_format.py`), of their ids (`call_ids.py`) and of reasoning (`reasoning_format.py`);
- whether its loop over the messages can be traced (`tracing.py`), or the turns must be found by marks (`marking.py`).
"""

from dataclasses import replace
from typing import Any

from pipeline.encode.chat import probes
from pipeline.encode.chat.call_format import probe_call_format
from pipeline.encode.chat.call_ids import with_strict_ids
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.marking import MarkedTurns
from pipeline.encode.chat.messages import BadConversationError, Message, is_plain
from pipeline.encode.chat.reasoning_format import probe_reasoning_format
from pipeline.encode.chat.tracing import Rendered, Template
from pipeline.errors import TokenizerError


class Writer:
    """Renders conversations with one template, and says which text belongs to which message."""

    def __init__(self, template: Template, switches: dict[str, Any]) -> None:
        """Probe the template. `switches` are a record's variables that choose among its modes."""
        self._template = template
        self._switches = switches
        self._needs_content_parts = False
        # The tools that the template needs even for a conversation without calls. For most it is None.
        self.required_tools: list[Any] | None = None
        plain = self._find_how_to_render_plain_probe()
        self._call_format = probe_call_format(lambda messages: self._probe_text(messages, probes.TOOLS))
        self._needs_strict_ids = self._raises_for_long_ids()
        self._reasoning_format = probe_reasoning_format(self._text_with_answer)

        is_traced = len({span.message_index for span in plain.message_spans}) == len(probes.PLAIN)
        # Generation tags say where the answers are, so a template that has them is spared the second rendering.
        self.uses_marks = not is_traced and not template.has_generation_tags
        self._marked_turns = MarkedTurns(self.text)

    def render(self, conversation: Conversation) -> Rendered:
        """Return the conversation's text, with the span of each message."""
        rendered = self._render_in_forms(conversation)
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
        return Conversation(messages, probes.TOOLS if with_tools else self.required_tools, variables=self._switches)

    def _render_in_forms(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        tools = conversation.tools
        if tools is None and self.required_tools is not None:
            tools = []  # the template loops over the tools without asking whether there are any
        if all(map(is_plain, messages)):
            return self._run_template(messages, tools, conversation.variables)
        handed = list(map(self._call_format.apply, self._reasoning_format.apply(messages)))
        if self._needs_strict_ids:
            handed = with_strict_ids(handed)
        rendered = self._run_template(handed, tools, conversation.variables)
        return self._reasoning_format.respell(rendered, messages)

    def _run_template(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> Rendered:
        if self._needs_content_parts:
            messages = list(map(_with_content_parts, messages))
        return self._template.render(messages, tools, variables)

    def _probe_text(self, messages: list[Message], tools: list[Any] | None) -> str:
        """Render messages exactly as they are given. Return "" if the template raises an error."""
        try:
            return self._run_template(messages, tools, self._switches).text
        except BadConversationError:
            return ""

    def _raises_for_long_ids(self) -> bool:
        question, call, _, _ = map(self._call_format.apply, probes.WITH_CALL)
        with_long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": probes.LONG_CALL_ID}]}
        takes_strict_id = bool(self._probe_text([question, call], probes.TOOLS))
        return takes_strict_id and not self._probe_text([question, with_long_id], probes.TOOLS)

    def _text_with_answer(self, answer: Message) -> str:
        tools = probes.TOOLS if "tool_calls" in answer else self.required_tools
        return self._probe_text([probes.PLAIN[0], self._call_format.apply(answer)], tools)

    def _find_how_to_render_plain_probe(self) -> Rendered:
        """Set `_needs_content_parts` and `required_tools` to the simplest values that work, and return the rendering.

        A template that wants parts may raise an error for a string, or silently write nothing for it.
        """
        problems = []
        for needs_content_parts in (False, True):
            for tools in (None, probes.TOOLS):
                self._needs_content_parts = needs_content_parts
                self.required_tools = tools
                try:
                    rendered = self._run_template(probes.PLAIN, tools, self._switches)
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
