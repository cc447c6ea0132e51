"""Parses the dates and durations of a filter."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from fabula.bus.errors import BadInput

type TimeValue = str | date | timedelta

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION = (
    r"(\d{1,12}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)(?: ago)?"
)
_DATE = r"(\d{4})[-/](\d\d?)(?:[-/](\d\d?)(?:[t ](\d\d?):(\d\d)(:\d\d(?:[.,]\d+)?)? ?(z|utc|[+-]\d\d(?::?\d\d)?)?)?)?"
_DAYS_AGO = {"today": 0, "yesterday": 1}


def format_time_value(value: TimeValue) -> str:
    """Return `value` as text that `parse_period` accepts."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    return value.isoformat() if isinstance(value, date) else str(value)


def parse_period(text: str, name: str) -> tuple[float, float]:
    """Return the Unix times at which the month, day, minute or second `text` starts and ends.

    A date without a UTC offset is local. A duration is the instant that long ago. Raise BadInput, which names the
    parameter `name`, if `text` is neither.
    """
    normalized = text.strip().lower()
    if duration := re.fullmatch(_DURATION, normalized):
        instant = time.time() - float(duration[1]) * _UNIT_SECONDS[duration[2][0]]
        return instant, instant
    if normalized in _DAYS_AGO:
        normalized = str(datetime.now().astimezone().date() - timedelta(days=_DAYS_AGO[normalized]))
    if match := re.fullmatch(_DATE, re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", normalized)):
        with suppress(ValueError, OverflowError):
            return _compute_period(*match.groups(default=""))
    raise BadInput(
        f"{name}: {text[:80]!r} is not a date or a duration; the forms are 2027-01-31, 2027-01, 2027-01-31T14:30, "
        "today, yesterday, 30m, 12h, 7d and 2w"
    )


def _compute_period(*parts: str) -> tuple[float, float]:
    year, month, day, hour, minute, seconds, offset = parts
    clock = f"{hour:0>2}:{minute:0>2}{seconds}{'Z' if offset.isalpha() else offset}"
    start = datetime.fromisoformat(f"{year}-{month:0>2}-{day or 1:0>2}T{clock}")
    if not day:
        end = (start + timedelta(days=31)).replace(day=1)
    else:
        end = start + timedelta(seconds=1 if seconds else 60 if hour else 86_400)
    return start.timestamp(), end.timestamp()
