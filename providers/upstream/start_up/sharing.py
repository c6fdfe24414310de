"""Few copies of the tokenizer, and no threads to fight over them.

vLLM keeps three copies, for the threads on which it renders. A worker renders one request at a
time, and on a large vocabulary each copy costs seconds of start time and 150 MB.
"""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from transformers import TokenizersBackend
from vllm.config import ModelConfig
from vllm.renderers import BaseRenderer
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.transformers_utils.processor import cached_get_processor

from ..copies import shallow_copy
from ..followed.known_code import require_known

FOLLOWS = {
    "tokenizer_copies": [
        "vllm.tokenizers.hf:maybe_make_thread_pool",
    ],
}


def few_copies(config: ModelConfig, chat_template: str | None) -> AbstractContextManager[None]:
    """Build the renderer inside the context that this gives."""
    require_known("tokenizer_copies")
    tokenizer = cached_tokenizer_from_config(config)
    kind = type(tokenizer)
    # vLLM makes such a class for each tokenizer that it loads, so changing it touches no other.
    if not (isinstance(tokenizer, TokenizersBackend) and kind.__name__.startswith("Cached")):
        return nullcontext()
    if chat_template is None:
        # vLLM loads a whole processor to look for its template, and keeps both.
        resolve_chat_template(tokenizer, None, None, model_config=config)
        cached_get_processor.cache_clear()
    # A media processor may add tokens later, which vLLM's pool of copies does not see.
    return _copying_by(kind, _one_copy if config.is_multimodal_model else _view)


@contextmanager
def _copying_by(kind: Any, deep_copy: Callable[[Any, object], Any]) -> Iterator[None]:
    kind.__copy__, kind.__deepcopy__ = _view, deep_copy
    try:
        yield
    finally:
        del kind.__copy__, kind.__deepcopy__


def _view(tokenizer: Any, _memo: object = None) -> Any:
    """Another Python object around the same native tokenizer."""
    return shallow_copy(tokenizer)


def _one_copy(tokenizer: Any, _memo: object) -> Any:
    """The pool copies one object for each of its slots, and gets the same copy each time."""
    if "_tokenside_copy" not in vars(tokenizer):
        twin = _view(tokenizer)
        twin._tokenizer = copy.deepcopy(tokenizer._tokenizer)
        tokenizer._tokenside_copy = twin._tokenside_copy = twin
    return tokenizer._tokenside_copy


def copy_once_for_processors(renderer: BaseRenderer) -> None:
    """For each new set of media options, vLLM loads a processor and hands it the tokenizer.

    Some versions of transformers then copy the whole pool twice, which takes 10 s or more.
    """
    if renderer.mm_processor:
        kind: Any = type(renderer.mm_processor.info.ctx.tokenizer)
        if kind.__name__.startswith("TokenizerPool"):  # vLLM made it for this tokenizer alone.
            kind.__deepcopy__ = _one_copy


def bypass_thread_pools(renderer: BaseRenderer) -> None:
    """Makes the renderer do at once what it would hand to its thread pools."""
    renderer._executor.submit = renderer._mm_executor.submit = _run_now


def _run_now(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    future = Future[Any]()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future
