"""A sidecar's models, and which of them a request means."""

from contextlib import suppress

import msgspec

from ...core.errors import Reason, RequestError, shorten
from ...core.json_text import read_body
from ...core.requests import Adapter, RenderRequest
from ...core.settings import Limits
from .model import Model
from .typed import TypedChat


class _Named(msgspec.Struct):
    model: str | None = None


_decode_named = msgspec.json.Decoder(_Named).decode


class Catalog:
    def __init__(self, models: list[Model], limits: Limits) -> None:
        self.models, self.limits = models, limits
        self._only = models[0] if len(models) == 1 else None
        self._index()

    def follow(self, adapters: dict[str, list[Adapter]]) -> None:
        """Takes the engines' adapters, by their models' first served names."""
        for model in self.models:
            model.follow(adapters.get(model.name, []))
        self._index()

    def by_name(self, name: str | None) -> Model:
        """If there is only one model, it is left to refuse a wrong name in vLLM's words."""
        return self._only or self._find(name)

    def for_request(self, request: RenderRequest) -> Model:
        """Also gives a request with `adapter` a `model` that vLLM knows."""
        if (adapter := request.adapter) is None:
            return self._only or self._find(request.model or self._name_in_body(request))
        name = request.model or self._name_in_body(request) or adapter.name
        model = self._only if self._only and name == adapter.name else self._find(name)
        if adapter.path:
            request.model = model.name
        elif adapter.name in model.stock.models.lora_requests:
            request.model, request.adapter = adapter.name, None
        else:
            message = f"{model.name} has no adapter `{shorten(adapter.name, 100)}`. Give its path."
            raise RequestError(message, "options.lora", Reason.MODEL_NOT_FOUND)
        return model

    def _find(self, name: str | None) -> Model:
        found = self._by_name.get(name or "", ())
        if len(found) == 1:
            return found[0]
        names = ", ".join(model.name for model in found or self.models) or "none"
        if not name:
            raise RequestError(f"The request names no model. The models are: {names}.", "model")
        if found:
            message = f"The adapter `{name}` is on several models: {names}. Name one in `model`"
            raise RequestError(f"{message}, and the adapter in options.lora.", "model")
        message = f"The model `{shorten(name, 100)}` does not exist. The models are: {names}."
        raise RequestError(message, "model", Reason.MODEL_NOT_FOUND, kind="NotFoundError")

    def _name_in_body(self, request: RenderRequest) -> str | None:
        if isinstance(body := request.body, bytes):
            with suppress(ValueError, RecursionError):  # Python's parser takes more.
                return _decode_named(body).model
            name = read_body(body, self.limits).get("model")
        else:
            name = body.model_name() if isinstance(body, TypedChat) else body().get("model")
        return name if type(name) is str else None

    def _index(self) -> None:
        self._by_name: dict[str, list[Model]] = {}
        for model in self.models:
            for name in model.names():
                self._by_name.setdefault(name, []).append(model)
