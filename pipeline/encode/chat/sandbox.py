"""The Jinja environment in which chat templates run.

It has the options, filters and functions that `transformers` gives a template, so both render the same text. A template
is a program from a model's publisher, so the environment is Jinja's immutable sandbox, with two additions: an attempt
to reach Python's internals is an error at once, and arithmetic may not build huge values. The time limit is in
`tracing.py`.
"""

import json
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

# The most text that a template may write, and the largest product that it may compute. No conversation comes near.
MAX_CHARACTERS = 1 << 28
# The filter through which the text of each `{% generation %}` block is passed. The caller must supply it.
GENERATION_FILTER = "_on_generation_block"
# The largest base or exponent of `**`. Python would spend minutes on `9 ** 999999999`, beyond the time limit's reach.
_MAX_POWER_OPERAND = 1000
_DICT_ATTRIBUTES = frozenset(dir(dict))


class UnsafeTemplateError(Exception):
    """The template itself misbehaves, whatever the record. The message continues "The chat template NAME ..."."""


def make_environment(today: date) -> jinja2.Environment:
    """Return an environment for one template. `today` is the date that `strftime_now` prints."""
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # the optimizer would run constant expressions while compiling, outside the time limit
        extensions=[_GenerationTag, loopcontrols],
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=today.strftime,
        dict=_DictMaker(),
        namespace=_Namespace,
    )
    return environment


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `message.role` as a key straight away.

        Jinja first tries an attribute and catches the error, and that is most of a template's running time.
        """
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        """Fail on `''.__class__`, for which Jinja would silently print nothing."""
        if attribute.startswith("_"):
            raise UnsafeTemplateError(f"leaves its sandbox: it reaches for the attribute {attribute!r}")
        return super().unsafe_undefined(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Refuse a product or a power that would exhaust memory or time, such as `"x" * 10**12`."""
        sizes = [_size(operand) for operand in (left, right) if not isinstance(operand, jinja2.Undefined)]
        if len(sizes) == 2:
            is_huge_product = operator == "*" and sizes[0] * sizes[1] > MAX_CHARACTERS
            is_huge_power = operator == "**" and max(sizes) > _MAX_POWER_OPERAND
            if is_huge_product or is_huge_power:
                raise UnsafeTemplateError("builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _size(operand: Any) -> float:
    return abs(operand) if isinstance(operand, int | float) else len(operand)


class _GenerationTag(Extension):
    """Parses `{% generation %}...{% endgeneration %}`, by which a template marks what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        block_filter = nodes.Filter(None, GENERATION_FILTER, [], [], None, None)
        return nodes.FilterBlock(body, block_filter).set_lineno(line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as `transformers` does. Jinja's filter of this name sorts the keys, and escapes `<` and `é`."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _DictMaker:
    """Stands for `dict`. With the class itself, `dict.clear(message)` would change what the sandbox keeps immutable.

    Any key is allowed, since a key of a dict never becomes one of its attributes.
    """

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> dict[Any, Any]:
        return dict(*arguments, **keywords)


class _Namespace(jinja2.utils.Namespace):
    """A namespace without names such as `__html__`. Its names are attributes, which Python and Jinja would act on."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **keywords).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise UnsafeTemplateError(f"leaves its sandbox: it gives a namespace the attribute {name!r}")
        super().__setitem__(name, value)
