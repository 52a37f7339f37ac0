"""Let some characters stand for special tokens, where those tokens' own strings are ordinary text."""

from functools import cached_property

import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.tokenizer.engines.reference import Engine, TokenizersEngine, private_names, reachable_specials, renamed
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.spec import Spec


class Markers:
    """`tokens` has the token for each character."""

    def __init__(self, spec: Spec, tokens: dict[str, str]) -> None:
        self._spec = spec
        self.tokens = tokens

    @cached_property
    def engine(self) -> TokenizersEngine:
        """With a copy of the tokenizer in which the characters are those tokens' names."""
        spec = self._spec
        names = private_names(reachable_specials(spec)) | {token: name for name, token in self.tokens.items()}
        tokenizer = renamed(spec.effective, names)
        added = [t | {"special": False} if t["content"] in self.tokens else t for t in tokenizer["added_tokens"]]
        return TokenizersEngine(compile_tokenizer(tokenizer | {"added_tokens": added}), spec.files.origin, "text")


class WithMarkers:
    """Only the texts that have one are encoded again."""

    def __init__(self, inner: Engine, markers: Markers) -> None:
        self.name = inner.name
        self._inner = inner
        self._markers = markers

    def encode(self, texts: pa.Array) -> Ragged:
        import pyarrow.compute as pc

        ids = self._inner.encode(texts)
        rows = pc.indices_nonzero(pc.match_substring_regex(texts, "|".join(self._markers.tokens)))
        return ids.replace_rows(arrays.view(rows), self._markers.engine.encode(texts.take(rows))) if len(rows) else ids

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        return self.encode(texts).ended(end)
