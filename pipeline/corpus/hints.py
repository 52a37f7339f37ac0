"""Say that a record lacks a field, and which key and value would read it."""

from collections.abc import Mapping
from typing import Any

from pipeline.corpus.fields import MISSING, Field, lookup
from pipeline.errors import some

_TEXT_NAMES = ("text", "content", "body", "document", "raw_content", "article", "code")
_CONVERSATIONS = ("messages", "conversations", "conversation")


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
