"""Read the test sets that `select.benchmarks` names, so that documents that quote them can be left out of training.

1. `list_benchmarks` finds the files.
2. `read_items` yields an `Item` for each record, with all its strings, whatever its fields are called and however they
   nest. So users need not describe each test set's layout.

The corpus's readers do the parsing, but the rules are stricter here. A bad record or a file of unknown format is an
error, because a test question that is not read could leak into training unnoticed.

The two functions at the end give items and documents the names that reports show.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.config import CorpusConfig
from pipeline.errors import ConfigError, CorpusError, SourceChangedError, some
from pipeline.progress import log
from pipeline.read.fields import MISSING, Field, Fields, lookup
from pipeline.read.listing.files import list_corpus
from pipeline.read.listing.names import UNKNOWN_FORMAT, describe
from pipeline.read.read_errors import explain_read_errors
from pipeline.read.reader import read_unit
from pipeline.read.shard import Shard
from pipeline.read.units import Unit

# The limit on all test sets together, which are indexed in memory. More than this is probably training data.
MOST_BYTES = 500_000_000
# These parts of a conversation are boilerplate that training data may share, and are not test questions.
_BOILERPLATE_KEYS = ("system", "tools", "functions")
_BOILERPLATE_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Item:
    """One test question: its file, its name in reports (such as `test.jsonl:7 (q8)`), and its strings.

    `keys` has, for each string, the name of the nearest field that holds it, in lower case. It is "" if there is none.
    """

    file: str
    name: str
    strings: list[str]
    keys: list[str]


class _ParsedRecord(NamedTuple):
    file: Shard  # In an archive, this is the member.
    row: int
    value: Any


def list_benchmarks(paths: list[str]) -> list[Shard]:
    """Return the files of these test sets. Raise an error if a path has none, or a file's format is unknown."""
    with _errors_about_benchmarks():
        # Each path is first listed by itself, so that an empty one cannot hide behind the others.
        for path in paths:
            list_corpus(CorpusConfig(path=path)).require_shards()
        listing = list_corpus(CorpusConfig(path=paths)).require_shards()
    if unknown := listing.passed_over.get(UNKNOWN_FORMAT):
        raise CorpusError(
            f"select.benchmarks: the format of {some(unknown)} is unknown, so a leak of it would be missed.",
            "Convert it to JSON Lines or .txt, or name the other files one by one.",
        )
    if listing.passed_over:
        log.info("select.benchmarks: passed over: %s", describe(listing.passed_over))
    _refuse_past_limit(sum(shard.size for shard in listing.shards))
    return listing.shards


def read_items(shards: list[Shard], wanted_paths: list[str]) -> Iterator[Item]:
    """Yield the items of these files. If `wanted_paths` is not empty, only the strings in those fields are taken."""
    unmatched_paths = set(wanted_paths)
    total_size = 0
    for shard in shards:
        has_text = False
        field_names: list[str] = []  # Those of the first record, for the error below.
        for record in _read_records(shard, quoted=_uses_quoting(shard)):
            if record.file.format == "text":
                items = list(_items_of_text(record.file.source, record.value["text"]))
            else:
                wanted_values = _values_at(record.value, wanted_paths)
                unmatched_paths -= wanted_values.keys()
                if not field_names and isinstance(record.value, dict):
                    field_names = list(record.value)
                items = [_item_of(record, wanted_values if wanted_paths else record.value)]
            for item in items:
                has_text |= bool(item.strings)
                total_size += sum(map(len, item.strings))
            _refuse_past_limit(total_size)  # The listing saw only the compressed sizes.
            yield from items
        if not has_text:
            raise _no_text_error(shard, wanted_paths, field_names)
    if unmatched_paths:
        raise ConfigError(
            f"No record of select.benchmarks has the field {some(sorted(unmatched_paths))}.",
            "Check select.benchmark_fields.",
        )


def _read_records(shard: Shard, *, quoted: bool) -> Iterator[_ParsedRecord]:
    """Yield every record with all its fields. Raise `CorpusError` at the first bad one."""
    corpus = CorpusConfig(max_record_mb=MOST_BYTES / 1e6, quoted=quoted)
    text = Field("select.benchmark_fields", ("text",), is_optional=True)
    fields = Fields((text,), corpus, entire_record=True)
    with _errors_about_benchmarks():
        for file_block in read_unit(Unit((shard,)), span=None, fields=fields, on_read=lambda size: None):
            if file_block.block is None:
                continue
            with explain_read_errors(file_block.file):
                columns = file_block.block.parse()
            if columns.rejects:
                index, reason = next(iter(columns.rejects.items()))
                raise CorpusError(f"{file_block.file.source}:{columns.lines[index]}: {reason}")
            ((json_column,),) = columns.texts  # With `entire_record`, there is one text, which is the record as JSON.
            for row, record_json in enumerate(json_column.to_pylist(), file_block.first_row):
                yield _ParsedRecord(file_block.file, row, json.loads(record_json))


