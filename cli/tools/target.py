"""The sidecar that a command calls, and which of its models a saved request means."""

import sys
from collections.abc import Sequence
from shlex import quote
from typing import Any

from tokenside.v1.prompt_pb2 import RenderedPrompt
from tokenside.v1.render_pb2 import GetModelInfoResponse

from ...client import CallError, RenderClient, batch_item
from ...core.errors import printable, shorten
from .saved import Saved


class Target:
    def __init__(self, client: RenderClient, takes_any_name: bool = False) -> None:
        """A saved request names the model as its server did, which `--model` need not do."""
        self.client, self.info = client, client.model_info()
        self._takes_any_name = takes_any_name
        self._unknown_names: set[str] = set()
        self._by_name = {
            name: info
            for info in self.info.models or [self.info]
            for name in (*info.served_names, *(lora.name for lora in info.loras))
        }

    def model_of(self, name: object) -> GetModelInfoResponse:
        return self._by_name.get(str(name), self.info)

    def adapter_of(self, prompt: RenderedPrompt) -> str:
        return "" if prompt.model in self.model_of(prompt.model).served_names else prompt.model

    def render(self, request: Saved, **options: Any) -> list[RenderedPrompt]:
        options = {"model": self._name_for(request)} | options
        if request.api == "completion":
            return self.client.completion(request.body, **options)
        client = self.client
        calls = {"chat": client.chat, "messages": client.messages, "responses": client.responses}
        return [calls[request.api](request.body, **options)]

    def render_or_refusal(self, request: Saved, **options: Any) -> list[RenderedPrompt] | str:
        try:
            return self.render(request, **options)
        except CallError as error:
            if not is_refusal(error):
                raise
            return f"{error}{self.hint_for(request)}"

    def render_all(
        self, requests: Sequence[tuple[Saved, dict[str, Any]]]
    ) -> list[Sequence[RenderedPrompt] | str]:
        """Each request with its options. Gives its prompts, or the message of its refusal."""
        items = [
            batch_item(one.body, one.api, model=self._name_for(one), **options)
            for one, options in requests
        ]
        try:
            results = zip(self.client.batch(items), requests, strict=True)
            return [
                result.error.message + self.hint_for(one)
                if result.error.message
                else result.prompts
                for result, (one, _) in results
            ]
        except CallError as error:  # The batch as a whole may be past one of the server's limits.
            if not is_refusal(error):
                raise
        return [self.render_or_refusal(one, **options) for one, options in requests]

    def hint_for(self, request: Saved) -> str:
        """To follow a refusal: the way out, if the sidecar does not know the request's model."""
        name = request.body.get("model")
        if self._takes_any_name or not (name and isinstance(name, str)) or name in self._by_name:
            return ""
        served = self.info.served_names[0] if len(self.info.models) <= 1 else "SERVED"
        pair = quote(f"{shorten(name, 100)}={served}")
        return f" If that is a gateway's name for a model, give --map-model {pair}"

    def decode(self, prompt: RenderedPrompt, start: int, end: int) -> str:
        return self.client.detokenize(prompt.token_ids[start:end], model=prompt.model).text

    def _name_for(self, request: Saved) -> str:
        """Empty leaves the body's."""
        name = request.body.get("model")
        if not (self._takes_any_name and isinstance(name, str)) or name in self._by_name:
            return ""
        if name not in self._unknown_names and len(self._unknown_names) < 2:
            self._unknown_names.add(name)
            if len(self._unknown_names) == 2:
                names = " and ".join(sorted(shorten(one, 100) for one in self._unknown_names))
                note = f"{names} are both taken for --model. Declare adapters with --lora-modules."
                print(printable(note), file=sys.stderr)
        return self.info.served_names[0]


def is_refusal(error: CallError) -> bool:
    """Whether it is about this one request, so that the next may still work."""
    return error.code.name not in ("UNAVAILABLE", "UNAUTHENTICATED", "UNIMPLEMENTED")
