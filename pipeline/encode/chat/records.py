"""Say which fields of a record make a conversation, and take their values out of a batch.

The corpus reader is asked for every field as JSON text, with a batch column for each field. `record_values` then parses
each cell separately. Arrow could parse whole columns faster, but it merges the keys of all records, so one tool's
schema would gain the others' properties as nulls, and the template would print them.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.config import CorpusConfig
from pipeline.encode.chat.conversations import Record
from pipeline.read.batch import Batch
from pipeline.read.fields import Field, text_field
from pipeline.read.values import as_string

# The only field of `corpus.text_template` that a record may lack. Alpaca leaves it out where the instruction says all.
_ALPACA_INPUT = "input"
# The fields whose names are not configurable.
_FIXED_FIELDS = [field.name for field in fields(Record) if field.name not in ("turns", "completion", "tools")]


def prompt_fields(corpus: CorpusConfig, *, is_optional: bool = False) -> list[Field]:
    """Return the prompt's field or, with `corpus.text_template`, each field that the prompt is joined from."""
    prompt = replace(text_field(corpus), as_json=True, is_optional=is_optional)
    if not prompt.is_template:
        return [prompt]
    return [Field(prompt.key, (path,), as_json=True, is_optional=path == _ALPACA_INPUT) for path in prompt.paths]


def context_fields(corpus: CorpusConfig) -> list[Field]:
    """Return the optional fields that any record may have beside its turns, in the order of `Record`."""
    tools = Field("corpus.tools_field", (corpus.tools_field, "functions"), as_json=True, is_optional=True)
    others = [Field(name, (name,), as_json=True, is_optional=True) for name in _FIXED_FIELDS]
    return [tools, *others]


def record_values(batch: Batch, corpus: CorpusConfig) -> Iterator[list[Any]]:
    """Yield each record's values, in the order of the batch's columns. An absent field gives None.

    With `corpus.text_template`, the first columns are that template's fields. They are joined into one value.
    """
    columns = [_parse_column(column) for column in batch.texts]
    prompt = text_field(corpus)
    has_text_template = prompt.is_template and corpus.messages_field is None
    prompt_columns = len(prompt.paths) if has_text_template else 0
    for values in zip(*columns, strict=True):
        if prompt_columns:
            yield [_join_prompt(prompt, values[:prompt_columns], corpus), *values[prompt_columns:]]
        else:
            yield list(values)


def _parse_column(column: pa.Array) -> list[Any]:
    cells = column.view(pa.binary()).to_pylist()
    return [msgspec.json.decode(cell) if cell else None for cell in cells]


def _join_prompt(prompt: Field, values: tuple[Any, ...], corpus: CorpusConfig) -> str:
    """Fill the format string `corpus.text_template` with the values. `prompt.literals` has the text around its fields.

    If `input` is absent, the text before it is left out too, so "{instruction}: {input}" gives the instruction alone.
    Text at the very start separates nothing and stays, so "Task: {input}{instruction}" keeps its "Task: ".
    """
    text = ""
    for separator, path, value in zip(prompt.literals, prompt.paths, values, strict=False):
        is_absent_input = path == _ALPACA_INPUT and value in (None, "")
        if not is_absent_input:
            text += separator + (as_string(value) or "")
        elif not text:
            text = separator
    text += prompt.literals[-1]
    if corpus.newlines == "lf":
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text