def _uses_quoting(shard: Shard) -> bool:
    """Find out by a trial read whether quotes delimit cells. Many TSV files have no quoting, and no setting says so."""
    if shard.format != "tsv":
        return True
    try:
        for _ in _read_records(shard, quoted=True):
            pass
    except CorpusError:
        return False
    return True


def _items_of_text(source: str, text: str) -> Iterator[Item]:
    """Yield each line as an item, and then the whole text. The file may be a list, or one wrapped passage."""
    lines = [line for line in text.splitlines() if line.strip()]
    for row, line in enumerate(lines):
        yield Item(source, record_name(source, row, None), [line], [""])
    if len(lines) > 1:
        yield Item(source, source, [text], [""])


def _values_at(record: Any, paths: list[str]) -> dict[str, Any]:
    values = {path: lookup(record, path) for path in paths}
    return {path: value for path, value in values.items() if value is not MISSING}


def _item_of(record: _ParsedRecord, wanted: Any) -> Item:
    """Return a record's item, with the strings in `wanted`, which is the whole record or some of its fields."""
    id = lookup(record.value, "id")
    if not isinstance(id, int):  # An id may be nested, as in {"id": {"$oid": "5f3"}}. Its first string then names it.
        id = next((text for _, text in _strings_in(id)), None)
    found = list(_strings_in(wanted))
    source = record.file.source
    return Item(source, record_name(source, record.row, id), [text for _, text in found], [key for key, _ in found])


def _strings_in(record: Any) -> Iterator[tuple[str, str]]:
    """Yield the strings that are not blank, in order, each after its key. Records can nest too deeply to recurse."""
    stack = [("", record)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            stack += reversed(_members_without_boilerplate(value))
        elif isinstance(value, list):
            stack += [(key, member) for member in reversed(value)]
        elif isinstance(value, str) and value.strip():
            yield key.rpartition(".")[2].strip().lower(), value
            # A string may itself be JSON, whose escapes would hide words. Its decoded strings are then taken too.
            if value.lstrip().startswith(("{", "[")) and "\\" in value:
                with suppress(ValueError, RecursionError):
                    stack.append((key, json.loads(value)))


def _members_without_boilerplate(record: dict[str, Any]) -> list[tuple[str, Any]]:
    role = record.get("role", record.get("from"))
    if role in _BOILERPLATE_ROLES:
        return []
    if "messages" in record or "conversations" in record:
        return [(key, value) for key, value in record.items() if key not in _BOILERPLATE_KEYS]
    return list(record.items())


@contextmanager
def _errors_about_benchmarks() -> Iterator[None]:
    """Reword the readers' errors, whose remedies name `corpus.*` settings that do not apply to test sets."""
    try:
        yield
    except SourceChangedError:
        raise
    except CorpusError as error:
        raise CorpusError(
            f"select.benchmarks: {error.message}",
            "The corpus.* keys do not apply to select.benchmarks. Give complete, well-formed files in UTF-8, "
            "whose names end with their format, such as .jsonl, .csv or .parquet.",
        ) from None


def _refuse_past_limit(size: int) -> None:
    if size > MOST_BYTES:
        raise ConfigError(
            f"select.benchmarks holds more than {MOST_BYTES // 10**6} MB.", "Give the test sets, without training data."
        )


def _no_text_error(shard: Shard, wanted_paths: list[str], field_names: list[str]) -> CorpusError:
    where = ""
    if wanted_paths:
        where = f" in the fields {some(wanted_paths)} (it has {some(field_names, 12) or 'none'})"
    return CorpusError(
        f"select.benchmarks: {shard.source} has no text{where}.",
        "Check the file and select.benchmark_fields, or leave the file out.",
    )


def record_name(source: str, row: int, id: object) -> str:
    """Return a record's name in reports and messages: `FILE:ROW`, followed by its id if it has one."""
    return f"{source}:{row}" if id is None else f"{source}:{row} ({id})"


def name_of_row(rows: pa.RecordBatch, index: int) -> str:
    """Return the name of one of these rows, which have the columns `source`, `row` and `id`."""
    return record_name(rows["source"][index].as_py(), rows["row"][index].as_py(), rows["id"][index].as_py())
