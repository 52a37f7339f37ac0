"""Replace personal data in a batch, before anything is encoded, counted or quoted."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import masked_id
from pipeline.corpus.fields import Fields
from pipeline.corpus.personal import KINDS, anchors, find_personal, pattern_of

# A special token in a replacement is one of these private characters until it is encoded.
_FIRST_STAND_IN = 0x10FF00
_JSON_VALUE = re.compile(r'("(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*)(\s*:)?')
_LONG_TEXT = 600
# Some hundred characters, up to a line end or the space between two words. Nothing that is masked spans those.
_STRETCH = re.compile(r".{1,200}(?:.*?(?:\n|[a-z] (?=[a-z])|\Z))", re.DOTALL)


@dataclass(frozen=True)
class Masker:
    """A step. `markers` has the special token for each stand-in that the `replacements` hold."""

    fields: Fields
    replacements: dict[str, str]
    markers: dict[str, str]

    @classmethod
    def of(cls, fields: Fields, special: Collection[str], *, as_text: bool) -> "Masker":
        """`as_text`: a special token's string in a document stays text, so ours needs a stand-in."""
        corpus = fields.corpus
        replacements = {
            name: corpus.mask_with.get(name, kind.replacement(special))
            for name, kind in KINDS.items()
            if name in corpus.mask
        }
        markers: dict[str, str] = {}
        for token in sorted(special if as_text and replacements else (), key=lambda token: (-len(token), token)):
            if any(token in text for text in replacements.values()):
                markers[stand_in := chr(_FIRST_STAND_IN + len(markers))] = token
                replacements = {name: text.replace(token, stand_in) for name, text in replacements.items()}
        return cls(fields, replacements, markers)

    def recipe(self) -> dict[str, str]:
        return {f"corpus.mask_with.{name}": self.with_tokens(text) for name, text in self.replacements.items()}

    def with_tokens(self, text: str) -> str:
        return text.translate(str.maketrans(self.markers))

    @cached_property
    def _hints(self) -> str:
        """For RE2, which is fifty times as fast as `re`, and has no look-around."""
        return "|".join(KINDS[name].hint for name in self.replacements)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return pattern_of(self.replacements)

    def __call__(self, batch: Batch) -> Batch:
        if not self.replacements:
            return batch
        batch = self._without_forgeries(batch)
        counts = Counter(dict.fromkeys(self.replacements, 0))

        def text(value: str) -> str:
            return self._masked(value, counts)

        def plain(value: str) -> str:
            return self._masked(value, counts).translate(dict.fromkeys(map(ord, self.markers)))

        def id(value: str) -> str:
            return value if plain(value) == value else masked_id(value)

        texts = [
            self._apply(column, lambda value: _in_json(value, text)) if field.as_json else self._by_lines(column, text)
            for field, column in zip(self.fields.texts, batch.texts, strict=True)
        ]
        metadata = {
            name: self._apply(column, id if name == "id" else lambda value: _in_json(value, plain))
            for name, column in batch.metadata.items()
        }
        rejects = [msgspec.structs.replace(reject, reason=plain(reject.reason)) for reject in batch.rejects]
        return replace(batch, texts=texts, metadata=metadata, rejects=rejects, masked=counts)

    def _without_forgeries(self, batch: Batch) -> Batch:
        rows = {row for column in batch.texts if self.markers for row in _matching(column, "|".join(self.markers))}
        reason = f"it holds a private character from U+{_FIRST_STAND_IN:X} on, which masking needs for its markers"
        return batch.reject(dict.fromkeys(sorted(rows), reason)) if rows else batch

    def _apply(self, column: pa.Array, mask: Callable[[str], str]) -> pa.Array:
        if not (rows := _matching(column, self._hints)):
            return column
        order = np.arange(len(column))
        order[rows] = len(column) + np.arange(len(rows))
        return arrays.take(pa.concat_arrays([column, _mapped(column, rows, mask)]), order)

    def _by_lines(self, column: pa.Array, mask: Callable[[str], str]) -> pa.Array:
        """RE2 reads only the lines with an anchor, and only those with a hint become Python strings."""
        texts = Ragged.of(column)
        ends = np.flatnonzero(texts.values == ord("\n")) + 1
        lines = Ragged(texts.values, np.sort(np.concatenate([texts.offsets, ends]), kind="stable"))
        owners = lines.owners(anchors(texts.values))
        anchored = owners[arrays.changes(owners)]
        candidates = lines.take(anchored).as_strings()
        if not (rows := _matching(candidates, self._hints)):
            return column
        starts = lines.offsets[anchored[rows]]
        masked = Ragged.of(_mapped(candidates, rows, mask))
        return texts.substitute(starts, lines.offsets[anchored[rows] + 1], masked).as_strings()

    def _masked(self, text: str, counts: Counter[str]) -> str:
        if len(text) < _LONG_TEXT:
            return self._replaced(text, counts)
        stretches = _STRETCH.findall(text)
        for place in _matching(arrays.strings(stretches), self._hints):
            stretches[place] = self._replaced(stretches[place], counts)
        return "".join(stretches)

    def _replaced(self, text: str, counts: Counter[str]) -> str:
        pieces = []
        done = 0
        for name, start, end in find_personal(self._pattern, text):
            counts[name] += 1
            pieces += [text[done:start], self.replacements[name]]
            done = end
        return "".join(pieces) + text[done:]

    def without_markers(self, batch: Batch) -> Batch:
        """For what only reads the text."""
        if not self.markers:
            return batch
        import pyarrow.compute as pc

        pattern = "|".join(self.markers)
        return replace(batch, texts=[pc.replace_substring_regex(column, pattern, "") for column in batch.texts])


def _mapped(column: pa.Array, rows: list[int], mask: Callable[[str], str]) -> pa.Array:
    return arrays.strings(list(map(mask, arrays.take(column, np.array(rows)).to_pylist())))


def _matching(column: pa.Array, pattern: str) -> list[int]:
    import pyarrow.compute as pc

    rows: list[int] = pc.indices_nonzero(pc.match_substring_regex(column, pattern)).to_pylist()
    return rows


def _in_json(text: str, mask: Callable[[str], str]) -> str:
    """If the text is JSON, its values are masked one by one, since an escape would hide where a word starts.

    All else stays as it was written. Keys that would become equal are numbered, or a reader would keep only one.
    """
    keys: dict[str, str] = {}
    taken: Counter[str] = Counter()

    def masked(found: re.Match[str]) -> str:
        literal, colon = found[1], found[2] or ""
        before = json.loads(literal, strict=False) if literal.startswith('"') else literal.removesuffix(".0")
        if (after := _in_json(before, mask)) == before:
            return found[0]
        if colon and before not in keys:
            taken[after] += 1
            keys[before] = after if taken[after] == 1 else f"{after} ({taken[after]})"
        return json.dumps(keys[before] if colon else after, ensure_ascii=False) + colon

    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            json.loads(text)
            return _JSON_VALUE.sub(masked, text)
    return mask(text)
