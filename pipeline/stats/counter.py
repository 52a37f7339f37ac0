"""Count each batch while the worker still has its texts and ids in memory, so that statistics need no second pass.

For each batch, `UnitCounter.add` counts:

1. the records: documents, empty texts and rejects, by source;
2. the tokens (`TokenCounter`): each id, the rows' lengths, unk, whitespace, groups and special tokens;
3. the turns and the loss mask, if the rows are conversations;
4. the profile of each file, by which a delivery is judged;
5. the results of the spot checks, for the few documents that are sampled.

This runs for every token of the corpus, so it works on whole arrays, and no Python code runs once for each token. A
batch's ids are one flat array with the offsets of its rows (`Ragged`). The rows of a source are consecutive.
"""

import numpy as np

from pipeline.arrays import Ints, Ragged, row_hashes
from pipeline.progress import advance
from pipeline.read.batch import Batch
from pipeline.read.blocklist import BLOCKED
from pipeline.read.fields import Fields
from pipeline.stats.chat import count_chat
from pipeline.stats.counts import LONG_ROW, Counts
from pipeline.stats.groups import GroupCounter
from pipeline.stats.profiles import count_profiles
from pipeline.stats.special_tokens import LiteralCounter, MarkerCounter, count_doubled_framing
from pipeline.stats.spot_checks import SEED, Sampler, SpotChecker
from pipeline.stats.tally import Tally
from pipeline.stats.whitespace import WhitespaceCounter
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText


class UnitCounter:
    """Counts the batches of one unit. The token counter and the checker are costly to build, so units share them."""

    def __init__(self, spec: Spec, fields: Fields, token_counter: "TokenCounter", checker: SpotChecker) -> None:
        self._spec = spec
        self._fields = fields
        self._token_counter = token_counter
        self._checker = checker
        self._tally = Tally(spec.size)
        self._sampler = Sampler()

    def add(self, batch: Batch, framed: Framed) -> None:
        """Count a batch, whose ids are in `framed`, and advance the progress bar."""
        _count_unused_records(self._tally, batch)
        _count_documents(self._tally, batch, framed.ids)
        _count_fields(self._tally, batch, self._fields)
        if not len(batch):
            return
        self._token_counter.count(self._tally, batch, framed)
        count_chat(self._tally, batch, framed, self._spec)
        text_hashes = row_hashes(batch.texts[0], SEED)
        count_profiles(self._tally, batch, framed, text_hashes)
        self._checker.check(self._tally, self._sampler.pick(batch, text_hashes))
        # The reader moves the bar itself, by the bytes that it has read. This only adds to the figures beside it.
        advance(amount=0, text_bytes=int(batch.sizes.sum()), tokens=len(framed.ids.values))

    def finish(self) -> Counts:
        """Return the counts for the unit's receipt."""
        self._checker.check(self._tally, self._sampler.top_up())
        return self._tally.freeze()


class TokenCounter:
    """Counts the tokens of batches. It holds only tables that are built once for a tokenizer."""

    def __init__(self, spec: Spec, framing: Framing, special_tokens: str) -> None:
        """Build the tables. `special_tokens` is the value of `encode.special_tokens`: `text` or `match`."""
        self._framing = framing
        self._unk_id = TokenText.of_spec(spec).unk_id()
        self._whitespace = WhitespaceCounter(spec)
        self._groups = GroupCounter(spec)
        self._literals = LiteralCounter(spec)
        self._markers = MarkerCounter(spec)
        self._text_can_give_special_tokens = special_tokens == "match"

    def count(self, tally: Tally, batch: Batch, framed: Framed) -> None:
        marker_counts_before = tally.tokens[self._markers.ids]
        np.add.at(tally.tokens, framed.ids.values, 1)
        tally.inserted.update(framed.inserted)

        _count_lengths(tally, framed.ids.lengths)
        if self._unk_id is not None:
            _count_unk(tally, batch, framed.ids, self._unk_id)
        self._whitespace.count(tally, batch, framed.ids)
        self._groups.count(tally.groups, batch, framed)
        self._literals.count(tally, batch, framed)
        if self._text_can_give_special_tokens:
            count_doubled_framing(tally, framed, self._framing)
            # Checking a pair of markers takes a pass over the ids, so skip the pairs that this batch does not have.
            is_in_batch = tally.tokens[self._markers.ids] > marker_counts_before
            self._markers.count(tally, batch, framed, present_ids=set(self._markers.ids[is_in_batch].tolist()))


def _count_unused_records(tally: Tally, batch: Batch) -> None:
    """Count the records that gave no document. Every source gets an entry, even one that has no records at all."""
    for name in batch.sources:
        tally.source(name).empty += batch.empty[name]
    for reject in batch.rejects:
        source = tally.source(reject.source)
        source.rejected += 1
        if reject.reason == BLOCKED:
            source.blocked += 1
    tally.add_rejects(reject for reject in batch.rejects if reject.reason != BLOCKED)


def _count_documents(tally: Tally, batch: Batch, ids: Ragged) -> None:
    for name, first_row, end_row in batch.source_runs():
        # A conversation may give several rows, and is still one document.
        continuation_rows = int(np.count_nonzero(batch.is_continuation[first_row:end_row]))
        source = tally.source(name)
        source.documents += end_row - first_row - continuation_rows
        source.tokens += int(ids.offsets[end_row] - ids.offsets[first_row])
        source.text_bytes += int(batch.sizes[first_row:end_row].sum())
    for name, count in batch.dropped_lines.items():
        tally.events[f"dropped_lines.{name}"] += count
    for kind, count in batch.masked.items():
        tally.events[f"masked.{kind}"] += count


def _count_fields(tally: Tally, batch: Batch, fields: Fields) -> None:
    """Count the documents that lack an id, and those that have each kept field. That reveals a misspelled name."""
    documents = batch.take(np.flatnonzero(~batch.is_continuation)) if batch.is_continuation.any() else batch
    tally.events["without_id"] += documents.metadata["id"].null_count
    for path in fields.corpus.keep_fields:
        column = documents.metadata[fields.kept_column(path)]
        tally.kept_fields[path] += len(documents) - column.null_count


def _count_lengths(tally: Tally, lengths: Ints) -> None:
    is_long = lengths >= LONG_ROW
    tally.lengths += np.bincount(lengths[~is_long], minlength=LONG_ROW)
    tally.long_lengths.update(lengths[is_long].tolist())


def _count_unk(tally: Tally, batch: Batch, ids: Ragged, unk_id: int) -> None:
    for name, first_row, end_row in batch.source_runs():
        source_ids = ids.values[ids.offsets[first_row] : ids.offsets[end_row]]
        tally.source(name).unk_tokens += int(np.count_nonzero(source_ids == unk_id))
