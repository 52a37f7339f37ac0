"""Count documents by group, so that `tokenmill compare` can show how tokenizers fare in each language or folder.

Documents are grouped in every way that a user might later ask for: by top-level folder, by source, and by each kept
field. Each such way is a *grouping*. One that gives too many groups, such as by URL, is no longer counted.

Each group also gets a measure of the text that the tokenizer loses. Decoding every document would be too slow, so two
histograms of bytes are compared: that of the text, and that of what its tokens spell. If "Café" becomes the token
"cafe", the text has a surplus of "C" and of the two bytes of "é", so three bytes are lost. Losses and gains of one byte
value cancel out, which makes this a lower bound.

Unicode can write "é" as one character or as two, and calls the two forms canonically equivalent. Changing one into the
other loses nothing. So the text is counted in the form that the tokenizer's normalizer gives it.
"""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.read.batch import Batch
from pipeline.stats.counts import GroupCounts, Groupings
from pipeline.stats.sources import folder_of
from pipeline.stats.tally import Histogram
from pipeline.tokenizer.framing import Framed
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# A unit gives up a grouping that has more groups than this, which keeps its receipt small.
MAX_GROUPS = 500
# A field with longer values than this is taken for text and not for a label, and is given up too.
_MAX_LABEL_CHARACTERS = 64
# The group of documents that lack the field.
NO_VALUE = "(none)"
_BYTE_VALUES = 256
# These bytes never count as lost, since many tokenizers change spacing by design.
_ASCII_WHITESPACE = list(b" \t\n\r\x0b\x0c")
# Counting bytes in pairs needs a table of 65,536 entries, which pays only from about this many bytes on.
_MIN_BYTES_FOR_PAIRS = 1 << 17
# In UTF-8, a character that NFD changes starts with at least the first of these bytes. A text that NFC changes has a
# character that starts with at least the second.
_FIRST_LEAD_OF_ACCENTS = 0xC3
_FIRST_LEAD_OF_MARKS = 0xCC


class _Labels(NamedTuple):
    """The group of each row of a batch: row `i` is in the group `names[indices[i]]`.

    A name may occur several times, as when several files are in one folder.
    """

    names: list[str]
    indices: Ints

    def rows_of(self, name: str) -> Ints:
        has_name = np.equal(np.array(self.names, object), name)
        return np.flatnonzero(has_name[self.indices])


class GroupCounter:
    """Counts batches by group, for one tokenizer."""

    def __init__(self, spec: Spec) -> None:
        token_text = TokenText.of_spec(spec)
        self._unk_id = token_text.unk_id()
        # The bytes that each id spells, without whitespace. None if the tokenizer cannot lose text, as most cannot.
        self._bytes_by_id: Ragged | None = None
        self._normal_form = _normal_form_of(spec)
        if not token_text.loses_only_whitespace():
            entries = dict.fromkeys(range(spec.size), "")  # ids may have gaps
            entries.update({token_id: entry for entry, token_id in spec.vocab.items()})
            self._bytes_by_id = Ragged.from_bytes(list(token_text.non_space_bytes(entries.values())))

    def count(self, groupings: Groupings, batch: Batch, framed: Framed) -> None:
        """Add the batch to the counts of its groups, in each grouping."""
        # The same rows often form a group in several groupings, as when a batch is from one file. Count them once.
        counts_by_rows: dict[bytes, GroupCounts] = {}
        kept_fields = [name for name in batch.metadata if name != "id"]
        for grouping in dict.fromkeys(["folder", "source", *kept_fields]):
            groups = groupings.setdefault(grouping, {})
            if groups is None:
                continue
            labels = _labels(batch, grouping)
            has_too_many = len({*groups, *labels.names}) > MAX_GROUPS
            has_long_values = grouping in kept_fields and max(map(len, labels.names)) > _MAX_LABEL_CHARACTERS
            if has_too_many or has_long_values:
                groupings[grouping] = None
                continue
            for name in dict.fromkeys(labels.names):
                rows = labels.rows_of(name)
                if not len(rows):  # a source whose records were all empty or rejected
                    continue
                key = rows.tobytes()
                if key not in counts_by_rows:
                    counts_by_rows[key] = self._count_rows(batch, framed, rows)
                groups.setdefault(name, GroupCounts()).add(counts_by_rows[key])

    def _count_rows(self, batch: Batch, framed: Framed, rows: Ints) -> GroupCounts:
        # A conversation may give several rows, and is still one document.
        continuation_rows = int(np.count_nonzero(batch.is_continuation[rows]))
        counts = GroupCounts(
            documents=len(rows) - continuation_rows,
            tokens=int(framed.ids.lengths[rows].sum()),
            text_bytes=int(batch.sizes[rows].sum()),
        )
        if self._bytes_by_id is None:
            return counts
        id_counts = _histogram(framed.texts, rows, len(self._bytes_by_id))
        if self._unk_id is not None:
            counts.unk_tokens = int(id_counts[self._unk_id])
        bytes_in_text = np.zeros(_BYTE_VALUES, np.int64)
        for column in batch.texts:
            texts = Ragged.of(column if len(rows) == len(column) else arrays.take(column, rows))
            bytes_in_text += _count_bytes(texts.values)
            if self._normal_form == "NFD":
                bytes_in_text += _change_by_decomposing(texts)
            elif self._normal_form == "NFC":
                bytes_in_text += _change_by_composing(texts)
        balance = bytes_in_text - _bytes_spelled(id_counts, self._bytes_by_id)
        balance[_ASCII_WHITESPACE] = 0
        counts.balance = {byte: surplus for byte, surplus in enumerate(balance.tolist()) if surplus}
        return counts


