"""Render a chat template, and trace which part of the text it wrote for each message.

Searching the rendered text for a message would go wrong, since content can imitate anything. So the template itself
reports its progress:

1. Parse the template, and add checkpoints to its syntax tree. They are calls that print nothing:

       {% for message in messages %}
           CHECKPOINT(message)
           <|{{ message.role }}|>{{ message.content }}<|end|>
       {% endfor %}
       CHECKPOINT(None)

2. Render it as a stream of chunks. Each checkpoint sees how many chunks have been written so far.
3. A checkpoint whose item is one of the messages (the very object) opens that message's span. The same loop's next
   checkpoint closes it. Loops inside an open span are ignored, so the outermost loop over the messages decides.

A template without such a loop leaves no spans, and `marking.py` then finds them.

The text of `{% generation %}` blocks is traced too. Checkpoints also enforce the time limit, which is why every macro
gets one: a template can only run for long by looping or by recursion.
"""

import time
from dataclasses import dataclass
from datetime import date
from itertools import accumulate
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from pipeline.encode.chat.messages import BadConversationError, Message
from pipeline.encode.chat.sandbox import GENERATION_FILTER, MAX_CHARACTERS, UnsafeTemplateError, make_environment
from pipeline.errors import TokenizerError

# How long a template may take for one conversation. Real ones take milliseconds.
TIME_LIMIT_SECONDS = 20
# How much of a template's error goes into the reason for rejecting a record.
_MAX_ERROR_CHARACTERS = 200
_CHECKPOINT_FILTER = "_on_checkpoint"
# A variable that holds None, for checkpoints that have no item.
_NO_ITEM = "_no_item"
# Loops are numbered from 1. These two numbers belong to no loop.
_NO_LOOP = 0  # no span is open
_IN_MACRO = -1  # the checkpoint is at the start of a macro, and only checks the time


class TextSpan(NamedTuple):
    """The characters `text[start:end]` of a rendered text."""

    start: int
    end: int


class MessageSpan(NamedTuple):
    """All that the template's loop wrote for one message, with its header and its end."""

    message_index: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Rendered:
    """A rendered conversation. The spans are in the order of the text. A message may have none, or several."""

    text: str
    message_spans: list[MessageSpan]
    generation_blocks: list[TextSpan]

    def texts_of(self, message_index: int) -> list[str]:
        return [self.text[span.start : span.end] for span in self.message_spans if span.message_index == message_index]

    def with_replaced(self, start: int, end: int, replacement: str) -> "Rendered":
        """Replace `text[start:end]`, and move the spans with their text. Positions up to `start` stay."""

        def moved(position: int) -> int:
            if position <= start or position < end:
                return min(position, start)
            return position + len(replacement) - (end - start)

        return Rendered(
            self.text[:start] + replacement + self.text[end:],
            [MessageSpan(span.message_index, moved(span.start), moved(span.end)) for span in self.message_spans],
            [TextSpan(moved(block.start), moved(block.end)) for block in self.generation_blocks],
        )


