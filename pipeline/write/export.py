"""The job of `export`: write the selected documents end to end, in the files of a trainer that makes its own rows.

Each split is cut into *parts* of about `export.part_tokens`, and formats.py says which files make one part. A part can
be far larger than one task's share, and its header or index describes all of it. So there are two phases:

1. "exporting": each task reads some blocks of documents, in the order that order.py gives them. For each part that
   they reach into, it writes a *fragment*: one work file with the ids, and one with the documents' lengths.
2. "joining": each task writes one file of one part, from all the fragments of that part.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import xxhash

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.config import ExportConfig
from pipeline.config.checks import token_count
from pipeline.errors import ConfigError, RefusedError
from pipeline.execution.work import TaskReceipt, Work
from pipeline.output.columns import IDS
from pipeline.output.derived import DerivedFolder, Files
from pipeline.output.snapshot import TOKENS
from pipeline.progress import advance, log
from pipeline.selection.documents import Documents
from pipeline.selection.figures import SelectFigures
from pipeline.selection.job import DerivedJob, Request
from pipeline.selection.seen import Seen
from pipeline.selection.select import TRAIN, Selection
from pipeline.storage.parts import FileWriter
from pipeline.storage.parts import Part as StoredFile
from pipeline.write.formats import Content, Writer, format_named, raw_ids
from pipeline.write.order import Blocks, Order, WriteTask, arrange, by_split, write_tasks
from pipeline.write.tokenizer import NamedTokenizer, name_tokenizer, tokenizer_digest

# An export has no rows. To order.py, that is the same as rows so long that none is ever cut.
_NO_ROW_LENGTH = 2**62
# Upper bounds for all formats, on the bytes that a file has besides the ids. An upload needs its size in advance.
_MOST_DOCUMENT_BYTES = 48
_MOST_HEADER_BYTES = 1 << 16


class ExportedSplit(msgspec.Struct, frozen=True):
    """Where one split lies in the export, and how large it is."""

    # The split's folder or, in a format without folders, the start of its files' names.
    prefix: str
    documents: int
    tokens: int
    # The path of each part, without a suffix.
    parts: list[str] = []


class ExportFigures(SelectFigures, frozen=True, kw_only=True):
    """What an export holds. It is stored in the manifest."""

    format: str = "megatron"
    # The prefix of the first training split.
    prefix: str
    dtype: str
    # The totals of all training splits. A mix has one such split for each stage.
    documents: int
    tokens: int
    trained: dict[str, ExportedSplit] = msgspec.field(default_factory=dict)
    held_out: dict[str, ExportedSplit] = msgspec.field(default_factory=dict)
    # The name by which the files refer to their tokenizer, if they do, and whether it is a folder of the export.
    tokenizer: str = ""
    carries_tokenizer: bool = False


class _Fragment(msgspec.Struct, frozen=True):
    """What one task has written of one part: the ids of some documents, and their lengths."""

    part_number: int
    ids: StoredFile
    lengths: StoredFile


class _Written(TaskReceipt, frozen=True, kw_only=True):
    """The receipt of a task of the first phase."""

    token_counts: StoredFile
    fragments: list[_Fragment]


class _Joined(TaskReceipt, frozen=True, kw_only=True):
    """The receipt of a task of the second phase."""

    # It is None if the ids of the part's only fragment can be published as they are.
    file: StoredFile | None


@dataclass(frozen=True)
class _Join:
    """A task of the second phase. It writes the file `name`, which is one of a part's files."""

    name: str
    writer: Writer
    fragments: tuple[_Fragment, ...]

    @property
    def cost(self) -> int:
        """The size of the part's ids, in bytes."""
        return sum(fragment.ids.bytes for fragment in self.fragments)


