"""Count a batch while it is in the worker's hands, so that statistics need no second pass."""

from itertools import groupby

import ahocorasick_rs
import numpy as np
import numpy.typing as npt

from pipeline.arrays import Ints, offsets_of
from pipeline.corpus.reader import Batch
from pipeline.corpus.records import Document
from pipeline.stats.counts import FIRST_PLACES, LONG_DOCUMENT, Place, Sighting, Tally
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.markers import marker_pairs
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import Surfaces

_EXCERPT_MARGIN = 40
# One table lookup for each token costs as much as this many vector comparisons.
_CHEAPER_TO_COMPARE = 12


def count_records(tally: Tally, batch: Batch, keep_fields: list[str]) -> None:
    """Account for the records that gave no row, and for the fields that those with a row have."""
    for source in batch.empty:
        tally.source(source).empty += 1
    for reject in batch.rejects:
        tally.source(reject.source).rejected += 1
    tally.add_rejects(batch.rejects)
    for place, field in enumerate(keep_fields):
        tally.kept_fields[field] += sum(document.kept[place] is not None for document in batch.documents)


def count_sizes(tally: Tally, documents: list[Document], framed: Framed) -> list[tuple[str, slice]]:
    """Count documents, tokens and bytes by source. Returns where each source's ids are."""
    places, start = [], 0
    for name, members in groupby(documents, lambda document: document.source):
        source, group = tally.source(name), list(members)
        ids = slice(int(framed.offsets[start]), int(framed.offsets[start + len(group)]))
        source.documents += len(group)
        source.tokens += ids.stop - ids.start
        source.text_bytes += sum([document.size for document in group])
        places.append((name, ids))
        start += len(group)
    return places


class TokenCounter:
    """The tables that counting needs, built once for a tokenizer."""

    def __init__(self, spec: Spec, framing: Framing, special_tokens: str) -> None:
        surfaces = Surfaces(spec)
        self._is_whitespace = np.zeros(spec.size, bool)
        self._whitespace_ids = np.array(list(surfaces.whitespace), np.intp)
        self._is_whitespace[self._whitespace_ids] = True
        self._unk = surfaces.unk_id()
        self._literals = [(token.encode(), id) for token, id in spec.special.items()]
        self._finder = ahocorasick_rs.BytesAhoCorasick([data for data, _ in self._literals])
        matching = special_tokens == "match"
        pairs = marker_pairs(spec.special) if matching else []
        self._markers = [(opener, closer, spec.special[opener], spec.special[closer]) for opener, closer in pairs]
        self._edges = (framing.slots[0].id, framing.slots[-1].id) if matching else (None, None)

    def count(
        self,
        tally: Tally,
        documents: list[Document],
        texts: list[list[Ints]],
        framed: Framed,
        places: list[tuple[str, slice]],
    ) -> None:
        """`texts` has the ids before framing, and `places` is what `count_sizes` returned."""
        histogram = np.bincount(framed.ids, minlength=len(tally.tokens))
        tally.tokens += histogram
        tally.inserted.update(framed.inserted)
        lengths = np.diff(framed.offsets)
        tally.lengths += np.bincount(lengths[lengths < LONG_DOCUMENT], minlength=LONG_DOCUMENT)
        tally.long_lengths.update(lengths[lengths >= LONG_DOCUMENT].tolist())
        whitespace = self._whitespace_mask(framed.ids, histogram)
        for name, span in places:
            tally.source(name).whitespace_tokens += int(np.count_nonzero(whitespace[span]))
            if self._unk is not None:
                tally.source(name).unk_tokens += int(np.count_nonzero(framed.ids[span] == self._unk))
        _count_split_runs(tally, whitespace, framed.offsets)
        self._count_literals(tally, documents)
        for event, id, side, edge in (("doubled_bos", self._edges[0], 0, 0), ("doubled_eos", self._edges[1], -1, -1)):
            if id is not None:
                tally.events[event] += _doubled(framed, texts[side], id, edge)
        present = [marker for marker in self._markers if histogram[marker[2]] or histogram[marker[3]]]
        if present:
            _count_unbalanced(tally, documents, texts, present)

    def _whitespace_mask(self, ids: Ints, histogram: Ints) -> npt.NDArray[np.bool_]:
        present = self._whitespace_ids[histogram[self._whitespace_ids] > 0].tolist()
        if len(present) > _CHEAPER_TO_COMPARE:
            return self._is_whitespace.take(ids)
        mask = np.zeros(len(ids), bool)
        for id in present:
            mask |= ids == id
        return mask

    def _count_literals(self, tally: Tally, documents: list[Document]) -> None:
        text = b"".join([data for document in documents for data in document.utf8])
        matches = self._finder.find_matches_as_indexes(text, overlapping=True)
        if not matches:
            return
        found = np.array(matches)
        ends = offsets_of([document.size for document in documents])[1:]
        owners = np.searchsorted(ends, found[:, 1], side="right")
        # The search only says where to look: a match may straddle two documents, or overlap itself.
        for owner, pattern in sorted(set(zip(owners.tolist(), found[:, 0].tolist(), strict=True))):
            document, (literal, id) = documents[owner], self._literals[pattern]
            if count := sum(data.count(literal) for data in document.utf8):
                _sight(tally.literals.setdefault(id, Sighting()), document, count, literal)
                tally.source(document.source).special_literals += count


