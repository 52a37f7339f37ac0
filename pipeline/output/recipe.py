"""The *recipe* of an output: every setting that decides its rows, and nothing else.

The tokenizer and the text field are in it. The number of workers is not. The recipe's hash is part of every unit's id,
so work that was done with another recipe is never reused. A run whose recipe differs from the published one is refused
unless the user asks for a rebuild.

A new setting must be left out of the recipe while it has its default. Otherwise the hash of every existing output
would change, and each would ask for a rebuild.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec
import xxhash

from pipeline.errors import RefusedError

Setting = str | bool | int | float | list[str] | None
Settings = Mapping[str, Setting]


class _CommonEntries(msgspec.Struct, rename={"probes": "ids of probe texts", "dtype": "output.dtype"}):
    """The entries that every recipe must have."""

    tokenizer: str
    probes: str
    dtype: Literal["uint16", "uint32"]
    framing: str


class Recipe:
    """A recipe's `entries`, as the manifest shows them, and their hash, `id`.

    The corpus reader and the encoder each add entries to the common ones. `tokenizer` is a hash of the tokenizer's
    content, and `framing` describes the special tokens around each document.
    """

    def __init__(self, entries: Settings) -> None:
        self.entries = dict(entries)
        common = msgspec.convert(self.entries, _CommonEntries)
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


def digest(value: object) -> str:
    """Return a hash of any value that can be written as JSON. The order of a dict's keys does not count."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))


def differences(saved: Settings, present: Settings) -> list[str]:
    """Return a line for each entry in which two recipes differ, for `recipe_refusal`."""
    lines = []
    for key in dict.fromkeys([*present, *saved]):
        if saved.get(key) != present.get(key):
            lines.append(f"{key}: saved {saved.get(key)!r}, present {present.get(key)!r}")
    return lines


def recipe_refusal(root: str, lines: list[str]) -> RefusedError:
    return RefusedError(
        f"{root} was made with a different recipe:\n  " + "\n  ".join(lines),
        "Restore these settings, use another output.dir, or replace every row with output.rebuild=true.",
    )
