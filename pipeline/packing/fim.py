"""Fill-in-the-middle: split a piece of text at two characters, and encode it again with its middle last."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline import arrays
from pipeline.arrays import Ints, Ragged, scramble
from pipeline.config import EncodeConfig, PackConfig
from pipeline.errors import ConfigError
from pipeline.output.columns import IDS, TOKEN_TYPES, TokenColumn
from pipeline.selection.documents import Documents, inside_framing, seeded_keys
from pipeline.selection.sources import Sources
from pipeline.tokenizer.engines.choice import Engines, choose_engines
from pipeline.tokenizer.files import TOKENIZER, Files, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# A piece that is cut from a long document leaves this much of its row for the markers and for the split words.
ROOM = 16
_CALL_TOKENS = 500_000
_CHECKED_CHARACTERS = 2000
_NO_SPACE: dict[str, Json] = {"Metaspace": {"prepend_scheme": "never"}, "ByteLevel": {"add_prefix_space": False}}
# Prefix, suffix and middle, as StarCoder, SantaCoder, Qwen and DeepSeek name them. Code Llama has another layout.
_KNOWN_MARKERS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)


@dataclass(frozen=True)
class Infiller:
    """`spec` puts no space in front of a text. `framing` has the tokens that may stand around one."""

    spec: Spec
    markers: list[int]
    framing: list[int]
    eos: list[int]
    options: PackConfig
    uncut: list[int]
    columns: list[TokenColumn]

    @classmethod
    def of(cls, sources: Sources, options: PackConfig) -> "Infiller":
        if options.strategy == "concat":
            raise ConfigError(
                "pack.strategy=concat would cut rearranged pieces.", "Use pack.strategy=best_fit or none."
            )
        if options.strategy == "best_fit" and options.length < 2 * ROOM:
            raise ConfigError(
                f"pack.length={options.length} is too short for pack.fim_rate.", f"Give at least {2 * ROOM}."
            )
        if TOKEN_TYPES in sources.columns:
            raise ConfigError("Pairs of texts cannot be rearranged.", "Drop pack.fim_rate.")
        spec = Spec.merge(_without_added_space(sources.inputs[0].snapshot.spec().files))
        roles = sources.inputs[0].snapshot.manifest.tokenizer.role_ids
        framing = [id for source in sources.inputs for id in source.framing]
        eos = [roles["eos"]] if "eos" in roles else []
        return cls(spec, _find_markers(spec, options.fim_tokens), framing, eos, options, sources.uncut, sources.columns)

    @cached_property
    def _engines(self) -> Engines:
        return choose_engines(self.spec, EncodeConfig())

    @cached_property
    def _token_text(self) -> Ragged:
        """The bytes of each id. Special tokens and markers are no text, so they get a byte that UTF-8 lacks."""
        token_text = TokenText.of_spec(self.spec)
        found = [b"\xff"] * self.spec.size
        for token, id in self.spec.vocab.items():
            if token not in self.spec.special and id not in self.markers:
                found[id] = token_text.bytes_of(token)
        return Ragged.from_bytes(found)

    def _decode(self, ids: Ragged) -> list[bytes]:
        return list(ids.spell(self._token_text).as_binary().to_pylist())

    def rearrange(self, pieces: Documents, counts: Counter[str]) -> Documents:
        """Each copy of a document has a key of its own, and so other splits."""
        keys = scramble(
            arrays.view(pieces.metadata["key"]) + seeded_keys(self.options.seed, arrays.view(pieces.metadata["start"]))
        )
        draws = np.column_stack([scramble(keys + seed) / 2.0**64 for seed in seeded_keys(1, np.arange(4))])
        is_text = ~np.isin(arrays.view(pieces.metadata["origin"]), self.uncut)
        chosen = np.flatnonzero(is_text & (draws[:, 0] < self.options.fim_rate))
        ids = pieces.column(IDS)
        ends = np.flatnonzero(np.diff(np.cumsum(pieces.lengths[chosen]) // _CALL_TOKENS)) + 1
        new: dict[int, Ints] = {}
        for call in filter(len, np.split(chosen, ends)):
            made = self._rearranged(ids.take(call), draws[call, 1:].tolist())
            new |= {int(call[place]): row for place, row in made.items()}
        counts.update(fim=len(new), fim_skipped=len(chosen) - len(new))
        rows = Ragged.from_rows(list(new.values()), ids.values.dtype)
        columns = {IDS: ids.replace_rows(list(new), rows)}
        for column in self.columns:
            absent = Ragged(np.full(len(rows.values), column.absent, column.dtype), rows.offsets)
            columns[column.name] = pieces.column(column.name).replace_rows(list(new), absent)
        return Documents(
            {name: column.values for name, column in columns.items()}, columns[IDS].offsets, pieces.metadata
        )

    def _rearranged(self, pieces: Ragged, draws: list[list[float]]) -> dict[int, Ints]:
        """Those that decode to their own text again, and still fit a row."""
        starts, ends = inside_framing(pieces, self.framing)
        texts = self._decode(pieces.slices(starts, ends))
        stretches = [part for text, (_, *cuts) in zip(texts, draws, strict=True) for part in _split(text, cuts)]
        encoded = self._encode(stretches)
        again = self._decode(Ragged(encoded.values, encoded.offsets[::3]))
        (before, after, between) = np.array(self.markers).reshape(3, 1)
        made = {}
        for row, text in enumerate(texts):
            if not text or again[row] != text:
                continue
            prefix, middle, suffix = (encoded[3 * row + step] for step in range(3))
            if draws[row][0] < self.options.fim_spm_rate:
                body = [before, after, suffix, between, prefix, middle]
            else:
                body = [before, prefix, after, suffix, between, middle]
            head = pieces.values[pieces.offsets[row] : starts[row]]
            tail = pieces.values[ends[row] : pieces.offsets[row + 1]]
            # EOS teaches the model where a middle ends, also in a piece from inside a document.
            ids = np.concatenate(
                [head, *body, tail if len(tail) else np.array(self.eos)], dtype=head.dtype, casting="unsafe"
            )
            if self.options.strategy == "none" or len(ids) <= self.options.length:
                made[row] = ids
        return made

    def _encode(self, texts: list[str]) -> Ragged:
        if not self._engines.agree([text[:_CHECKED_CHARACTERS] for text in texts[:3]]):
            self._engines.fall_back("the engines disagree on a rearranged piece")
        return self._engines.active.encode(arrays.strings(texts))


def _split(utf8: bytes, shares: list[float]) -> tuple[str, str, str]:
    """Prefix, middle and suffix. All are empty if the piece starts or ends inside a character, or is no text."""
    try:
        text = utf8.decode()
    except UnicodeDecodeError:
        text = ""
    first, second = sorted(int(share * (len(text) + 1)) for share in shares)
    return text[:first], text[first:second], text[second:]


def _find_markers(spec: Spec, given: list[str]) -> list[int]:
    remedy = "Name three of its tokens: pack.fim_tokens=[PREFIX,SUFFIX,MIDDLE]."
    if given and not len(set(given)) == len(given) == 3:
        raise ConfigError(f"pack.fim_tokens={given} is not three different tokens.", remedy)
    for names in [given] if given else _KNOWN_MARKERS:
        if all(name in spec.vocab for name in names):
            return [spec.vocab[name] for name in names]
    absent = ", ".join(name for name in given if name not in spec.vocab)
    raise ConfigError(f"The tokenizer has no {absent or 'known fill-in-the-middle markers'}.", remedy)


def _without_added_space(files: Files) -> Files:
    """A SentencePiece tokenizer puts a space in front of each text, and a middle or a suffix must not gain one."""

    def plain(step: Any) -> Any:
        if isinstance(step, list):
            return [plain(item) for item in step if not (isinstance(item, dict) and item.get("type") == "Prepend")]
        if not isinstance(step, dict):
            return step
        return {key: plain(value) for key, value in step.items()} | _NO_SPACE.get(step.get("type", ""), {})

    file = files.by_kind[TOKENIZER]
    data = file.data | {name: plain(file.data.get(name)) for name in ("normalizer", "pre_tokenizer")}
    return replace(files, by_kind=files.by_kind | {TOKENIZER: replace(file, data=data)})
