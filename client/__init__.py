"""Clients for Tokenside's services. They import neither vLLM nor torch."""

from .connection import CallError
from .generation import AsyncGenerationClient, GenerationClient
from .render import AsyncRenderClient, RenderClient, batch_item

__all__ = [
    "AsyncGenerationClient",
    "AsyncRenderClient",
    "CallError",
    "GenerationClient",
    "RenderClient",
    "batch_item",
]
