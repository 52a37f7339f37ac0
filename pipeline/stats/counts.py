"""The counts of one unit, as its receipt stores them, and the sum of many."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

import msgspec
import numpy as np
import numpy.typing as npt
from backports import zstd

from pipeline.corpus.batch import Reject

Int64s = npt.NDArray[np.int64]
FIRST_PLACES = 3
FIRST_REJECTS = 5
LONG_DOCUMENT = 8192
LEAST_SAMPLE = 50
SAMPLE_THRESHOLD = 2**64 // 256
_SHOWN_LOSSES = 2
_LARGE = 255


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    """`show`, here and in the other examples, is the command that opens the document. Receipts have none."""

    source: str
    row: int
    excerpt: str
    show: str = ""


class Loss(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """An excerpt of a sampled document, and what its ids decode to."""

    source: str
    row: int
    whitespace_only: bool
    before: str
    after: str
    show: str = ""


class Example(msgspec.Struct, frozen=True, omit_defaults=True):
    """The start of the first conversation, in stretches that are trained on or not."""

    source: str
    row: int
    stretches: list[tuple[str, bool]]
    show: str = ""


class Occurrences(msgspec.Struct):
    """How often something was seen, in how many documents, and where first."""

    count: int = 0
    documents: int = 0
    places: list[Place] = []

    def add(self, other: "Occurrences") -> None:
        self.count += other.count
        self.documents += other.documents
        self.places += other.places[: FIRST_PLACES - len(self.places)]


class SourceCounts(msgspec.Struct, forbid_unknown_fields=True):
    source: str
    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    whitespace_tokens: int = 0
    unk_tokens: int = 0
    special_literals: int = 0
    empty: int = 0
    rejected: int = 0
    blocked: int = 0

    def add(self, other: "SourceCounts") -> None:
        for name in SOURCE_FIGURES:
            setattr(self, name, getattr(self, name) + getattr(other, name))


SOURCE_FIGURES = SourceCounts.__struct_fields__[1:]


def total_of(sources: Collection[SourceCounts]) -> SourceCounts:
    return SourceCounts("", *(sum(getattr(source, name) for source in sources) for name in SOURCE_FIGURES))


class GroupCounts(msgspec.Struct, array_like=True):
    """`balance` has how much more often each byte is in the text than in what its tokens spell, where that differs."""

    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    unk_tokens: int = 0
    balance: dict[int, int] = {}

    def add(self, other: "GroupCounts") -> None:
        self.documents += other.documents
        self.tokens += other.tokens
        self.text_bytes += other.text_bytes
        self.unk_tokens += other.unk_tokens
        for byte, count in other.balance.items():
            self.balance[byte] = self.balance.get(byte, 0) + count


# For each way to group documents, the counts of each group. None where there are too many.
Groupings = dict[str, dict[str, GroupCounts] | None]


class SampleCounts(msgspec.Struct, frozen=True, array_like=True):
    """What the costly checks found in sampled documents: in one, or summed over many."""

    documents: int = 0
    tokens: int = 0
    tokens_saved: int = 0
    whitespace_loss: int = 0
    other_loss: int = 0

    def __add__(self, other: "SampleCounts") -> "SampleCounts":
        return SampleCounts(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))


class Counts(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """`tokens` counts each id, inserted or not. `lengths` counts documents by length, below LONG_DOCUMENT."""

    tokens: bytes
    inserted: dict[int, int]
    lengths: bytes
    long_lengths: list[int]
    literals: dict[int, Occurrences]
    unbalanced: dict[int, Occurrences]
    events: dict[str, int]
    kept_fields: dict[str, int]
    sources: list[SourceCounts]
    rejects: list[Reject]
    sampled: SampleCounts
    lowest: list[tuple[int, SampleCounts]]
    losses: list[tuple[int, Loss]] = []
    example: Example | None = None
    groups: Groupings = {}


def _pack(values: Int64s) -> bytes:
    """A byte for each count, then those that do not fit one. Publishing unpacks one of these for every unit."""
    data = np.minimum(values, _LARGE).astype(np.uint8).tobytes() + values[values >= _LARGE].astype("<i8").tobytes()
    options: dict[int, int] = {
        zstd.CompressionParameter.checksum_flag: 1,
        zstd.CompressionParameter.compression_level: 1,
    }
    return zstd.compress(data, options=options)


def _add_packed(total: Int64s, packed: bytes) -> None:
    data = zstd.decompress(packed)
    small = np.frombuffer(data, np.uint8, len(total))
    total += small
    total[np.flatnonzero(small == _LARGE)] += np.frombuffer(data, "<i8", offset=len(total)) - _LARGE


class Tally:
    """The sum of counts. Add them in the order of the rows, so that first places are the first."""

    def __init__(self, vocabulary_size: int) -> None:
        self.tokens = np.zeros(vocabulary_size, np.int64)
        self.inserted: Counter[int] = Counter()
        self.lengths = np.zeros(LONG_DOCUMENT, np.int64)
        self.long_lengths: Counter[int] = Counter()
        self.literals: dict[int, Occurrences] = {}
        self.unbalanced: dict[int, Occurrences] = {}
        self.events: Counter[str] = Counter()
        self.kept_fields: Counter[str] = Counter()
        self.sources: dict[str, SourceCounts] = {}
        self.rejects: list[Reject] = []
        self.sampled = SampleCounts()
        self.lowest: list[tuple[int, SampleCounts]] = []
        self.losses: list[tuple[int, Loss]] = []
        self.example: Example | None = None
        self.groups: Groupings = {}  # of one unit; `compare` adds up those that it is asked for

    def source(self, name: str) -> SourceCounts:
        return self.sources.get(name) or self.sources.setdefault(name, SourceCounts(name))

    def add(self, counts: Counts) -> None:
        _add_packed(self.tokens, counts.tokens)
        _add_packed(self.lengths, counts.lengths)
        self.inserted.update(counts.inserted)
        self.long_lengths.update(counts.long_lengths)
        self.events.update(counts.events)
        self.kept_fields.update(counts.kept_fields)
        for mine, theirs in ((self.literals, counts.literals), (self.unbalanced, counts.unbalanced)):
            for id, seen in theirs.items():
                mine.setdefault(id, Occurrences()).add(seen)
        for source in counts.sources:
            self.source(source.source).add(source)
        self.add_rejects(counts.rejects)
        self.add_losses(counts.losses)
        self.example = self.example or counts.example
        self.sampled += counts.sampled
        if self.sampled.documents < LEAST_SAMPLE:
            self.lowest = sorted(self.lowest + counts.lowest, key=lambda item: item[0])[:LEAST_SAMPLE]

    def add_rejects(self, rejects: Iterable[Reject]) -> None:
        """Keep the first few, and the first of every source, which tells why a whole file failed."""
        for reject in rejects:
            if len(self.rejects) < FIRST_REJECTS or self.rejects[-1].source != reject.source:
                self.rejects.append(reject)

    def would_show(self, key: int, *, whitespace_only: bool) -> bool:
        lower = [loss for own, loss in self.losses if own < key and loss.whitespace_only == whitespace_only]
        return len(lower) < _SHOWN_LOSSES

    def add_losses(self, losses: list[tuple[int, Loss]]) -> None:
        """Keep those of each kind whose documents have the lowest hashes."""
        if losses:
            ranked = sorted(self.losses + losses)
            kinds = ([item for item in ranked if item[1].whitespace_only == kind] for kind in (False, True))
            self.losses = [item for kind in kinds for item in kind[:_SHOWN_LOSSES]]

    def sampled_losses(self) -> list[Loss]:
        is_small = self.sampled.documents < LEAST_SAMPLE
        highest = max((key for key, _ in self.lowest), default=0) if is_small else SAMPLE_THRESHOLD - 1
        return [loss for key, loss in self.losses if key <= highest]

    def sample(self) -> SampleCounts:
        """The documents sampled at the fixed rate or, if those are too few, the lowest hashes."""
        if self.sampled.documents >= LEAST_SAMPLE:
            return self.sampled
        return sum((found for _, found in self.lowest), SampleCounts())

    def total(self) -> SourceCounts:
        return total_of(self.sources.values())

    def freeze(self) -> Counts:
        return Counts(
            tokens=_pack(self.tokens),
            inserted=dict(self.inserted),
            lengths=_pack(self.lengths),
            long_lengths=sorted(self.long_lengths.elements()),
            literals=self.literals,
            unbalanced=self.unbalanced,
            events=dict(self.events),
            kept_fields=dict(self.kept_fields),
            sources=sorted(self.sources.values(), key=lambda source: source.source),
            rejects=self.rejects,
            sampled=self.sampled,
            lowest=self.lowest if self.sampled.documents < LEAST_SAMPLE else [],
            losses=self.losses,
            example=self.example,
            groups=self.groups,
        )


E = TypeVar("E", Place, Loss, Example)


def with_command(example: E) -> E:
    """An output can be moved, so the command in stats.json is one to run in the output's folder."""
    return msgspec.structs.replace(example, show=show_command(".", example.source, example.row))


def show_command(output: str, source: str, row: int, snapshot: int | None = None) -> str:
    keys = {"output.dir": output, "snapshot": snapshot, "show.source": source, "show.row": row}
    return " ".join(["tokenmill show", *(_word(key, str(value)) for key, value in keys.items() if value is not None)])


def _word(key: str, value: str) -> str:
    """For a shell. A value that our command line would unquote, or take for null, first gets quotes for that."""
    if re.fullmatch(r"null|'.*'|\".*\"", value, re.DOTALL):
        value = "'" + value.replace("'", "\\'") + "'"
    if value.isprintable():
        return f"{key}={shlex.quote(value)}"
    return f"{key}=$'" + "".join(f"\\x{byte:02x}" for byte in value.encode()) + "'"
