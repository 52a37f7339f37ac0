"""Read evaluation data: every string of every record, whatever its fields are called and however they nest."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.config import CorpusConfig
from pipeline.corpus.fields import MISSING, Field, Fields, lookup
from pipeline.corpus.listing.files import list_corpus
from pipeline.corpus.listing.names import UNKNOWN_FORMAT, describe
from pipeline.corpus.reader import read_unit
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import explained
from pipeline.corpus.units import Unit
from pipeline.errors import ConfigError, CorpusError, SourceChangedError, some
from pipeline.progress import log

MOST_BYTES = 500_000_000
_SHARED_IN_CHAT = ("system", "tools", "functions")
_REMEDY = (
    "The corpus.* keys do not apply to select.benchmarks. Give whole, well-formed files in UTF-8, "
    "whose names end with their format, such as .jsonl, .csv or .parquet."
)


@dataclass(frozen=True)
class Item:
    """A record. `name` has its file, its row and its id."""

    file: str
    name: str
    strings: list[str]


def place_name(source: str, row: int, id: object) -> str:
    return f"{source}:{row}" if id is None else f"{source}:{row} ({id})"


def name_of_row(rows: pa.RecordBatch, place: int) -> str:
    return place_name(rows["source"][place].as_py(), rows["row"][place].as_py(), rows["id"][place].as_py())


@contextmanager
def _as_benchmarks() -> Iterator[None]:
    try:
        yield
    except SourceChangedError:
        raise
    except CorpusError as error:
        raise CorpusError(f"select.benchmarks: {error.message}", _REMEDY) from None


def list_benchmarks(paths: list[str]) -> list[Shard]:
    with _as_benchmarks():
        for path in paths:  # an empty one must not hide behind the others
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


def _refuse_past_limit(size: int) -> None:
    if size > MOST_BYTES:
        raise ConfigError(
            f"select.benchmarks holds more than {MOST_BYTES // 10**6} MB.", "Give the test sets, without training data."
        )


def read_items(shards: list[Shard], wanted: list[str]) -> Iterator[Item]:
    """With `wanted`, only the strings in those fields. A bad record is an error, since a leak of it would be missed."""
    unmatched = set(wanted)
    size = 0
    for shard in shards:
        has_text = False
        names: list[str] = []
        for file, row, record in _records(shard, _is_quoted(shard)):
            if file.format == "text":
                items = list(_lines(file.source, record["text"]))
            else:
                values = {path: value for path in wanted if (value := lookup(record, path)) is not MISSING}
                unmatched -= values.keys()
                names = names or (list(record) if isinstance(record, dict) else [])
                id = lookup(record, "id")
                id = id if isinstance(id, int) else next(_strings(id), None)
                items = [
                    Item(file.source, place_name(file.source, row, id), list(_strings(values if wanted else record)))
                ]
            has_text = has_text or any(item.strings for item in items)
            size += sum(len(text) for item in items for text in item.strings)
            _refuse_past_limit(size)
            yield from items
        if not has_text:
            where = f" in the fields {some(wanted)} (it has {some(names, 12) or 'none'})" if wanted else ""
            raise CorpusError(
                f"select.benchmarks: {shard.source} has no text{where}.",
                "Leave the file out, or mend it or select.benchmark_fields.",
            )
    if unmatched:
        raise ConfigError(
            f"No record of select.benchmarks has the field {some(sorted(unmatched))}.", "Check select.benchmark_fields."
        )


def _is_quoted(shard: Shard) -> bool:
    """No key says it for a test set, and many a TSV has no quoting."""
    try:
        if shard.format == "tsv":
            deque(_records(shard, True), 0)
    except CorpusError:
        return False
    return True


def _records(shard: Shard, quoted: bool) -> Iterator[tuple[Shard, int, Any]]:
    corpus = CorpusConfig(max_record_mb=MOST_BYTES / 1e6, quoted=quoted)
    fields = Fields((Field("select.benchmark_fields", ("text",), is_optional=True),), corpus, whole=True)
    with _as_benchmarks():
        for found in read_unit(Unit((shard,)), None, fields, lambda size: None):
            if found.block is None:
                continue
            with explained(found.file):
                columns = found.block.parse()
            for place, reason in columns.rejects.items():
                raise CorpusError(f"{found.file.source}:{columns.lines[place]}: {reason}")
            for row, record in enumerate(columns.texts[0][0].to_pylist(), found.first_row):
                yield found.file, row, json.loads(record)


def _lines(file: str, text: str) -> Iterator[Item]:
    """A text file may have an item on each line, or be one passage that is wrapped."""
    lines = [line for line in text.splitlines() if line.strip()]
    yield from (Item(file, place_name(file, row, None), [line]) for row, line in enumerate(lines))
    if len(lines) > 1:
        yield Item(file, file, [text])


def _strings(record: Any) -> Iterator[str]:
    """Without system messages and tools, which are no test questions."""
    left = [record]
    while left:
        value = left.pop()
        if isinstance(value, dict):
            if value.get("role", value.get("from")) not in ("system", "developer"):
                is_chat = not value.keys().isdisjoint(("messages", "conversations"))
                left += reversed([item for key, item in value.items() if not (is_chat and key in _SHARED_IN_CHAT)])
        elif isinstance(value, list):
            left += reversed(value)
        elif isinstance(value, str) and value.strip():
            yield value
            if value.lstrip().startswith(("{", "[")) and "\\" in value:  # JSON in a string, whose escapes hide words
                with suppress(ValueError, RecursionError):
                    left.append(json.loads(value))
