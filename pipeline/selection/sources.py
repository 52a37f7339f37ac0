"""The snapshots that a selection draws on, cut into groups of parts for tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged, in_groups
from pipeline.config import MixConfig, MixSource
from pipeline.corpus.listing.names import matches_within
from pipeline.encoders import reader_of
from pipeline.encoders.reader import RowReader
from pipeline.errors import ConfigError, RefusedError
from pipeline.output.columns import COMPARED, CONTEXT, DIGEST, IDS, LOSS_MASK, PAIR_PARTS, QUESTION, WORDS, TokenColumn
from pipeline.output.derived import Origin
from pipeline.output.output import Output
from pipeline.output.snapshot import Snapshot
from pipeline.selection import documents
from pipeline.selection.documents import inside_framing
from pipeline.selection.too_long import RowLimit
from pipeline.stats.sources import folder_of
from pipeline.storage.parts import Part
from pipeline.storage.storage import location_of
from pipeline.tokenizer.library import plain_ids
from pipeline.tokenizer.token_text import TokenText
from pipeline.words.runs import WordReader, Words

FOLDER = "folder"
_SPAN_DOCUMENTS = 1 << 17
_SPELLED_TOKENS = 1 << 18


@dataclass(frozen=True)
class MixInput:
    name: str
    snapshot: Snapshot
    options: MixSource

    @property
    def origin(self) -> Origin:
        manifest = self.snapshot.manifest
        storage = self.snapshot.storage
        location = location_of(storage)
        return Origin(self.name, storage.root, manifest.snapshot, manifest.fingerprint, manifest.recipe.id, location)

    @property
    def encoder(self) -> RowReader:
        return reader_of(self.snapshot)

    @property
    def is_chat(self) -> bool:
        return self.snapshot.manifest.is_chat

    @property
    def framing(self) -> list[int]:
        return self.snapshot.manifest.framing_ids

    @cached_property
    def word_reader(self) -> WordReader:
        return WordReader(TokenText(self.snapshot.spec()).word_bytes(self.snapshot.vocabulary()))

    @cached_property
    def word_and_sign_reader(self) -> WordReader:
        return WordReader(TokenText(self.snapshot.spec()).word_bytes(self.snapshot.vocabulary()), signs=True)

    def contents(self, rows: pa.RecordBatch) -> pa.Array:
        """Equal for exact copies, also in outputs that differ in their framing or in the type of their ids."""
        if self._compares_records:
            return rows[COMPARED].field(DIGEST)
        ids = Ragged.of(rows[IDS])
        own = ids.slices(*inside_framing(ids, self.framing))
        return Ragged(own.values.astype("<u4", copy=False), own.offsets).as_binary()

    @property
    def _compares_records(self) -> bool:
        return self.is_chat and self.snapshot.manifest.encoder.revision > 1

    def words(self, rows: pa.RecordBatch, chosen: Ints | None = None, *, signs: bool = False) -> Iterator[Words]:
        """What each of the rows says."""
        reader = self.word_and_sign_reader if signs else self.word_reader
        own = Ragged.of(rows[COMPARED].field(WORDS) if self._compares_records else rows[IDS])
        own = own if chosen is None else own.take(chosen)
        return reader.of_utf8(own) if self._compares_records else reader.of_ids(own)

    def follows(self, rows: pa.RecordBatch) -> Mask:
        """Which rows are further ones of a conversation. They lie in the batch of its first, and share its fate."""
        return arrays.nulls(rows[COMPARED].field(WORDS)) if self._compares_records else np.zeros(len(rows), bool)

    def longest(self, rows: pa.RecordBatch) -> Ints:
        """For each row, the length of the longest one of its document."""
        lengths = arrays.view(rows["length"])
        if not (follows := self.follows(rows)).any():
            return lengths
        longest: Ints = np.maximum.reduceat(lengths, np.flatnonzero(~follows))[np.cumsum(~follows) - 1]
        return longest

    def require_column(self, column: str, cause: str, also: tuple[str, ...] = ()) -> None:
        """`also` has names that are no columns of text, and will do too."""
        names = [*also, *(field.name for field in self.snapshot.schema if pa.types.is_string(field.type))]
        if column not in names:
            raise ConfigError(
                f"{cause} {column} names no column of {self.snapshot.storage.root}.",
                f"Choose {', '.join(names)}, or tokenize again with the field in corpus.keep_fields.",
            )

    @cached_property
    def _spellings(self) -> Ragged:
        return Ragged.from_bytes(list(map(TokenText(self.snapshot.spec()).bytes_of, self.snapshot.vocabulary())))

    @cached_property
    def added_start(self) -> str | None:
        """What the tokenizer puts before a text, such as a space. None if its ids lose letters or lines."""
        probe = "Aa b.\n\nCc d\nE"
        ids = np.array(plain_ids(self.snapshot.spec().compiled, probe), np.int64)
        spelled = self._spellings.take(ids).values.tobytes().decode(errors="replace")
        return spelled.removesuffix(probe) if spelled.lstrip(" ") == probe else None

    def texts(self, rows: pa.RecordBatch) -> Iterator[str]:
        """Without BOS and EOS."""
        ids = Ragged.of(rows[IDS])
        for chunk in ids.slices(*inside_framing(ids, self.framing)).chunks(_SPELLED_TOKENS):
            for text in chunk.spell(self._spellings).views():
                yield str(text, "utf-8", "replace").removeprefix(self.added_start or "")

    def contexts(self, rows: pa.RecordBatch) -> Ints:
        """What else than their words two rows must share to be copies."""
        return arrays.view(rows[COMPARED].field(CONTEXT)) if self._compares_records else np.zeros(len(rows), np.uint64)

    def groups_by(self, rows: pa.RecordBatch, field: str | None) -> Ints:
        """A hash of each row's value of a kept field, or of its folder."""
        if field is None:
            return np.zeros(len(rows), np.uint64)
        is_folder = field == FOLDER and field not in rows.schema.names
        values = rows["source" if is_folder else field].dictionary_encode(null_encoding="encode")
        names = [folder_of(value) if is_folder else value or "" for value in values.dictionary.to_pylist()]
        return arrays.row_hashes(arrays.strings(names), 5)[arrays.view(values.indices)]

    def trained(self, rows: pa.RecordBatch, lengths: Ints) -> Ints:
        """How many of the first so many tokens of each row have a loss."""
        column = next((c.name for c in self.encoder.token_columns if c in (LOSS_MASK, PAIR_PARTS)), None)
        if column is None:
            return lengths
        masks = Ragged.of(rows[column])
        before = arrays.offsets_of(masks.values > 0)
        counts: Ints = before[masks.offsets[:-1] + lengths] - before[masks.offsets[:-1]]
        return counts

    def require_comparable(self) -> None:
        if self.is_chat and not self._compares_records:
            raise RefusedError(
                f"The conversations of {self.snapshot.storage.root} are from an earlier release, whose rows do not "
                "tell their own words from the template's, as select.dedup=near and select.benchmarks need.",
                "Refresh it with `tokenmill run`.",
            )

    def split_values(self, rows: pa.RecordBatch) -> pa.Array:
        """What the default split hashes. It must never change, or a new folder would hold out other documents."""
        return rows[COMPARED].field(QUESTION) if self._compares_records else Ragged.of(rows[IDS]).as_binary()

    def includes(self, rows: pa.RecordBatch) -> Mask:
        if not self.options.include:
            return np.ones(rows.num_rows, bool)
        files = rows["source"].dictionary_encode()
        included = [matches_within(self.options.include, name) for name in files.dictionary.to_pylist()]
        return np.array(included, bool)[arrays.view(files.indices)]