def _doubled(framed: Framed, texts: list[Ints], id: int, edge: int) -> int:
    """The documents whose text brings the token that framing put right beside it."""
    rows = (
        framed.ids[a:b]
        for a, b, ids in zip(framed.offsets, framed.offsets[1:], texts, strict=False)
        if len(ids) and ids[edge] == id
    )
    return sum(1 for row in rows if len(row) > 1 and row[edge] == row[-2 if edge else 1])


def _count_split_runs(tally: Tally, whitespace: npt.NDArray[np.bool_], offsets: Ints) -> None:
    """Runs of whitespace that take more than one token."""
    follows = np.zeros(len(whitespace) + 1, bool)
    np.logical_and(whitespace[1:], whitespace[:-1], out=follows[1 : len(whitespace)])
    follows[offsets] = False
    runs = int(np.count_nonzero(follows[1:] > follows[:-1]))
    tally.events["split_runs"] += runs
    tally.events["split_run_tokens"] += runs + int(np.count_nonzero(follows))


def _count_unbalanced(
    tally: Tally, documents: list[Document], texts: list[list[Ints]], markers: list[tuple[str, str, int, int]]
) -> None:
    """A document is unbalanced if it closes a marker that is not open, or ends with one open."""
    pieces = [ids for document in zip(*texts, strict=True) for ids in document]
    ids = np.concatenate(pieces)
    ends = offsets_of([len(piece) for piece in pieces])[:: len(texts)][1:]
    for opener, closer, open_id, close_id in markers:
        places = np.flatnonzero((ids == open_id) | (ids == close_id))
        if not len(places):
            continue
        steps = np.where(ids[places] == open_id, 1, -1)
        owners, firsts = np.unique(np.searchsorted(ends, places, side="right"), return_index=True)
        depth = np.cumsum(steps)
        dips = np.minimum.reduceat(depth, firsts) < (depth - steps)[firsts]
        for place in np.flatnonzero(dips | (np.add.reduceat(steps, firsts) != 0)):
            own = steps[firsts[place] : firsts[place + 1] if place + 1 < len(firsts) else None]
            depths = np.append(0, np.cumsum(own))
            # The first to close nothing, or else the first that stays open.
            culprit = np.argmax(depths < 0) - 1 if dips[place] else np.flatnonzero(depths == 0)[-1]
            marker, skip = closer if dips[place] else opener, int(np.count_nonzero(own[:culprit] == own[culprit]))
            sighting = tally.unbalanced.setdefault(open_id, Sighting())
            _sight(sighting, documents[owners[place]], 1, marker.encode(), skip)


def _sight(sighting: Sighting, document: Document, count: int, literal: bytes, skip: int = 0) -> None:
    """The excerpt is around the literal's first occurrence after `skip` others."""
    sighting.count += count
    sighting.documents += 1
    if len(sighting.places) < FIRST_PLACES:
        data = b"\n".join(document.utf8)
        at = max(0, len(data) - len(data.split(literal, skip + 1)[-1]) - len(literal))
        excerpt = data[max(0, at - _EXCERPT_MARGIN) : at + len(literal) + _EXCERPT_MARGIN]
        sighting.places.append(Place(document.source, document.row, excerpt.decode("utf-8", "ignore")))
