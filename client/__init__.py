"""Clients for Tokenside's services. They import neither vLLM nor torch."""

from .connection import CallError
from .render import AsyncRenderClient, RenderClient

__all__ = ["AsyncRenderClient", "CallError", "RenderClient"]
