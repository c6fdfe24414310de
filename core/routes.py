"""Those of vLLM's HTTP routes that Tokenside serves."""

from .requests import Api

API_OF_PATH: dict[str, Api] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/messages": "messages",
    "/v1/responses": "responses",
}
"""The routes that generate."""
COUNT_TOKENS = "/v1/messages/count_tokens"
SIDECAR_ROUTES = {
    "/v1/chat/completions/render": "POST",
    "/v1/completions/render": "POST",
    "/v1/messages/render": "POST",
    "/v1/responses/render": "POST",
    "/v1/chat/completions/derender": "POST",
    "/v1/completions/derender": "POST",
    COUNT_TOKENS: "POST",
    "/tokenize": "POST",
    "/detokenize": "POST",
    "/tokenizer_info": "GET",
    "/version": "GET",
}
"""Each with its method. The gateway passes them on."""
