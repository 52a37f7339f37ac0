"""What a rule is: a function named after a defect, whose docstring is its documentation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pipeline.chat.answers import AnswerFinder
from pipeline.chat.templates import ChatFormat
from pipeline.config import EncodeConfig
from pipeline.errors import TokenizerError, some
from pipeline.tokenizer.framing import Framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Subject:
    """A tokenizer, and how it is to be used. `awaits_vocabulary`: one will be trained before anything is encoded.

    `frame` gives the framing, which there is only if the tokenizer loads. With `chat`, its template frames instead.
    """

    spec: Spec
    frame: Callable[[Spec], Framing]
    encode: EncodeConfig
    dtype: str
    vocab_size: int | None
    for_run: bool = False
    awaits_vocabulary: bool = False
    chat: ChatFormat | None = None

    @cached_property
    def chat_finders(self) -> list[AnswerFinder] | TokenizerError:
        try:
            return self.chat.finders if self.chat else []
        except TokenizerError as error:
            return error

    @cached_property
    def token_text(self) -> TokenText:
        return TokenText.of_spec(self.spec)

    @cached_property
    def framing(self) -> Framing:
        return self.frame(self.spec)


@dataclass(frozen=True)
class Problem:
    """What a rule saw, and in which kind of file. `severity` and `remedy` override the rule's."""

    kind: str
    key: str
    message: str
    severity: Severity | None = None
    remedy: str | None = None


Check = Callable[[Subject], Iterable[Problem]]


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    remedy: str
    description: str
    check: Check
    needs_vocabulary: bool
    waivable: bool


RULES: dict[str, Rule] = {}


def rule(
    severity: Severity, remedy: str, *, needs_vocabulary: bool = False, waivable: bool = True
) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        name = check.__name__.replace("_", "-")
        description = " ".join((check.__doc__ or "").split())
        RULES[name] = Rule(name, severity, remedy, description, check, needs_vocabulary, waivable)
        return check

    return register


def quoted(tokens: Iterable[str]) -> str:
    return some(map(repr, tokens))


def grouped(seen: list[tuple[str, str, str]], message: str) -> list[Problem]:
    """One problem for any number of (kind, key, detail), placed where the first of them is."""
    if not seen:
        return []
    return [Problem(seen[0][0], seen[0][1], f"{message}: {some(dict.fromkeys(d for _, _, d in seen))}")]
