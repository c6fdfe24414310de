"""HTTP Archive files, as browsers and proxies export them."""

from contextlib import suppress
from datetime import datetime

from ....core.requests import Json
from .record import has_a_request, parsed
from .routes import api_at, generates_no_text, only_counts


def entries_of(record: Json) -> list[Json] | None:
    """None if the record is no archive."""
    log = record.get("log")
    if not (isinstance(log, dict) and isinstance(entries := log.get("entries"), list)):
        return None
    return [one if isinstance(one, dict) else {} for one in entries]


def requests_among(entries: list[Json]) -> list[tuple[int, Json]]:
    """The calls that ask for text, in the order of their times, each with its entry's number."""
    found = [(number, one) for number, one in enumerate(entries, 1) if _asks_for_text(one)]
    with suppress(KeyError, TypeError, ValueError):
        found = sorted(found, key=lambda one: datetime.fromisoformat(one[1]["startedDateTime"]))
    return found


def body_of(request: Json) -> object:
    posted = request.get("postData")
    return posted.get("text") if isinstance(posted, dict) else None


def has_failed(entry: Json) -> bool:
    response = entry.get("response")
    status = response.get("status") if isinstance(response, dict) else None
    return isinstance(status, int) and status >= 400


def _asks_for_text(entry: Json) -> bool:
    """An archive also has the pages, pictures and other calls of all that was recorded."""
    request = entry.get("request")
    if not isinstance(request, dict) or not (body_of(request) or request.get("method") == "POST"):
        return False
    if only_counts(url := str(request.get("url"))) or generates_no_text(url):
        return False
    if not isinstance(body := parsed(body_of(request)), dict):
        return bool(api_at(url))
    first = body["messages"][:1] if isinstance(body.get("messages"), list) else []
    is_a_chat = any(isinstance(one, dict) and "role" in one for one in first)
    return is_a_chat or (has_a_request(body) and bool(api_at(url)))
