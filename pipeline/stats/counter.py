"""Count a batch while it is in the worker's hands, so that statistics need no second pass."""

from dataclasses import replace

import ahocorasick_rs
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Mask, Ragged
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import BLOCKED
from pipeline.corpus.fields import Fields
from pipeline.progress import advance
from pipeline.stats.chat import count_chat
from pipeline.stats.counts import (
    FIRST_PLACES,
    LONG_DOCUMENT,
    Counts,
    GroupCounts,
    Groupings,
    Int64s,
    Occurrences,
    Place,
    Tally,
)
from pipeline.stats.sources import folder_of
from pipeline.stats.spot_checks import Examiner, Sample
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText, marker_pairs

_EXCERPT_MARGIN = 40
MOST_GROUPS = 500
_NO_VALUE = "(none)"
_LONGEST_NAME = 64
_MANY_BYTES = 1 << 17
_SPACING = list(b" \t\n\r\x0b\x0c")


class UnitCounter:
    """All that is counted of one unit."""

    def __init__(self, spec: Spec, fields: Fields, tokens: "TokenCounter", examiner: Examiner) -> None:
        self._spec = spec
        self._fields = fields
        self._tokens = tokens
        self._examiner = examiner
        self._tally = Tally(spec.size)
        self._sample = Sample()

    def add(self, batch: Batch, framed: Framed) -> None:
        _count_records(self._tally, batch, framed.ids, self._fields)
        if len(batch):
            self._tokens.count(self._tally, batch, framed)
            count_chat(self._tally, batch, framed, self._spec)
            self._examiner.examine(self._tally, self._sample.pick(batch))
            advance(0, int(batch.sizes.sum()), len(framed.ids.values))

    def finish(self) -> Counts:
        self._examiner.examine(self._tally, self._sample.top_up())
        return self._tally.freeze()


def _count_records(tally: Tally, batch: Batch, ids: Ragged, fields: Fields) -> None:
    """Account for every record, by source, and for the metadata that the documents have."""
    for name in batch.sources:
        tally.source(name).empty += batch.empty[name]
    for reject in batch.rejects:
        tally.source(reject.source).rejected += 1
        tally.source(reject.source).blocked += reject.reason == BLOCKED
    tally.events.update({f"masked.{kind}": count for kind, count in batch.masked.items()})
    tally.add_rejects(reject for reject in batch.rejects if reject.reason != BLOCKED)
    for name, start, end in batch.source_runs():
        source = tally.source(name)
        source.documents += end - start - int(np.count_nonzero(batch.follows[start:end]))
        source.tokens += int(ids.offsets[end] - ids.offsets[start])
        source.text_bytes += int(batch.sizes[start:end].sum())
    records = batch.take(np.flatnonzero(~batch.follows)) if batch.follows.any() else batch
    tally.events["without_id"] += records.metadata["id"].null_count
    for path in fields.corpus.keep_fields:
        tally.kept_fields[path] += len(records) - records.metadata[fields.kept_column(path)].null_count


