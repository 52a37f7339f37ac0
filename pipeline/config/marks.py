"""What the annotation of a key can say: the values that it may have, and what it affects."""

import math
from dataclasses import dataclass, fields
from typing import TypeVar

M = TypeVar("M")


@dataclass(frozen=True)
class Between:
    low: float
    high: float = math.inf

    def hold(self, value: float) -> bool:
        return self.low <= value <= self.high and math.isfinite(value)

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high:,}"


class _Names:
    def __init__(self, *names: str) -> None:
        self.names = names


class OneOf(_Names):
    """The values that a key may have."""


class ForFormats(_Names):
    """The formats whose readers the key is for."""


@dataclass(frozen=True)
class InRecipe:
    """The key changes what is read. A new one must not be in it `at_default`, or every output would need a rebuild."""

    at_default: bool = True


def marked(section: object, kind: type[M]) -> list[tuple[str, M]]:
    """The keys of a section that have a mark of this kind, each with its mark."""
    types = {item.name: item.type for item in fields(section)}  # type: ignore[arg-type]
    return [(name, mark) for name in types for mark in getattr(types[name], "__metadata__", ()) if type(mark) is kind]
