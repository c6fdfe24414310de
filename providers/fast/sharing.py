"""One tokenizer for the whole process, and no threads to fight over it.

vLLM keeps three copies, for the threads on which it renders. A worker renders one request at a
time, and on a large vocabulary each copy costs about a second of start time and 100 MB.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from transformers import TokenizersBackend
from vllm.config import VllmConfig
from vllm.renderers import BaseRenderer
from vllm.tokenizers import cached_tokenizer_from_config


def forgo_copies(config: VllmConfig) -> None:
    """Call before the renderer is built, and `forgo_threads` after."""
    tokenizer = cached_tokenizer_from_config(config.model_config)
    # vLLM makes such a class for each tokenizer that it loads, so this touches no other.
    if isinstance(tokenizer, TokenizersBackend) and type(tokenizer).__name__.startswith("Cached"):
        type(tokenizer).__deepcopy__ = lambda self, _: self


def forgo_threads(renderer: BaseRenderer) -> None:
    renderer._executor.submit = renderer._mm_executor.submit = _run_now


def _run_now(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    future = Future[Any]()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future
