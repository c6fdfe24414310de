"""Prints, for kinds of conversation, the memory that a worker keeps over what it charges for it."""

import asyncio
import gc
import json
import sys
import tracemalloc

from bench.forms import as_anthropic, as_responses
from tokenside.core.fast_paths import FAST_PATHS
from tokenside.core.requests import BlockHashing, RenderRequest
from tokenside.core.settings import RenderSettings
from tokenside.providers.loading.environment import prepare_for_rendering

from .bodies import calls, chat, prose, result, text, tool, user
from .folders import model as folder
from .setups import SETUPS

_CACHE_MB = 2.5
_SO = {"role": "assistant", "content": "So."}
_KINDS = {
    "prose": lambda n: [calls("{}"), result(0, prose()[n * 99 :][:9000])],
    "wide characters": lambda n: [calls("{}"), result(0, f"{n} 👩" + prose()[:9000])],
    "arguments": lambda n: [calls(json.dumps({"a": [{"b": [n + 999]}] * 300})), result(0)],
    "parts": lambda n: [calls("{}"), result(0), _SO, user([text(f"{n} {i}") for i in range(200)])],
    "tiny messages": lambda n: [calls("{}"), result(0, f"{n}")] * 40,
}
_IN_EVERY_FORM = ("prose", "arguments", "tiny messages")
_FORMS = {"chat": dict, "messages": as_anthropic, "responses": as_responses}


def load(setup):
    from tokenside.providers.render.model import Model

    name, flags, _ = SETUPS[setup]
    return Model(RenderSettings((folder(name), *flags), cache_mb=_CACHE_MB), lambda _: None)


async def kept_over_budget(setup, model):
    from tokenside.providers.media.connector import RequestMedia
    from tokenside.providers.render.run import Run

    settings = model.settings
    paths = frozenset(FAST_PATHS).difference(model.info.paths_off)

    async def send(api, *messages, **fields):
        system = {"role": "system", "content": "Be brief."}
        body = chat(system, *messages, tools=[tool()], model=model.info.served_names[0])
        request = RenderRequest(
            api, json.dumps(_FORMS[api](body | {"max_tokens": 9} | fields)).encode()
        )
        request.want_generation = True
        request.block_hashing = BlockHashing(16, "sha256", 0, False)
        await model.pipeline.render(request, Run(paths, RequestMedia(settings.limits)))

    cases = [("chat", kind) for kind in _KINDS]
    if setup == "qwen3":
        cases += [(api, kind) for api in ("messages", "responses") for kind in _IN_EVERY_FORM]
    for api, kind in cases:
        await send(api, "Hi", *_KINDS[kind](0))
    await send("chat", "Hi")
    prose()
    gc.freeze()
    tracemalloc.start()
    for seed in range(60):
        await send("chat", "Hi", seed=seed)
    gc.collect()
    budget = settings.cache_bytes("settings") + settings.cache_bytes("conversations") / 16
    yield "new settings", tracemalloc.get_traced_memory()[0] / budget
    tracemalloc.clear_traces()
    for api, kind in cases:
        for number in range(40):  # More than the cache holds.
            await send(api, f"{kind} {number}", *_KINDS[kind](number))
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        yield f"{api}: {kind}", held / settings.cache_bytes("conversations")


async def main(setup, model):
    print(json.dumps({kind: share async for kind, share in kept_over_budget(setup, model)}))


if __name__ == "__main__":
    prepare_for_rendering(RenderSettings(()).limits.max_image_pixels)
    asyncio.run(main(sys.argv[1], load(sys.argv[1])))
