"""The fields that are wanted of each record, and how a record's value is found."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.config import CorpusConfig
from pipeline.errors import ConfigError, some

MISSING: Any = object()
# The output's own columns. A kept field of such a name is stored as `record_NAME`.
_TAKEN = ("input_ids", "length", "source", "row", "id", "token_type_ids")


@dataclass(frozen=True)
class Field:
    """A text that an encoder reads. `key` is the key that chose its `path`, which is dotted if it is nested."""

    key: str
    path: str


@dataclass(frozen=True)
class Fields:
    """All that is read of a record: an encoder's texts, and labels, which are copied to the output as strings."""

    texts: tuple[Field, ...]
    corpus: CorpusConfig

    @cached_property
    def labels(self) -> dict[str, str]:
        """The path of each label, by its column in the output."""
        labels = {"id": self.corpus.id_field}
        for path in self.corpus.keep_fields:
            column = kept_column(path)
            if labels.setdefault(column, path) != path:
                raise ConfigError(
                    f"The kept fields {labels[column]} and {path} would both be stored as the column {column}.",
                    "Leave one of them out of corpus.keep_fields.",
                )
        return labels

    @cached_property
    def text_paths(self) -> list[str]:
        return [field.path for field in self.texts]

    @cached_property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*self.text_paths, *self.labels.values()]))


def kept_column(path: str) -> str:
    return f"record_{path}" if path in _TAKEN else path


def spelling(names: Collection[str], field: str) -> str | None:
    """The name that is `field`, or the only one that differs from it just in case or padding."""
    if field in names:
        return field
    folded = field.casefold()
    alike = [name for name in names if name.strip().casefold() == folded]
    return alike[0] if len(alike) == 1 else None


def lookup(record: Any, path: str) -> Any:
    """The value at a path, or MISSING."""
    if not isinstance(record, dict):
        return MISSING
    if (name := spelling(record, path)) is not None:
        return record[name]
    outer, dot, inner = path.partition(".")
    return lookup(record[name], inner) if dot and (name := spelling(record, outer)) is not None else MISSING


def no_such_field(field: Field, names: Iterable[str]) -> str:
    listed = some((repr(name[:40]) for name in names), 12) or "none"
    return f"no field {field.path!r} (fields: {listed}); see {field.key}"
