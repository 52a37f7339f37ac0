"""The `tokenizers` library, in version 1 or in 0.23, which `transformers` needs. No other module knows which."""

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
IS_OLD = VERSION.startswith("0.")
# These read Unicode tables, of which 0.23 has older ones.
_BY_UNICODE_TABLES = {
    *("NFC", "NFD", "NFKC", "NFKD", "StripAccents", "Lowercase", "BertNormalizer"),
    *("BertPreTokenizer", "Digits", "Punctuation", "UnicodeScripts", "Whitespace"),
}


class Compiled:
    """It never adds a template's tokens. What the library refuses is a ValueError."""

    def __init__(self, tokenizer: Json, on_parsed: Callable[[], None]) -> None:
        parsed = tokenizers.Tokenizer.from_str(msgspec.json.encode(tokenizer).decode())
        on_parsed()
        self._inner: Any = parsed.compile()

    @property
    def added_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in self._inner.added_tokens.items()}

    def encode(self, text: str, *, as_text: bool = False) -> list[int]:
        """With `as_text`, a special token's string is ordinary text."""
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
    def __init__(self, tokenizer: Json) -> None:
        with _as_in_version_1():
            self._inner = tokenizers.Tokenizer.from_str(msgspec.json.encode(tokenizer).decode())
        for is_pair, wanted in ((False, [0]), (True, [0, 1])):
            if sorted(p.text for p in template(tokenizer, pair=is_pair) if p.text is not None) != wanted:
                raise ValueError("the post-processor's template must have each text exactly once")
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps(tokenizer.get("decoder")))
        self._as_written = {id: token for token, id in self.added_ids.items() if is_byte_level and not token.isascii()}

    @property
    def added_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in sorted(self._inner.get_added_tokens_decoder().items())}

    def encode(self, text: str, *, as_text: bool = False) -> list[int]:
        return list(self.encode_batch([text], as_text=as_text).values.tolist())

    def encode_batch(self, texts: list[str], *, as_text: bool) -> Ragged:
        self._inner.encode_special_tokens = as_text
        with _as_in_version_1():
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_rows([np.array(encoding.ids, np.uint32) for encoding in encodings], np.uint32)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Its byte-level decoder would take an added `ü` for the byte that this letter stands for."""
        if skip_special_tokens:
            return super().decode(ids, skip_special_tokens=True)
        return "".join(
            "".join(map(self._as_written.__getitem__, run)) if is_added else self._inner.decode(list(run), False)
            for is_added, run in groupby(ids, self._as_written.__contains__)
        )


@contextmanager
def _as_in_version_1() -> Iterator[None]:
    """With one thread, which a fork survives. 0.23 raises a bare Exception, and panics where a pattern runs away."""
    name = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(name)
    os.environ[name] = "false"
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        raise ValueError(str(error)) from None
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def compile_tokenizer(tokenizer: Json, on_parsed: Callable[[], None] = lambda: None) -> Compiled:
    """After `on_parsed`, the rest of the work needs no interpreter lock. 0.23 has no such moment."""
    return _OldCompiled(tokenizer) if IS_OLD else Compiled(tokenizer, on_parsed)


def plain_ids(compiled: Compiled, text: str, *, as_text: bool = False) -> list[int]:
    """Empty if the model cannot encode the text."""
    try:
        return compiled.encode(text, as_text=as_text)
    except ValueError:
        return []


def use_one_thread() -> None:
    if not IS_OLD:
        tokenizers.set_max_threads(1)


def recipe_entries_of_library(tokenizer: Json) -> dict[str, str]:
    """None under version 1, or where both versions give the same ids."""
    used = {step["type"] for name in ("normalizer", "pre_tokenizer") for step in steps(tokenizer.get(name))}
    return {"Unicode tables": "those of tokenizers 0.23"} if IS_OLD and used & _BY_UNICODE_TABLES else {}
