"""Define what a rule is, and keep the list of all rules.

A rule is a decorated function that is named after a defect:

    @rule("warning", "Set padding to null.")
    def stored_padding(subject: Subject) -> Iterator[Problem]:
        '''The tokenizer is saved with padding.'''
        if subject.spec.stored.get("padding"):
            yield Problem(TOKENIZER, "padding", "Padding is stored in the file.")

The function's name, with hyphens, is the rule's name, which users write in `validate.ignore`. Its docstring is its
entry in docs/rules.md, so that describes the defect to a user, and notes for maintainers go into comments. The
decorator has the severity and the remedy. Every rule also needs a case in tests/validation/test_rules.py.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from pipeline.config import EncodeConfig
from pipeline.encode.chat.answers import AnswerFinder
from pipeline.encode.chat.templates import ChatFormat
from pipeline.errors import TokenizerError, some
from pipeline.tokenizer.framing import Framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Subject:
    """What the rules look at: a tokenizer, and the settings with which it will be used."""

    spec: Spec
    # Works out the framing. That is put off until a rule asks for it, since a faulty tokenizer may have no ids.
    frame: Callable[[Spec], Framing]
    encode: EncodeConfig
    dtype: str  # the value of `output.dtype`
    vocab_size: int | None  # the size to train or borrow, from `train.vocab_size`; the present size is `spec.size`
    for_run: bool = False  # whether a corpus is about to be encoded, which is not so for `tokenmill validate`
    awaits_vocabulary: bool = False  # whether a vocabulary will be trained before anything is encoded
    chat: ChatFormat | None = None  # set if the corpus is conversations, which their chat template frames

    @cached_property
    def framing(self) -> Framing:
        """The framing of documents. A rule may use it only if the spec `can_encode`."""
        return self.frame(self.spec)

    @cached_property
    def token_text(self) -> TokenText:
        return TokenText.of_spec(self.spec)

    @cached_property
    def chat_finders(self) -> list[AnswerFinder] | TokenizerError:
        """For each chat template, what finds the assistant's answers in it. Or else the error of a broken template."""
        try:
            return self.chat.finders if self.chat else []
        except TokenizerError as error:
            return error


@dataclass(frozen=True)
class Problem:
    """A defect that a rule has found."""

    kind: str  # which file has it: a constant of `tokenizer/files.py` such as TOKENIZER, or else a file's name
    key: str  # the field of that file, or "" for the whole file
    message: str
    severity: Severity | None = None  # overrides the rule's
    remedy: str | None = None  # overrides the rule's


class Occurrence(NamedTuple):
    """One of many cases of the same defect, which `one_problem` reports together."""

    kind: str
    key: str
    detail: str


Check = Callable[[Subject], Iterable[Problem]]


@dataclass(frozen=True)
class Rule:
    """A rule's function, with all that the decorator knows about it."""

    name: str
    severity: Severity
    remedy: str
    description: str
    check: Check
    needs_vocabulary: bool
    waivable: bool


# Every rule by its name, in the order in which they were defined.
RULES: dict[str, Rule] = {}


def rule(
    severity: Severity, remedy: str, *, needs_vocabulary: bool = False, waivable: bool = True
) -> Callable[[Check], Check]:
    """Return a decorator that adds a function to RULES.

    A rule with `needs_vocabulary` runs only if the tokenizer can encode. Any other must cope with one that is empty or
    does not load. `waivable` is false where no correct ids can be had with the defect.
    """

    def register(check: Check) -> Check:
        name = check.__name__.replace("_", "-")
        description = " ".join((check.__doc__ or "").split())
        RULES[name] = Rule(name, severity, remedy, description, check, needs_vocabulary, waivable)
        return check

    return register


def one_problem(occurrences: list[Occurrence], summary: str) -> list[Problem]:
    """Return one problem for all the occurrences, or no problem if there are none.

    A hundred tokens with the same fault should not make a hundred findings. The message is the summary and the first
    few details, and the location is that of the first occurrence.
    """
    if not occurrences:
        return []
    first = occurrences[0]
    distinct_details = dict.fromkeys(occurrence.detail for occurrence in occurrences)
    return [Problem(first.kind, first.key, f"{summary}: {some(distinct_details)}.")]


def quoted(tokens: Iterable[str]) -> str:
    """Return the first few tokens in quotes, and the number of the others, for a message."""
    return some(map(repr, tokens))
