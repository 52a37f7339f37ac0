"""Fill-in-the-middle (FIM): rearrange pieces of text so that a model learns to complete a gap.

A *piece* is a document or, if that is longer than a row, one of the lengths into which rows.py has cut it. The share
`pack.fim_rate` of the pieces is split at two random characters, and written in one of two orders:

    PSM    <prefix> def f(  <suffix> return x  <middle> x):  EOS
    SPM    <prefix> <suffix> return x  <middle> def f(  x):  EOS

The split is between characters and not tokens, since a user's cursor can stand inside a token. So each chosen piece is
decoded, split, and tokenized again in three parts. It is left as it was if those parts do not decode to its text again,
or if it would no longer fit its row.

This happens after long documents are cut, so that each row holds a complete example. Every random choice comes from a
hash of the piece's key, so the result does not depend on how the work is divided.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, scramble
from pipeline.config import EncodeConfig, PackConfig
from pipeline.encode.reader import inside_framing
from pipeline.errors import ConfigError
from pipeline.output.columns import IDS, TokenColumn
from pipeline.selection.documents import Documents, seeded_keys
from pipeline.selection.sources import Sources
from pipeline.tokenizer.engines.choice import Engines, choose_engines
from pipeline.tokenizer.files import TOKENIZER, Files, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# A piece that is cut from a long document leaves this many tokens of its row free, for the markers and for the words
# that the split breaks into more tokens.
ROOM = 16
# About this many tokens are rearranged at a time, to bound the memory.
_BATCH_TOKENS = 500_000
# The fast engine is compared with the reference on this much of the first piece of every batch.
_CHECKED_CHARACTERS = 2000
# For each kind of pre-tokenizer that can put a space before a text, the setting that stops it.
_NO_SPACE: dict[str, Json] = {"Metaspace": {"prepend_scheme": "never"}, "ByteLevel": {"add_prefix_space": False}}
# The markers of prefix, suffix and middle, as StarCoder, SantaCoder, Qwen and DeepSeek name them. Code Llama is not
# here, because it has another layout.
_KNOWN_MARKERS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)


class _Draws(NamedTuple):
    """The random numbers of one chosen piece, each between 0 and 1."""

    order: float
    one_split: float
    other_split: float


@dataclass(frozen=True)
class Infiller:
    """Rearranges pieces of documents for one pack."""

    # The sources' tokenizer, changed so that it puts no space before a text.
    spec: Spec
    # The ids of the prefix, suffix and middle markers.
    markers: list[int]
    # The ids that may stand before or after a text, such as BOS and EOS.
    framing_ids: list[int]
    # The id of EOS, or nothing if the tokenizer has none.
    eos: list[int]
    options: PackConfig
    # The indices of the sources whose rows must stay as they are, such as conversations.
    unsplittable: list[int]
    token_columns: list[TokenColumn]

    @classmethod
    def of(cls, sources: Sources, options: PackConfig) -> "Infiller":
        if options.strategy == "concat":
            raise ConfigError(
                "pack.strategy=concat would cut rearranged pieces.", "Use pack.strategy=best_fit or none."
            )
        if options.length and options.length < 2 * ROOM:
            raise ConfigError(
                f"pack.length={options.length} is too short for pack.fim_rate.", f"Give at least {2 * ROOM}."
            )
        # All sources have the same tokenizer.
        snapshot = sources.inputs[0].snapshot
        spec = Spec.merge(_without_added_space(snapshot.spec().files))
        role_ids = snapshot.manifest.tokenizer.role_ids
        return cls(
            spec=spec,
            markers=_find_markers(spec, options.fim_tokens),
            framing_ids=[token_id for source in sources.inputs for token_id in source.reader.framing_ids],
            eos=[role_ids["eos"]] if "eos" in role_ids else [],
            options=options,
            unsplittable=sources.unsplittable,
            token_columns=sources.token_columns,
        )

    def rearrange(self, pieces: Documents, counts: Counter[str]) -> Documents:
        """Return the pieces with a share of them rearranged, and count those as `fim` or `fim_skipped` in `counts`."""
        # Each repetition of a document in a mix has a key of its own, and so is split at other characters.
        document_keys = arrays.view(pieces.metadata["key"])
        keys = scramble(document_keys + seeded_keys(self.options.seed, arrays.view(pieces.metadata["start"])))
        # Four random numbers for each piece: one says whether it is chosen, and the others are its `_Draws`.
        draws = np.column_stack([scramble(keys + seed) / 2.0**64 for seed in seeded_keys(1, np.arange(4))])
        may_split = ~np.isin(arrays.view(pieces.metadata["origin"]), self.unsplittable)
        chosen = np.flatnonzero(may_split & (draws[:, 0] < self.options.fim_rate))

        ids = pieces.column(IDS)
        batch_numbers = np.cumsum(pieces.lengths[chosen]) // _BATCH_TOKENS
        batches = np.split(chosen, np.flatnonzero(np.diff(batch_numbers)) + 1)
        new_ids: dict[int, Ints] = {}
        for batch in filter(len, batches):
            batch_draws = list(map(_Draws._make, draws[batch, 1:].tolist()))
            for index, piece_ids in self._rearrange_batch(ids.take(batch), batch_draws).items():
                new_ids[int(batch[index])] = piece_ids
        counts.update(fim=len(new_ids), fim_skipped=len(chosen) - len(new_ids))
        return self._with_new_ids(pieces, new_ids)

    def _rearrange_batch(self, pieces: Ragged, draws: list[_Draws]) -> dict[int, Ints]:
        """Return the new ids of each piece that can be rearranged, by its index."""
        starts, ends = inside_framing(pieces, self.framing_ids)
        texts = self._decode(pieces.slices(starts, ends))
        part_texts: list[str] = []
        for text, draw in zip(texts, draws, strict=True):
            part_texts += _split(text, draw)
        # Every three rows are the prefix, the middle and the suffix of one piece.
        parts = self._encode(part_texts)
        texts_again = self._decode(Ragged(parts.values, parts.offsets[::3]))

        # Each marker is an array of one id, so that it can be concatenated.
        prefix_marker, suffix_marker, middle_marker = np.array(self.markers).reshape(3, 1)
        rearranged = {}
        for index, text in enumerate(texts):
            if not text or texts_again[index] != text:
                continue
            prefix, middle, suffix = (parts[3 * index + step] for step in range(3))
            if draws[index].order < self.options.fim_spm_rate:
                body = [prefix_marker, suffix_marker, suffix, middle_marker, prefix, middle]
            else:
                body = [prefix_marker, prefix, suffix_marker, suffix, middle_marker, middle]
            opening = pieces.values[pieces.offsets[index] : starts[index]]
            closing = pieces.values[ends[index] : pieces.offsets[index + 1]]
            if not len(closing):
                # EOS teaches the model where a middle ends, so a piece from inside a document gets one too.
                closing = np.array(self.eos)
            ids = np.concatenate([opening, *body, closing], dtype=opening.dtype, casting="unsafe")
            if self.options.length is None or len(ids) <= self.options.length:
                rearranged[index] = ids
        return rearranged

    def _with_new_ids(self, pieces: Documents, new_ids: dict[int, Ints]) -> Documents:
        """Replace the ids of some pieces. Those are plain text, so their other columns get the default value."""
        indices = list(new_ids)
        new_rows = Ragged.from_rows(list(new_ids.values()), pieces.tokens[IDS].dtype)
        ids = pieces.column(IDS).replace_rows(indices, new_rows)
        tokens = {IDS: ids.values}
        for column in self.token_columns:
            defaults = Ragged(np.full(len(new_rows.values), column.absent, column.dtype), new_rows.offsets)
            tokens[column.name] = pieces.column(column.name).replace_rows(indices, defaults).values
        return Documents(tokens, ids.offsets, pieces.metadata)

    def _encode(self, texts: list[str]) -> Ragged:
        parts_of_first_piece = texts[:3]
        if not self._engines.agree([text[:_CHECKED_CHARACTERS] for text in parts_of_first_piece]):
            self._engines.fall_back("the engines disagree on a rearranged piece")
        return self._engines.active.encode(arrays.strings(texts))

    def _decode(self, ids: Ragged) -> list[bytes]:
        return list(ids.decode(self._token_bytes).as_binary().to_pylist())

    @cached_property
    def _engines(self) -> Engines:
        return choose_engines(self.spec, EncodeConfig())

    @cached_property
    def _token_bytes(self) -> Ragged:
        """The bytes of each id.

        Special tokens and markers get the byte 0xFF, which is not valid UTF-8. A piece that has one inside then fails
        to decode, and is left alone.
        """
        token_text = TokenText.of_spec(self.spec)
        by_id = [b"\xff"] * self.spec.size
        for token, token_id in self.spec.vocab.items():
            if token not in self.spec.special and token_id not in self.markers:
                by_id[token_id] = token_text.bytes_of(token)
        return Ragged.from_bytes(by_id)


def _split(utf8: bytes, draws: _Draws) -> tuple[str, str, str]:
    """Return the prefix, the middle and the suffix. All are empty if the piece is not valid UTF-8.

    That happens to a piece that was cut from its document in the middle of a character.
    """
    try:
        text = utf8.decode()
    except UnicodeDecodeError:
        return "", "", ""
    first, second = sorted(int(draw * (len(text) + 1)) for draw in (draws.one_split, draws.other_split))
    return text[:first], text[first:second], text[second:]


def _find_markers(spec: Spec, given: list[str]) -> list[int]:
    """Return the ids of the markers that the user names, or else of the first known set that the tokenizer has."""
    remedy = "Name three of its tokens: pack.fim_tokens=[PREFIX,SUFFIX,MIDDLE]."
    if given and (len(given) != 3 or len(set(given)) != 3):
        raise ConfigError(f"pack.fim_tokens={given} is not three different tokens.", remedy)
    candidates = [given] if given else _KNOWN_MARKERS
    for names in candidates:
        if all(name in spec.vocab for name in names):
            return [spec.vocab[name] for name in names]
    absent = ", ".join(name for name in given if name not in spec.vocab)
    raise ConfigError(f"The tokenizer has no {absent or 'known fill-in-the-middle markers'}.", remedy)


def _without_added_space(files: Files) -> Files:
    """Return a tokenizer's files, changed so that it puts no space before a text.

    SentencePiece tokenizers do that, and would turn the middle "x):" into " x):".
    """
    file = files.by_kind[TOKENIZER]
    steps = {name: _step_without_space(file.data.get(name)) for name in ("normalizer", "pre_tokenizer")}
    return replace(files, by_kind=files.by_kind | {TOKENIZER: replace(file, data=file.data | steps)})


def _step_without_space(node: Any) -> Any:
    """Copy the JSON of a normalizer or pre-tokenizer, without `Prepend` steps and with the settings of `_NO_SPACE`."""
    if isinstance(node, list):
        kept = [item for item in node if not (isinstance(item, dict) and item.get("type") == "Prepend")]
        return list(map(_step_without_space, kept))
    if isinstance(node, dict):
        copy = {key: _step_without_space(value) for key, value in node.items()}
        return copy | _NO_SPACE.get(node.get("type", ""), {})
    return node
