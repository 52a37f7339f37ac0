"""The content of manifest.json."""

from typing import Any

import msgspec

from pipeline.store.parts import Part
from pipeline.store.recipe import Recipe
from pipeline.version import FORMAT_VERSION


class Source(msgspec.Struct, frozen=True):
    path: str
    size: int
    digest: str


class Changes(msgspec.Struct, frozen=True):
    """Counts of source files, against the previous snapshot."""

    added: int
    changed: int
    removed: int
    unchanged: int

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in msgspec.structs.asdict(self).items())


class TokenizerInfo(msgspec.Struct, frozen=True):
    """`size` is one more than the largest id. `training` says how the vocabulary was learned, if here."""

    origin: str
    size: int
    role_ids: dict[str, int]
    training: dict[str, Any] | None


class EngineInfo(msgspec.Struct, frozen=True):
    """The engine last chosen and why, and how many units each engine made."""

    name: str
    reason: str
    units: dict[str, int] = {}


class StoredFile(msgspec.Struct, frozen=True):
    bytes: int
    checksum: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    snapshot: int
    previous: int | None
    created: str
    fingerprint: str
    documents: int
    tokens: int
    changes: Changes
    recipe: Recipe
    tokenizer: TokenizerInfo
    engine: EngineInfo
    software: dict[str, str]
    corpus: str
    passed_over: dict[str, int]
    files: dict[str, StoredFile]
    parts: list[Part]
    units: list[str]
    sources: list[Source]