class Template:
    """A compiled chat template. It keeps the trace of the rendering in progress, so it is not thread-safe."""

    def __init__(self, name: str, source: str, variables: dict[str, Any], today: date) -> None:
        """Compile the template. `name` is what errors call it, and `variables` are given to every rendering."""
        self.name = name
        self._variables = variables
        self._trace = _Trace()
        environment = make_environment(today)
        environment.filters[_CHECKPOINT_FILTER] = self._trace.on_checkpoint
        environment.filters[GENERATION_FILTER] = self._trace.on_generation_block
        environment.globals[_NO_ITEM] = None
        try:
            tree = environment.parse(source)
            self.has_generation_tags = any(node.name == GENERATION_FILTER for node in tree.find_all(nodes.Filter))
            # The strings that the template's code spells out, such as the names of its modes.
            self.constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            tree = _CheckpointInserter().visit(tree)
            self._compiled = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise self._error(f"is not valid Jinja on line {error.lineno}: {error}") from None
        except (RecursionError, SyntaxError) as error:  # it nests deeper than Jinja or Python can compile
            raise self._error(f"is not valid Jinja: {error}") from None
        self._globals = dict(self._compiled.globals)

    def render(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> Rendered:
        """Render a conversation. These `variables` win over the template's.

        An error that the template raises rejects the record. An unsafe template stops the run.
        """
        defaults = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": False}
        trace = self._trace
        trace.restart(messages)
        try:
            # `shared` stops Jinja from merging its globals into the variables again, which is slow.
            context = self._compiled.new_context(
                {**self._globals, **defaults, **self._variables, **variables}, shared=True
            )
            # `extend` appends each chunk as it is written, so the checkpoints see the list grow.
            trace.chunks.extend(self._compiled.root_render_func(context))
        except (UnsafeTemplateError, MemoryError) as error:
            raise self._error(str(error) or "runs out of memory") from None
        except Exception as error:  # a template is a program, and can raise anything
            reason = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
            if isinstance(error, jinja2.exceptions.SecurityError):
                reason += " It fails in transformers too"
            raise BadConversationError(f"the chat template raised: {reason}") from None

        chunk_offsets = [0, *accumulate(map(len, trace.chunks))]
        if chunk_offsets[-1] > MAX_CHARACTERS:
            raise self._error("writes more text than any conversation has")
        return trace.result(chunk_offsets)

    def _error(self, problem: str) -> TokenizerError:
        return TokenizerError(
            f"The chat template {self.name} {problem}.", "Correct the template, or give another as chat.template=FILE."
        )


class _Trace:
    """What a template has written so far, and for which messages. Positions are in chunks until `result` is called."""

    def __init__(self) -> None:
        self.restart([])

    def restart(self, messages: list[Message]) -> None:
        self.chunks: list[str] = []
        self._index_by_identity = {id(message): index for index, message in enumerate(messages)}
        self._closed_spans: list[tuple[int, int, int]] = []  # the fields of `MessageSpan`, in chunks
        self._blocks: list[tuple[int, int]] = []  # each generation block's chunk, and its length in characters
        # The span that is open: the loop that opened it, its message, and its first chunk.
        self._open_loop = _NO_LOOP
        self._open_message = 0
        self._open_chunk = 0
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS

    def on_checkpoint(self, item: object, loop: int) -> None:
        if time.monotonic() > self._deadline:
            raise UnsafeTemplateError(f"did not end within {TIME_LIMIT_SECONDS} seconds")
        if loop == self._open_loop:
            self._closed_spans.append((self._open_message, self._open_chunk, len(self.chunks)))
            self._open_loop = _NO_LOOP
        if self._open_loop == _NO_LOOP and id(item) in self._index_by_identity:
            self._open_loop = loop
            self._open_message = self._index_by_identity[id(item)]
            self._open_chunk = len(self.chunks)

    def on_generation_block(self, text: str) -> str:
        """Note a block's text, which is about to be written as the next chunk."""
        self._blocks.append((len(self.chunks), len(text)))
        return text

    def result(self, chunk_offsets: list[int]) -> Rendered:
        """Return the text with its spans in characters, given the offset of each chunk."""
        message_spans = [
            MessageSpan(index, chunk_offsets[first], chunk_offsets[end])
            for index, first, end in self._closed_spans
            if end > first
        ]
        blocks = [TextSpan(chunk_offsets[chunk], chunk_offsets[chunk] + length) for chunk, length in self._blocks]
        return Rendered("".join(self.chunks), message_spans, blocks)


class _CheckpointInserter(NodeTransformer):
    """Adds a checkpoint at the start of every loop's body, after every loop, and at the start of every macro."""

    def __init__(self) -> None:
        self._loops = 0

    def visit_For(self, node: nodes.For) -> list[nodes.Stmt]:
        self._loops += 1
        loop = self._loops
        self.generic_visit(node)
        # A loop that unpacks its items, as in `for key, value in ...`, is not one over messages.
        item = node.target.name if isinstance(node.target, nodes.Name) else _NO_ITEM
        node.body.insert(0, _checkpoint(item, loop))
        return [node, _checkpoint(_NO_ITEM, loop)]

    def visit_Macro(self, node: nodes.Macro) -> nodes.Macro:
        self.generic_visit(node)
        node.body.insert(0, _checkpoint(_NO_ITEM, _IN_MACRO))
        return node


def _checkpoint(variable: str, loop: int) -> nodes.Stmt:
    """Return the statement `{% do variable | _on_checkpoint(loop) %}`. A filter is cheaper than a sandboxed call."""
    item = nodes.Name(variable, "load")
    return nodes.ExprStmt(nodes.Filter(item, _CHECKPOINT_FILTER, [nodes.Const(loop)], [], None, None))
