"""Let masking put special tokens into a text, although the strings of special tokens are encoded as plain text.

Masking may replace an e-mail address with a special token such as `<EMAIL>`. In "text" mode it cannot just write that
string, which would be encoded like an `<EMAIL>` that the document had all along. So it writes a *marker*: a single
character that stands for the token. The texts that have a marker are then encoded with a copy of the tokenizer in
which the marker is that token's name.
"""

from functools import cached_property

import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ragged
from pipeline.tokenizer.engines.reference import (
    Engine,
    TokenizersEngine,
    private_names,
    renamed,
    specials_found_by_lookup,
)
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.spec import Spec


class Markers:
    """The markers of a run. `tokens` maps each marker to the special token that it stands for."""

    def __init__(self, spec: Spec, tokens: dict[str, str]) -> None:
        self._spec = spec
        self.tokens = tokens

    @cached_property
    def engine(self) -> TokenizersEngine:
        """The engine that turns markers into their tokens. It is compiled only when a text first has one."""
        spec = self._spec
        hidden_names = private_names(specials_found_by_lookup(spec))
        marker_names = {token: marker for marker, token in self.tokens.items()}
        tokenizer = renamed(spec.effective, hidden_names | marker_names)
        added_tokens = []
        for token in tokenizer["added_tokens"]:
            if token["content"] in self.tokens:
                token = token | {"special": False}  # so that it matches even in "text" mode
            added_tokens.append(token)
        compiled = compile_tokenizer(tokenizer | {"added_tokens": added_tokens})
        return TokenizersEngine(compiled, spec.files.origin, "text")


class WithMarkers:
    """An `Engine` that encodes a batch with `inner`, and then encodes again the texts that have a marker."""

    def __init__(self, inner: Engine, markers: Markers) -> None:
        self.name = inner.name
        self._inner = inner
        self._markers = markers

    def encode(self, texts: pa.Array) -> Ragged:
        import pyarrow.compute as pc

        ids = self._inner.encode(texts)
        any_marker = "|".join(self._markers.tokens)
        marked_rows = pc.indices_nonzero(pc.match_substring_regex(texts, any_marker))
        if not len(marked_rows):
            return ids
        marked_ids = self._markers.engine.encode(texts.take(marked_rows))
        return ids.replace_rows(arrays.view(marked_rows), marked_ids)

    def encode_ended(self, texts: pa.Array, end: int) -> Ragged:
        return self.encode(texts).ended(end)
