"""The interface of an engine, and the reference engine: the `tokenizers` library."""

from typing import Protocol

import pyarrow as pa

from pipeline.arrays import Ragged
from pipeline.errors import TokenizerError
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import Compiled, compile_tokenizer, plain_ids
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec


class Engine(Protocol):
    name: str

    def encode(self, texts: pa.Array) -> Ragged:
        """The ids of each text, without framing."""

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        """The same with this id after each text, which an engine may add for less than a copy would cost."""


class TokenizersEngine:
    name = "tokenizers"

    def __init__(self, compiled: Compiled, origin: str, special_tokens: str) -> None:
        self._compiled = compiled
        self._origin = origin
        self._as_text = special_tokens == "text"

    @classmethod
    def of_spec(cls, spec: Spec, special_tokens: str) -> "TokenizersEngine":
        hidden = reachable_specials(spec) if special_tokens == "text" else set()
        compiled = compile_tokenizer(renamed(spec.effective, private_names(hidden))) if hidden else spec.compiled
        return cls(compiled, spec.files.origin, special_tokens)

    def encode(self, texts: pa.Array) -> Ragged:
        try:
            return self._compiled.encode_batch(texts.to_pylist(), as_text=self._as_text)
        except ValueError as error:
            raise TokenizerError(
                f"{self._origin} cannot encode a document: {error}",
                "If a limit of backtracking is exceeded, mend the pre-tokenizer's pattern in tokenizer.json. "
                "Otherwise see what `tokenmill validate` says with no rule waived.",
            ) from None

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        return self.encode(texts).ended(end)


def merged_specials(spec: Spec) -> set[str]:
    """The special tokens that a BPE model builds from ordinary text."""
    reached = {t for t in _spelled(spec) if spec.model_type == "BPE"}
    if reached and spec.model.get("ignore_merges"):
        merged = set(map("".join, spec.merges.pairs()))
        return {token for token in reached if len(token) == 1 or token in merged}
    return reached


def _spelled(spec: Spec) -> set[str]:
    """The special tokens whose id comes out of the model itself, given their string."""
    return {
        token
        for token, id in spec.special.items()
        if token != model_unk(spec.stored) and id in plain_ids(spec.compiled, f"{token}\n{token}", as_text=True)
    }


def reachable_specials(spec: Spec) -> set[str]:
    """The special tokens that a model would look up as whole entries, even in text mode."""
    if spec.model_type == "Unigram":
        return set(spec.special) & set(spec.model_vocab)
    return _spelled(spec) - merged_specials(spec)


def private_names(tokens: set[str]) -> dict[str, str]:
    """Names that no text holds."""
    return {token: f"\U0010fffe\x00{number}\U0010ffff" for number, token in enumerate(sorted(tokens))}


def renamed(tokenizer: Json, names: dict[str, str]) -> Json:
    """A private copy in which these tokens keep their ids under other names."""
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, list):
        vocab = [[names.get(piece, piece), score] for piece, score in vocab]
    else:
        vocab = {names.get(token, token): id for token, id in vocab.items()}
    added = [
        token | {"content": names[token["content"]], "normalized": token["normalized"] and isinstance(vocab, dict)}
        if token["content"] in names
        else token
        for token in tokenizer["added_tokens"]
    ]
    model = tokenizer["model"] | {"vocab": vocab}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return tokenizer | {"added_tokens": added, "post_processor": None, "model": model}
