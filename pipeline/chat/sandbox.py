"""Render a chat template as `transformers` does, and note where each message's text lies.

Silent calls are added to the template's syntax tree: at each pass of a loop and after it, and around
a generation block. They note how much has been written, so no content can forge what they find.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pipeline.chat.messages import BadConversationError, Message
from pipeline.errors import TokenizerError

SECONDS = 20
_MOST_CHARACTERS = 1 << 28
_DICT_ATTRIBUTES = frozenset(dir(dict))
TextSpan = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Rendered:
    """`passes` has a message's index and what was written for it, and `blocks` the generation blocks."""

    text: str
    passes: list[tuple[int, int, int]]
    blocks: list[TextSpan]


class _HostileError(Exception):
    """The template does what no record can excuse."""


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` is most of a template's time, and the sandbox finds it only after a failed look-up."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        if attribute.startswith("_"):
            raise _HostileError(f"leaves its sandbox: it reaches for the attribute {attribute!r}")
        return super().unsafe_undefined(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [
            abs(side) if isinstance(side, int | float) else len(side)
            for side in (left, right)
            if not isinstance(side, jinja2.Undefined)
        ]
        if len(sizes) == 2 and (sizes[0] * sizes[1] > _MOST_CHARACTERS if operator == "*" else max(sizes) > 1000):
            raise _HostileError("builds a value that is too large")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, "_generated", [], [], None, None)).set_lineno(line)


class _Instrument(NodeTransformer):
    def __init__(self) -> None:
        self._loops = 0

    def _note(self, item: nodes.Expr, loop: int) -> nodes.Stmt:
        return nodes.ExprStmt(nodes.Filter(item, "_note", [nodes.Const(loop)], [], None, None))

    def visit_For(self, node: nodes.For) -> list[nodes.Stmt]:
        self._loops += 1
        loop = self._loops
        nothing = nodes.Name("_nothing", "load")
        self.generic_visit(node)
        item = nodes.Name(node.target.name, "load") if isinstance(node.target, nodes.Name) else nothing
        node.body.insert(0, self._note(item, loop))
        return [node, self._note(nothing, loop)]

    def visit_Macro(self, node: nodes.Macro) -> nodes.Macro:
        self.generic_visit(node)
        node.body.insert(0, self._note(nodes.Name("_nothing", "load"), -1))
        return node


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _guarded(kind: Callable[..., Any]) -> Callable[..., Any]:
    def make(*arguments: Any, **named: Any) -> Any:
        if any(str(name).startswith("_") for name in dict(*arguments, **named)):
            raise _HostileError("leaves its sandbox: it makes a name that starts with an underscore")
        return kind(*arguments, **named)

    return make


class Template:
    """`name` says which template this is, in messages. One conversation is rendered at a time."""

    def __init__(self, name: str, source: str, variables: dict[str, Any], today: date) -> None:
        self.name = name
        self._variables = variables
        self.wants_parts = False
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols]
        )
        environment.filters.update(tojson=_tojson, _note=self._note, _generated=self._generated)
        environment.globals.update(raise_exception=_raise, strftime_now=today.strftime)
        environment.globals.update(dict=_guarded(dict), namespace=_guarded(jinja2.utils.Namespace), _nothing=None)
        try:
            tree = environment.parse(source)
            self.has_tags = any(node.name == "_generated" for node in tree.find_all(nodes.Filter))
            self._template = environment.from_string(_Instrument().visit(tree).set_environment(environment))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            place = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise self._failure(f"is not valid Jinja{place}: {error}") from None
        self._globals = dict(self._template.globals)
        self._chunks: list[str] = []
        self._indexes: dict[int, int] = {}
        self._passes: list[list[int]] = []
        self._blocks: list[TextSpan] = []
        self._owner = 0
        self._deadline = 0.0

    def _failure(self, what: str) -> TokenizerError:
        return TokenizerError(
            f"The chat template {self.name} {what}.", "Mend it, or give another as chat.template=FILE."
        )

    def _note(self, item: object, loop: int) -> None:
        """A pass of the outermost loop whose item is a message owns what it writes."""
        if time.monotonic() > self._deadline:
            raise _HostileError(f"did not end within {SECONDS} seconds")
        if loop == self._owner:
            self._passes[-1][2] = len(self._chunks)
            self._owner = 0
        if not self._owner and id(item) in self._indexes:
            self._passes.append([self._indexes[id(item)], len(self._chunks), len(self._chunks)])
            self._owner = loop

    def _generated(self, text: str) -> str:
        self._blocks.append((len(self._chunks), len(text)))
        return text

    def render(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> Rendered:
        if self.wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
        self._chunks = []
        self._passes = []
        self._blocks = []
        self._indexes = {id(message): index for index, message in enumerate(messages)}
        self._owner = 0
        self._deadline = time.monotonic() + SECONDS
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": False}
        try:
            context = self._template.new_context(
                {**self._globals, **given, **self._variables, **variables}, shared=True
            )
            self._chunks.extend(self._template.root_render_func(context))
        except (_HostileError, MemoryError) as error:
            raise self._failure(str(error) or "runs out of memory") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise BadConversationError(f"the chat template raised: {' '.join(str(error).split())[:200]}") from None
        places = [0, *accumulate(map(len, self._chunks))]
        if places[-1] > _MOST_CHARACTERS:
            raise self._failure("writes more text than any conversation has")
        return Rendered(
            "".join(self._chunks),
            [(index, places[start], places[end]) for index, start, end in self._passes if end > start],
            [(places[chunk], places[chunk] + length) for chunk, length in self._blocks],
        )
