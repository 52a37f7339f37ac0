"""The recipe: everything that decides the rows, and nothing else.

Its hash is part of every part's name. An entry added later must be left out at its default, or
every existing output would ask for a rebuild.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec
import xxhash

from pipeline.errors import RefusedError

Setting = str | bool | int | float | list[str] | None
Settings = Mapping[str, Setting]


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))


class _Common(msgspec.Struct, rename={"probes": "ids of probe texts", "dtype": "output.dtype"}):
    tokenizer: str
    probes: str
    dtype: Literal["uint16", "uint32"]
    framing: str


class Recipe:
    """`entries` is what the manifest shows. The reader and the encoder each add their own to the common ones."""

    def __init__(self, entries: Settings) -> None:
        self.entries = dict(entries)
        common = msgspec.convert(self.entries, _Common)
        self.tokenizer = common.tokenizer
        self.dtype = common.dtype
        self.framing = common.framing
        self.id = digest(self.entries)

    @classmethod
    def from_stored(cls, value: object) -> "Recipe":
        return cls(msgspec.convert(value, dict[str, Setting]))

    def to_stored(self) -> Settings:
        return self.entries

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


def differences(saved: Settings, present: Settings) -> list[str]:
    return [
        f"{key}: saved {saved.get(key)!r}, present {present.get(key)!r}"
        for key in dict.fromkeys([*present, *saved])
        if saved.get(key) != present.get(key)
    ]


def recipe_refusal(root: str, found: list[str]) -> RefusedError:
    return RefusedError(
        f"{root} was made with a different recipe:\n  " + "\n  ".join(found),
        "Restore these settings, use another output.dir, or replace every row with output.rebuild=true.",
    )
