"""What a filter is.

A job uses a filter in four steps:

1. `configure` reads and checks its keys. `settings` then adds to the fingerprint, which decides whether a folder that
   was written earlier is still up to date.
2. `prepare` runs any phases that the filter needs first, such as building an index. A filter that reads the words of
   every document has a `signer`, so that it shares that work with others and the output keeps the result.
3. `find` judges batches of rows in the workers. For each row that it leaves out it gives a *match*: a number that says
   what the row failed on, such as the index of a condition. Only those numbers are stored and counted.
4. `describe` turns matches into words, for the list of removed documents, the report and the terminal.

A filter must define `reason`, `configure`, `find` and `describe`. All else has a default.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import pyarrow as pa

from pipeline.arrays import Ints, Mask
from pipeline.config import SelectConfig
from pipeline.execution.work import Work
from pipeline.selection.signatures import Signatures, Signer
from pipeline.selection.sources import MixInput, PartGroup, Sources

if TYPE_CHECKING:  # The figures have a field for each filter, so they cannot be imported before the filters are.
    from pipeline.selection.figures import SelectFigures

# The match of a row that passes. Any other match is 0 or more.
NO_MATCH = -1
_COMMONEST_MATCHES = 20


@dataclass(frozen=True)
class Reason:
    """Why a document was left out."""

    # Its name in results and in removed.parquet. It is stored, so it must never change.
    name: str
    # Its words in tables and messages, written to follow a count: "12 from blocked domains".
    label: str
    # How many of its documents the report shows, and a sentence to put above them.
    examples: int = 3
    examples_note: str = ""


class NearThreshold(NamedTuple):
    """A document whose value is close to the threshold of a rule, on one side of it."""

    # The rule, as a match of its filter.
    match: int
    fails: bool
    value: float
    threshold: float
    # The document's index among the rows that the filter was given.
    row: int


class Filter(ABC):
    """Leaves documents out by their own content or fields. It is sent to worker processes, so it must be picklable."""

    reason: ClassVar[Reason]

    @classmethod
    @abstractmethod
    def configure(cls, sources: Sources, options: SelectConfig) -> Self | None:
        """Return the filter for these keys, or None if they leave it off. Raise an error if they are wrong."""

    @abstractmethod
    def find(self, rows: pa.RecordBatch, source: MixInput, candidates: Ints) -> Ints:
        """Return a match, or NO_MATCH, for each of `candidates`.

        Those are the indices of the rows that no earlier filter has left out. `source.reader` reads the rows.
        """

    @abstractmethod
    def describe(self, matches: Ints) -> list[str | None]:
        """Return each match in words, or None where the reason says it all."""

    def settings(self) -> dict[str, Any]:
        """Return what decides the filter's results besides the `select.*` keys, which count by themselves.

        A filter that reads a file gives the file's digest here, under a name that ends in `_digests`. An entry with the
        name of a key replaces that key's value, which can keep a URL's password out of the folder.
        """
        return {}

    def prepare(self, work: Work, sources: Sources) -> Self:
        """Run the phases that the filter needs, and return a filter that has their results."""
        return self

    def signer(self) -> Signer | None:
        """Return what computes the filter's signatures, if the output should keep some for it."""
        return None

    def with_signatures(self, signatures: Signatures) -> Self:
        """Return a filter that can read what its signer has computed."""
        return self

    def add_columns(self, group: PartGroup, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Add columns that `find` needs to the batches of a group, such as its signatures."""
        return batches

    def count_unspaced(self, rows: pa.RecordBatch, included: Mask) -> int:
        """Count the included rows that the filter cannot fully judge, because their script has no spaces."""
        return 0

    # The rest is for results and reports. `counts` says how many documents each match has left out.

    def listed_matches(self, counts: Counter[int]) -> list[int]:
        """Return the matches that get a row in the table of rules."""
        return [match for match, _ in counts.most_common(_COMMONEST_MATCHES)]

    def figures(self, counts: Counter[int]) -> dict[str, Any]:
        """Return the values of any fields of `SelectFigures` that are this filter's alone."""
        return {}

    def matched_text(self, match: int) -> str:
        """Return a text for the report to show beside a document with this match."""
        return ""

    def near_thresholds(self, group: PartGroup, source: MixInput, matches: Ints, stays: Mask) -> list[NearThreshold]:
        """Return the rows of a group that are closest to each threshold, so that a user can judge the thresholds.

        `matches` has this filter's match for each row, and `stays` says which rows no step has left out.
        """
        return []

    def warn(self, figures: "SelectFigures") -> None:  # noqa: B027 (most filters have nothing to warn of)
        """Log a warning if the finished selection's figures show something that the user may not expect."""
