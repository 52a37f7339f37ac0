"""The snapshots that a selection draws on, and how their documents are divided among tasks.

A selection reads one snapshot of an output, or one of each source of a mix. Each source is a `MixInput`, and all are
in `Sources.inputs`. A snapshot's rows lie in Arrow files called parts. Tasks get them in two sizes:

- A `PartGroup` is a few consecutive parts of one source. It is for tasks that read tokens, and fits in memory.
- A `DocumentRange`, also called a span, is a few consecutive groups. It is for tasks that need only a few numbers for
  each document, such as its status.

Documents are numbered through all sources in order, so a single integer names any of them:

    source     web                            code
    parts      0     1     2     3     4      0     1
    groups     0           1           2      3
    spans      0                       1
    documents  0 ...             399   400 ...      699

A source is a *view* of an output, and several sources may have the same parts: by naming the same snapshot, or two
snapshots of one output. They then have the same groups too. Of such groups, the first source's is the *original*, and
stands for all wherever a document must count once: in dedup, in the validation split, and in the passes of a mix.

Groups and spans depend only on the snapshots, so every process of a cluster job works out the same ones.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, groupby

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, in_groups
from pipeline.config import MixConfig, MixSource
from pipeline.encode import reader_of
from pipeline.encode.reader import RowReader
from pipeline.errors import ConfigError, RefusedError
from pipeline.output.columns import IDS, TokenColumn
from pipeline.output.derived import Origin
from pipeline.output.legacy import placeholders_in_kept_fields
from pipeline.output.output import Output
from pipeline.output.snapshot import Snapshot
from pipeline.read.listing.names import matches_within
from pipeline.selection import documents
from pipeline.selection.too_long import RowLimit
from pipeline.stats.sources import folder_of
from pipeline.storage.parts import Part
from pipeline.storage.storage import location_of

# The value of `select.dedup_by` that groups documents by the folder of their file.
FOLDER = "folder"
# A span ends once it has this many documents, or an eighth of all if that is less. A small selection then still keeps a
# few workers busy, and a large one does not get so many spans that the exchanges between them become slow.
_SPAN_DOCUMENTS = 1 << 17
_MIN_SPANS = 8
_GROUP_HASH_SEED = 5
# Each of these strategies can also pack the rows that ask for an earlier one.
_PACK_STRATEGIES = ("concat", "best_fit", "none")


def open_sources(mix: MixConfig, output_dir: str | None, snapshot: int | None) -> "Sources":
    """Open the snapshots of `mix.sources` or, if there are none, the one of `output.dir`."""
    if not mix.sources:
        # With a budget of tokens, the output is sampled like the only source of a mix.
        options = MixSource(dir=output_dir, weight=None if mix.tokens is None else 1)
        return Sources([MixInput("output", Output(output_dir).snapshot(snapshot), options)], is_mix=False)
    inputs = []
    for name, options in mix.sources.items():
        output = Output(options.dir, f"mix.sources.{name}.dir")
        inputs.append(MixInput(name, output.snapshot(options.snapshot), options))
    for source in inputs[1:]:
        _require_same_tokenizer(inputs[0], source)
    return Sources(inputs, is_mix=True)


@dataclass(frozen=True)
class MixInput:
    """One source: a snapshot, with its name and keys in the mix. Without a mix, the only source is named "output"."""

    name: str
    snapshot: Snapshot
    options: MixSource

    @cached_property
    def reader(self) -> RowReader:
        return reader_of(self.snapshot)

    @cached_property
    def output(self) -> str:
        """The output's location, which is the same for all sources that name it, however they spell its path."""
        storage = self.snapshot.storage
        return os.path.realpath(storage.folder) if storage.folder else storage.root.rstrip("/")

    @property
    def origin(self) -> Origin:
        """What a pack or an export records about this source."""
        manifest = self.snapshot.manifest
        storage = self.snapshot.storage
        location = location_of(storage)
        return Origin(self.name, storage.root, manifest.snapshot, manifest.fingerprint, manifest.recipe.id, location)

    def includes(self, rows: pa.RecordBatch) -> Mask:
        """Say which rows are from files that the source's `include` patterns match. Without patterns, all are."""
        if not self.options.include:
            return np.ones(rows.num_rows, bool)
        files = rows["source"].dictionary_encode()
        is_included = [matches_within(self.options.include, name) for name in files.dictionary.to_pylist()]
        return np.array(is_included, bool)[arrays.view(files.indices)]

    def dedup_groups(self, rows: pa.RecordBatch, dedup_by: str | None) -> Ints:
        """Return a hash for each row. Two rows can be copies only if theirs are equal.

        It covers the row's value of `select.dedup_by` and its context, such as the system message of a short chat.
        """
        contexts = self.reader.contexts(rows)
        if dedup_by is None:
            return contexts
        # If the rows have a kept field named "folder", that field is meant, and not the folder of their file.
        by_folder = dedup_by == FOLDER and FOLDER not in rows.schema.names
        if not by_folder:
            self.require_distinct_values(rows, dedup_by, "select.dedup_by")
        values = rows["source" if by_folder else dedup_by].dictionary_encode(null_encoding="encode")
        distinct = values.dictionary.to_pylist()
        names = [folder_of(file) for file in distinct] if by_folder else [value or "" for value in distinct]
        hashes = arrays.row_hashes(arrays.strings(names), _GROUP_HASH_SEED)
        return hashes[arrays.view(values.indices)] + contexts

    def cells(self, rows: pa.RecordBatch, field: str) -> pa.Array:
        """Return the rows' values of a field, or their `length`, as strings. All are null if the field is missing."""
        if field == "length":
            return arrays.numbers(self.reader.document_lengths(rows)).cast(pa.string())
        return rows[field] if field in self.text_columns else pa.nulls(len(rows), pa.string())

    @property
    def text_columns(self) -> list[str]:
        return [field.name for field in self.snapshot.schema if pa.types.is_string(field.type)]

    def require_distinct_values(self, rows: pa.RecordBatch, column: str, key: str) -> None:
        """Refuse to group rows by a kept field whose different values an earlier release has masked alike."""
        manifest = self.snapshot.manifest
        if column in ("id", "source"):
            return
        for placeholder in placeholders_in_kept_fields(manifest.recipe, manifest.software):
            if any(cell and placeholder in cell for cell in rows[column].to_pylist()):
                raise ConfigError(
                    f"{key}={column}, and an earlier release has masked different values of it in "
                    f"{self.snapshot.storage.root} as {placeholder}.",
                    "Refresh the output with `tokenmill run`.",
                )

    def require_column(self, column: str, cause: str, also: tuple[str, ...] = ()) -> None:
        """Raise an error unless the rows have a text column of this name, or the name is one of `also`.

        `cause` is the start of the message, such as "select.dedup_by=year, and".
        """
        allowed = [*also, *self.text_columns]
        if column not in allowed:
            raise ConfigError(
                f"{cause} {column} names no column of {self.snapshot.storage.root}.",
                f"Choose {', '.join(allowed)}, or tokenize again with the field in corpus.keep_fields.",
            )


