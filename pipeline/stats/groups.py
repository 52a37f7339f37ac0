"""Counts by folder, by source and by each kept field. Rows have no text, so a worker counts while it has it."""

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.corpus.batch import Batch
from pipeline.stats.counts import GroupCounts, Groupings, Int64s
from pipeline.stats.sources import folder_of
from pipeline.tokenizer.framing import Framed
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import Surfaces

MOST_GROUPS = 500
_NO_VALUE = "(none)"
_LONGEST_NAME = 64
_SPACING = list(b" \t\n\r\x0b\x0c")


class GroupCounter:
    def __init__(self, spec: Spec) -> None:
        surfaces = Surfaces.of_spec(spec)
        self._unk, self._spellings = surfaces.unk_id(), None
        if not surfaces.spells_all_text():
            entries = dict.fromkeys(range(spec.size), "") | {id: entry for entry, id in spec.vocab.items()}
            self._spellings = Ragged.from_bytes(list(surfaces.inks(entries.values())))

    def count(self, groupings: Groupings, batch: Batch, framed: Framed) -> None:
        counted: dict[bytes, GroupCounts] = {}  # a batch is often one group, whatever it is grouped by
        sources = arrays.view(batch.places["source"])
        for way in dict.fromkeys(["folder", "source", *list(batch.labels)[1:]]):
            if (groups := groupings.setdefault(way, {})) is None:
                continue
            if way in batch.labels:
                names, numbers = _numbered(batch.labels[way])
            else:
                names, numbers = list(map(folder_of, batch.sources)) if way == "folder" else batch.sources, sources
            if len({*groups, *names}) > MOST_GROUPS or (way in batch.labels and max(map(len, names)) > _LONGEST_NAME):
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
    return sum((np.bincount(column.values, minlength=size) for column in chosen), np.zeros(size, np.int64))


def text_lost(counts: GroupCounts) -> int:
    """The bytes of text that no token spells. A changed letter counts, and whitespace does not."""
    return sum(count for count in counts.balance.values() if count > 0)