def _labels(batch: Batch, grouping: str) -> _Labels:
    if grouping in batch.metadata:
        return _labels_of_field(batch.metadata[grouping])
    names = list(map(folder_of, batch.sources)) if grouping == "folder" else batch.sources
    return _Labels(names, arrays.view(batch.origins["source"]))


def _labels_of_field(column: pa.Array) -> _Labels:
    """Return a field's values as labels. If there are too many, only enough names are listed to show that."""
    encoded = column.dictionary_encode(null_encoding="encode")
    # Two more than the limit, since a null and a real "(none)" become one group.
    values = encoded.dictionary[: MAX_GROUPS + 2].to_pylist()
    names = [NO_VALUE if value is None else value for value in values]
    return _Labels(names, arrays.view(encoded.indices))


def _bytes_spelled(id_counts: Histogram, bytes_by_id: Ragged) -> Histogram:
    """Turn a histogram of ids into the histogram of the bytes that they spell."""
    used_ids = np.flatnonzero(id_counts)
    spellings = bytes_by_id.take(used_ids)
    weights = np.repeat(id_counts[used_ids], spellings.lengths)
    return np.bincount(spellings.values, weights, minlength=_BYTE_VALUES).astype(np.int64)


def _histogram(columns: list[Ragged], rows: Ints, size: int) -> Histogram:
    """Count each value below `size`, in these rows of all the columns."""
    histogram = np.zeros(size, np.int64)
    for column in columns:
        values = column.values if len(rows) == len(column) else column.take(rows).values
        histogram += np.bincount(values, minlength=size)
    return histogram


def _normal_form_of(spec: Spec) -> str | None:
    """Return "NFC" if the normalizer leaves characters composed, "NFD" if decomposed, and None if as they came."""
    form = None
    for step in spec.steps("normalizer"):
        # BERT's normalizer decomposes in order to strip accents. By default, it does so if it also lowers the case.
        strips_accents = step.get("lowercase") if step.get("strip_accents") is None else step["strip_accents"]
        if step["type"] in ("NFC", "NFKC", "Precompiled"):  # the last is SentencePiece's variant of NFKC
            form = "NFC"
        elif step["type"] in ("NFD", "NFKD") or (step["type"] == "BertNormalizer" and strips_accents):
            form = "NFD"
    return form


def _change_by_decomposing(texts: Ragged) -> Histogram:
    """Return how NFD changes the count of each byte. It does so character by character, whatever the neighbours."""
    _, points = arrays.code_points(texts.values, _FIRST_LEAD_OF_ACCENTS)
    counts = np.bincount(points)
    change = [0] * _BYTE_VALUES
    for point in np.flatnonzero(counts).tolist():
        character = chr(point)
        decomposed = unicodedata.normalize("NFD", character)
        if decomposed != character:
            for byte in decomposed.encode():
                change[byte] += counts[point]
            for byte in character.encode():
                change[byte] -= counts[point]
    return np.array(change, np.int64)


def _change_by_composing(texts: Ragged) -> Histogram:
    """Return how NFC changes the count of each byte. Nearly all text is in that form already."""
    change = np.zeros(_BYTE_VALUES, np.int64)
    candidates = texts.owners(np.flatnonzero(texts.values >= _FIRST_LEAD_OF_MARKS))
    for row in candidates[arrays.changes(candidates)].tolist():
        text = texts[row].tobytes().decode()
        composed = unicodedata.normalize("NFC", text)
        if composed != text:
            change += _count_bytes(np.frombuffer(composed.encode(), np.uint8)) - _count_bytes(texts[row])
    return change


def _count_bytes(data: Ints) -> Histogram:
    if len(data) >= _MIN_BYTES_FOR_PAIRS:
        return _count_bytes_in_pairs(data)
    return np.bincount(data, minlength=_BYTE_VALUES)


def _count_bytes_in_pairs(data: Ints) -> Histogram:
    """Return what `np.bincount` would, in half the time, by reading two bytes as one 16-bit value."""
    unpaired = len(data) % 2
    pair_counts = np.bincount(data[unpaired:].view(np.uint16), minlength=_BYTE_VALUES**2)
    # One axis of this table is a pair's first byte, and the other its second.
    table = pair_counts.reshape(_BYTE_VALUES, _BYTE_VALUES)
    counts: Histogram = table.sum(axis=0) + table.sum(axis=1)
    return counts + np.bincount(data[:unpaired], minlength=_BYTE_VALUES)
