"""Tells whether two texts part inside a timestamp or a random ID."""

import re
from typing import Literal

from .prompts import common_length

_DAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?,? "
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATES = (
    r"\d{4}[-/.年]\d\d?[-/.月]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    rf"\b{_MONTH} +\d\d?\b(?:,? \d{{4}})?",
    rf"\d\d?(?:st|nd|rd|th)? {_MONTH},? \d{{4}}",
)
_TIMES = (
    r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?",
    r"\d{8}T\d{4,6}",
    r"\b1[6-9]\d{8}(?:\d{3})?(?:\.\d+)?\b",  # Seconds or milliseconds since 1970.
)
_TIMESTAMP = re.compile(
    rf"(?<!\d)(?:(?:\b{_DAY})?(?:{'|'.join(_DATES)})|{'|'.join(_TIMES)})", re.IGNORECASE
)
_RANDOM_ID = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{12,}", re.IGNORECASE
)
_REACH = 64
"""How far from a difference the timestamp or ID that it lies in may start or end."""


def stamp_between(old: str, new: str) -> Literal["timestamp", "random_id"] | None:
    at = common_length(old, new)
    if _differ_in(_TIMESTAMP, old, new, at):
        return "timestamp"
    return "random_id" if _differ_in(_RANDOM_ID, old, new, at) else None


def _differ_in(pattern: re.Pattern[str], old: str, new: str, at: int) -> bool:
    first, second = (_match_around(pattern, text, at) for text in (old, new))
    return bool(first and second and first != second)


def _match_around(pattern: re.Pattern[str], text: str, at: int) -> str | None:
    matches = pattern.finditer(text, max(at - _REACH, 0), at + _REACH)
    return next((match[0] for match in matches if match.start() <= at <= match.end()), None)
