"""Draw the one sample on which all candidates are measured, and label each of its documents with a group.

The sample is drawn as for training (`read/training_sample.py`), so every passage of the corpus has the same chance,
wherever it stands. It is then held in memory, where the workers share it. The blocklist, `corpus.drop_lines` and
masking apply as in a run.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints
from pipeline.build.takedowns import Takedowns
from pipeline.commands.comparing.scripts import scripts_of
from pipeline.config import Config, CorpusConfig
from pipeline.encode import choose_encoder
from pipeline.errors import ConfigError, plural
from pipeline.progress import log
from pipeline.read.batch import Batch
from pipeline.read.blocklist import BLOCKED, Blocklist
from pipeline.read.fields import Fields
from pipeline.read.listing.files import list_corpus
from pipeline.read.masking import Masker
from pipeline.read.menus import drop_lines
from pipeline.read.training_sample import HeldSample, hold_sample
from pipeline.read.units import divide
from pipeline.stats.groups import MAX_GROUPS, NO_VALUE
from pipeline.stats.sources import folder_of

BY_SCRIPT = "script"
# The column of a batch's metadata that has the number of each row's group. It is text, as all metadata is.
GROUP_COLUMN = "group"
# The groupings that need no field. A field of the same name comes first, if any record has it.
_BUILT_IN_GROUPINGS = (BY_SCRIPT, "folder", "source")
# The group that takes the smallest ones, if there are too many.
_OTHERS = "(others)"


class Document(NamedTuple):
    """A sampled document, or a passage of a long one. The text of a conversation is that of its messages."""

    text: str
    script: str


@dataclass(frozen=True)
class LabelledSample:
    """The sample, ready to encode."""

    batches: list[Batch]
    group_names: list[str]  # by the numbers in GROUP_COLUMN
    words_by_group: list[int]  # a word is a run of characters without whitespace
    sample_bytes: int
    corpus_bytes: int  # the text of the entire corpus, which is an estimate if the corpus is huge

    @staticmethod
    def groups_of(batch: Batch) -> Ints:
        """Return the number of each row's group, for one of the batches or what an encoder has made of it."""
        return arrays.view(batch.metadata[GROUP_COLUMN].cast("int64"))


def draw_sample(config: Config) -> tuple[LabelledSample, list[Document]]:
    """Return the sample that the config asks for, and its documents as plain texts."""
    by = config.compare.by
    corpus = replace(config.corpus, keep_fields=[by] if by else [])
    fields = choose_encoder(corpus).fields(corpus)
    held = _read_sample(config, fields)
    # Every candidate is to get the same text, so no replacement is chosen for a candidate's own special tokens.
    mask = Masker.of(fields, special_tokens=(), as_text=False)
    batches = [mask(batch) for batch in held.batches]
    _warn_of_bad_records(batches)

    documents: list[Document] = []
    for batch in batches:
        texts = _plain_texts(batch, fields, corpus)
        documents += map(Document, texts, scripts_of(arrays.strings(texts)))
    labels = _labels(batches, documents, fields, by)
    group_names = _group_names(labels, documents)
    number_of_name = {name: number for number, name in enumerate(group_names)}
    # A label without a group of its own goes to the last one, which is then `_OTHERS`.
    groups = [number_of_name.get(label, len(group_names) - 1) for label in labels]

    word_counts = [len(document.text.split()) for document in documents]
    words_by_group = np.bincount(groups, word_counts).astype(np.int64).tolist()
    batches = _with_groups(batches, groups)
    return LabelledSample(batches, group_names, words_by_group, held.text_bytes, held.corpus_bytes), documents


def _read_sample(config: Config, fields: Fields) -> HeldSample:
    options = config.compare
    takedowns = Takedowns(Blocklist.read(config.corpus.blocklist))
    units = divide(list_corpus(config.corpus).require_shards().shards, config.corpus)
    prepare = partial(_drop_as_in_a_run, takedowns, fields)
    read = partial(hold_sample, units, fields, megabytes=options.sample_mb, seed=options.seed, prepare=prepare)
    sample = read()
    # If all of the corpus fits, its long documents are left whole, so that the counts are exactly those of a run.
    return read(whole_documents=True) if sample.text_bytes == sample.corpus_bytes else sample


def _drop_as_in_a_run(takedowns: Takedowns, fields: Fields, batch: Batch) -> Batch:
    if fields.corpus.blocklist:
        batch = takedowns.drop_from(batch)
    return drop_lines(batch, fields.corpus)


def _warn_of_bad_records(batches: list[Batch]) -> None:
    bad_records = [reject for batch in batches for reject in batch.rejects if reject.reason != BLOCKED]
    if bad_records:
        first = bad_records[0]
        count = plural(len(bad_records), "bad record")
        log.warning("the sample passed over %s. The first is %s:%d: %s", count, first.source, first.line, first.reason)


def _plain_texts(batch: Batch, fields: Fields, corpus: CorpusConfig) -> list[str]:
    """Return one text for each row. The texts of a pair, or the messages of a conversation, are joined."""
    if fields.are_strings:
        return list(map("\n".join, zip(*(column.to_pylist() for column in batch.texts), strict=True)))
    texts_of = choose_encoder(corpus).training_texts
    return ["\n".join(texts_of(batch.take(np.array([row])), corpus)) for row in range(len(batch))]


def _labels(batches: list[Batch], documents: list[Document], fields: Fields, by: str | None) -> list[str]:
    """Return the name of each document's group."""
    if by:
        values = [value for batch in batches for value in batch.metadata[fields.kept_column(by)].to_pylist()]
        if any(value is not None for value in values):
            return [NO_VALUE if value is None else value for value in values]
        if by not in _BUILT_IN_GROUPINGS:
            raise ConfigError(
                f"No record of the sample has the field {by}, which compare.by names.",
                f"Check its spelling, or choose one of: {', '.join(_BUILT_IN_GROUPINGS)}.",
            )
    if not by or by == BY_SCRIPT:
        return [document.script for document in documents]
    sources = [source for batch in batches for source in batch.names()["source"].to_pylist()]
    return list(map(folder_of, sources)) if by == "folder" else sources


def _group_names(labels: list[str], documents: list[Document]) -> list[str]:
    """Return the different labels in order or, if they are too many, those with the most text and then `_OTHERS`."""
    lengths: Counter[str] = Counter()
    for label, document in zip(labels, documents, strict=True):
        lengths[label] += len(document.text)
    if len(lengths) <= MAX_GROUPS:
        return sorted(lengths)
    del lengths[_OTHERS]
    return [*sorted(label for label, _ in lengths.most_common(MAX_GROUPS - 1)), _OTHERS]


def _with_groups(batches: list[Batch], groups: list[int]) -> list[Batch]:
    """Put GROUP_COLUMN in place of the field that was read. `groups` has a number for each row of all batches."""
    column = arrays.strings(list(map(str, groups)))
    starts = arrays.offsets_of(list(map(len, batches))).tolist()
    labelled = []
    for batch, start in zip(batches, starts, strict=False):
        metadata = {"id": batch.metadata["id"], GROUP_COLUMN: column.slice(start, len(batch))}
        labelled.append(replace(batch, metadata=metadata))
    return labelled
