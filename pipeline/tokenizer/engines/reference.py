"""The interface of an engine, and the reference engine, which calls the `tokenizers` library.

The reference adds one thing to the library. In "text" mode, the string of a special token in a document must not
become that token. The library has a switch for that, but it only stops the search for added tokens. If the special
token is also an entry of the model's vocabulary, as `</s>` is in T5's, the model still finds it. So the reference
encodes with a private copy of the tokenizer, in which such entries keep their ids under names that no text contains.
"""

from typing import Protocol

import pyarrow as pa

from pipeline.arrays import Ragged
from pipeline.errors import TokenizerError
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import Compiled, compile_tokenizer, try_encode
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec


class Engine(Protocol):
    """Anything that turns a column of texts into rows of ids."""

    name: str

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text, without framing."""

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        """Return the ids of each text, with the id `end` after them.

        This is a method of the engine because gigatoken can do it without copying the ids.
        """


class TokenizersEngine:
    """The reference engine. `origin` names the tokenizer in error messages."""

    name = "tokenizers"

    def __init__(self, compiled: Compiled, origin: str, special_tokens: str) -> None:
        self._compiled = compiled
        self._origin = origin
        self._as_text = special_tokens == "text"

    @classmethod
    def of_spec(cls, spec: Spec, special_tokens: str) -> "TokenizersEngine":
        """Return the reference for a tokenizer. It shares the spec's compiled tokenizer, unless entries are hidden."""
        to_hide = specials_found_by_lookup(spec) if special_tokens == "text" else set()
        compiled = compile_tokenizer(renamed(spec.effective, private_names(to_hide))) if to_hide else spec.compiled
        return cls(compiled, spec.files.origin, special_tokens)

    def encode(self, texts: pa.Array) -> Ragged:
        try:
            return self._compiled.encode_batch(texts.to_pylist(), as_text=self._as_text)
        except ValueError as error:
            raise TokenizerError(
                f"The tokenizer {self._origin} cannot encode a document: {error}",
                "If that is about a limit on backtracking, correct the pre-tokenizer's pattern in tokenizer.json. "
                "Otherwise run `tokenmill validate` without validate.ignore, to find the cause.",
            ) from None

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        return self.encode(texts).ended(end)


def specials_found_by_lookup(spec: Spec) -> set[str]:
    """Return the special tokens that the model finds in a text by looking up a whole entry. Renaming hides those."""
    if spec.model_type == "Unigram":
        return set(spec.special) & set(spec.model_vocab)
    return _specials_from_model(spec) - specials_built_by_merges(spec)


def specials_built_by_merges(spec: Spec) -> set[str]:
    """Return the special tokens that a BPE model builds from ordinary text, such as a pad token "!".

    Those cannot be hidden without changing the ids of ordinary text, so validation reports them.
    """
    if spec.model_type != "BPE":
        return set()
    produced = _specials_from_model(spec)
    if produced and spec.model.get("ignore_merges"):
        # Such a model first looks each word up, so it also produces entries that no merge builds.
        merge_results = set(map("".join, spec.merges.pairs()))
        return {token for token in produced if len(token) == 1 or token in merge_results}
    return produced


def _specials_from_model(spec: Spec) -> set[str]:
    """Return the special tokens whose string gives their id even in "text" mode. Unk does not count."""
    unk = model_unk(spec.stored)
    produced = set()
    for token, id in spec.special.items():
        # The token is tried twice, since the start of a text may get a `▁` that prevents a match.
        if token != unk and id in try_encode(spec.compiled, f"{token}\n{token}", as_text=True):
            produced.add(token)
    return produced


def private_names(tokens: set[str]) -> dict[str, str]:
    """Return a new name for each token. It is made of code points that Unicode never assigns, so no text has it."""
    return {token: f"\U0010fffe\x00{number}\U0010ffff" for number, token in enumerate(sorted(tokens))}


def renamed(tokenizer: Json, names: dict[str, str]) -> Json:
    """Return a copy of a tokenizer.json in which each token in `names` has its new name, and its old id.

    The copy has no post-processor, since that may refer to the old names.
    """
    model = dict(tokenizer["model"])
    is_unigram = isinstance(model["vocab"], list)
    if is_unigram:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(token, token): id for token, id in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]

    added_tokens = []
    for token in tokenizer["added_tokens"]:
        if token["content"] in names:
            # The normalizer of a Unigram tokenizer might change the new name, so it is not applied.
            normalized = token["normalized"] and not is_unigram
            token = token | {"content": names[token["content"]], "normalized": normalized}
        added_tokens.append(token)
    return tokenizer | {"added_tokens": added_tokens, "post_processor": None, "model": model}
