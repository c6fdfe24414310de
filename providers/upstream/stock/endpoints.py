"""Calls the functions behind vLLM's HTTP routes, with no server around them."""

import inspect
import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import State
from starlette.requests import Request
from starlette.responses import Response

from ....core.requests import Json
from .refusals import blaming_the_request, from_error_body, from_validation
from .validators import failing_fast


class Endpoint:
    def __init__(self, function: Any) -> None:
        # Its decorators watch the client's socket, and count the load of vLLM's own server.
        self._function = inspect.unwrap(function)
        model = get_type_hints(self._function, include_extras=True)["request"]
        self._validate = failing_fast(TypeAdapter(model).validator)

    def validate(self, body: Json) -> Any:
        """Gives vLLM's request model."""
        with blaming_the_request():
            try:
                return self._validate(body)
            except ValidationError as error:
                raise from_validation(error) from None

    async def call(self, request: Any, state: State, headers: Mapping[str, str]) -> Response:
        """`state` is what the function needs of its app's. Raises `RequestError` for a refusal."""
        scope = {
            "type": "http",
            "headers": [(name.lower().encode(), value.encode()) for name, value in headers.items()],
            "app": SimpleNamespace(state=state),
        }
        response: Response = await self._function(request=request, raw_request=Request(scope))
        if response.status_code != 200:
            raise from_error_body(json.loads(bytes(response.body)), response.status_code)
        return response