class TokenCounter:
    """The tables that counting needs, built once for a tokenizer."""

    def __init__(self, spec: Spec, framing: Framing, special_tokens: str) -> None:
        token_text = TokenText.of_spec(spec)
        self._is_whitespace = np.zeros(spec.size, bool)
        self._is_whitespace[list(token_text.whitespace)] = True
        self._unk = token_text.unk_id()
        self._groups = GroupCounter(spec)
        self._literals = [(token.encode(), id) for token, id in spec.special.items()]
        self._finder = ahocorasick_rs.BytesAhoCorasick([data for data, _ in self._literals])
        matching = special_tokens == "match"
        pairs = marker_pairs(spec.special) if matching else []
        self._markers = [(opener, closer, spec.special[opener], spec.special[closer]) for opener, closer in pairs]
        self._watched = np.array([id for marker in self._markers for id in marker[2:]], np.intp)
        self._edges = (framing.pieces[0].id, framing.pieces[-1].id) if matching else (None, None)

    def count(self, tally: Tally, batch: Batch, framed: Framed) -> None:
        ids = framed.ids
        lengths = framed.ids.lengths
        wide = ids.values.astype(np.intp)  # or each use as an index would do this
        before = tally.tokens[self._watched]
        np.add.at(tally.tokens, wide, 1)
        present = set(self._watched[tally.tokens[self._watched] > before].tolist())
        tally.inserted.update(framed.inserted)
        tally.lengths += np.bincount(lengths[lengths < LONG_DOCUMENT], minlength=LONG_DOCUMENT)
        tally.long_lengths.update(lengths[lengths >= LONG_DOCUMENT].tolist())
        whitespace = self._is_whitespace.take(wide, mode="wrap")
        for name, start, end in batch.source_runs():
            span = slice(ids.offsets[start], ids.offsets[end])
            tally.source(name).whitespace_tokens += int(np.count_nonzero(whitespace[span]))
            if self._unk is not None:
                tally.source(name).unk_tokens += int(np.count_nonzero(ids.values[span] == self._unk))
        self._groups.count(tally.groups, batch, framed)
        _count_split_runs(tally, whitespace, ids.offsets)
        self._count_literals(tally, replace(batch, texts=[framed.chat.content]) if framed.chat else batch)
        if self._edges[0] is not None:
            tally.events["doubled_bos"] += _doubled_at_start(ids, framed.texts[0], self._edges[0])
        if self._edges[1] is not None:
            tally.events["doubled_eos"] += _doubled_at_start(
                _mirrored(ids), _mirrored(framed.texts[-1]), self._edges[1]
            )
        if markers := [marker for marker in self._markers if present.intersection(marker[2:])]:
            _count_unbalanced(tally, batch, Ragged.side_by_side(framed.texts), markers)

    def _count_literals(self, tally: Tally, batch: Batch) -> None:
        patterns, owners = np.concatenate([self._find_literals(Ragged.of(column)) for column in batch.texts], axis=1)
        for pattern in np.flatnonzero(np.bincount(patterns)).tolist():
            (literal, id) = self._literals[pattern]
            counts = np.bincount(owners[patterns == pattern])
            if any(literal.endswith(literal[:size]) for size in range(1, len(literal))):  # it can overlap itself
                for owner in np.flatnonzero(counts > 1).tolist():
                    counts[owner] = sum(data.count(literal) for data in _utf8(batch, owner))
            seen = tally.literals.setdefault(id, Occurrences())
            documents = np.flatnonzero(counts)
            seen.count += int(counts.sum())
            seen.documents += len(documents)
            seen.places += [_place(batch, d, literal) for d in documents[: FIRST_PLACES - len(seen.places)].tolist()]
            for name, start, end in batch.source_runs():
                tally.source(name).special_literals += int(counts[start:end].sum())

    def _find_literals(self, texts: Ragged) -> Ints:
        """Two rows: the literal and the document of each match."""
        matches = self._finder.find_matches_as_indexes(texts.values.data, overlapping=True)
        patterns, starts, ends = np.array(matches, np.int64).reshape(-1, 3).T
        owners = texts.owners(starts)
        return np.stack([patterns, owners])[:, ends <= texts.offsets[owners + 1]]  # a match may straddle two texts


def _mirrored(rows: Ragged) -> Ragged:
    return Ragged(rows.values[::-1], rows.offsets[-1] - rows.offsets[::-1])


def _doubled_at_start(rows: Ragged, texts: Ragged, id: int) -> int:
    """The documents whose text brings the token that framing put right before it."""
    filled = np.flatnonzero((texts.lengths > 0) & (rows.lengths > 1))
    starts = rows.offsets[filled[texts.values[texts.offsets[filled]] == id]]
    return int(np.count_nonzero(rows.values[starts] == rows.values[starts + 1]))


def _count_split_runs(tally: Tally, whitespace: Mask, offsets: Ints) -> None:
    """Runs of whitespace that take more than one token."""
    follows = np.zeros(len(whitespace) + 1, bool)
    np.logical_and(whitespace[1:], whitespace[:-1], out=follows[1 : len(whitespace)])
    follows[offsets] = False
    runs = int(np.count_nonzero(follows[1:] > follows[:-1]))
    tally.events["split_runs"] += runs
    tally.events["split_run_tokens"] += runs + int(np.count_nonzero(follows))


def _count_unbalanced(tally: Tally, batch: Batch, ids: Ragged, markers: list[tuple[str, str, int, int]]) -> None:
    """A document is unbalanced if it closes a marker that is not open, or ends with one open."""
    for opener, closer, open_id, close_id in markers:
        places = np.flatnonzero((ids.values == open_id) | (ids.values == close_id))
        if not len(places):
            continue
        steps = np.where(ids.values[places] == open_id, 1, -1)
        owners, firsts = np.unique(ids.owners(places), return_index=True)
        depth = np.cumsum(steps)
        dips = np.minimum.reduceat(depth, firsts) < (depth - steps)[firsts]
        unbalanced = np.flatnonzero(dips | (np.add.reduceat(steps, firsts) != 0))
        if not len(unbalanced):
            continue
        seen = tally.unbalanced.setdefault(open_id, Occurrences())
        seen.count += len(unbalanced)
        seen.documents += len(unbalanced)
        for place in unbalanced[: FIRST_PLACES - len(seen.places)]:
            own = steps[firsts[place] : firsts[place + 1] if place + 1 < len(firsts) else None]
            depths = np.append(0, np.cumsum(own))
            # The first to close nothing, or else the first that stays open.
            culprit = np.argmax(depths < 0) - 1 if dips[place] else np.flatnonzero(depths == 0)[-1]
            marker = closer if dips[place] else opener
            skip = int(np.count_nonzero(own[:culprit] == own[culprit]))
            seen.places.append(_place(batch, int(owners[place]), marker.encode(), skip))


