"""Refuse values that have the right type and still make no sense.

Every command calls `check` before it does any work, so the Python API is checked as the command line is. No rule for a
particular key is here. A rule for one key is part of its declaration, and a rule for several is in the `check` method
of their section.
"""

import re
from collections.abc import Sequence
from dataclasses import Field, fields
from numbers import Real
from types import NoneType
from typing import Any, get_args, get_origin

from pipeline.config.key import Section, declaration_of
from pipeline.errors import ConfigError

_TOKEN_COUNT = re.compile(r"(?P<number>\d+\.?\d*(?:e\+?\d\d?)?) ?(?P<suffix>[kmbgt]?)", re.ASCII)
_SUFFIX_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def check(section: Section, prefix: str = "") -> None:
    """Raise `ConfigError` for the first bad value in a `Config`, or in a section whose keys start with `prefix`."""
    for section_field in fields(section):  # type: ignore[arg-type]
        name = prefix + section_field.name
        value = getattr(section, section_field.name)
        if is_section(section_field.type):
            _check_section(name, value, section_field.type)
        elif entry_section := section_of_entries(section_field.type):
            for entry_name, entry in value.items():
                _check_section(f"{name}.{entry_name}", entry, entry_section)
        else:
            _check_value(name, value, section_field)
    section.check()


def is_section(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def section_of_entries(annotation: object) -> type[Section] | None:
    """Return `MixSource` for `dict[str, MixSource]`, and None for any type that is not a dict of sections."""
    if get_origin(annotation) is not dict:
        return None
    _, entry_type = get_args(annotation)
    return entry_type if is_section(entry_type) else None


def _check_section(name: str, value: Any, expected: Any) -> None:
    if not isinstance(value, expected):
        raise ConfigError(f"Config.{name} is not a section.", f"Give a {expected.__name__}.")
    check(value, f"{name}.")


def _check_value(name: str, value: Any, section_field: Field[Any]) -> None:
    declared = declaration_of(section_field)
    if value is None and (section_field.default is None or NoneType in get_args(section_field.type)):
        return  # The key is optional, and not set.

    if declared.check:
        declared.check(name, value)

    if declared.limits:
        is_in_range = isinstance(value, Real) and declared.limits.includes(float(value))
        if not is_in_range:
            raise ConfigError(f"{name}={value!r} is out of range.", f"It must be {declared.limits}.")

    if declared.choices:
        if declared.normalize:
            value = declared.normalize(value)
        for item in value if isinstance(value, list) else [value]:
            check_choice(name, item, declared.choices)


def check_choice(key: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        names = ", ".join(str(choice).lower() for choice in choices)
        raise ConfigError(f"{key}={value} is not valid.", f"Choose one of: {names}.")


def check_token_count(key: str, value: object) -> None:
    token_count(value, key)


def token_count(value: object, key: str = "mix.tokens") -> int | None:
    """Parse a number of tokens, such as 250000, "1,000", "500M" or "1.5B". None stays None."""
    if value is None:
        return None
    from decimal import Decimal  # imported here, since most runs never need it

    without_separators = re.sub("[_,]", "", str(value).lower())
    match = _TOKEN_COUNT.fullmatch(without_separators)
    # With a float, 4.1M would come out as 4,099,999.
    count = int(Decimal(match["number"]) * _SUFFIX_FACTORS[match["suffix"]]) if match else 0
    if count < 1:
        raise ConfigError(f"{key}={value} is not a number of tokens.", "Write it as 250000, 500M or 1.5B.")
    return count


def required(folder: str | None, key: str) -> str:
    """Return the value of a key that names a folder, and raise `ConfigError` if it is not set."""
    if not folder:
        raise ConfigError(f"{key} is not set.", f"Add {key}=FOLDER.")
    return folder
