"""`MistralRenderer.render_messages` in steps, on copies of mistral_common's objects."""

import copy
from collections.abc import Callable
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams

from ...core.fast_paths import StepAside
from ...core.requests import Json

_NO_OPTIONS = ChatParams(chat_template_kwargs={"tokenize": True})


class _Built(BaseException):
    """Carries mistral_common's request out past vLLM, which would log an `Exception`."""


class MistralCalls:
    def __init__(self, renderer: BaseRenderer) -> None:
        stock = renderer.tokenizer
        self._mistral, self._tokenizer = stock.mistral, stock.tokenizer
        # This renderer stops where it would encode the request that it has built.
        self._renderer, tokenizer = copy.copy(renderer), _shallow_copy(stock)
        backend = tokenizer.transformers_tokenizer = _shallow_copy(stock.transformers_tokenizer)
        backend.tokenizer = _shallow_copy(stock.mistral)
        backend.tokenizer.encode_chat_completion = _stop
        self._renderer.tokenizer = tokenizer

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, bos=False, eos=False)

    def convert(self, message: Json) -> Any:
        return self.request(_NO_OPTIONS, message).messages[0]

    def request(self, params: ChatParams, last_message: Json) -> Any:
        """mistral_common's request, with only the last message."""
        content = last_message.get("content")
        if type(content) is list and not all(map(_is_text, content)):
            raise StepAside("media")
        try:
            self._renderer.render_messages([last_message], params)
        except _Built as built:
            return built.args[0]
        raise RuntimeError("vLLM's Mistral renderer did not call mistral_common")

    def encode(
        self,
        request: Any,
        messages: list[Any],
        stand_in_for: Callable[[str], int],
        check_tools: Callable[[Callable[[], None]], None],
    ) -> list[int]:
        """The prompt, in which one ID from `stand_in_for` takes the place of each text's tokens."""
        if request.truncate_for_context_length:
            raise StepAside("request")

        def encode_text(text: str, bos: bool, eos: bool) -> list[int]:
            assert not (bos or eos)
            return [stand_in_for(text)]

        stock = self._mistral
        mistral, instruct = _shallow_copy(stock), _shallow_copy(stock.instruct_tokenizer)
        mistral.instruct_tokenizer = instruct
        instruct.tokenizer = _shallow_copy(self._tokenizer)
        instruct.tokenizer.encode = encode_text
        instruct.decode = lambda *_, **__: ""  # It decodes the whole prompt, for no reader.
        checks = stock._chat_completion_request_validator
        own = mistral._chat_completion_request_validator = _shallow_copy(checks)
        own._validate_tools = lambda tools: check_tools(lambda: checks._validate_tools(tools))
        # The last message may have been marked as one to continue.
        request.messages = [*messages[:-1], *request.messages]
        return mistral.encode_chat_completion(request).tokens


def _is_text(part: object) -> bool:
    return type(part) is dict and part.get("type") in ("text", "thinking")


def _stop(request: Any, *_: object, **__: object) -> None:
    raise _Built(request)


def _shallow_copy(original: Any) -> Any:
    """`copy.copy` would load some of these anew from their files."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original))
    return twin
