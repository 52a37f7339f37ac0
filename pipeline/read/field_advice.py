"""Word the message for a record that lacks a field, with a guess at the setting that the user needs.

This is the most common error on a first run, so the message lists the record's fields and suggests a fix:

    no field 'text' (fields: 'id', 'content'); set corpus.text_field=content or, if files differ, ...

The message is stored in the output as the reason of a reject. The guesses never change what is read.
"""

from collections.abc import Mapping
from typing import Any

from pipeline.errors import some
from pipeline.read.fields import MISSING, Field, lookup

# The names that well-known datasets use, in the order in which they are suggested.
_USUAL_TEXT_NAMES = ("text", "content", "body", "document", "raw_content", "article", "code")
_USUAL_CONVERSATION_NAMES = ("messages", "conversations", "conversation")
# These keep the message short, whatever the record holds.
_MAX_LISTED_NAMES = 12
_MAX_NAME_CHARACTERS = 40


def no_such_field(field: Field, record: Mapping[str, Any]) -> str:
    """Say that the record lacks this field. For a table, pass its column names as a record whose values are None."""
    absent = [path for path in field.paths if lookup(record, path) in (MISSING, None)] or list(field.paths)
    if field.is_template:  # Its paths are not alternatives, so "or" would be wrong.
        absent = absent[:1]
    wanted = " or ".join(map(repr, absent))
    present = some((repr(name[:_MAX_NAME_CHARACTERS]) for name in record), _MAX_LISTED_NAMES) or "none"
    return f"no field {wanted} (fields: {present}); {_advice(field, record)}"


def _advice(field: Field, record: Mapping[str, Any]) -> str:
    advice = _advice_for_wrapped_records(field, record)
    if not advice and field.key in ("corpus.text_field", "corpus.messages_field"):
        advice = _advice_for_chat_data(record)
    if not advice and field.key == "corpus.text_field":
        advice = _advice_for_list(record) or _advice_for_other_text_name(field, record)
    return advice or f"see {field.key}"


def _non_empty_lists(record: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: value for name, value in record.items() if isinstance(value, list) and value}


def _advice_for_wrapped_records(field: Field, record: Mapping[str, Any]) -> str | None:
    """Recognize `{"data": [{"text": ...}]}`, where the items of a list have the wanted field."""
    for name, items in _non_empty_lists(record).items():
        if name not in _USUAL_CONVERSATION_NAMES and lookup(items[0], field.paths[0]) is not MISSING:
            return f"if the records are the list under {name!r}, set corpus.records_field={name}"
    return None


def _advice_for_chat_data(record: Mapping[str, Any]) -> str | None:
    if "chosen" in record and "rejected" in record:
        settings = [_prompt_setting(record), "corpus.chosen_field=chosen", "corpus.rejected_field=rejected"]
        return f"for preference pairs, set {' '.join(filter(None, settings))}"
    for name in _USUAL_CONVERSATION_NAMES:
        if name in record:
            return f"for conversations, set corpus.messages_field={name}"
    if "prompt" in record and "completion" in record:
        return "for chat data, set corpus.text_field=prompt corpus.completion_field=completion"
    if "instruction" in record and "output" in record:
        return f"for instruction data, set {_instruction_setting(record)} corpus.completion_field=output"
    return None


def _prompt_setting(pair: Mapping[str, Any]) -> str | None:
    """Return the setting for a preference pair's prompt, or None if it seems to have no field of its own."""
    if "prompt" in pair:  # this comes first, since `messages` beside it is usually a copy of the chosen side
        return "corpus.text_field=prompt"
    for name in _USUAL_CONVERSATION_NAMES:
        if name in pair:
            return f"corpus.messages_field={name}"
    if "instruction" in pair:
        return _instruction_setting(pair)
    return next((f"corpus.text_field={name}" for name in ("question", "input") if name in pair), None)


def _instruction_setting(record: Mapping[str, Any]) -> str:
    if "input" in record:
        return r"corpus.text_template='{instruction}\n\n{input}'"
    return "corpus.text_field=instruction"


def _advice_for_list(record: Mapping[str, Any]) -> str | None:
    """Recognize a record that has no usual text field, but a list that might hold the records."""
    lists = _non_empty_lists(record)
    if not lists or any(name in record for name in _USUAL_TEXT_NAMES):
        return None
    name, items = next(iter(lists.items()))
    if isinstance(items[0], int | float):
        return None
    return (
        f"see corpus.text_field or, if the records are a list, set corpus.records_field={name[:_MAX_NAME_CHARACTERS]}"
    )


def _advice_for_other_text_name(field: Field, record: Mapping[str, Any]) -> str | None:
    """Suggest a field with a usual name for text or, failing that, the one with the longest string."""
    string_names = [name for name, value in record.items() if isinstance(value, str)]
    string_names.sort(key=lambda name: -len(record[name]))
    for name in (*_USUAL_TEXT_NAMES, *string_names):
        if name in record and name not in field.paths:
            suggestion = name[:_MAX_NAME_CHARACTERS]
            alternatives = ",".join([*field.paths, suggestion])
            return f"set corpus.text_field={suggestion} or, if files differ, corpus.text_field=[{alternatives}]"
    return None