@dataclass(frozen=True)
class PartGroup:
    """A task's share of a source. `first` is the position of its first document in the snapshot."""

    name: str
    number: int
    source: int
    parts: tuple[Part, ...]
    first: int

    @property
    def cost(self) -> int:
        return sum(part.tokens for part in self.parts)

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


@dataclass(frozen=True)
class DocumentRange:
    """A task that needs no tokens: some groups. Documents are numbered through all sources, from `start` here."""

    name: str
    number: int
    groups: tuple[PartGroup, ...]
    start: int
    end: int

    @property
    def cost(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Sources:
    inputs: list[MixInput]
    is_mix: bool
    limit: RowLimit | None = None

    def lengths(self, rows: pa.RecordBatch, source: MixInput) -> Ints:
        """How many tokens are taken of each row, if it is taken."""
        if self.limit and self.limit.cuts and not source.encoder.may_cut:
            kept = self.limit.kept(rows)
            return np.where(kept, kept, arrays.view(rows["length"]))
        return arrays.view(rows["length"])

    def check_mix(self, mix: MixConfig) -> None:
        """Refuse sources that a model should not be trained on together."""
        for one, other in combinations(self.inputs, 2):
            both = f"The sources {one.name} and {other.name}"
            ours, theirs = (source.snapshot.manifest for source in (one, other))
            if (PAIR_PARTS in one.encoder.token_columns) != (PAIR_PARTS in other.encoder.token_columns):
                raise RefusedError(f"{both} do not both hold preference pairs.", "Pack each kind by itself.")
            is_alike = ours.recipe.framing.replace("?", "") == theirs.recipe.framing.replace("?", "")
            if mix.same_framing and ours.encoder.name == theirs.encoder.name and not is_alike:
                raise RefusedError(
                    f"{both} have different BOS or EOS tokens: `{ours.recipe.framing}` and `{theirs.recipe.framing}`.",
                    "Tokenize both with the same encode.* keys, or set mix.same_framing=false.",
                )
            templates = [manifest.recipe.entries.get("chat.template") for manifest in (ours, theirs)]
            if mix.same_framing and all(templates) and templates[0] != templates[1]:
                raise RefusedError(
                    f"{both} have different chat templates. One is as {ours.encoder.layout}, "
                    f"and the other as {theirs.encoder.layout}.",
                    "Tokenize both with the same chat.template, or set mix.same_framing=false.",
                )

    @property
    def vocabulary_size(self) -> int:
        return self.inputs[0].snapshot.manifest.tokenizer.size

    @property
    def are_pairs(self) -> bool:
        return PAIR_PARTS in self.columns

    @property
    def uncut(self) -> list[int]:
        """The numbers of the sources whose documents are of no use in pieces."""
        return [number for number, source in enumerate(self.inputs) if not source.encoder.may_cut]

    @cached_property
    def columns(self) -> list[TokenColumn]:
        return list(dict.fromkeys(column for source in self.inputs for column in source.encoder.token_columns))

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """Of the columns that have a value for each token. Any source's type for the ids holds them all."""
        ids = min(source.snapshot.manifest.recipe.dtype for source in self.inputs)
        return {IDS: ids} | {column.name: column.dtype for column in self.columns}

    @cached_property
    def groups(self) -> list[PartGroup]:
        groups: list[PartGroup] = []
        for index, source in enumerate(self.inputs):
            first = 0
            for parts in in_groups(source.snapshot.manifest.parts, _weight, documents.WINDOW):
                name = f"{source.name}, documents from {first:,}"
                groups.append(PartGroup(name, len(groups), index, tuple(parts), first))
                first += groups[-1].rows
        return groups

    @cached_property
    def spans(self) -> list[DocumentRange]:
        """Enough to keep a few workers busy, and few enough that an exchange between them has a small table."""
        spans: list[DocumentRange] = []
        least = min(_SPAN_DOCUMENTS, sum(group.rows for group in self.groups) // 8)
        first = 0
        start = 0
        end = 0
        for count, group in enumerate(self.groups, 1):
            end += group.rows
            if end - start >= least or count == len(self.groups):
                spans.append(
                    DocumentRange(f"documents from {start:,}", len(spans), tuple(self.groups[first:count]), start, end)
                )
                first = count
                start = end
        return spans

    def spans_of(self, numbers: Ints) -> Ints:
        return np.searchsorted(self._span_ends, numbers, side="right")

    @cached_property
    def _span_ends(self) -> Ints:
        return np.array([span.end for span in self.spans], np.int64)

    def batches(self, group: PartGroup) -> Iterator[tuple[slice, pa.RecordBatch]]:
        """The group's rows, each batch with its place among them."""
        start = 0
        for batch in self.inputs[group.source].snapshot.batches(parts=group.parts):
            yield slice(start, start + batch.num_rows), batch
            start += batch.num_rows


def _weight(part: Part) -> int:
    return part.tokens + documents.COST_OF_A_PIECE * part.rows


def open_sources(mix: MixConfig, output_dir: str | None, snapshot: int | None) -> Sources:
    if not mix.sources:
        # A budget makes a mix of one source.
        options = MixSource(dir=output_dir, weight=None if mix.tokens is None else 1)
        return Sources([MixInput("output", Output(output_dir).snapshot(snapshot), options)], is_mix=False)
    inputs = [
        MixInput(name, Output(options.dir, f"mix.sources.{name}.dir").snapshot(options.snapshot), options)
        for name, options in mix.sources.items()
    ]
    first = inputs[0].snapshot.manifest
    for source in inputs:
        manifest = source.snapshot.manifest
        if manifest.recipe.tokenizer != first.recipe.tokenizer:
            raise RefusedError(
                f"The sources {inputs[0].name} and {source.name} have different tokenizers: "
                f"{first.tokenizer.origin} (content {first.recipe.tokenizer:.12}) and "
                f"{manifest.tokenizer.origin} (content {manifest.recipe.tokenizer:.12}).",
                f"Tokenize both with one, such as tokenizer.path={inputs[0].snapshot.storage.root}/tokenizer.",
            )
    return Sources(inputs, is_mix=True)
