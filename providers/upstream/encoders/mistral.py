"""`MistralRenderer.render_messages` in steps, on copies of mistral_common's objects."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

from vllm.renderers import BaseRenderer, ChatParams

from ....core.fast_paths import StepAside
from ....core.packed_ids import pack
from ....core.requests import Json
from ..copies import shallow_copy

FOLLOWS = {
    "template/mistral": [
        "vllm.renderers.mistral:MistralRenderer.render_messages",
        "vllm.renderers.mistral:MistralRenderer.render_messages_async",
        "vllm.renderers.mistral:safe_apply_chat_template",
        "vllm.tokenizers.mistral:MistralTokenizer.apply_chat_template",
        "transformers.tokenization_mistral_common:MistralCommonBackend.apply_chat_template",
    ],
}

_NO_OPTIONS = ChatParams(chat_template_kwargs={"tokenize": True})


class Hooks(Protocol):
    """Each gets a step's input, and a function that takes the step."""

    def text(self, text: str) -> list[int]: ...

    def message(self, message: Any, place: Hashable, encode: Callable[[], list[int]]) -> list[int]:
        """`place` is all else that its tokens depend on."""

    def neighbours(
        self, messages: list[Any], call_ids: list[str], merge: Callable[[], list[Any]]
    ) -> list[Any]:
        """For the merging of neighbouring messages of one role."""

    def tools(self, check: Callable[[], None]) -> None: ...


class _Built(BaseException):
    """Carries mistral_common's request out past vLLM, which would log an `Exception`."""


class MistralCalls:
    def __init__(self, renderer: BaseRenderer) -> None:
        stock = renderer.tokenizer
        self._mistral, self._tokenizer = stock.mistral, stock.tokenizer
        # This renderer stops where it would encode the request that it has built.
        self._renderer, tokenizer = copy.copy(renderer), shallow_copy(stock)
        backend = tokenizer.transformers_tokenizer = shallow_copy(stock.transformers_tokenizer)
        backend.tokenizer = shallow_copy(stock.mistral)
        backend.tokenizer.encode_chat_completion = _stop
        self._renderer.tokenizer = tokenizer

    def tokenize(self, text: str) -> bytes:
        return pack(self._tokenizer.encode(text, bos=False, eos=False))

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

    def encode(self, request: Any, messages: list[Any], hooks: Hooks) -> list[int]:
        """The prompt, in which IDs from the hooks take the place of most tokens."""
        if request.truncate_for_context_length:
            raise StepAside("request")

        def encode_text(text: str, bos: bool, eos: bool) -> list[int]:
            assert not (bos or eos)
            return hooks.text(text)

        def encode_result(message: Any, early: bool) -> tuple[list[int], list[Any], list[Any]]:
            encode = partial(kind.encode_tool_message, instruct, message, early)
            return hooks.message(message, early, lambda: encode()[0]), [], []  # It has no media.

        def encode_answer(message: Any, is_before_last_user_message: bool) -> list[int]:
            early = is_before_last_user_message
            encode = partial(kind.encode_assistant_message, instruct, message, early)
            return hooks.message(message, early, encode)

        def merge(some: list[Any], role: Any, call_ids: list[str]) -> list[Any]:
            return hooks.neighbours(
                some, call_ids, partial(merger._aggregate_role, some, role, call_ids)
            )

        stock = self._mistral
        mistral, instruct = shallow_copy(stock), shallow_copy(stock.instruct_tokenizer)
        mistral.instruct_tokenizer, kind = instruct, type(instruct)
        instruct.tokenizer = shallow_copy(self._tokenizer)
        instruct.tokenizer.encode = encode_text
        instruct.encode_tool_message = encode_result
        instruct.encode_assistant_message = encode_answer
        instruct.decode = lambda *_, **__: ""  # It decodes the whole prompt, for no reader.
        merger = stock._instruct_request_normalizer
        mistral._instruct_request_normalizer = shallow_copy(merger)
        mistral._instruct_request_normalizer._aggregate_role = merge
        checks = stock._chat_completion_request_validator
        own = mistral._chat_completion_request_validator = shallow_copy(checks)
        own._validate_tools = lambda tools: hooks.tools(lambda: checks._validate_tools(tools))
        is_continued = vars(request.messages[0]).get("prefix")
        whole = [*messages[:-1], *request.messages] if is_continued else messages
        try:
            with_messages = request.model_copy(update={"messages": whole})
            return mistral.encode_chat_completion(with_messages).tokens
        finally:
            vars(instruct).clear()  # Its hooks refer back to it, and hold the last request's state.


def _is_text(part: object) -> bool:
    return type(part) is dict and part.get("type") in ("text", "thinking")


def _stop(request: Any, *_: object, **__: object) -> None:
    raise _Built(request)
