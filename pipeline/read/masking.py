"""Replace personal data in a batch, before anything is encoded, counted or quoted.

With `corpus.mask=[email]`, "Write to ann@mail.org." becomes "Write to email@example.com.". Texts, ids, kept fields and
the reasons of rejects are all masked, since all of them are stored. `kept.py` has the rules for kept fields.

Few lines hold personal data, so a text passes three filters, each slower and more exact than the one before:

1. NumPy finds the lines with an anchor, such as `@` or four digits (`personal.anchors`).
2. RE2, through Arrow, finds those among them that match a loose hint. It is fifty times as fast as Python's `re`, but
   it has no look-around, which the exact patterns need.
3. Only these lines become Python strings, in which the exact patterns are replaced.

A replacement may hold a special token, as in `<|email_start|>email@example.com<|email_end|>`. But a run may be set to
encode a special token's string as ordinary text, so that documents cannot forge one. Masking then writes a *marker*,
a private-use character that the tokenizing step turns into the token's id. A document that already holds such a
character is rejected. `tokenizer/engines/markers.py` does the encoding.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.read.batch import Batch
from pipeline.read.fields import Fields
from pipeline.read.identity import masked_id
from pipeline.read.kept import mask_kept
from pipeline.read.personal import KINDS, anchors, find_personal, pattern_of

# Raise this with any correction that changes what is masked, or how. A refresh then makes masked units again.
REVISION = 2
# Markers are numbered from this code point, near the end of Unicode's last private-use plane.
_FIRST_MARKER = 0x10FF00
# A string or a number in JSON, with the colon that follows if it is a key.
_JSON_LITERAL = re.compile(r'(?P<literal>"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*)(?P<colon>\s*:)?')
# From this length on, it pays to cut a text into passages, and to let RE2 choose those that `re` must read.
_LONG_TEXT_CHARACTERS = 600
# A passage has 200 characters, and then runs on to a line end, or to a space between two lower-case letters. No
# personal data spans those, so none is cut in two.
_PASSAGE = re.compile(r".{1,200}(?:.*?(?:\n|[a-z] (?=[a-z])|\Z))", re.DOTALL)

_MaskText = Callable[[str], str]


@dataclass(frozen=True)
class Masker:
    """Masks batches: call it with one to get the masked copy.

    Attributes:
        fields: What the batches' columns hold.
        replacements: The text that replaces each kind of personal data. It is empty if masking is off.
        markers: The special token that each marker in the replacements stands for.
    """

    fields: Fields
    replacements: dict[str, str]
    markers: dict[str, str]

    @classmethod
    def of(cls, fields: Fields, special_tokens: Collection[str], *, as_text: bool) -> "Masker":
        """Build the masker that the settings ask for.

        `as_text` says that a special token's string in a document is encoded as ordinary text, so that the special
        tokens in the replacements need markers.
        """
        corpus = fields.corpus
        replacements = {}
        for name, kind in KINDS.items():
            if name in corpus.mask:
                replacements[name] = corpus.mask_with.get(name, kind.replacement(special_tokens))

        markers: dict[str, str] = {}
        if as_text and replacements:
            # The longest come first, since one token's string may contain another's.
            for token in sorted(special_tokens, key=lambda token: (-len(token), token)):
                if any(token in text for text in replacements.values()):
                    marker = chr(_FIRST_MARKER + len(markers))
                    markers[marker] = token
                    replacements = {name: text.replace(token, marker) for name, text in replacements.items()}
        return cls(fields, replacements, markers)

    def __call__(self, batch: Batch) -> Batch:
        if not self.replacements:
            return batch
        batch = self._reject_forged_markers(batch)
        counts = Counter(dict.fromkeys(self.replacements, 0))
        mask_text = partial(self._mask_text, counts=counts)

        def mask_untokenized(value: str) -> str:
            # Nothing would turn the markers of such a value into tokens, so they are deleted.
            return mask_text(value).translate(dict.fromkeys(map(ord, self.markers)))

        mask_kept_value = partial(mask_kept, mask=mask_untokenized)

        def mask_id(value: str) -> str:
            # An id with personal data is stored as its hash alone, by which a blocklist still finds it.
            return value if mask_kept_value(value) == value else masked_id(value)

        texts = []
        for field, column in zip(self.fields.texts, batch.texts, strict=True):
            if field.as_json:
                texts.append(self._mask_column_by_value(column, partial(_mask_inside_json, mask=mask_text)))
            else:
                texts.append(self._mask_column_by_line(column, mask_text))
        metadata = {}
        for name, column in batch.metadata.items():
            mask = mask_id if name == "id" else partial(_mask_inside_json, mask=mask_kept_value)
            metadata[name] = self._mask_column_by_value(column, mask)
        rejects = [msgspec.structs.replace(reject, reason=mask_untokenized(reject.reason)) for reject in batch.rejects]
        return replace(batch, texts=texts, metadata=metadata, rejects=rejects, masked=counts)

    @property
    def revision(self) -> int:
        """The revision that enters the ids of units. Without masking, no correction changes a row, so it stays 1."""
        return REVISION if self.replacements else 1

    def recipe(self) -> dict[str, str]:
        """Return the replacements as entries of the recipe, the settings that decide what an output's rows are."""
        return {f"corpus.mask_with.{name}": self.with_tokens(text) for name, text in self.replacements.items()}

    def with_tokens(self, text: str) -> str:
        """Return the text with each marker replaced by the string of its special token."""
        return text.translate(str.maketrans(self.markers))

    def without_markers(self, batch: Batch) -> Batch:
        """Return the batch with its markers deleted, for steps that read the text and do not encode it."""
        if not self.markers:
            return batch
        import pyarrow.compute as pc

        texts = [pc.replace_substring_regex(column, self._any_marker, "") for column in batch.texts]
        return replace(batch, texts=texts)

    @cached_property
    def _any_marker(self) -> str:
        return "|".join(self.markers)

    @cached_property
    def _any_hint(self) -> str:
        return "|".join(KINDS[name].hint for name in self.replacements)

    @cached_property
    def _exact_pattern(self) -> re.Pattern[str]:
        return pattern_of(self.replacements)

    def _reject_forged_markers(self, batch: Batch) -> Batch:
        if not self.markers:
            return batch
        documents: set[int] = set()
        for column in batch.texts:
            documents.update(_matching_indices(column, self._any_marker))
        if not documents:
            return batch
        reason = f"it holds a private character from U+{_FIRST_MARKER:X} on, which masking needs for its markers"
        return batch.reject(dict.fromkeys(sorted(documents), reason))

    def _mask_column_by_value(self, column: pa.Array, mask: _MaskText) -> pa.Array:
        """Apply `mask` to each whole value that matches a hint."""
        suspects = _matching_indices(column, self._any_hint)
        if not suspects:
            return column
        # Append the masked values to the column, and then take them in place of the originals.
        extended = pa.concat_arrays([column, _apply_to(column, suspects, mask)])
        indices = np.arange(len(column))
        indices[suspects] = len(column) + np.arange(len(suspects))
        return arrays.take(extended, indices)

    def _mask_column_by_line(self, column: pa.Array, mask: _MaskText) -> pa.Array:
        """Apply `mask` to each line that has an anchor and matches a hint."""
        texts = Ragged.of(column)
        line_ends = np.flatnonzero(texts.values == ord("\n")) + 1
        line_borders = np.sort(np.concatenate([texts.offsets, line_ends]), kind="stable")
        lines = Ragged(texts.values, line_borders)

        line_of_each_anchor = lines.owners(anchors(texts.values))
        anchored_lines = line_of_each_anchor[arrays.changes(line_of_each_anchor)]  # Each line once.
        candidates = lines.take(anchored_lines).as_strings()
        suspects = _matching_indices(candidates, self._any_hint)
        if not suspects:
            return column

        masked = Ragged.of(_apply_to(candidates, suspects, mask))
        suspect_lines = anchored_lines[suspects]
        return texts.substitute(lines.offsets[suspect_lines], lines.offsets[suspect_lines + 1], masked).as_strings()

    def _mask_text(self, text: str, counts: Counter[str]) -> str:
        """Return the text with its personal data replaced, and add what was found to `counts`."""
        if len(text) < _LONG_TEXT_CHARACTERS:
            return self._replace_findings(text, counts)
        passages = _PASSAGE.findall(text)
        for index in _matching_indices(arrays.strings(passages), self._any_hint):
            passages[index] = self._replace_findings(passages[index], counts)
        return "".join(passages)

    def _replace_findings(self, text: str, counts: Counter[str]) -> str:
        pieces = []
        position = 0
        for finding in find_personal(self._exact_pattern, text):
            counts[finding.kind] += 1
            pieces += [text[position : finding.start], self.replacements[finding.kind]]
            position = finding.end
        return "".join(pieces) + text[position:]


