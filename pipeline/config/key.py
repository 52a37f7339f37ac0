"""How a key is declared.

A section is a dataclass that inherits from `Section`, and each of its fields is made by `key()`:

    @dataclass(kw_only=True)
    class PackConfig(Section):
        READ_BY = ("pack",)

        length: int = key(2048, "The number of tokens in a row.", limits=Between(1, 2**24))

This declares `pack.length`. The annotation is its type, which Hydra enforces. Everything else is kept as a
`Declaration` in the field's metadata, where validation, the command line and the manual's generator find it.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import Field, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from pipeline.config.commands import Readers

if TYPE_CHECKING:
    from pipeline.config.root import Config

T = TypeVar("T")


def key(default: T, meaning: str, **details: Any) -> T:
    """Declare a key as a field of a section.

    `meaning` is shown in `--help` and in the manual. Write it as whole sentences of plain text, with backticks around
    keys and values. Leave out the default, the limits and the commands, which are added from the declaration.
    `details` are the other fields of `Declaration`.
    """
    metadata = {Declaration: Declaration(meaning, **details)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def declaration_of(section_field: Field[Any]) -> "Declaration":
    declaration: Declaration = section_field.metadata[Declaration]
    return declaration


class Between(NamedTuple):
    """The range of a number, with both ends included. NaN and infinity are outside every range."""

    low: float
    high: float = math.inf

    def includes(self, value: float) -> bool:
        return self.low <= value <= self.high and math.isfinite(value)

    def __str__(self) -> str:
        low = f"{self.low:f}".rstrip("0").removesuffix(".")  # never in the form 1e-06
        high = "2^63" if self.high == 2**63 else f"{self.high:,}"  # a seed's limit would have 19 digits
        return f"at least {low}" if self.high == math.inf else f"from {low} to {high}"


FRACTION = Between(0, 1)
SEED = Between(0, 2**63)


class InRecipe(Enum):
    """How a key enters the recipe.

    The recipe is the record of everything that decides an output's rows. A run whose recipe differs from the stored
    one is refused, so that one output never mixes rows that were made in two ways.
    """

    # The value is always recorded. Never use this for a new key: every existing output would need a rebuild.
    ALWAYS = auto()
    # The value is recorded only if it is not the default. This is the choice for a new key.
    UNLESS_DEFAULT = auto()
    # The recipe records what the value leads to. For `tokenizer.path`, that is a hash of the tokenizer's content, so
    # that the folder may move. The code that resolves the value adds that entry.
    BY_EFFECT = auto()


class NoEffect(NamedTuple):
    """A case in which a key is ignored because of other keys. Giving it on the command line then causes a warning."""

    when: Callable[["Config"], object]
    # The words that complete "KEY has no effect ...", such as "without pack.pad=true".
    reason: str
    # The commands for which the case exists. None stands for all of them.
    commands: Readers | None = None


class Declaration(NamedTuple):
    """All that is declared of a key, apart from its name, type and default."""

    # For the manual and `--help`.
    meaning: str
    # The page of the manual that says more, such as "mixes.md#stages".
    manual: str | None = None
    # Words to show in place of the default, where `None` stands for a value that is found at run time.
    default_text: str | None = None
    # How the key is written in `tokenmill --help`, which lists only the keys that have this.
    overview: str | None = None

    # The values that are allowed.
    limits: Between | None = None
    # For a list, these are the choices for each item. A key such as `executor.name`, whose choices are a table in a
    # package above this one, declares none. That package checks it.
    choices: Sequence[str] = ()
    # A function of the key's dotted name and its value, which raises `ConfigError`. An unset key skips it.
    check: Callable[[str, Any], object] | None = None
    # A function that gives one spelling to equal values, before they are compared with `choices` or put in the recipe.
    normalize: Callable[[Any], Any] | None = None

    # Where the key has an effect.
    # The commands that read it. None stands for the `READ_BY` of its section.
    read_by: Readers | None = None
    no_effect: Sequence[NoEffect] = ()
    # The corpus formats whose readers use it. It is empty if the key does not depend on the format.
    formats: Sequence[str] = ()
    recipe: InRecipe | None = None
    # False if it changes only how a result is made, as `workers` does. Jobs of a sweep may then share a folder.
    changes_result: bool = True

    # For the command line.
    # True if it takes one text or a list of texts. OmegaConf has no type for that, so such a key is annotated `Any`.
    one_or_many: bool = False
    # True if its text is taken as it is, and never as a list, a sweep or a `${...}` interpolation.
    literal: bool = False
    # What other tools call it. These names are not accepted, but the error for one suggests this key.
    known_as: Sequence[str] = ()
    # The key to suggest if this one is given to a command that does not read it.
    alternative: str | None = None
    # If set, giving the key twice is an error with this remedy. For a list, that is an error in any case.
    if_repeated: str | None = None


class Section:
    """The base class of a group of keys. The docstring of a section introduces it in the manual."""

    # The commands that read the section's keys, unless a key has its own `read_by`.
    READ_BY: ClassVar[Readers] = ()
    # The cases in which all of the section's keys are ignored.
    NO_EFFECT: ClassVar[Sequence[NoEffect]] = ()

    def __post_init__(self) -> None:
        """Let Python callers pass a `Path` wherever a string is declared, and a tuple wherever a list is."""
        for name, value in vars(self).items():
            if isinstance(value, list | tuple):
                setattr(self, name, [_path_as_string(item) for item in value])
            else:
                setattr(self, name, _path_as_string(value))

    def check(self) -> None:
        """Raise `ConfigError` if the section's keys contradict each other. Each has passed its own checks by now."""


def _path_as_string(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
