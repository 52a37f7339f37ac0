"""The fields that are wanted of each record, and how a record's value is found."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.config import CorpusConfig
from pipeline.errors import ConfigError, some

MISSING: Any = object()
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\", "{{": "{", "}}": "}"}
_TEXT_NAMES = ("text", "content", "body", "document", "raw_content", "article", "code")
_CONVERSATIONS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Field:
    """What an encoder reads, as `key` chose it. A path is dotted if it is nested.

    It is the first of `paths` that a record has or, with `between`, all of them joined with these
    texts around them. It is a string, unless `as_json` is set: then it is the JSON of any value.
    """

    key: str
    paths: tuple[str, ...]
    between: tuple[str, ...] = ()
    as_json: bool = False
    is_optional: bool = False


def text_field(corpus: CorpusConfig, *, as_json: bool = False) -> Field:
    if corpus.text_template is None:
        paths = corpus.text_field if isinstance(corpus.text_field, list) else [corpus.text_field]
        return Field("corpus.text_field", tuple(map(str, paths)), as_json=as_json)
    paths = []
    between = [""]
    for found in re.finditer(r"\{\{|\}\}|\\[nt\\]|\{([^{}!:\[\]]+)\}|.", corpus.text_template, re.DOTALL):
        if found[1]:
            paths = [*paths, found[1]]
            between = [*between, ""]
        elif found[0] in "{}":
            raise ConfigError(
                f"corpus.text_template has a brace at character {found.start() + 1} that holds no field's name.",
                "Only a name may stand in braces, as in {title}. For a brace in the text, write two.",
            )
        else:
            between[-1] += _ESCAPES.get(found[0], found[0])
    if not paths:
        raise ConfigError("corpus.text_template names no field.", r"Write it like this: '{title}\n\n{body}'")
    return Field("corpus.text_template", tuple(paths), tuple(between))


@dataclass(frozen=True)
class Fields:
    """All that is read of a record: an encoder's texts, and metadata, which are copied to the output as strings.

    `columns` has the names that the encoder's output takes. With `whole`, the one text is the JSON of the record.
    """

    texts: tuple[Field, ...]
    corpus: CorpusConfig
    columns: tuple[str, ...] = ()
    whole: bool = False

    def kept_column(self, path: str) -> str:
        return f"record_{path}" if path in self.columns else path

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The path of each label, by its column in the output."""
        metadata = {"id": self.corpus.id_field}
        for path in self.corpus.keep_fields:
            column = self.kept_column(path)
            if metadata.setdefault(column, path) != path:
                raise ConfigError(
                    f"The kept fields {metadata[column]} and {path} would both be stored as the column {column}.",
                    "Leave one of them out of corpus.keep_fields.",
                )
        return metadata

    @cached_property
    def text_paths(self) -> list[str]:
        return list(dict.fromkeys(path for field in self.texts for path in field.paths))

    @cached_property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*self.text_paths, *self.metadata.values()]))

    @cached_property
    def are_strings(self) -> bool:
        return not self.whole and not any(field.as_json for field in self.texts)

    @property
    def plain_path(self) -> str:
        """The field that holds the text of a format without fields. In a template it goes by `{text}`."""
        return "text" if self.texts[0].between else self.paths[0]

    def lacking(self, present: Collection[str]) -> Field | None:
        """The first field that a table with just these paths cannot give."""
        for field in self.texts:
            if not field.is_optional and not (all if field.between else any)(path in present for path in field.paths):
                return field
        return None


def spelling(names: Collection[str], field: str) -> str | None:
    """The name that is `field`, or the only one that differs from it just in case or padding."""
    if field in names:
        return field
    folded = field.casefold()
    alike = [name for name in names if name.strip().casefold() == folded]
    return alike[0] if len(alike) == 1 else None


def lookup(record: Any, path: str) -> Any:
    """The value at a path, or MISSING. A number in the path indexes a list, and -1 is its last item."""
    outer, dot, inner = path.partition(".")
    if isinstance(record, list) and is_index(outer) and -len(record) <= int(outer) < len(record):
        return lookup(record[int(outer)], inner) if dot else record[int(outer)]
    if not isinstance(record, dict):
        return MISSING
    if (name := spelling(record, path)) is not None:
        return record[name]
    if dot and (name := spelling(record, outer)) is not None:
        return lookup(record[name], inner)
    # A table gives a nested list under its whole path.
    lists = (name for name in record if dot and path.startswith(f"{name}.") and isinstance(record[name], list))
    return next((lookup(record[name], path[len(name) + 1 :]) for name in lists), MISSING)


def is_index(step: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", step) is not None


def no_such_field(field: Field, record: Mapping[str, Any]) -> str:
    """Of a table, only the names are known, and the values are None."""
    absent = [path for path in field.paths if lookup(record, path) in (MISSING, None)] or field.paths
    wanted = " or ".join(map(repr, absent[:1] if field.between else absent))
    listed = some((repr(name[:40]) for name in record), 12) or "none"
    return f"no field {wanted} (fields: {listed}); {_advice(field, record)}"


def _advice(field: Field, record: Mapping[str, Any]) -> str:
    for name, value in record.items():
        if (
            isinstance(value, list)
            and value
            and lookup(value[0], field.paths[0]) is not MISSING
            and name not in _CONVERSATIONS
        ):
            return f"if the records are the list under {name!r}, set corpus.records_field={name}"
    if field.key in ("corpus.text_field", "corpus.messages_field"):
        for name in filter(record.__contains__, _CONVERSATIONS):
            return f"for conversations, set corpus.messages_field={name}"
        if {"prompt", "completion"} <= record.keys():
            return "for chat data, set corpus.text_field=prompt corpus.completion_field=completion"
        if {"instruction", "output"} <= record.keys():
            prompt = (
                r"corpus.text_template='{instruction}\n\n{input}'"
                if "input" in record
                else "corpus.text_field=instruction"
            )
            return f"for instruction data, set {prompt} corpus.completion_field=output"
    if field.key == "corpus.text_field":
        lists = [name for name, value in record.items() if isinstance(value, list) and value]
        if lists and record.keys().isdisjoint(_TEXT_NAMES) and not isinstance(record[lists[0]][0], int | float):
            return f"see corpus.text_field or, if the records are a list, set corpus.records_field={lists[0][:40]}"
        strings = sorted(
            (name for name in record if isinstance(record[name], str)), key=lambda name: -len(record[name])
        )
        for name in (name for name in (*_TEXT_NAMES, *strings) if name in record and name not in field.paths):
            both = ",".join([*field.paths, name[:40]])
            return f"set corpus.text_field={name[:40]} or, if files differ, corpus.text_field=[{both}]"
    return f"see {field.key}"
