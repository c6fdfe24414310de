"""The routes and gRPC methods. A server adds only its probes and what describes its models."""

from typing import Literal, NamedTuple

from .requests import Api

Action = Literal[
    "render",
    "render_batch",
    "render_tokens",  # Renders as far as the token IDs, and makes no sampling settings.
    "ids_to_text",
    "ask_vllm",  # A route that renders nothing, and that vLLM's own function answers.
    "describe",  # The front answers it alone.
]


class Route(NamedTuple):
    action: Action
    api: Api | None = None
    """The API of the request's body, where the route decides it."""
    http_method: str = "POST"


API_OF_PATH: dict[str, Api] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/messages": "messages",
    "/v1/responses": "responses",
}
"""The HTTP routes that generate. The gateway serves them."""

FINGERPRINT_PATH = "/inference/v1/render_fingerprint"

GRPC_METHODS = {
    "RenderChat": Route("render", "chat"),
    "RenderCompletion": Route("render", "completion"),
    "RenderMessages": Route("render", "messages"),
    "RenderResponses": Route("render", "responses"),
    "RenderBatch": Route("render_batch"),
    "Tokenize": Route("render_tokens", "completion"),
    "Detokenize": Route("ids_to_text"),
}
"""The methods of `RenderService` that a worker answers."""

SIDECAR_ROUTES = {
    **{f"{path}/render": Route("render", api) for path, api in API_OF_PATH.items()},
    "/v1/chat/completions/derender": Route("ask_vllm"),
    "/v1/completions/derender": Route("ask_vllm"),
    "/v1/messages/count_tokens": Route("render_tokens", "messages"),
    "/tokenize": Route("render_tokens"),
    "/detokenize": Route("ask_vllm"),
    "/tokenizer_info": Route("ask_vllm", http_method="GET"),
    "/version": Route("describe", http_method="GET"),
    FINGERPRINT_PATH: Route("describe", http_method="GET"),
}
"""The sidecar's HTTP routes. The gateway passes them on to a sidecar."""

ROUTES = GRPC_METHODS | SIDECAR_ROUTES
