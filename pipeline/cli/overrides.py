"""Rewrite a `key=value` as the user typed it into an *override*, which is the same in Hydra's grammar.

Hydra gives a meaning to commas, brackets, `=` and much else, refuses non-ASCII letters, and reads `1.10` as the number
1.1. A user would have to put most paths and tokens in inner quotes, inside those of the shell. We know each key's type,
so we add the inner quotes for them:

    typed                           override
    output.dir=1.10                 output.dir='1.10'
    corpus.include=[*.c,*.h]        corpus.include=['*.c','*.h']
    corpus.mask_with.email=[EMAIL]  ++corpus.mask_with.email='[EMAIL]'
    pack.length=4096                pack.length=4096

A user who knows Hydra may type inner quotes anyway. `_quote` is the only place where text is quoted, and it first takes
those off, so they mean the same for every key. Numbers and booleans are left to Hydra.
"""

import os
import re
from types import UnionType
from typing import Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from pipeline.config import KEYS
from pipeline.config.catalog import Key
from pipeline.config.checks import is_section
from pipeline.errors import ConfigError

_IN_QUOTES = re.compile(r"""'.*'|".*\"""", re.DOTALL)
# One item of a list or a sweep, with the comma after it. A comma between quotes belongs to the item.
_ITEM = re.compile(r"""(?:\s*(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*|(?P<bare>[^,]*)),""", re.DOTALL)
_BOOLEAN = re.compile("true|false", re.IGNORECASE)
# What a key of any type takes for a boolean, a number, a list or a dict.
_NOT_TEXT = re.compile(r"true|false|null|-?[0-9.]+|[\[{].*", re.IGNORECASE)
# An interpolation with several arguments, such as `${oc.env:NAME,default}`. Its comma starts no sweep.
_INTERPOLATION_WITH_COMMA = re.compile(r"\$\{[^}]*,")


def hydra_value(key: Key, typed: str, *, is_sweep: bool) -> str:
    """Return what the user typed for a key in Hydra's grammar. `is_sweep` says whether `--multirun` was given."""
    types = _alternatives(key.type)
    is_list = takes_list(key)
    takes_text = is_list or str in types or Any in types
    if not takes_text:
        return typed
    if _is_dict_entry(key):
        # A template's variable may have any type, so `false`, `3` or `null` is left to Hydra. Any other entry, such as
        # an option of `sbatch`, is one text, even if it has a comma or is the word null.
        if Any in types and _NOT_TEXT.fullmatch(typed):
            return typed
        return _quote(typed, literal=key.declared.literal)
    if typed == "null":
        return typed

    # A path that exists is taken as it is, whatever characters it has.
    literal = key.declared.literal or os.path.lexists(typed)
    if literal:
        quoted = _quote(typed, literal=True)
        return f"[{quoted}]" if is_list else quoted
    has_brackets = typed.startswith("[") and typed.endswith("]")
    if has_brackets and (is_list or key.declared.one_or_many):
        return _list_of(typed[1:-1])
    if is_list:
        return _list_of(typed)

    has_choices = is_sweep and not _INTERPOLATION_WITH_COMMA.search(typed)
    values = []
    for value in split_items(typed) if has_choices else [typed]:
        is_boolean = bool in types and _BOOLEAN.fullmatch(value)
        values.append(value if is_boolean else _quote(value))
    return ",".join(values)


def takes_list(key: Key) -> bool:
    return any(get_origin(alternative) is list for alternative in _alternatives(key.type))


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union such as `str | None`, or the one type of any other annotation."""
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _is_dict_entry(key: Key) -> bool:
    """Whether the key is a plain value in a dict, as `executor.sbatch.qos` is, and not a field of a section."""
    for name, declared_key in KEYS.items():
        if key.name.startswith(f"{name}."):
            _, entry_type = get_args(declared_key.type)
            return not is_section(entry_type)
    return False


def split_items(typed: str) -> list[str]:
    """Split at the commas that are not between quotes. The items keep their quotes."""
    return [match["quoted"] or match["bare"] for match in _ITEM.finditer(f"{typed},")]


def _list_of(typed_items: str) -> str:
    items = [item.strip() for item in split_items(typed_items) if item]
    return f"[{','.join(_quote(item) for item in items)}]"


def list_of_paths(paths: list[str]) -> str:
    """Return a list in Hydra's grammar of words that the shell has already separated."""
    return f"[{','.join(_quote(path) for path in paths)}]"


def _quote(typed: str, *, literal: bool = False) -> str:
    """Put text in Hydra's quotes. A `${...}` in it is interpolated, unless it is `literal` or an existing path."""
    text = unquote(typed)
    if literal or os.path.lexists(text):
        # OmegaConf escapes `${` with a backslash, and the backslashes right before that by doubling them.
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(text, Quote.single).with_quotes()


def unquote(typed: str) -> str:
    """Take off the inner quotes that the user has typed, if there are any, by Hydra's rules for escapes."""
    if not _IN_QUOTES.fullmatch(typed):
        return typed
    try:
        text = OverridesParser.create().parse_override(f"key={typed}").value()
    except HydraException:
        text = None
    if not isinstance(text, str):
        raise ConfigError(
            f"The value {typed} is in quotes, and has the same kind of quote inside or a backslash at its end.",
            "Put the other kind of quotes around it, or put a backslash before that character.",
        )
    return text
