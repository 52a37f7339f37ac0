"""The fields that make a conversation, and their values in a batch."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.chat.conversations import Record
from pipeline.config import CorpusConfig
from pipeline.corpus.batch import Batch
from pipeline.corpus.fields import Field, text_field
from pipeline.corpus.records import as_string

# Alpaca's records leave it out, or empty, where the instruction says all.
_OPTIONAL_IN_A_PROMPT = "input"
_FIXED_NAMES = [field.name for field in fields(Record)][3:]


def prompt_fields(corpus: CorpusConfig, *, is_optional: bool = False) -> list[Field]:
    prompt = replace(text_field(corpus), as_json=True, is_optional=is_optional)
    if not prompt.between:
        return [prompt]
    return [Field(prompt.key, (path,), (), True, path == _OPTIONAL_IN_A_PROMPT) for path in prompt.paths]


def context_fields(corpus: CorpusConfig) -> list[Field]:
    """What any record may have beside its turns, in the order of `Record`."""
    tools = Field("corpus.tools_field", (corpus.tools_field, "functions"), as_json=True, is_optional=True)
    return [tools, *(Field(name, (name,), as_json=True, is_optional=True) for name in _FIXED_NAMES)]


def values_of(batch: Batch, corpus: CorpusConfig) -> Iterator[list[Any]]:
    """Each record's values. The fields of a prompt's template come first, and are joined into one."""
    cells = (column.view(pa.binary()).to_pylist() for column in batch.texts)
    columns = ([msgspec.json.decode(cell) if cell else None for cell in column] for column in cells)
    prompt = text_field(corpus)
    count = len(prompt.paths) if prompt.between and corpus.messages_field is None else 0
    for values in zip(*columns, strict=True):
        yield [_joined(prompt, values[:count], corpus), *values[count:]] if count else list(values)


def _joined(prompt: Field, values: tuple[Any, ...], corpus: CorpusConfig) -> str:
    """An absent input goes with what the template has before it."""
    text = ""
    for before, path, value in zip(prompt.between, prompt.paths, values, strict=False):
        if value not in (None, "") or path != _OPTIONAL_IN_A_PROMPT:
            text += before + (as_string(value) or "")
        elif not text:
            text = before
    text += prompt.between[-1]
    return text.replace("\r\n", "\n").replace("\r", "\n") if corpus.newlines == "lf" else text
