"""Parses dates and times as people write them into seconds since 1970, whatever the locale and time zone.

We do not use dateutil, because it silently swaps day and month and fills in missing parts.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from datetime import UTC, datetime

DAY = 86_400
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:size]: n for n, name in enumerate(_MONTHS.split(), start=1) for size in (3, 4, 9)}

_TIME = (
    r"(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone_sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_NAME, _YEAR = r"(?P<name>[^\W\d_]{3,10})\.?", r"(?P<year>\d{4}|\d\d)"
_DATES = [
    r"(?P<year>\d{4})[-/.年](?P<month>\d{1,2})[-/.月](?P<day>\d{1,2})日?",
    r"(?P<first>\d{1,2})(?P<by>[-/.]) ?(?P<then>\d{1,2})(?P=by) ?(?P<year>\d{4})",
    rf"(?P<first>\d{{1,2}})/(?P<then>\d{{1,2}})/{_YEAR}",
    r"(?P<first>\d\d)(?P<by>[-.])(?P<then>\d\d)(?P=by)(?P<year>\d\d)",  # 1.2.10 is a version
    rf"(?P<day>\d{{1,2}})(?:st|nd|rd|th|\.)?[- /]?{_NAME},?[- /]?{_YEAR}",
    rf"{_NAME}[- ](?P<day>\d{{1,2}})(?:st|nd|rd|th)?,?[- ]{_YEAR}",
]
_PATTERNS = [re.compile(rf"{_WEEKDAY}{date}(?:(?:t|,? ){_TIME})?") for date in _DATES] + [re.compile(_TIME)]


@dataclass(frozen=True)
class Date:
    readings: dict[str, float]
    """The seconds for each order that gives a valid date: `day-first`, `month-first`, both, or neither (31/02/2024)."""
    dotted: bool = False
    """Whether it is written like 01.02.2024, which is customary only in countries that put the day first."""
    short_year: bool = False


@functools.lru_cache(maxsize=2**14)
def read_date(text: str) -> Date | None:
    """None for what does not look like a date or a time of day."""
    text = " ".join(text.lower().split()) if len(text) < 64 else ""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _PATTERNS)), None)
    if match is None:
        return None
    parts = {key: value for key, value in match.groupdict().items() if value}
    year, short_year = int(parts.get("year", 1970)), len(parts.get("year", "")) == 2
    if short_year:
        year += 1900 if year >= 69 else 2000
    if "first" in parts:
        day, month = int(parts["first"]), int(parts["then"])
        orders = {"day-first": (month, day), "month-first": (day, month)}
        if short_year and parts.get("by") == "-":  # 24-01-02 is as likely to start with its year
            orders = {}
    else:
        month = _MONTH_NUMBERS.get(parts["name"], 0) if "name" in parts else int(parts.get("month", 1))
        if not month and short_year:  # a code, such as 12-ABC-34
            return None
        orders = dict.fromkeys(("day-first", "month-first"), (month, int(parts.get("day", 1))))
    if not 1000 <= year < 9999:  # databases write the years 1 and 9999 for "none"
        orders = {}
    readings = {}
    for order, (month, day) in orders.items():
        try:
            readings[order] = round(datetime(year, month, day, tzinfo=UTC).timestamp() + _time_of_day(parts), 3)
        except ValueError:
            continue
    if not readings and "year" not in parts:  # a duration or a score, such as 45:12
        return None
    return Date(readings, parts.get("by") == ".", short_year)


def _time_of_day(parts: dict[str, str]) -> float:
    hour = int(parts.get("hour", 0))
    if hour > (12 if "half" in parts else 23):
        raise ValueError(hour)
    if "half" in parts:
        hour %= 12
        if parts["half"] == "pm":
            hour += 12
    zone = 60 * int(parts.get("zone_hours", 0)) + int(parts.get("zone_minutes", 0))
    if parts.get("zone_sign") == "-":
        zone = -zone
    minutes = 60 * hour + int(parts.get("minute", 0)) - zone
    return 60 * minutes + float(parts.get("second", "0").replace(",", "."))


def from_number(value: float) -> float | None:
    """Seconds from a spreadsheet's day number, from 20240131, or from Unix time (s or ms), for about 1927 to 2100."""
    if 10_000 <= value <= 73_050:
        return float(round((value - 25_569) * DAY))
    if 19_000_101 <= value <= 21_001_231 and value.is_integer():
        date = read_date(f"{value // 10_000:.0f}-{value // 100 % 100:.0f}-{value % 100:.0f}")
        return date.readings.get("day-first") if date else None
    if 1e8 <= value <= 4.2e9:
        return value
    return value / 1000 if 1e11 <= abs(value) <= 4.2e12 else None
