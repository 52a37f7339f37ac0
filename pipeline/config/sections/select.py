"""The keys that filter documents, remove duplicates, and hold out a validation split."""

import math
from dataclasses import dataclass
from typing import Any

from pipeline.config.commands import Group
from pipeline.config.key import FRACTION, SEED, Between, NoEffect, Section, key
from pipeline.errors import ConfigError

QUALITY_RULE_SETS = ("gopher", "repetition", "fineweb")

_WITHOUT_VALIDATION = NoEffect(
    lambda config: not config.select.validation_fraction, "without select.validation_fraction"
)
_WITHOUT_BENCHMARKS = NoEffect(lambda config: not config.select.benchmarks, "without select.benchmarks")
_WITHOUT_DEDUP = NoEffect(lambda config: config.select.dedup_mode == "off", "without select.dedup")


def _false_as_off(mode: str) -> str:
    """Undo YAML's reading of a bare `off` as false."""
    return "off" if str(mode) == "False" else mode


@dataclass(kw_only=True)
class SelectConfig(Section):
    """Which of an output's documents [go into a pack or an export](selection.md). The output itself never changes."""

    READ_BY = (Group.SELECTS,)

    # Filters.
    min_tokens: int | None = key(None, "Documents with fewer tokens than this are left out.", limits=Between(0))
    max_tokens: int | None = key(None, "Documents with more tokens than this are left out.", limits=Between(1))
    where: list[str] = key(
        [],
        "Conditions that a document must meet to be taken, such as `['score>=3']`. They can test `id` (the record "
        "id), `source` (the input file's path), `length` (the number of tokens) and any of `corpus.keep_fields`.",
        manual="selection.md#conditions",
    )
    blocked_domains: Any = key(
        None,
        "A file that has one domain on each line, or a list of such files. A document whose URL is in one of the "
        "domains is left out. The files may be compressed, or lie in a folder or an archive.",
        manual="selection.md#blocked-domains",
        one_or_many=True,
    )
    url_field: str = key(
        "url",
        "The field that holds a document's URL. It must have been among the `corpus.keep_fields` when the corpus was "
        "tokenized.",
        no_effect=[NoEffect(lambda config: not config.select.blocked_domains, "without select.blocked_domains")],
    )
    quality: list[str] = key(
        [],
        "The sets of quality rules for web text to apply. A document that breaks a rule is left out.",
        manual="selection.md#quality",
        choices=QUALITY_RULE_SETS,
    )
    thresholds: dict[str, float | None] = key(
        {},
        "Your own threshold for a quality rule, as in `select.thresholds.min_words=20`. `null` turns the rule off.",
    )

    # The validation split.
    validation_fraction: float = key(
        0.0,
        "The share of documents to hold out of training, as a validation split.",
        manual="duplicates.md#a-validation-split",
        limits=Between(0, 0.999),
    )
    split_seed: int = key(
        0, "The random seed that decides which documents are held out.", limits=SEED, no_effect=[_WITHOUT_VALIDATION]
    )
    split_by: str = key(
        "auto",
        "The value that decides whether a document goes into training or validation. Documents with the same value "
        "land in the same split. `auto` uses the record id, or the token ids of a document that has none. You can "
        "also give `id` (the record id), `ids` (the token ids), `source` (the input file's path) or one of "
        "`corpus.keep_fields`.",
        no_effect=[_WITHOUT_VALIDATION],
    )
    forget_held_out: bool = key(
        False,
        "A pack or an export remembers which documents it has held out for validation, and refuses settings that "
        "would move them into training. Set this to true to allow the move.",
    )
    max_lost_fraction: float = key(
        0.5,
        "Protects an existing pack, export or selection from a wrong filter or a shrunken output. The command counts "
        "the documents that pass the filters. If that count has fallen by more than this share since the folder was "
        "written, the command is refused and the folder stays as it is.",
        limits=FRACTION,
    )

    # Quotations of test sets.
    benchmarks: list[str] = key(
        [],
        "Files or folders with test sets. A document that quotes one of them is left out.",
        manual="selection.md#benchmark-leaks",
    )
    benchmark_fields: list[str] = key(
        [],
        "The fields of the test sets' records whose text is looked for.",
        default_text="all fields",
        no_effect=[_WITHOUT_BENCHMARKS],
    )
    overlap_words: int = key(
        13,
        "How many consecutive words a document must share with a test set to count as quoting it.",
        limits=Between(3, 200),
        no_effect=[_WITHOUT_BENCHMARKS],
    )

    # Duplicates.
    dedup: str = key(
        "off",
        "Whether copies of earlier documents are left out. `exact` finds identical documents, `near` also finds "
        "slightly edited ones, and `off` keeps all.",
        manual="duplicates.md#duplicates",
        choices=["off", "exact", "near"],
        normalize=_false_as_off,
    )
    dedup_by: str | None = key(
        None,
        "Looks for copies only within each group of documents. Give `folder` to group by the corpus's folders, or "
        "name one of `corpus.keep_fields`.",
        no_effect=[_WITHOUT_DEDUP],
    )
    keep_best: str | None = key(
        None,
        "Chooses which of several copies stays: the copy with the highest value of this field. Give one of "
        "`corpus.keep_fields`, such as a score or a date, or `id` (the record id), `source` (the input file's path) "
        "or `length` (the number of tokens).",
        default_text="the first copy stays",
        manual="duplicates.md#duplicates",
        no_effect=[_WITHOUT_DEDUP],
    )
    similarity: float = key(
        0.8,
        "How alike two documents must be to count as near copies, as the Jaccard similarity of their sequences of "
        "five words.",
        limits=Between(0.1, 1),
        no_effect=[NoEffect(lambda config: config.select.dedup != "near", "without select.dedup=near")],
    )

    dir: str | None = key(
        None,
        "A folder in which `select` writes a report, and the list of the documents that are left out. Without it, the "
        "command only prints counts.",
        manual="selection.md#what-select-writes",
        read_by=["select", "verify", "purge", "gc", "pin", "unpin"],
    )

    @property
    def dedup_mode(self) -> str:
        """The value of `dedup` as one of its three choices."""
        return _false_as_off(self.dedup)

    @property
    def ranks_copies(self) -> bool:
        """Whether `keep_best` is in effect."""
        return bool(self.keep_best) and self.dedup_mode != "off"

    def check(self) -> None:
        if (self.min_tokens or 0) > (self.max_tokens or math.inf):
            raise ConfigError(
                "select.min_tokens is more than select.max_tokens, so no document would be left.",
                "Lower the first, or raise the second.",
            )
