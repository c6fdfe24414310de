"""Clients of the render sidecar."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenside.v1 import render_pb2 as pb
from tokenside.v1.prompt_pb2 import RenderedPrompt
from tokenside.v1.render_pb2_grpc import RenderServiceStub
from tokenside.v1.request_pb2 import Chat, Completion

from .api_shapes import Api, NoRequest, UnclearApi, api_of
from .connection import Async, Blocking, call_errors, reply_of

Body = Mapping[str, Any] | bytes
"""An OpenAI-style request: a dict, or its JSON."""


class RenderClient(Blocking):
    """`options` are the fields of `RenderOptions`, such as `return_text=True`."""

    _stub_class = RenderServiceStub

    def chat(self, request: Body | Chat, **options: Any) -> RenderedPrompt:
        with call_errors():
            return self._stub.RenderChat(_chat(request, options), **self._how).prompt

    def completion(self, request: Body | Completion, **options: Any) -> list[RenderedPrompt]:
        with call_errors():
            reply = self._stub.RenderCompletion(_completion(request, options), **self._how)
        return list(reply.prompts)

    def messages(self, request: Body, **options: Any) -> RenderedPrompt:
        with call_errors():
            return self._stub.RenderMessages(_messages(request, options), **self._how).prompt

    def responses(self, request: Body, **options: Any) -> RenderedPrompt:
        with call_errors():
            return self._stub.RenderResponses(_responses(request, options), **self._how).prompt

    def batch(
        self, chats: Iterable[Body | Chat | pb.BatchItem], **options: Any
    ) -> list[pb.BatchResult]:
        """A body's shape tells its API. A `BatchItem` has its own options."""
        with call_errors():
            return list(self._stub.RenderBatch(_batch(chats, options), **self._how).results)

    def tokenize(self, text: str, *, add_special_tokens: bool = True, model: str = "") -> list[int]:
        request = pb.TokenizeRequest(model=model, text=text, add_special_tokens=add_special_tokens)
        with call_errors():
            return self._stub.Tokenize(request, **self._how).token_ids[:]

    def detokenize(
        self, ids: Iterable[int], *, pieces: bool = False, model: str = ""
    ) -> pb.DetokenizeResponse:
        request = pb.DetokenizeRequest(model=model, token_ids=ids, return_pieces=pieces)
        with call_errors():
            return self._stub.Detokenize(request, **self._how)

    def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        with call_errors():
            return self._stub.GetModelInfo(pb.GetModelInfoRequest(model=model), **self._how)

    def call_route(self, path: str, body: Body = b"") -> bytes:
        """The JSON that one of the sidecar's HTTP routes would answer."""
        request = pb.CallRouteRequest(path=path, body_json=_json(body))
        with call_errors():
            return self._stub.CallRoute(request, **self._how).body_json


class AsyncRenderClient(Async):
    """`RenderClient` for asyncio."""

    _stub_class = RenderServiceStub

    async def chat(self, request: Body | Chat, **options: Any) -> RenderedPrompt:
        call = self._stub.RenderChat(_chat(request, options), **self._how)
        return (await reply_of(call)).prompt

    async def completion(self, request: Body | Completion, **options: Any) -> list[RenderedPrompt]:
        call = self._stub.RenderCompletion(_completion(request, options), **self._how)
        return list((await reply_of(call)).prompts)

    async def messages(self, request: Body, **options: Any) -> RenderedPrompt:
        call = self._stub.RenderMessages(_messages(request, options), **self._how)
        return (await reply_of(call)).prompt

    async def responses(self, request: Body, **options: Any) -> RenderedPrompt:
        call = self._stub.RenderResponses(_responses(request, options), **self._how)
        return (await reply_of(call)).prompt

    async def batch(
        self, chats: Iterable[Body | Chat | pb.BatchItem], **options: Any
    ) -> list[pb.BatchResult]:
        call = self._stub.RenderBatch(_batch(chats, options), **self._how)
        return list((await reply_of(call)).results)

    async def tokenize(
        self, text: str, *, add_special_tokens: bool = True, model: str = ""
    ) -> list[int]:
        request = pb.TokenizeRequest(model=model, text=text, add_special_tokens=add_special_tokens)
        return (await reply_of(self._stub.Tokenize(request, **self._how))).token_ids[:]

    async def detokenize(
        self, ids: Iterable[int], *, pieces: bool = False, model: str = ""
    ) -> pb.DetokenizeResponse:
        request = pb.DetokenizeRequest(model=model, token_ids=ids, return_pieces=pieces)
        return await reply_of(self._stub.Detokenize(request, **self._how))

    async def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        request = pb.GetModelInfoRequest(model=model)
        return await reply_of(self._stub.GetModelInfo(request, **self._how))

    async def call_route(self, path: str, body: Body = b"") -> bytes:
        request = pb.CallRouteRequest(path=path, body_json=_json(body))
        return (await reply_of(self._stub.CallRoute(request, **self._how))).body_json


def _chat(request: Body | Chat, options: dict[str, Any]) -> pb.RenderChatRequest:
    if isinstance(request, Chat):
        return pb.RenderChatRequest(chat=request, options=pb.RenderOptions(**options))
    return pb.RenderChatRequest(openai_json=_json(request), options=pb.RenderOptions(**options))


def _completion(request: Body | Completion, options: dict[str, Any]) -> pb.RenderCompletionRequest:
    how = pb.RenderOptions(**options)
    if isinstance(request, Completion):
        return pb.RenderCompletionRequest(completion=request, options=how)
    return pb.RenderCompletionRequest(openai_json=_json(request), options=how)


def _messages(request: Body, options: dict[str, Any]) -> pb.RenderMessagesRequest:
    return pb.RenderMessagesRequest(
        anthropic_json=_json(request), options=pb.RenderOptions(**options)
    )


def _responses(request: Body, options: dict[str, Any]) -> pb.RenderResponsesRequest:
    return pb.RenderResponsesRequest(
        openai_json=_json(request), options=pb.RenderOptions(**options)
    )


def batch_item(request: Body | Chat, api: Api | None = None, **options: Any) -> pb.BatchItem:
    """With no `api`, the body's shape tells it. Raises `ValueError` if it has two APIs' fields."""
    api = api or ("chat" if isinstance(request, Chat) else _api_of(request))
    return pb.BatchItem(**{api: _REQUESTS[api](request, options)})


_REQUESTS: dict[Api, Callable[[Any, dict[str, Any]], Any]] = {
    "chat": _chat,
    "completion": _completion,
    "messages": _messages,
    "responses": _responses,
}


def _batch(
    requests: Iterable[Body | Chat | pb.BatchItem], options: dict[str, Any]
) -> pb.RenderBatchRequest:
    items = (
        one if isinstance(one, pb.BatchItem) else batch_item(one, **options) for one in requests
    )
    return pb.RenderBatchRequest(items=items)


def _api_of(request: Body) -> Api:
    """What is no request at all goes as a chat, for the sidecar to refuse."""
    try:
        body = json.loads(request) if isinstance(request, bytes) else dict(request)
    except (ValueError, RecursionError):
        return "chat"
    try:
        return api_of(body) if isinstance(body, dict) else "chat"
    except NoRequest:
        return "chat"
    except UnclearApi as error:
        raise ValueError(f"A request's API is unclear: {error}. Use batch_item().") from None


def _json(body: Body) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body).encode()