def _utf8(batch: Batch, document: int) -> list[bytes]:
    return [column[document].as_buffer().to_pybytes() for column in batch.texts]


def _place(batch: Batch, document: int, literal: bytes, skip: int = 0) -> Place:
    """The excerpt is around the literal's first occurrence after `skip` others."""
    data = b"\n".join(_utf8(batch, document))
    at = max(0, len(data) - len(data.split(literal, skip + 1)[-1]) - len(literal))
    excerpt = data[max(0, at - _EXCERPT_MARGIN) : at + len(literal) + _EXCERPT_MARGIN]
    return Place(*batch.place(document), excerpt.decode("utf-8", "ignore"))


class GroupCounter:
    def __init__(self, spec: Spec) -> None:
        token_text = TokenText.of_spec(spec)
        self._unk = token_text.unk_id()
        self._spellings = None
        if not token_text.spells_all_text():
            entries = dict.fromkeys(range(spec.size), "") | {id: entry for entry, id in spec.vocab.items()}
            self._spellings = Ragged.from_bytes(list(token_text.non_space_bytes(entries.values())))

    def count(self, groupings: Groupings, batch: Batch, framed: Framed) -> None:
        counted: dict[bytes, GroupCounts] = {}  # a batch is often one group, whatever it is grouped by
        sources = arrays.view(batch.places["source"])
        for way in dict.fromkeys(["folder", "source", *list(batch.metadata)[1:]]):
            if (groups := groupings.setdefault(way, {})) is None:
                continue
            if way in batch.metadata:
                names, numbers = _numbered(batch.metadata[way])
            else:
                names = list(map(folder_of, batch.sources)) if way == "folder" else batch.sources
                numbers = sources
            if len({*groups, *names}) > MOST_GROUPS or (way in batch.metadata and max(map(len, names)) > _LONGEST_NAME):
                groupings[way] = None
                continue
            for name in dict.fromkeys(names):
                if len(rows := np.flatnonzero(np.equal(np.array(names, object), name)[numbers])):
                    key = rows.tobytes()
                    own = counted.get(key) or counted.setdefault(key, self._counts(batch, framed, rows))
                    groups.setdefault(name, GroupCounts()).add(own)

    def _counts(self, batch: Batch, framed: Framed, rows: Ints) -> GroupCounts:
        counts = GroupCounts(len(rows), int(framed.ids.lengths[rows].sum()), int(batch.sizes[rows].sum()))
        if self._spellings is not None:
            ids = _histogram(framed.texts, rows, len(self._spellings))
            present = np.flatnonzero(ids)
            spelled = self._spellings.take(present)
            balance = _histogram(list(map(Ragged.of, batch.texts)), rows, 256)
            balance -= np.bincount(spelled.values, np.repeat(ids[present], spelled.lengths), 256).astype(np.int64)
            balance[_SPACING] = 0
            counts.balance = {byte: count for byte, count in enumerate(balance.tolist()) if count}
            counts.unk_tokens = 0 if self._unk is None else int(ids[self._unk])
        return counts


def _numbered(column: pa.Array) -> tuple[list[str], Ints]:
    """The distinct values, as far as they are of use, and the number of each row's."""
    encoded = column.dictionary_encode(null_encoding="encode")
    names = encoded.dictionary[: MOST_GROUPS + 2].to_pylist()
    return [_NO_VALUE if name is None else name for name in names], arrays.view(encoded.indices)


def _histogram(columns: list[Ragged], rows: Ints, size: int) -> Int64s:
    chosen = (column if len(rows) == len(column) else column.take(rows) for column in columns)
    return sum((_bincount(column.values, size) for column in chosen), np.zeros(size, np.int64))


def _bincount(values: Ints, size: int) -> Int64s:
    """Bytes are counted two at a time, which takes half as long."""
    if values.itemsize > 1 or len(values) < _MANY_BYTES:
        return np.bincount(values, minlength=size)
    odd = len(values) % 2
    pairs = np.bincount(values[odd:].view(np.uint16), minlength=size * size).reshape(size, size)
    counts: Int64s = pairs.sum(axis=0) + pairs.sum(axis=1) + np.bincount(values[:odd], minlength=size)
    return counts


def text_lost(counts: GroupCounts) -> int:
    """The bytes of text that no token spells. A changed letter counts, and whitespace does not."""
    return sum(count for count in counts.balance.values() if count > 0)
