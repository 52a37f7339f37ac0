"""Describe which fields are read from each record, and find a field's value in a record.

An encoder states what it needs as `Fields`, and every format's reader follows that. So readers know nothing of
encoders, and can leave the other fields unparsed.

A *path* names a value in a record. In `{"meta": {"url": "u"}, "turns": ["a", "b"]}`, the path `meta.url` gives "u" and
`turns.-1` gives "b". Letter case and surrounding spaces are ignored where that leaves no doubt, so `text` also finds a
spreadsheet's column ` Text`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.config import CorpusConfig
from pipeline.errors import ConfigError

# What `lookup` returns for a path that the record lacks. None would mean that the value is null.
MISSING: Any = object()

# What each escape in a text template stands for.
_TEMPLATE_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\", "{{": "{", "}}": "}"}
# One token of a template: an escape, a path in braces, or any other character.
_TEMPLATE_TOKEN = re.compile(r"\{\{|\}\}|\\[nt\\]|\{(?P<path>[^{}!:\[\]]+)\}|.", re.DOTALL)


@dataclass(frozen=True)
class Field:
    """One text that an encoder needs from each record.

    Attributes:
        key: The setting that chose the field, such as "corpus.text_field". It is used in messages.
        paths: Where the text is. These are alternatives, of which the first that a record has is used. In a template,
            all of them are used.
        literals: The literal texts of a template, before, between and after its paths. `Q: {q} A: {a}` has the paths
            ("q", "a") and the literals ("Q: ", " A: ", ""). It is empty if the field is not a template.
        as_json: Whether the value may have any type, such as a list of messages, and is passed on as JSON.
        is_optional: Whether a record without the field gives null, and is not rejected.
    """

    key: str
    paths: tuple[str, ...]
    literals: tuple[str, ...] = ()
    as_json: bool = False
    is_optional: bool = False

    @cached_property
    def is_template(self) -> bool:
        return bool(self.literals)


@dataclass(frozen=True)
class Fields:
    """Everything that is read from each record: an encoder's texts, and the metadata that is copied to the output.

    Attributes:
        texts: The texts that the encoder needs.
        corpus: The settings. They name the id and the kept fields, and tell the readers how to parse.
        reserved_columns: The names of the columns that the encoder writes, which a kept field cannot have.
        entire_record: Whether the only text is the whole record as JSON. Test sets are read so (see `items.py`),
            since their fields are not known. A reader must then parse every field, and guess a table's header.
    """

    texts: tuple[Field, ...]
    corpus: CorpusConfig
    reserved_columns: tuple[str, ...] = ()
    entire_record: bool = False

    def kept_column(self, path: str) -> str:
        """Return the name of the output column for a path in `corpus.keep_fields`."""
        return f"record_{path}" if path in self.reserved_columns else path

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The path of the id and of each kept field, by the name of its column in the output."""
        paths_by_column = {"id": self.corpus.id_field}
        for path in self.corpus.keep_fields:
            column = self.kept_column(path)
            earlier_path = paths_by_column.setdefault(column, path)
            if earlier_path != path:
                raise ConfigError(
                    f"The kept fields {earlier_path} and {path} would both be stored as the column {column}.",
                    "Leave one of them out of corpus.keep_fields.",
                )
        return paths_by_column

    @cached_property
    def text_paths(self) -> list[str]:
        """The paths of all texts, each once."""
        return list(dict.fromkeys(path for field in self.texts for path in field.paths))

    @cached_property
    def paths(self) -> list[str]:
        """Every path that is read, each once: the texts first, and then the metadata."""
        return list(dict.fromkeys([*self.text_paths, *self.metadata.values()]))

    @cached_property
    def are_strings(self) -> bool:
        """Whether all texts are plain strings, so that a reader can use a column of strings as it is."""
        return not self.entire_record and not any(field.as_json for field in self.texts)

    @property
    def plain_path(self) -> str:
        """The path under which a format without fields gives its text. A template refers to that text as `{text}`."""
        return "text" if self.texts[0].is_template else self.paths[0]

    def first_missing(self, present_paths: Collection[str]) -> Field | None:
        """Return the first required text that a table with only these paths cannot give, if there is one."""
        for field in self.texts:
            is_present = [path in present_paths for path in field.paths]
            is_available = all(is_present) if field.is_template else any(is_present)
            if not is_available and not field.is_optional:
                return field
        return None


def text_field(corpus: CorpusConfig, *, as_json: bool = False) -> Field:
    """Return the field of the main text, which `corpus.text_template` or else `corpus.text_field` describes."""
    if corpus.text_template is not None:
        return _parse_template(corpus.text_template)
    paths = corpus.text_field if isinstance(corpus.text_field, list) else [corpus.text_field]
    return Field("corpus.text_field", tuple(map(str, paths)), as_json=as_json)


def _parse_template(template: str) -> Field:
    paths = []
    literals = [""]
    for token in _TEMPLATE_TOKEN.finditer(template):
        if token["path"]:
            paths.append(token["path"])
            literals.append("")
        elif token[0] in ("{", "}"):
            raise ConfigError(
                f"corpus.text_template has a brace at character {token.start() + 1} that holds no field's name.",
                "Only a name may stand in braces, as in {title}. For a brace in the text, write two.",
            )
        else:
            literals[-1] += _TEMPLATE_ESCAPES.get(token[0], token[0])
    if not paths:
        raise ConfigError("corpus.text_template names no field.", r"Write it like this: '{title}\n\n{body}'")
    return Field("corpus.text_template", tuple(paths), tuple(literals))


def lookup(record: Any, path: str) -> Any:
    """Return the value at a path, or `MISSING`. A key with a dot in its name is tried before a nested one."""
    first_step, has_more, rest = path.partition(".")
    if isinstance(record, list) and is_index(first_step) and -len(record) <= int(first_step) < len(record):
        item = record[int(first_step)]
        return lookup(item, rest) if has_more else item
    if not isinstance(record, dict):
        return MISSING

    name = find_name(record, path)
    if name is not None:
        return record[name]
    if not has_more:
        return MISSING
    name = find_name(record, first_step)
    if name is not None:
        return lookup(record[name], rest)
    # A table's reader gives a nested list under its whole path: "a.b.0" is then found in {"a.b": [...]}.
    for name, value in record.items():
        if path.startswith(f"{name}.") and isinstance(value, list):
            return lookup(value, path[len(name) + 1 :])
    return MISSING


def find_name(names: Collection[str], wanted: str) -> str | None:
    """Return `wanted` if it is among the names, or else the only name that differs from it just in case or spaces."""
    if wanted in names:
        return wanted
    folded = wanted.casefold()
    similar = [name for name in names if name.strip().casefold() == folded]
    return similar[0] if len(similar) == 1 else None


def is_index(step: str) -> bool:
    """Return whether a step of a path is a list index, such as `0` or `-1`."""
    return re.fullmatch(r"-?[0-9]{1,9}", step) is not None