class ExportJob(DerivedJob[ExportFigures]):
    def __init__(self, folder: DerivedFolder[ExportFigures], request: Request, options: ExportConfig) -> None:
        self._options = options
        self._format = format_named(options.format)
        self._part_tokens = token_count(options.part_tokens) or self._format.part_tokens
        super().__init__(folder, request)

    def prepare(self) -> dict[str, Any]:
        options = self._options
        sources = self.spec.sources
        # OLMo-core finds a part's second file by replacing `.npy` in the path of the first.
        if not options.name or "/" in options.name or options.name.startswith(".") or ".npy" in options.name:
            raise ConfigError(f"export.name={options.name} is not a file name.", "Give a plain name, such as corpus.")
        if self._part_tokens > self._format.most_part_tokens:
            raise ConfigError(
                f"export.part_tokens={options.part_tokens} is more than {self._format.trainer} can count.",
                f"Give at most {self._format.most_part_tokens:,}.",
            )
        for reader in sources.readers:
            reader.check_export(options, self.spec.mix)
        if self.before and self.before.settings.get("name") != options.name:
            raise RefusedError(
                f"{self.storage.root} holds the export {self.before.settings.get('name')} already.",
                "Give each export a folder of its own as export.dir. Nothing was touched.",
            )
        settings: dict[str, Any] = {"name": options.name}
        # Keys at their defaults are left out, so that the exports of releases without them stay up to date.
        for key in ("format", "part_tokens", "shuffle"):
            if getattr(options, key) != getattr(ExportConfig, key):
                settings[key] = getattr(options, key)
        self._tokenizer = NamedTokenizer("", {})
        if options.format == "nanotron":
            self._tokenizer = name_tokenizer(self.tokenizer_source())
            settings["tokenizer"] = self._tokenizer.name
        if self._tokenizer.files:
            settings["tokenizer_digest"] = tokenizer_digest(self.tokenizer_source())
        return settings

    def is_entry(self, name: str) -> bool:
        """Return whether a trainer opens this file before the others of its part. A format lists that suffix last."""
        return name.endswith(list(self._format.files)[-1])

    def write(self, selection: Selection) -> tuple[ExportFigures, Files]:
        """Write the documents as fragments in parallel, and then join those into the files of each part."""
        vocabulary_size = self.spec.sources.vocabulary_size
        dtype = self._format.dtype(vocabulary_size)
        blocks = arrange(selection, Order(self._shuffle_seed(), _NO_ROW_LENGTH, traced=False))

        tasks = write_tasks(blocks, selection.splits)
        write = partial(_write_fragments, self.work, blocks, dtype, self._part_tokens, vocabulary_size)
        receipts = by_split(selection.splits, tasks, self.work.map("exporting", tasks, write, _Written))

        splits = {}
        joins = []
        for name, split_receipts in receipts.items():
            parts = _fragments_by_part(split_receipts)
            if not parts:
                continue
            splits[name] = self._describe_split(name, parts)
            for path, fragments in zip(splits[name].parts, parts, strict=True):
                joins += [_Join(path + suffix, writer, fragments) for suffix, writer in self._format.files.items()]
        join = partial(_join, self.work, dtype, self._tokenizer.name)
        joined = self.work.map("joining", joins, join, _Joined, is_last=True)

        files: Files = dict(self._tokenizer.files)
        for task, receipt in zip(joins, joined, strict=True):
            files[task.name] = receipt.file or task.fragments[0].ids
        # The training splits come first, one for each stage.
        training_splits = selection.splits[: selection.stages]
        token_counts = (receipt.token_counts for name in training_splits for receipt in receipts[name])
        files[TOKENS] = Seen.sum_of(token_counts, self.work, vocabulary_size).as_parquet()

        trained = {name: splits[name] for name in training_splits}
        figures = ExportFigures(
            format=self._options.format,
            prefix=trained[training_splits[0]].prefix,
            dtype=dtype,
            documents=sum(split.documents for split in trained.values()),
            tokens=sum(split.tokens for split in trained.values()),
            trained=trained,
            held_out={name: split for name, split in splits.items() if name not in trained},
            tokenizer=self._tokenizer.name,
            carries_tokenizer=bool(self._tokenizer.files),
            **msgspec.structs.asdict(selection.figures()),
        )
        return figures, files

    def _shuffle_seed(self) -> int | None:
        """Return the seed of the shuffle, or None if the documents keep their order."""
        shuffles = self._options.shuffle
        if shuffles is None:
            shuffles = self._format.shuffles or self.spec.is_mixed
        return self.spec.mix.seed if shuffles else None

    def _describe_split(self, split: str, parts: list[tuple[_Fragment, ...]]) -> ExportedSplit:
        """Name a split's parts, and add up their sizes."""
        name = self._options.name
        if self._format.has_folders:
            prefix = split
            path = f"{split}/{name}"
        else:
            prefix = path = name if split == TRAIN else f"{name}_{split}"
        if len(parts) == 1 and not self._format.has_folders:
            paths = [path]
        else:
            digits = max(5, len(str(len(parts))))
            paths = [f"{path}-{number:0{digits}}" for number in range(len(parts))]
        id_files = [fragment.ids for fragment in chain.from_iterable(parts)]
        return ExportedSplit(prefix, sum(file.rows for file in id_files), sum(file.tokens for file in id_files), paths)

    def warn(self, figures: ExportFigures) -> None:
        super().warn(figures)
        if others := [name for name in self.spec.sources.dtypes if name != IDS]:
            log.warning("%s's files hold the ids alone, without %s", self._format.trainer, " and ".join(others))
        if (figures.format, figures.dtype) == ("llmc", "uint32"):
            log.warning("this is llm.c's form for Llama 3, in uint32: its C loader and modded-nanogpt refuse it")


