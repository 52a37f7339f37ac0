"""The manifest of an output's snapshot: what the snapshot consists of, and how it was made.

These structs are the content of manifest.json, which docs/output.md describes for users. Their field names are part of
the stored format. Unknown fields are refused as damage, so a field that was added later is left out of the file while
it has its default (`omit_defaults`). Earlier releases can then still read most outputs.
"""

import msgspec

from pipeline.output.receipts import belongs_to
from pipeline.output.recipe import Recipe, Setting, digest
from pipeline.storage.parts import Part
from pipeline.version import FORMAT_VERSION


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SourceFile(_Strict, frozen=True, omit_defaults=True):
    """A file of the corpus.

    A very large corpus gets larger units of work. `scale` is how many times the usual size this file's units have.
    """

    path: str
    size: int
    digest: str
    scale: int = 1


class Changes(_Strict, frozen=True):
    """How many source files have changed in each way since the previous snapshot."""

    added: int
    changed: int
    removed: int
    unchanged: int

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in msgspec.structs.asdict(self).items())


class TokenizerInfo(_Strict, frozen=True):
    """The tokenizer that made the rows."""

    # The path, Hub id or preset that the user gave.
    origin: str
    # One more than the largest id.
    size: int
    # The ids of the special tokens by their roles, such as "eos".
    role_ids: dict[str, int]
    # The settings with which tokenmill trained the vocabulary, or None if it did not.
    training: dict[str, Setting] | None


class EncoderInfo(_Strict, frozen=True, omit_defaults=True):
    """The encoder that turned records into rows.

    `layout` describes a row in words, for a person. `revision` is raised when a fault in the encoder is corrected.
    """

    name: str
    layout: str
    revision: int = 1


class EngineInfo(_Strict, frozen=True):
    """The tokenizing library that the last run chose, and why. `units` counts the units that each engine has made."""

    name: str
    reason: str
    units: dict[str, int] = {}


class BlocklistInfo(_Strict, frozen=True):
    """The blocklist that was applied: how many `ids` it has, and how many of them `matched` a record."""

    digest: str
    ids: int
    matched: int


class StoredFile(_Strict, frozen=True):
    bytes: int
    checksum: str


class Manifest(_Strict, frozen=True, kw_only=True):
    """The whole of manifest.json. `snapshot` is this snapshot's number, and `previous` that of the one before."""

    format_version: int = FORMAT_VERSION
    snapshot: int
    previous: int | None
    # Only after a rollback: the snapshot whose rows this one has.
    restores: int | msgspec.UnsetType = msgspec.UNSET
    created: str
    # The process that wrote this file. If it died before its commit, the next run may take over the number.
    writer: str
    # A hash of the parts' checksums, which therefore identifies the rows.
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
    # How many files of the corpus were not read, by reason.
    passed_over: dict[str, int]
    blocklist: BlocklistInfo | None = None
    # The files in the snapshot's folder, by name.
    files: dict[str, StoredFile]
    # The files of rows, in order, and the ids of the units that made them.
    parts: list[Part]
    units: list[str]
    sources: list[SourceFile]

    @property
    def rows(self) -> int:
        """The number of rows. It exceeds `documents` if some conversations have several rows."""
        return sum(part.rows for part in self.parts)

    @property
    def scales(self) -> dict[str, int]:
        return {source.path: source.scale for source in self.sources}

    @property
    def required_format(self) -> int:
        """The earliest format whose readers know all the fields that this manifest stores."""
        if self.restores:
            return 3
        has_later_fields = self.encoder.revision > 1 or any(source.scale > 1 for source in self.sources)
        return 2 if has_later_fields else 1

    @property
    def is_chat(self) -> bool:
        return self.encoder.name in ("chat", "preference")

    @property
    def framing_ids(self) -> list[int]:
        """The ids of the special tokens that may stand before or after a document's text."""
        roles = self.tokenizer.role_ids
        return [roles[role] for role in ("bos", "eos", "cls", "sep") if role in roles]

    @property
    def blocklist_digest(self) -> str:
        return self.blocklist.digest if self.blocklist else ""

    def contradiction(self) -> str | None:
        """Say how the fields contradict each other, or return None. This finds damage in an unsealed manifest."""
        owners = {belongs_to(part) for part in self.parts}
        if not owners.issubset(self.units):
            return "has a part that belongs to none of its units"
        if self.fingerprint != fingerprint_of(self.parts):
            return "has a fingerprint that is not that of its parts"
        rows_agree = self.rows == self.documents or (self.is_chat and self.rows > self.documents)
        tokens_agree = sum(part.tokens for part in self.parts) == self.tokens
        if not (rows_agree and tokens_agree):
            return "has totals that are not those of its parts"
        return None


def fingerprint_of(parts: list[Part]) -> str:
    """Return a short hash of the content of these files, in this order."""
    return digest([part.checksum for part in parts])[:16]
