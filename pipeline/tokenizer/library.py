"""Give the rest of the project one interface to the `tokenizers` library, whichever version is installed.

We support version 1, which is faster, and version 0.23, which `transformers` requires. Their interfaces differ.
`compile_tokenizer` returns a `Compiled` under version 1, and under 0.23 a subclass that makes it behave the same.

One difference cannot be hidden: 0.23 has older Unicode tables, so a few rare characters get other ids.
`recipe_entries_of_library` records that, so that one output never mixes the ids of both.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
import tokenizers

from pipeline.arrays import Ragged
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.template import steps, template

VERSION: str = tokenizers.__version__
# Whether the installed version is 0.23, and not version 1.
IS_OLD = VERSION.startswith("0.")
# The normalizers and pre-tokenizers whose result depends on the library's Unicode tables.
_STEPS_WITH_UNICODE_TABLES = {
    *("NFC", "NFD", "NFKC", "NFKD", "StripAccents", "Lowercase", "BertNormalizer"),
    *("BertPreTokenizer", "Digits", "Punctuation", "UnicodeScripts", "Whitespace"),
}
# The environment variable that tells 0.23 whether it may start threads.
_PARALLELISM = "TOKENIZERS_PARALLELISM"


def compile_tokenizer(tokenizer: Json, on_parsed: Callable[[], None] = lambda: None) -> "Compiled":
    """Load the content of a tokenizer.json into the library, or raise ValueError if the library refuses it.

    `on_parsed` is called at the point from which the work needs no interpreter lock. 0.23 has no such point, and never
    calls it.
    """
    return _OldCompiled(tokenizer) if IS_OLD else Compiled(tokenizer, on_parsed)


def try_encode(compiled: "Compiled", text: str, *, as_text: bool = False) -> list[int]:
    """Return the ids of a text, or none if the tokenizer cannot encode it. This suits probing a faulty tokenizer."""
    try:
        return compiled.encode(text, as_text=as_text)
    except ValueError:
        return []


def use_one_thread() -> None:
    """Keep the library to one thread, as suits a worker process. 0.23 is kept to one in each call instead."""
    if not IS_OLD:
        tokenizers.set_max_threads(1)


def recipe_entries_of_library(tokenizer: Json) -> dict[str, str]:
    """Return what the recipe must say about the library: nothing, unless 0.23 could give other ids than version 1."""
    used_steps = [*steps(tokenizer.get("normalizer")), *steps(tokenizer.get("pre_tokenizer"))]
    if IS_OLD and any(step["type"] in _STEPS_WITH_UNICODE_TABLES for step in used_steps):
        return {"Unicode tables": "those of tokenizers 0.23"}
    return {}


class Compiled:
    """A tokenizer that the library has loaded. It encodes without the template's tokens, which framing adds.

    With `as_text`, the string of a special token is encoded as ordinary text. A text that the library cannot encode
    raises ValueError.
    """

    def __init__(self, tokenizer: Json, on_parsed: Callable[[], None]) -> None:
        parsed = tokenizers.Tokenizer.from_str(msgspec.json.encode(tokenizer).decode())
        on_parsed()
        self._inner: Any = parsed.compile()

    @property
    def added_ids(self) -> dict[str, int]:
        """The id that the library gave each added token, which need not be the declared one."""
        return {token.content: id for id, token in self._inner.added_tokens.items()}

    def encode(self, text: str, *, as_text: bool = False) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False, encode_special_tokens=as_text).ids)

    def encode_batch(self, texts: list[str], *, as_text: bool) -> Ragged:
        encodings = self._inner.encode_batch(texts, add_special_tokens=False, encode_special_tokens=as_text)
        return Ragged.from_rows([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings], np.uint32)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=skip_special_tokens))

    def id_to_token(self, id: int) -> str | None:
        token: str | None = self._inner.id_to_token(id)
        return token


class _OldCompiled(Compiled):
    """The same interface and behaviour on `tokenizers` 0.23."""

    def __init__(self, tokenizer: Json) -> None:
        with _single_threaded(), _failures_as_value_errors():
            self._inner = tokenizers.Tokenizer.from_str(msgspec.json.encode(tokenizer).decode())
        _require_each_text_once(tokenizer)
        self._special_ids = {id for id, token in self._inner.get_added_tokens_decoder().items() if token.special}
        # The ByteLevel decoder of 0.23 takes an added "ü" for the byte that this letter stands for in the byte
        # alphabet. So `decode` writes such tokens itself.
        self._misdecoded_tokens: dict[int, str] = {}
        if any(step["type"] == "ByteLevel" for step in steps(tokenizer.get("decoder"))):
            self._misdecoded_tokens = {id: token for token, id in self.added_ids.items() if not token.isascii()}

    @property
    def added_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in sorted(self._inner.get_added_tokens_decoder().items())}

    def encode(self, text: str, *, as_text: bool = False) -> list[int]:
        return list(self.encode_batch([text], as_text=as_text).values.tolist())

    def encode_batch(self, texts: list[str], *, as_text: bool) -> Ragged:
        self._inner.encode_special_tokens = as_text
        with _single_threaded(), _failures_as_value_errors():
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_rows([np.array(encoding.ids, np.uint32) for encoding in encodings], np.uint32)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if skip_special_tokens:
            ids = [id for id in ids if id not in self._special_ids]
        texts = []
        for is_misdecoded, run in groupby(ids, self._misdecoded_tokens.__contains__):
            if is_misdecoded:
                texts += [self._misdecoded_tokens[id] for id in run]
            else:
                texts.append(super().decode(list(run), skip_special_tokens=False))
        return "".join(texts)


def _require_each_text_once(tokenizer: Json) -> None:
    """Refuse a template such as "$A $A", as version 1 does and 0.23 does not."""
    for is_pair, expected_texts in ((False, [0]), (True, [0, 1])):
        texts = [piece.text for piece in template(tokenizer, pair=is_pair) if piece.text is not None]
        if sorted(texts) != expected_texts:
            raise ValueError("the post-processor's template must have each text exactly once")


@contextmanager
def _single_threaded() -> Iterator[None]:
    """Keep 0.23 from starting threads, which would not survive the fork of a worker."""
    previous = os.environ.get(_PARALLELISM)
    os.environ[_PARALLELISM] = "false"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_PARALLELISM]
        else:
            os.environ[_PARALLELISM] = previous


@contextmanager
def _failures_as_value_errors() -> Iterator[None]:
    """Raise ValueError where 0.23 raises a bare Exception, or panics because a pattern backtracks too much."""
    try:
        yield
    except BaseException as error:
        # The class of a Rust panic cannot be imported, so it is recognized by its name.
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        raise ValueError(str(error)) from None
