"""Prints, for kinds of conversation, the memory that a worker keeps over what it charges for it."""

import asyncio
import gc
import json
import tracemalloc

from tokenside.core.fast_paths import FAST_PATHS
from tokenside.core.requests import BlockHashing, RenderRequest
from tokenside.core.settings import RenderSettings
from tokenside.providers.loading.environment import prepare_for_rendering

from .bodies import calls, chat, prose, result, text, tool, user
from .folders import SMOLLM

_CACHE_MB = 4
_KINDS = {
    "prose": lambda n: [calls("{}"), result(0, prose()[n * 99 :][:9000])],
    "wide characters": lambda n: [calls("{}"), result(0, f"{n} 👩" + prose()[:9000])],
    "arguments": lambda n: [calls(json.dumps({"a": [{"b": [n + 999]}] * 300})), result(0)],
    "parts": lambda n: [calls("{}"), result(0), user([text(f"{n} {i}") for i in range(200)])],
    "tiny messages": lambda n: [calls("{}"), result(0, f"{n}")] * 40,
}


async def kept_over_budget():
    from tokenside.providers.media.connector import RequestMedia
    from tokenside.providers.render.model import Model
    from tokenside.providers.render.run import Run

    settings = RenderSettings((SMOLLM,), cache_mb=_CACHE_MB)
    model = Model(settings, lambda _: None)
    paths = frozenset(FAST_PATHS).difference(model.info.paths_off)

    async def send(body):
        request = RenderRequest("chat", json.dumps(body | {"tool_choice": "none"}).encode())
        request.block_hashing = BlockHashing(16, "sha256", 0, False)
        await model.pipeline.render(request, Run(paths, RequestMedia(settings.limits)))

    await send(chat("Hi", *_KINDS["parts"](0), tools=[tool()]))
    prose()
    gc.freeze()
    tracemalloc.start()
    for kind, messages in _KINDS.items():
        for number in range(60):  # More than the cache holds.
            await send(chat(f"{kind} {number}", *messages(number), tools=[tool()]))
        gc.collect()
        yield kind, tracemalloc.get_traced_memory()[0] / settings.cache_bytes("conversations")


async def main():
    print(json.dumps({kind: share async for kind, share in kept_over_budget()}))


if __name__ == "__main__":
    prepare_for_rendering(RenderSettings(()).limits.max_image_pixels)
    asyncio.run(main())