def _write_fragments(
    work: Work, blocks: Blocks, dtype: str, part_tokens: int, vocabulary_size: int, task: WriteTask, prefix: str
) -> _Written:
    """Write a task's documents, as one fragment for each part that they belong to."""
    stored_dtype = np.dtype(dtype).newbyteorder("<")
    seen = Seen(vocabulary_size)
    fragments = []
    for part_number, batches in groupby(_batches_by_part(blocks, task, part_tokens), key=itemgetter(0)):
        ids = FileWriter(work.storage, read_soon=True)
        lengths = FileWriter(work.storage, read_soon=True)
        for _, documents in batches:
            ids.write(documents.tokens[IDS].astype(stored_dtype, copy=False).data)
            lengths.write(documents.lengths.astype("<i4").data)
            ids.rows += len(documents)
            ids.tokens += documents.size
            seen.add(documents.tokens[IDS])
            advance(documents.size, tokens=documents.size)
        fragments.append(_Fragment(part_number, ids.store(prefix, "bin"), lengths.store(prefix, "lengths")))
    return _Written(token_counts=seen.write(work, prefix), fragments=fragments)


def _batches_by_part(blocks: Blocks, task: WriteTask, part_tokens: int) -> Iterator[tuple[int, Documents]]:
    """Yield a task's documents in batches that lie in one part, each with the number of that part.

    A document goes to the part in which it starts.
    """
    split_tokens = int(blocks.tokens(task.split).sum())
    # The count is rounded to the nearest, so a last part of under half the size joins the one before.
    part_count = max(1, (split_tokens + part_tokens // 2) // part_tokens)
    tokens_before = task.before
    for documents in blocks.read(task.split, task.blocks):
        part_numbers = np.minimum((tokens_before + documents.offsets[:-1]) // part_tokens, part_count - 1)
        batch_starts = np.flatnonzero(arrays.changes(part_numbers)).tolist()
        for start, end in pairwise([*batch_starts, len(documents)]):
            yield int(part_numbers[start]), documents.rows(start, end)
        tokens_before += documents.size


def _fragments_by_part(receipts: Iterable[_Written]) -> list[tuple[_Fragment, ...]]:
    """Return the fragments of each part. A part in which no document starts has none, and is left out."""
    by_part: dict[int, list[_Fragment]] = defaultdict(list)
    for receipt in receipts:
        for fragment in receipt.fragments:
            by_part[fragment.part_number].append(fragment)
    return list(map(tuple, by_part.values()))


def _join(work: Work, dtype: str, tokenizer: str, task: _Join, prefix: str) -> _Joined:
    """Write one file of a part, unless it would be a mere copy of the only fragment's ids."""
    if task.writer is raw_ids and len(task.fragments) == 1:
        return _Joined(file=None)
    checksum = xxhash.xxh3_128()
    size = 0

    def ids() -> Iterator[bytes]:
        for fragment in task.fragments:
            yield from work.blocks(fragment.ids)

    def lengths() -> Iterator[Ints]:
        for fragment in task.fragments:
            for block in work.blocks(fragment.lengths):
                yield np.frombuffer(block, "<i4")

    def measured(blocks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal size
        for block in blocks:
            checksum.update(block)
            size += len(block)
            advance(len(block))
            yield block

    documents = sum(fragment.ids.rows for fragment in task.fragments)
    tokens = sum(fragment.ids.tokens for fragment in task.fragments)
    content = Content(ids, lengths, documents, tokens, np.dtype(dtype), tokenizer)
    path = f"{prefix}.joined"
    most_bytes = task.cost + _MOST_DOCUMENT_BYTES * documents + _MOST_HEADER_BYTES
    work.storage.put_stream(measured(task.writer(content)), path, most_bytes)
    return _Joined(file=StoredFile(path, rows=0, tokens=0, bytes=size, checksum=f"xxh3-128:{checksum.hexdigest()}"))
