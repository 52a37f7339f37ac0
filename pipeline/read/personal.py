"""Find e-mail addresses, IP addresses, phone numbers and card numbers in a text.

Each kind has a regular expression, and a check of what it matched, such as a card's check digit. Both lean towards
sparing text, since masking every version number or date would damage the training data.

Python's `re` is too slow to read a whole corpus. So there are two cheaper tests, `anchors` and `Kind.hint`, with which
`masking.py` rules out most lines first. Both may give false alarms, but neither may miss anything that a pattern finds:
whoever widens a pattern must widen them too.
"""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.arrays import Ints

# A number must not continue a word, or a longer number with dots or hyphens.
_NUMBER_START = r"(?<![\w+])(?<!\d[.-])"
_NUMBER_END = r"(?!\w|[.-]\d)"
# Latin letters with accents. Chinese and Japanese put an address right beside their words, so not all letters count.
_ACCENTED = "À-ÖØ-öø-ɏ"
# A character of an e-mail address before its `@`.
_LOCAL_PART = rf"[\w.%+{_ACCENTED}-]"
# The plain space, and the two no-break spaces that typesetters put into numbers.
_SPACES = " \xa0\u202f"
_CARD_GAP = f"[{_SPACES}-]"
_PHONE_GAP = re.compile(rf"[{_SPACES}./-](?=\d)")
# File names such as `logo@2x.png` look like e-mail addresses.
_IMAGE_NAME = re.compile(r"@\d+(\.\d)?x\.|\.(png|jpe?g|gif|svg|webp)$", re.IGNORECASE)
# The prefixes and lengths of American Express, Visa, Mastercard, JCB, Discover and UnionPay.
_ISSUED_CARD = re.compile(r"3[47]\d{13}|(4\d{3}|5[1-5]\d\d|2[2-7]\d\d|35\d\d|6011|6[245]\d\d)\d{12}")
# An address with no part above this, such as 3.1.2.4, is far more often a version or a section's number.
_MAX_VERSION_PART = 31
_NEVER_MATCHES = "(?!)"


@dataclass(frozen=True)
class Kind:
    """One kind of personal data.

    Attributes:
        pattern: The regular expression that finds candidates, for Python's `re`.
        hint: A looser expression without look-around, for the much faster RE2.
        is_real: The final check of a candidate.
        example: The harmless value that replaces a real one by default.
        marker: The kind's name in special tokens such as `<|email_start|>`, which some tokenizers have.
    """

    pattern: str
    hint: str
    is_real: Callable[[str], bool]
    example: str
    marker: str

    def replacement(self, special_tokens: Collection[str]) -> str:
        """Return the example, enclosed in this kind's special tokens if the tokenizer has both."""
        start = f"<|{self.marker}_start|>"
        end = f"<|{self.marker}_end|>"
        if start in special_tokens and end in special_tokens:
            return start + self.example + end
        return self.example


def _is_email_address(text: str) -> bool:
    return not _IMAGE_NAME.search(text)


def _is_public_ip_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return address.is_global and not address.is_multicast and max(address.packed) > _MAX_VERSION_PART


def _is_phone_number(text: str) -> bool:
    return 9 <= len(re.findall(r"\d", text)) <= 15


def _is_card_number(text: str) -> bool:
    digits = re.sub(r"\D", "", text)
    return bool(_ISSUED_CARD.fullmatch(digits)) and _passes_luhn_check(digits)


def _passes_luhn_check(digits: str) -> bool:
    total = 0
    for index, digit in enumerate(reversed(digits)):
        value = int(digit) * 2 if index % 2 else int(digit)
        total += value // 10 + value % 10
    return total % 10 == 0


