"""Tells a request's API from its URL."""

import re

from ....core.requests import Api

_ROUTE_ENDS: dict[str, Api] = {
    "/chat/completions": "chat",
    "/completions": "completion",
    "/messages": "messages",
    "/responses": "responses",
}
# Their bodies have an `input` or a `prompt` too.
_OTHER_ROUTES = re.compile(
    r"\b(embed(dings)?|rerank|score|pooling|classify|moderations|audio|images|(de)?tokenize)\b"
)


def api_at(url: str) -> Api | None:
    path = _path_of(url).removesuffix("/render").removesuffix("/count_tokens")
    return next((api for end, api in _ROUTE_ENDS.items() if path.endswith(end)), None)


def generates_no_text(url: str) -> bool:
    last_two = "/".join(_path_of(url).split("/")[-2:])
    return api_at(url) is None and bool(_OTHER_ROUTES.search(last_two))


def only_counts(url: str) -> bool:
    return _path_of(url).endswith(("/render", "_tokens", "/token_counter"))


def _path_of(url: str) -> str:
    return url.partition("?")[0].rstrip("/")
