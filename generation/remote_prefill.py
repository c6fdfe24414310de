"""Frees the blocks that another engine holds for a request which this one will not run.

With `do_remote_prefill`, that engine keeps them until this one's KV connector has fetched them, or
has told it not to wait.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from ..core.errors import RequestError
from ..core.faults import log_fault
from ..core.json_text import read_object
from ..core.settings import Limits
from .engine import Engine


@asynccontextmanager
async def releasing_prefill(
    engine: Engine, body: str | bytes, headers: Mapping[str, str] | None = None
) -> AsyncIterator[Callable[[], None]]:
    """Gives a function to call once the engine has taken the request. Else `release_prefill`."""
    taken = asyncio.Event()
    try:
        yield taken.set
    finally:
        if not taken.is_set():
            await release_prefill(engine, body, headers or {})


async def release_prefill(engine: Engine, body: str | bytes, headers: Mapping[str, str]) -> None:
    """Does nothing unless the `kv_transfer_params` in the JSON of `body` name a remote prefill."""
    llm = engine.llm
    if llm is None or llm.errored or llm.vllm_config.kv_transfer_config is None:
        return
    try:
        params = read_object(body, "body", Limits()).get("kv_transfer_params")
    except RequestError:
        return
    if isinstance(params, dict) and params.get("do_remote_prefill"):
        rank = {key.lower(): text for key, text in headers.items()}.get("x-data-parallel-rank", "")
        await asyncio.shield(_notify(llm, params, int(rank[:9]) if rank.isdecimal() else None))


async def _notify(llm: Any, params: dict[str, Any], rank: int | None) -> None:
    request_id = f"refused-{secrets.token_hex(8)}"
    try:
        await llm.notify_kv_transfer_request_rejected(request_id, params, data_parallel_rank=rank)
    except Exception as error:  # The caller is to get the request's own refusal.
        log_fault("The KV connector could not be told of a refused request", error, request_id)