KINDS = {
    "email": Kind(
        pattern=(
            rf"(?<!{_LOCAL_PART})"
            r"(?!git@[\w.-]+:\S)"  # not a repository, as in git@host:path
            rf"{_LOCAL_PART}{{1,256}}+@"
            rf"(?:[A-Za-z0-9{_ACCENTED}-]{{1,63}}\.){{1,12}}"  # the domain's labels
            r"[A-Za-z]{2,}(?!_*[A-Za-z0-9])"  # the top-level domain
        ),
        hint=rf"{_LOCAL_PART}@[\w{_ACCENTED}-]+\.",
        is_real=_is_email_address,
        example="email@example.com",
        marker="email",
    ),
    "ip": Kind(
        pattern=(
            r"(?<!\w)(?<!\d\.)"
            r"(?:\d{1,3}(?:\.\d{1,3}){3}"  # IPv4
            r"|[23][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){1,6}:[0-9A-Fa-f]{1,4})"  # global IPv6
            r"(?!\w|\.\d)"
        ),
        hint=r"\d\.\d{1,3}\.\d{1,3}\.\d|[23][0-9A-Fa-f]{3}:[0-9A-Fa-f]{0,4}:",
        is_real=_is_public_ip_address,
        example="192.0.2.1",
        marker="ip",
    ),
    "phone": Kind(
        pattern=(
            rf"{_NUMBER_START}"
            r"(?:(?:\+[1-9]\d{0,14}|\(\+[1-9]\d{0,2}\))"  # international: +44 or (+44),
            rf"(?:(?:[{_SPACES}./-]| ?\(\d{{1,4}}\) ?)\d{{1,12}}){{0,6}}"  # and then groups of digits
            r"|(?:1[ -])?(?:\([2-9]\d\d\) ?\d{3}[ -]|[2-9]\d\d(?:-\d{3}-|\.\d{3}\.))\d{4})"  # or North American
            rf"(?:{_NUMBER_END}|(?=x\d))"  # an extension may follow, as in x12
        ),
        hint=rf"\+[1-9][\d{_SPACES}()./-]{{8}}|\d{{3}}(\) ?|[.-])\d{{3}}[ .-]\d{{4}}",
        is_real=_is_phone_number,
        example="+1-202-555-0100",
        marker="tel",
    ),
    "card": Kind(
        pattern=(
            rf"{_NUMBER_START}"
            r"(?:\d{15,16}"  # without gaps
            rf"|\d{{4}}(?:{_CARD_GAP}\d{{4}}){{3}}"  # in groups of 4, 4, 4 and 4
            rf"|\d{{4}}{_CARD_GAP}\d{{6}}{_CARD_GAP}\d{{5}})"  # in groups of 4, 6 and 5
            rf"{_NUMBER_END}"
        ),
        hint=rf"\b[2-6]\d{{3}}{_CARD_GAP}?\d{{4}}{_CARD_GAP}?\d\d{_CARD_GAP}?\d\d",
        is_real=_is_card_number,
        example="0000 0000 0000 0000",
        marker="crd",
    ),
}


class Finding(NamedTuple):
    """A piece of personal data: a key of `KINDS`, and its range of characters."""

    kind: str
    start: int
    end: int


def pattern_of(kinds: Collection[str]) -> re.Pattern[str]:
    """Compile one pattern for these kinds, in which each has a group with its name."""
    groups = {kind: f"(?P<{kind}>{KINDS[kind].pattern})" for kind in kinds}
    email = groups.pop("email", _NEVER_MATCHES)
    numbers = "|".join(groups.values()) or _NEVER_MATCHES
    # For speed, the other kinds are tried only at a character that can start a number.
    return re.compile(rf"{email}|(?=[\d+(])(?:{numbers})", re.ASCII)


def find_personal(pattern: re.Pattern[str], text: str) -> Iterator[Finding]:
    """Yield the personal data in a text, from left to right. The pattern comes from `pattern_of`."""
    position = 0
    while match := pattern.search(text, position):
        kind = str(match.lastgroup)
        candidate = _trim_phone_number(match) if kind == "phone" else match[0]
        if KINDS[kind].is_real(candidate):
            position = match.start() + len(candidate)
            yield Finding(kind, match.start(), position)
        else:
            position = match.start() + 1  # A real one may start inside the false one.


def _trim_phone_number(match: re.Match[str]) -> str:
    """Cut off the digits that the pattern took, but that only stand after the phone number.

    In `+44 20 7946 0958 212-555-0199`, the pattern runs on into the second number. The first ends at the gap where
    other personal data starts or, if none does, with as many digits as a phone number can have.
    """
    text = match.string
    start = match.start()
    gaps = [gap.start() for gap in _PHONE_GAP.finditer(text, start, match.end())]
    possible_ends = [end for end in (*gaps, match.end()) if _is_phone_number(text[start:end])]
    for end in possible_ends[:-1]:
        following = match.re.match(text, end + 1)
        if following and KINDS[str(following.lastgroup)].is_real(following[0]):
            return text[start:end]
    return text[start : max(possible_ends, default=match.end())]


def anchors(utf8: Ints) -> Ints:
    """Return the offsets of the bytes that may belong to personal data. Every piece of it holds at least one.

    An anchor is an `@`, or the first digit of something like `1234`, `1.2`, `+1` or `2a0f:`. NumPy finds these several
    times as fast as RE2 reads the text.
    """
    margin = np.zeros(4, np.uint8)  # As far as the tests below look ahead.
    padded = np.concatenate([margin, utf8, margin])
    is_digit = padded - ord("0") < 10  # Smaller bytes wrap around to large values.

    def shifted(values: Any, distance: int) -> Any:
        """Return, for each byte of the text, the value that lies `distance` bytes after it."""
        return values[len(margin) + distance :][: len(utf8)]

    # The mask is updated in place, to save allocations. It comes to: digit and (dddd or d.d or +d or d???:).
    is_anchor = shifted(is_digit, 1) & shifted(is_digit, 3)
    is_anchor |= shifted(padded, 1) == ord(".")
    is_anchor &= shifted(is_digit, 2)
    is_anchor |= shifted(padded, -1) == ord("+")
    is_anchor |= shifted(padded, 4) == ord(":")
    is_anchor &= shifted(is_digit, 0)
    return np.flatnonzero(is_anchor | (utf8 == ord("@")))
