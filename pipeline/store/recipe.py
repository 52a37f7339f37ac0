"""The recipe: everything that decides the rows, and nothing else.

Its hash is part of every part's name. A key added later must be left out at its default, or every
existing output would ask for a rebuild.
"""

import codecs
from typing import Any

import msgspec
import xxhash

from pipeline.config import Config
from pipeline.tokenizer.engine import plain_ids
from pipeline.tokenizer.framing import Framing
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.spec import Spec
from pipeline.version import FORMAT_VERSION

Recipe = dict[str, Any]
_CORPUS_KEYS = (
    "format",
    "text_field",
    "pair_field",
    "id_field",
    "keep_fields",
    "delimiter",
    "quoted",
    "text_unit",
    "separator",
    "newlines",
)


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))


def make_recipe(spec: Spec, framing: Framing, config: Config) -> Recipe:
    return {
        "format_version": FORMAT_VERSION,
        "tokenizer": spec.digest,
        # Not the library's version: an upgrade matters only if it changes ids.
        "ids of probe texts": digest([plain_ids(spec.compiled, text) for text in ALL_PROBES]),
        "framing": framing.describe(),
        "encode.special_tokens": config.encode.special_tokens,
        "output.dtype": spec.dtype(config.output.dtype),
        "corpus.encoding": codecs.lookup(config.corpus.encoding).name,
        "corpus.max_record_mb": float(config.corpus.max_record_mb),
        **{f"corpus.{key}": getattr(config.corpus, key) for key in _CORPUS_KEYS},
    }


def differences(saved: Recipe, present: Recipe) -> list[str]:
    return [
        f"{key}: saved {saved.get(key)!r}, present {present.get(key)!r}"
        for key in dict.fromkeys([*present, *saved])
        if saved.get(key) != present.get(key)
    ]
