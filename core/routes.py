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
PATH_OF_API = {api: path for path, api in API_OF_PATH.items()}

INPUT_TOKENS_PATH = "/v1/responses/input_tokens"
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
    INPUT_TOKENS_PATH: Route("render_tokens", "responses"),
    "/tokenize": Route("render_tokens"),
    "/detokenize": Route("ask_vllm"),
    "/tokenizer_info": Route("ask_vllm", http_method="GET"),
    "/version": Route("describe", http_method="GET"),
    FINGERPRINT_PATH: Route("describe", http_method="GET"),
}
"""The sidecar's HTTP routes. The gateway passes them on to a sidecar."""

ROUTES = GRPC_METHODS | SIDECAR_ROUTES

_STORED_RESPONSE = r"/v1/responses/{id:[A-Za-z0-9_-][A-Za-z0-9_.:-]*}"
_OTHER_INFERENCE = """
    /v1/chat/completions/batch /v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank
    /v1/rerank /v2/rerank /generative_scoring /v1/audio/transcriptions /v1/audio/translations
    /cohere/v2/chat /v1/decisions /v1/systemone /inference/v1/generate /invocations
"""
ENGINE_ROUTES = {
    **dict.fromkeys([*API_OF_PATH, *_OTHER_INFERENCE.split()], "POST"),
    **{path: one.http_method for path, one in SIDECAR_ROUTES.items() if path != INPUT_TOKENS_PATH},
    "/v1/models": "GET",
    _STORED_RESPONSE: "GET",
    f"{_STORED_RESPONSE}/cancel": "POST",
}
"""The routes of a stock engine that `--engine` passes on. Any other might change the engine."""
