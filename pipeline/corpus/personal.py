"""The kinds of personal data that can be masked. Each pattern leans towards sparing what is not personal."""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.arrays import Ints

# A number must not continue a word, or a longer number with dots or hyphens.
_START = r"(?<![\w+])(?<!\d[.-])"
_END = r"(?!\w|[.-]\d)"
# Latin letters with accents. Chinese and Japanese put an address right beside their words, so not all letters count.
_ACCENTED = "À-ÖØ-öø-ɏ"
_LOCAL = rf"[\w.%+{_ACCENTED}-]"
_SPACES = " \xa0\u202f"
_GAP = f"[{_SPACES}-]"
_GROUP = re.compile(rf"[{_SPACES}./-](?=\d)")
_PICTURES = re.compile(r"@\d+(\.\d)?x\.|\.(png|jpe?g|gif|svg|webp)$", re.IGNORECASE)
_ISSUERS = re.compile(r"3[47]\d{13}|(4\d{3}|5[1-5]\d\d|2[2-7]\d\d|35\d\d|6011|6[245]\d\d)\d{12}")
_LARGEST_VERSION_PART = 31
_MARGIN = np.zeros(4, np.uint8)


@dataclass(frozen=True)
class Kind:
    """`hint` is a looser pattern without look-around. `is_real` has the last word on what `pattern` finds."""

    pattern: str
    hint: str
    is_real: Callable[[str], bool]
    example: str
    marker: str

    def replacement(self, special: Collection[str]) -> str:
        start, end = (f"<|{self.marker}_{side}|>" for side in ("start", "end"))
        return start + self.example + end if start in special and end in special else self.example


def _is_public_address(text: str) -> bool:
    """One with only small parts is far more often a version or a section's number."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return address.is_global and not address.is_multicast and max(address.packed) > _LARGEST_VERSION_PART


def _is_phone_number(text: str) -> bool:
    return 9 <= len(re.findall(r"\d", text)) <= 15


def _is_card_number(text: str) -> bool:
    digits = re.sub(r"\D", "", text)
    luhn = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return bool(_ISSUERS.fullmatch(digits)) and luhn % 10 == 0


KINDS = {
    "email": Kind(
        rf"(?<!{_LOCAL})(?!git@[\w.-]+:\S){_LOCAL}{{1,256}}+@"
        rf"(?:[A-Za-z0-9{_ACCENTED}-]{{1,63}}\.){{1,12}}[A-Za-z]{{2,}}(?!_*[A-Za-z0-9])",
        rf"{_LOCAL}@[\w{_ACCENTED}-]+\.",
        lambda text: not _PICTURES.search(text),
        "email@example.com",
        "email",
    ),
    "ip": Kind(
        r"(?<!\w)(?<!\d\.)(?:\d{1,3}(?:\.\d{1,3}){3}"
        r"|[23][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){1,6}:[0-9A-Fa-f]{1,4})(?!\w|\.\d)",
        r"\d\.\d{1,3}\.\d{1,3}\.\d|[23][0-9A-Fa-f]{3}:[0-9A-Fa-f]{0,4}:",
        _is_public_address,
        "192.0.2.1",
        "ip",
    ),
    "phone": Kind(
        rf"{_START}(?:(?:\+[1-9]\d{{0,14}}|\(\+[1-9]\d{{0,2}}\))"
        rf"(?:(?:[{_SPACES}./-]| ?\(\d{{1,4}}\) ?)\d{{1,12}}){{0,6}}"
        r"|(?:1[ -])?(?:\([2-9]\d\d\) ?\d{3}[ -]|[2-9]\d\d(?:-\d{3}-|\.\d{3}\.))\d{4})"
        rf"(?:{_END}|(?=x\d))",
        rf"\+[1-9][\d{_SPACES}()./-]{{8}}|\d{{3}}(\) ?|[.-])\d{{3}}[ .-]\d{{4}}",
        _is_phone_number,
        "+1-202-555-0100",
        "tel",
    ),
    "card": Kind(
        rf"{_START}(?:\d{{15,16}}|\d{{4}}(?:{_GAP}\d{{4}}){{3}}|\d{{4}}{_GAP}\d{{6}}{_GAP}\d{{5}}){_END}",
        rf"\b[2-6]\d{{3}}{_GAP}?\d{{4}}{_GAP}?\d\d{_GAP}?\d\d",
        _is_card_number,
        "0000 0000 0000 0000",
        "crd",
    ),
}


def anchors(utf8: Ints) -> Ints:
    """Places of which each kind has at least one: `@`, or a digit as in `+1`, `1.2`, `1234` or `2a0f:`.

    NumPy finds them several times as fast as RE2 reads the text.
    """
    padded = np.concatenate([_MARGIN, utf8, _MARGIN])
    is_digit = padded - ord("0") < 10

    def at(values: Any, distance: int) -> Any:
        return values[len(_MARGIN) + distance :][: len(utf8)]

    is_number = at(is_digit, 1) & at(is_digit, 3)
    is_number |= at(padded, 1) == ord(".")
    is_number &= at(is_digit, 2)
    is_number |= at(padded, -1) == ord("+")
    is_number |= at(padded, 4) == ord(":")
    is_number &= at(is_digit, 0)
    return np.flatnonzero(is_number | (utf8 == ord("@")))


def pattern_of(names: Collection[str]) -> re.Pattern[str]:
    """With a group for each kind. All but e-mail addresses are numbers, which are tried only where one can start."""
    groups = {name: f"(?P<{name}>{KINDS[name].pattern})" for name in names}
    email = groups.pop("email", "(?!)")
    return re.compile(rf"{email}|(?=[\d+(])(?:{'|'.join(groups.values()) or '(?!)'})", re.ASCII)


def find_personal(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, int, int]]:
    """Each one's kind, start and end. A number may stand beside other digits, which the pattern takes for its own."""
    position = 0
    while found := pattern.search(text, position):
        name = str(found.lastgroup)
        match = _phone_number_in(found) if name == "phone" else found[0]
        is_real = KINDS[name].is_real(match)
        position = found.start() + (len(match) if is_real else 1)
        if is_real:
            yield name, found.start(), position


def _phone_number_in(found: re.Match[str]) -> str:
    """The match ends where another piece of personal data starts, or else with the most digits that are allowed."""
    text = found.string
    gaps = [gap.start() for gap in _GROUP.finditer(text, found.start(), found.end())]
    ends = [end for end in (*gaps, found.end()) if _is_phone_number(text[found.start() : end])]
    for end in ends[:-1]:
        following = found.re.match(text, end + 1)
        if following and KINDS[str(following.lastgroup)].is_real(following[0]):
            return text[found.start() : end]
    return text[found.start() : max(ends, default=found.end())]
