"""Read a date as datasets write it, so that a condition can compare it in time.

    2024-03-05    2024/3/5    20240305    5.3.2024    3/25/2024    5 Mar 2024    Tuesday, March 5th, 2024

A time may follow each, with or without a zone. All moments are given in UTC, and one without a zone is taken to be in
UTC already. A date without a time, a month such as 2024-03 and a year each stand for the whole `Period`.

Nothing is guessed. 03/05/2024 has two readings, and `read_date` returns both.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

# Which of the two comes first in a date such as 03/25/2024.
Order = Literal["month", "day"]

_TICK = timedelta(microseconds=1)
_ISO_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d|\d{8}T\d")
_FOUR_DIGITS = re.compile(r"\d{4}")
# As the Wayback Machine writes a moment: 20240305101500.
_COMPACT_MOMENT = re.compile(r"(\d{8})(\d{6})")
_TIME_AT_END = re.compile(
    r"""
    (?: T | ,?\s+(?:at\s+)? )
    (?P<hour>\d\d?) : (?P<minute>\d\d) (?: : (?P<second>\d\d(?:\.\d+)?) )? \s*
    (?P<half>[AP]M)? \s*
    (?: Z | UTC? | GMT | (?P<american_zone>[ECMP][SD]T) )? \s*
    (?: (?P<sign>[+-]) (?P<zone_hours>\d\d) :? (?P<zone_minutes>\d\d)? )?
    (?: \s* \(.*\) )? \Z    # the zone's name, as mail and JavaScript add it
    """,
    re.VERBOSE | re.IGNORECASE,
)
# The zones that RFC 5322 allows by name in the date of a mail, with their hours from UTC.
_AMERICAN_ZONES = {"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
# A weekday, and the letters of 1st, 2nd, 3rd or 4th.
_NEEDLESS_WORDS = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", re.IGNORECASE)
_SEPARATORS = re.compile(r"[\s,./年月日-]+")
# The layouts for `strptime`, after every separator has become one space.
_DAY_LAYOUTS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%Y %B %d")
_MONTH_LAYOUTS = ("%b %Y", "%B %Y")
_YEAR_LAST_LAYOUTS: dict[Order, str] = {"month": "%m %d %Y", "day": "%d %m %Y"}


class Period(NamedTuple):
    """The first and the last moment of a year, a month or a day, or one moment twice."""

    first: datetime
    last: datetime
    # How the text had to be read, if it was of the form 03/25/2024.
    order: Order | None = None


def read_date(text: str) -> tuple[Period, ...]:
    """Return every period that a text may mean: none if it is not a date, and two if it is ambiguous."""
    text = text.strip()
    if compact := _COMPACT_MOMENT.fullmatch(text):
        text = "T".join(compact.groups())
    if _ISO_MOMENT.match(text):  # This is the usual form, and much the quickest to read.
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            if moment.tzinfo:
                moment = moment.astimezone(UTC).replace(tzinfo=None)
            return (Period(moment, moment),)
    if not _FOUR_DIGITS.search(text):
        return ()
    try:
        time = _TIME_AT_END.search(text)
        if time is None:
            return _read_without_time(text)
        since_midnight = _since_midnight_in_utc(time)
        days = _read_without_time(text[: time.start()])
        return tuple(Period(day.first + since_midnight, day.first + since_midnight, day.order) for day in days)
    except (ValueError, OverflowError):  # The year is 0, or too close to the ends of the calendar.
        return ()


def _since_midnight_in_utc(time: re.Match[str]) -> timedelta:
    hour = int(time["hour"])
    if time["half"]:
        hour = hour % 12 + (12 if time["half"].upper() == "PM" else 0)
    local = timedelta(hours=hour, minutes=int(time["minute"]), seconds=float(time["second"] or 0))
    if time["sign"]:
        offset = timedelta(hours=int(time["zone_hours"]), minutes=int(time["zone_minutes"] or 0))
        return local - offset if time["sign"] == "+" else local + offset
    return local - timedelta(hours=_AMERICAN_ZONES.get((time["american_zone"] or "").upper(), 0))


@lru_cache(maxsize=1 << 14)  # `strptime` is slow, and many documents share a day.
def _read_without_time(text: str) -> tuple[Period, ...]:
    if re.fullmatch(r"\d{8}", text):
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}"
    words = _SEPARATORS.sub(" ", _NEEDLESS_WORDS.sub("", text)).strip()
    if re.fullmatch(r"\d{4}", text):
        return (Period(datetime(int(text), 1, 1), datetime(int(text), 12, 31) + timedelta(1) - _TICK),)
    if day := _parse(words, _DAY_LAYOUTS):
        return (_whole_day(day),)
    # With a dot, 2024.03 is a number.
    if month := _parse(words, _MONTH_LAYOUTS if "." in text else ("%Y %m", *_MONTH_LAYOUTS)):
        next_month = (month + timedelta(31)).replace(day=1)
        return (Period(month, next_month - _TICK),)

    # The year comes last. Wherever dots are used, the day comes first. With slashes or hyphens, either may.
    orders: list[Order] = ["day"] if "." in text else ["month", "day"]
    days = {order: _parse(words, (_YEAR_LAST_LAYOUTS[order],)) for order in orders}
    if "." in text or days["month"] == days["day"]:
        return (_whole_day(days["day"]),) if days["day"] else ()
    return tuple(_whole_day(day, order) for order, day in days.items() if day)


def _parse(words: str, layouts: tuple[str, ...]) -> datetime | None:
    for layout in layouts:
        with suppress(ValueError):
            return datetime.strptime(words, layout)
    return None


def _whole_day(midnight: datetime, order: Order | None = None) -> Period:
    return Period(midnight, midnight + (timedelta(1) - _TICK), order)
