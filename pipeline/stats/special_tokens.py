"""Count and summarize the ways in which special tokens get into the data by mistake.

- *Literals:* a special token's string in the text, such as `<|endoftext|>` in a web page. They are looked for in the
  text and not in the ids, so they are counted whether or not they became the token. The same search finds the strings
  of other well-known models, which tell of generated text. Those count only in a file's profile.
- *Doubled framing:* a text brings its own BOS or EOS, right beside the one that framing inserts.
- *Unbalanced markers:* a row opens `<|user|>` and never closes it, or closes it without opening it.

The last two are looked for in the ids, and can occur only if literals become tokens. Each search runs over a whole
batch at once, whose rows lie end to end, so each must take care to stop at the borders of rows.
"""

from dataclasses import replace
from typing import NamedTuple

import ahocorasick_rs
import numpy as np

from pipeline.arrays import Ints, Ragged
from pipeline.read.batch import Batch
from pipeline.stats.counts import Occurrences, Profile
from pipeline.stats.examples import Excerpt, with_command
from pipeline.stats.model import MarkerPair, SpecialToken
from pipeline.stats.tally import Tally
from pipeline.tokenizer.framing import Framed, Framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_names import is_reserved, marker_pairs

# How many bytes an excerpt shows on each side of the token's string.
_EXCERPT_MARGIN = 40
# What marks the start or the end of a text or a turn, in well-known models. The search is fast as long as all strings
# start with one of two characters.
_WELL_KNOWN_STRINGS = (
    *("<|endoftext|>", "<|startoftext|>", "<|endofprompt|>", "<|im_start|>", "<|im_end|>"),  # GPT, Qwen
    *("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>"),  # gpt-oss
    *("<|system|>", "<|user|>", "<|assistant|>"),  # Phi, GLM, Zephyr
    *("<s>", "</s>", "[INST]", "[/INST]", "<<SYS>>"),  # Llama 2, Mistral, T5
    *("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eot|>"),
    *("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"),  # Gemma
    *(f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")),  # DeepSeek
    *("<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),  # Command R
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"),
    *("[CLS]", "[SEP]", "[MASK]", "[UNK]", "[PAD]", "<unk>", "<pad>"),  # BERT, SentencePiece
)


class _Token(NamedTuple):
    id: int
    string: bytes  # in UTF-8


class _Pair(NamedTuple):
    opener: _Token
    closer: _Token


class _Matches(NamedTuple):
    """The literals that were found: for each, the index of its string among those searched for, and its row."""

    string_indices: Ints
    rows: Ints


class LiteralCounter:
    """Counts the strings of all special tokens, in one pass over a batch's text."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        # The tokenizer's own strings come first, and then those of other models.
        self._strings = list(dict.fromkeys([*spec.special, *_WELL_KNOWN_STRINGS]))
        self._searcher = ahocorasick_rs.BytesAhoCorasick([string.encode() for string in self._strings])

    def count(self, tally: Tally, batch: Batch, framed: Framed) -> None:
        all_strings = range(len(self._strings))
        if framed.chat is None:
            self._count(tally, batch, all_strings)
            return
        own_strings = all_strings[: len(self._spec.special)]
        other_strings = all_strings[len(self._spec.special) :]
        # The encoder hands over the content of those conversations that have one of this tokenizer's strings.
        self._count(tally, replace(batch, texts=[framed.chat.content]), own_strings)
        # It knows nothing of other models' strings, so those are looked for in the records, once for each conversation.
        self._count(tally, batch.take(np.flatnonzero(~batch.is_continuation)), other_strings)

    def _count(self, tally: Tally, batch: Batch, wanted: range) -> None:
        """Count the strings that have these indices."""
        matches = self._search(batch)
        for string_index in np.flatnonzero(np.bincount(matches.string_indices)).tolist():
            if string_index not in wanted:
                continue
            string = self._strings[string_index]
            encoded = string.encode()
            counts_by_row = np.bincount(matches.rows[matches.string_indices == string_index])
            if _can_overlap_itself(encoded):
                # The search finds `@@` twice in `@@@`, where a tokenizer finds it once.
                for row in np.flatnonzero(counts_by_row > 1).tolist():
                    counts_by_row[row] = sum(text.count(encoded) for text in _texts_of_row(batch, row))
            is_own = string in self._spec.special
            if is_own:
                _add_literals(tally, batch, _token(self._spec, string), counts_by_row)
            for name, first_row, end_row in batch.source_runs():
                if count := int(counts_by_row[first_row:end_row].sum()):
                    tally.add_profile(name, Profile(special_strings={string: count}))
                    tally.source(name).special_literals += count if is_own else 0

    def _search(self, batch: Batch) -> _Matches:
        indices = []
        rows = []
        for column in batch.texts:
            texts = Ragged.of(column)
            # Ask for overlapping matches. Otherwise a false match that spans two rows could hide a real one.
            found = self._searcher.find_matches_as_indexes(texts.values.data, overlapping=True)
            string_indices, starts, ends = np.array(found, np.int64).reshape(-1, 3).T
            start_rows = texts.owners(starts)
            # One text may end with `<|end` and the next begin with `|>`. That is no literal.
            is_within_row = ends <= texts.offsets[start_rows + 1]
            indices.append(string_indices[is_within_row])
            rows.append(start_rows[is_within_row])
        return _Matches(np.concatenate(indices), np.concatenate(rows))


def _can_overlap_itself(string: bytes) -> bool:
    return any(string.endswith(string[:length]) for length in range(1, len(string)))


def _add_literals(tally: Tally, batch: Batch, token: _Token, counts_by_row: Ints) -> None:
    rows = np.flatnonzero(counts_by_row)
    occurrences = tally.literals.setdefault(token.id, Occurrences())
    occurrences.count += int(counts_by_row.sum())
    occurrences.documents += len(rows)
    for row in rows[: occurrences.missing_excerpts].tolist():
        occurrences.places.append(_excerpt(batch, row, token.string))


def count_doubled_framing(tally: Tally, framed: Framed, framing: Framing) -> None:
    """Count the rows whose text starts or ends with the token that framing inserted there."""
    # A row's first and last pieces are each a token, or else the text, which has no id.
    bos_id = framing.pieces[0].id
    if bos_id is not None:
        tally.events["doubled_bos"] += _count_doubled_starts(framed.ids, framed.texts[0], bos_id)
    eos_id = framing.pieces[-1].id
    if eos_id is not None:
        tally.events["doubled_eos"] += _count_doubled_starts(_reversed(framed.ids), _reversed(framed.texts[-1]), eos_id)


def _count_doubled_starts(rows: Ragged, unframed_rows: Ragged, token_id: int) -> int:
    """Count the rows that start with this token twice, the second time from their text."""
    long_enough = np.flatnonzero((unframed_rows.lengths > 0) & (rows.lengths > 1))
    first_ids = unframed_rows.values[unframed_rows.offsets[long_enough]]
    starts = rows.offsets[long_enough[first_ids == token_id]]
    # By default, framing inserts nothing where the text has the token already, so the framed row must be checked too.
    return int(np.count_nonzero(rows.values[starts] == rows.values[starts + 1]))


def _reversed(rows: Ragged) -> Ragged:
    """Return the rows back to front, and each row back to front, so that ends become starts."""
    return Ragged(rows.values[::-1], rows.offsets[-1] - rows.offsets[::-1])


class MarkerCounter:
    """Counts the rows in which a pair of markers does not balance."""

    def __init__(self, spec: Spec) -> None:
        self._pairs = [
            _Pair(_token(spec, opener), _token(spec, closer)) for opener, closer in marker_pairs(spec.special)
        ]
        ids = []
        for pair in self._pairs:
            ids += [pair.opener.id, pair.closer.id]
        self.ids = np.array(ids, np.intp)

    def count(self, tally: Tally, batch: Batch, framed: Framed, present_ids: set[int]) -> None:
        """Check each pair whose opener or closer is among `present_ids`."""
        pairs = [pair for pair in self._pairs if pair.opener.id in present_ids or pair.closer.id in present_ids]
        if not pairs:
            return
        unframed_rows = Ragged.side_by_side(framed.texts)
        for pair in pairs:
            _count_unbalanced(tally, batch, unframed_rows, pair)


def _count_unbalanced(tally: Tally, batch: Batch, ids: Ragged, pair: _Pair) -> None:
    """Count the rows that close the marker when it is not open, or end with it open.

    Each opener is a step of +1 and each closer a step of -1. Their running sum is the depth. A row balances if the
    depth never falls below where the row started, and ends there too:

        ( ( ) )    1 2 1 0    balanced
        ( ) (      1 0 1      stays open
        ) (        -1 0       closes too early
    """
    marker_offsets = np.flatnonzero((ids.values == pair.opener.id) | (ids.values == pair.closer.id))
    if not len(marker_offsets):
        return
    steps = np.where(ids.values[marker_offsets] == pair.opener.id, 1, -1)
    rows, first_steps = np.unique(ids.owners(marker_offsets), return_index=True)
    # The depth runs on through the whole batch. `reduceat` then gives the minimum, or the sum, within each row.
    depth = np.cumsum(steps)
    depth_before_row = (depth - steps)[first_steps]
    closes_too_early = np.minimum.reduceat(depth, first_steps) < depth_before_row
    ends_at_other_depth = np.add.reduceat(steps, first_steps) != 0
    unbalanced = np.flatnonzero(closes_too_early | ends_at_other_depth)
    if not len(unbalanced):
        return

    occurrences = tally.unbalanced.setdefault(pair.opener.id, Occurrences())
    occurrences.count += len(unbalanced)
    occurrences.documents += len(unbalanced)
    steps_by_row = Ragged(steps, np.append(first_steps, len(steps)))
    for index in unbalanced[: occurrences.missing_excerpts].tolist():
        occurrences.places.append(_excerpt_of_fault(batch, int(rows[index]), pair, steps_by_row[index]))


def _excerpt_of_fault(batch: Batch, row: int, pair: _Pair, steps: Ints) -> Excerpt:
    """Return the text around the first marker that closes nothing, or else around the first that stays open."""
    depth_after = np.cumsum(steps)
    if (depth_after < 0).any():
        marker = pair.closer
        faulty_step = np.argmax(depth_after < 0)
    else:
        marker = pair.opener
        depth_before = depth_after - steps
        # All before the last step up from depth 0 is balanced, so that step is the first opener that stays open.
        faulty_step = np.flatnonzero(depth_before == 0)[-1]
    earlier_occurrences = int(np.count_nonzero(steps[:faulty_step] == steps[faulty_step]))
    return _excerpt(batch, row, marker.string, skip=earlier_occurrences)


def _excerpt(batch: Batch, row: int, string: bytes, skip: int = 0) -> Excerpt:
    """Return the text around the first occurrence of a string in a row, after skipping `skip` occurrences."""
    text = b"\n".join(_texts_of_row(batch, row))
    text_after = text.split(string, skip + 1)[-1]  # all that follows the wanted occurrence
    start = max(0, len(text) - len(text_after) - len(string))
    excerpt = text[max(0, start - _EXCERPT_MARGIN) : start + len(string) + _EXCERPT_MARGIN]
    source, record = batch.source_and_row(row)
    return Excerpt(source, record, excerpt.decode("utf-8", "ignore"))  # the margins may cut a character


def _texts_of_row(batch: Batch, row: int) -> list[bytes]:
    """Return a row's text in UTF-8. A pair of texts, such as a question and a passage, gives two."""
    return [column[row].as_buffer().to_pybytes() for column in batch.texts]


def _token(spec: Spec, string: str) -> _Token:
    return _Token(spec.special[string], string.encode())


def summarize_special_tokens(tally: Tally, spec: Spec) -> list[SpecialToken]:
    summaries = []
    for token, token_id in spec.special.items():
        count = int(tally.tokens[token_id])
        literals = tally.literals.get(token_id, Occurrences())
        summary = SpecialToken(
            id=token_id,
            token=token,
            roles=[name for name, role in spec.roles.items() if role.token == token],
            reserved=is_reserved(token),
            used=count > 0,
            inserted=tally.inserted[token_id],
            from_text=count - tally.inserted[token_id],
            literals=literals.count,
            documents=literals.documents,
            places=list(map(with_command, literals.places)),
        )
        summaries.append(summary)
    return summaries


def summarize_markers(tally: Tally, spec: Spec) -> list[MarkerPair]:
    summaries = []
    for opener, closer in marker_pairs(spec.special):
        unbalanced = tally.unbalanced.get(spec.special[opener], Occurrences())
        summaries.append(MarkerPair(opener, closer, unbalanced.documents, list(map(with_command, unbalanced.places))))
    return summaries