def _matching_indices(column: pa.Array, pattern: str) -> list[int]:
    """Return the indices of the strings in which RE2 finds the pattern."""
    import pyarrow.compute as pc

    indices: list[int] = pc.indices_nonzero(pc.match_substring_regex(column, pattern)).to_pylist()
    return indices


def _apply_to(column: pa.Array, indices: list[int], mask: _MaskText) -> pa.Array:
    """Return a column with only the values at these indices, masked."""
    values = arrays.take(column, np.array(indices)).to_pylist()
    return arrays.strings([mask(value) for value in values])


def _mask_inside_json(text: str, mask: _MaskText) -> str:
    r"""Mask each string and number of a JSON text by itself. A text that is not JSON is masked as it is.

    Masking the raw JSON would break it: in `"Hi\nann@mail.org"`, the `n` of the escape would be taken for the start of
    the address. A number that is masked becomes a string, and everything that is not masked stays as it was written.
    Keys that would become equal are numbered, or a JSON parser would keep only one of them.
    """
    masked_keys: dict[str, str] = {}
    uses_of_masked_key: Counter[str] = Counter()

    def unique_key(key: str, masked: str) -> str:
        if key not in masked_keys:
            uses_of_masked_key[masked] += 1
            number = uses_of_masked_key[masked]
            masked_keys[key] = masked if number == 1 else f"{masked} ({number})"
        return masked_keys[key]

    def mask_literal(match: re.Match[str]) -> str:
        literal = match["literal"]
        # A card number may have been stored as a float, whose `.0` would hide it from the pattern.
        value = json.loads(literal, strict=False) if literal.startswith('"') else literal.removesuffix(".0")
        masked = _mask_inside_json(value, mask)  # A string may hold JSON in its turn, as a tool call's arguments do.
        if masked == value:
            return match[0]
        if match["colon"]:
            return json.dumps(unique_key(value, masked), ensure_ascii=False) + match["colon"]
        return json.dumps(masked, ensure_ascii=False)

    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            json.loads(text)  # Only to find out whether it is JSON.
            return _JSON_LITERAL.sub(mask_literal, text)
    return mask(text)