@dataclass(frozen=True)
class PartGroup:
    """A task that reads tokens: some consecutive parts of one source."""

    # The task's name in progress messages and errors.
    name: str
    # Its index in `Sources.groups`, and its source's index in `Sources.inputs`.
    number: int
    source: int
    parts: tuple[Part, ...]
    # How many rows the earlier groups of its source have.
    first: int
    # The number of the first group that has these parts. It is its own unless an earlier source has them too.
    original: int

    @property
    def is_original(self) -> bool:
        return self.original == self.number

    @property
    def cost(self) -> int:
        """Its count of tokens, by which executors balance tasks."""
        return sum(part.tokens for part in self.parts)

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


@dataclass(frozen=True)
class DocumentRange:
    """A span: a task that reads no tokens, and covers the documents from `start` up to `end`."""

    name: str
    # Its index in `Sources.spans`.
    number: int
    groups: tuple[PartGroup, ...]
    start: int
    end: int

    @property
    def cost(self) -> int:
        """Its count of documents, by which executors balance tasks."""
        return self.end - self.start


@dataclass(frozen=True)
class Sources:
    """All sources of a selection, in the order of the mix. They have the same tokenizer."""

    inputs: list[MixInput]
    # Whether they come from `mix.sources`, and so have names that the user knows.
    is_mix: bool
    # The length of a packed row, if the selection is for a pack that must keep some documents whole.
    limit: RowLimit | None = None
    # Whether `spans` covers only the original groups. See `pooled`.
    is_pooled: bool = False

    # What the rows hold

    @property
    def vocabulary_size(self) -> int:
        return self.inputs[0].snapshot.manifest.tokenizer.size

    @property
    def readers(self) -> list[RowReader]:
        """One reader for each kind of row among the sources."""
        return list({type(source.reader): source.reader for source in self.inputs}.values())

    @property
    def unsplittable(self) -> list[int]:
        """The indices of the sources whose documents must not be cut into pieces."""
        return [index for index, source in enumerate(self.inputs) if not source.reader.may_cut]

    @property
    def pack_strategy(self) -> str:
        """What `pack.strategy=auto` means for these sources together."""
        return max((reader.pack_strategy for reader in self.readers), key=_PACK_STRATEGIES.index)

    @cached_property
    def token_columns(self) -> list[TokenColumn]:
        """The columns besides the ids that have a value for each token, in any of the sources."""
        return list(dict.fromkeys(column for reader in self.readers for column in reader.token_columns))

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """The type of the ids and of each of `token_columns`, by name."""
        # With one tokenizer, any source's type can hold all ids. The first by name is picked, whatever their order.
        ids_dtype = min(source.snapshot.manifest.recipe.dtype for source in self.inputs)
        return {IDS: ids_dtype} | {column.name: column.dtype for column in self.token_columns}

    def taken_lengths(self, rows: pa.RecordBatch, source: MixInput) -> Ints:
        """Return how many tokens of each row are taken if the row is. Only `pack.too_long=turns` shortens one."""
        if self.limit is None:
            return arrays.view(rows["length"])
        return self.limit.taken_lengths(rows, source.reader)

    def check_mix(self, mix: MixConfig) -> None:
        """Refuse sources that a model should not be trained on together."""
        for one, other in combinations(self.inputs, 2):
            _require_mixable_rows(one, other)
            if mix.same_framing:
                _require_same_framing(one, other)

    # Tasks

    @cached_property
    def groups(self) -> list[PartGroup]:
        parts_by_first = self._grouped_parts()
        originals: dict[tuple[str, Part], int] = {}
        groups: list[PartGroup] = []
        for source_index, source in enumerate(self.inputs):
            first_row = 0
            for part in source.snapshot.manifest.parts:
                if parts := parts_by_first.get((source.output, part)):
                    name = f"{source.name}, documents from {first_row:,}"
                    original = originals.setdefault((source.output, part), len(groups))
                    groups.append(PartGroup(name, len(groups), source_index, parts, first_row, original))
                    first_row += groups[-1].rows
        return groups

    def _grouped_parts(self) -> dict[tuple[str, Part], tuple[Part, ...]]:
        """Return the parts of each group, by its output and its first part.

        A source must have all of a group, or none of it. So a group ends wherever the next part is in other sources.
        """
        # For each output and each of its parts, the indices of the sources that have that part.
        sources_with: dict[str, dict[Part, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, source in enumerate(self.inputs):
            for part in source.snapshot.manifest.parts:
                sources_with[source.output][part].append(index)
        grouped = {}
        for index, source in enumerate(self.inputs):
            sources_of_part = sources_with[source.output]
            for sharing_sources, run in groupby(source.snapshot.manifest.parts, sources_of_part.__getitem__):
                if sharing_sources[0] == index:  # The first source that has these parts groups them for all.
                    for parts in in_groups(run, _weight_of_part, documents.WINDOW):
                        grouped[source.output, parts[0]] = tuple(parts)
        return grouped

    @property
    def original_groups(self) -> list[PartGroup]:
        return [group for group in self.groups if group.is_original]

    def views_of(self, original: PartGroup) -> list[PartGroup]:
        """Return each source's group of these parts, beginning with the original."""
        return [original, *self._later_views.get(original.number, [])]

    @cached_property
    def _later_views(self) -> dict[int, list[PartGroup]]:
        views: dict[int, list[PartGroup]] = {}
        for group in self.groups:
            if not group.is_original:
                views.setdefault(group.original, []).append(group)
        return views

    @property
    def shares_parts(self) -> bool:
        """Whether any two sources have a part in common."""
        return bool(self._later_views)

    def pooled(self) -> "Sources":
        """Return the same sources, with spans that cover each stored row once. Documents keep their numbers."""
        return replace(self, is_pooled=True) if self.shares_parts else self

    @cached_property
    def spans(self) -> list[DocumentRange]:
        def is_covered(group: PartGroup) -> bool:
            return group.is_original or not self.is_pooled

        document_count = sum(group.rows for group in self.groups if is_covered(group))
        span_size = min(_SPAN_DOCUMENTS, document_count // _MIN_SPANS)
        spans: list[DocumentRange] = []
        start = 0
        for are_covered, run in groupby(self.groups, is_covered):
            for groups in in_groups(run, lambda group: group.rows, span_size):
                end = start + sum(group.rows for group in groups)
                if are_covered:
                    spans.append(DocumentRange(f"documents from {start:,}", len(spans), tuple(groups), start, end))
                start = end
        return spans

    def spans_of(self, document_numbers: Ints) -> Ints:
        """Return the index of the span that each document is in."""
        return np.searchsorted(self._span_ends, document_numbers, side="right")

    @cached_property
    def _span_ends(self) -> Ints:
        return np.array([span.end for span in self.spans], np.int64)

    def batches(self, group: PartGroup) -> Iterator[tuple[slice, pa.RecordBatch]]:
        """Yield a group's rows in batches, each with the slice of the group's rows that it covers."""
        start = 0
        for batch in self.inputs[group.source].snapshot.batches(parts=group.parts):
            yield slice(start, start + batch.num_rows), batch
            start += batch.num_rows


def _weight_of_part(part: Part) -> int:
    return part.tokens + documents.COST_OF_A_PIECE * part.rows


def _require_same_tokenizer(one: MixInput, other: MixInput) -> None:
    ours = one.snapshot.manifest
    theirs = other.snapshot.manifest
    if ours.recipe.tokenizer != theirs.recipe.tokenizer:
        raise RefusedError(
            f"The sources {one.name} and {other.name} have different tokenizers: "
            f"{ours.tokenizer.origin} (content {ours.recipe.tokenizer:.12}) and "
            f"{theirs.tokenizer.origin} (content {theirs.recipe.tokenizer:.12}).",
            f"Tokenize both with the same one, such as tokenizer.path={one.snapshot.storage.root}/tokenizer.",
        )


def _require_mixable_rows(one: MixInput, other: MixInput) -> None:
    if one.reader.noun == other.reader.noun:
        return
    for reader in (one.reader, other.reader):
        if not reader.mixes_with_other_kinds:
            raise RefusedError(
                f"The sources {one.name} and {other.name} do not both hold {reader.noun}.", "Pack each kind by itself."
            )


def _require_same_framing(one: MixInput, other: MixInput) -> None:
    """Refuse two sources that would teach a model two ways to start and end a document, or to write a turn."""
    both = f"The sources {one.name} and {other.name}"
    ours = one.snapshot.manifest
    theirs = other.snapshot.manifest
    # A "?" marks a token that is added only where the text lacks it. The rows come out alike.
    is_framed_alike = ours.recipe.framing.replace("?", "") == theirs.recipe.framing.replace("?", "")
    if ours.encoder.name == theirs.encoder.name and not is_framed_alike:
        raise RefusedError(
            f"{both} have different BOS or EOS tokens: `{ours.recipe.framing}` and `{theirs.recipe.framing}`.",
            "Tokenize both with the same encode.* keys, or set mix.same_framing=false.",
        )
    our_template = ours.recipe.entries.get("chat.template")
    their_template = theirs.recipe.entries.get("chat.template")
    if our_template and their_template and our_template != their_template:
        raise RefusedError(
            f"{both} have different chat templates. One is as {ours.encoder.layout}, "
            f"and the other as {theirs.encoder.layout}.",
            "Tokenize both with the same chat.template, or set mix.same_framing=false.",
        )
