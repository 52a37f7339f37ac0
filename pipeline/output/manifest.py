"""The content of manifest.json."""

import msgspec

from pipeline.output.receipts import belongs_to
from pipeline.output.recipe import Recipe, Setting, digest
from pipeline.storage.parts import Part
from pipeline.version import FORMAT_VERSION


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SourceFile(_Strict, frozen=True, omit_defaults=True):
    """`scale` is that of its units."""

    path: str
    size: int
    digest: str
    scale: int = 1


class Changes(_Strict, frozen=True):
    """Counts of source files, against the previous snapshot."""

    added: int
    changed: int
    removed: int
    unchanged: int

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in msgspec.structs.asdict(self).items())


class TokenizerInfo(_Strict, frozen=True):
    """`size` is one more than the largest id. `training` says how the vocabulary was learned, if here."""

    origin: str
    size: int
    role_ids: dict[str, int]
    training: dict[str, Setting] | None


class EncoderInfo(_Strict, frozen=True, omit_defaults=True):
    """`layout` is how a row is laid out, in words for a person. `revision` is that of the encoder's code."""

    name: str
    layout: str
    revision: int = 1


class EngineInfo(_Strict, frozen=True):
    """The engine last chosen and why, and how many units each engine made."""

    name: str
    reason: str
    units: dict[str, int] = {}


class BlocklistInfo(_Strict, frozen=True):
    """How many `ids` the list has, and how many of them `matched` a record."""

    digest: str
    ids: int
    matched: int


class StoredFile(_Strict, frozen=True):
    bytes: int
    checksum: str


class Manifest(_Strict, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    snapshot: int
    previous: int | None
    created: str
    writer: str
    fingerprint: str
    documents: int
    tokens: int
    changes: Changes
    recipe: Recipe
    tokenizer: TokenizerInfo
    encoder: EncoderInfo
    engine: EngineInfo
    software: dict[str, str]
    corpus: str
    passed_over: dict[str, int]
    blocklist: BlocklistInfo | None = None
    files: dict[str, StoredFile]
    parts: list[Part]
    units: list[str]
    sources: list[SourceFile]

    @property
    def rows(self) -> int:
        """More than the documents where a conversation has several."""
        return sum(part.rows for part in self.parts)

    @property
    def scales(self) -> dict[str, int]:
        return {source.path: source.scale for source in self.sources}

    @property
    def is_of_newest_format(self) -> bool:
        """Whether it has a field that a reader of format 1 would take for damage."""
        return self.encoder.revision > 1 or any(source.scale > 1 for source in self.sources)

    @property
    def is_chat(self) -> bool:
        return self.encoder.name in ("chat", "preference")

    @property
    def framing_ids(self) -> list[int]:
        """The ids that may stand around a document's own."""
        roles = self.tokenizer.role_ids
        return [roles[role] for role in ("bos", "eos", "cls", "sep") if role in roles]

    @property
    def blocklist_digest(self) -> str:
        return self.blocklist.digest if self.blocklist else ""

    def contradiction(self) -> str | None:
        """Where its fields disagree with each other, if they do."""
        if not set(map(belongs_to, self.parts)) <= set(self.units):
            return "has a part that belongs to none of its units"
        if self.fingerprint != fingerprint_of(self.parts):
            return "has a fingerprint that is not that of its parts"
        has_its_rows = self.rows == self.documents or (self.is_chat and self.rows > self.documents)
        if not has_its_rows or sum(part.tokens for part in self.parts) != self.tokens:
            return "has totals that are not those of its parts"
        return None


def fingerprint_of(parts: list[Part]) -> str:
    return digest([part.checksum for part in parts])[:16]
