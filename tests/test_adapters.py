"""`--lora-from`: adapters that engines load while the sidecar runs."""

import asyncio
import json
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web

from tokenside.client import CallError
from tokenside.sidecar.front.engines import Engines

from .support.bodies import chat, prose
from .support.engines import KvEvents, make_adapter, stock_engine, together
from .support.folders import SMOLLM
from .support.pair import ROUTES
from .support.processes import Sidecar, free_port, http_call, run_forked, tokenside, wait_for


@pytest.mark.engine
def test_an_adapter_that_an_engine_loads_and_unloads(tmp_path_factory, monkeypatch):
    folder, key = tmp_path_factory.mktemp("lora"), {"Authorization": "Bearer secret"}
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    events = KvEvents(folder)
    flags = ["--enable-lora", "--lora-target-modules", "o_proj", "--max-model-len", "1000"]
    flags += ["--dtype", "float32", "--enforce-eager", "--api-key", "secret", *events.flags]
    engine = stock_engine(SMOLLM, *flags, may_fork=False)
    url = f"http://127.0.0.1:{engine.port}"
    sidecar = Sidecar(SMOLLM, "--lora-from", url, "--lora-api-key", "secret")
    body, how = chat(prose()[2000:3200], model="late", max_tokens=1), {"block_size": 128}
    up = "tokenside_lora_source_up", f"{url}/v1/models"

    def change(verb, **fields):
        path = f"/v1/{verb}_lora_adapter"
        assert http_call(engine.port, path, {"lora_name": "late", **fields}, key)[0] == 200

    def status():
        return sidecar.post(ROUTES["chat"], body)[0]

    def load(path):
        change("load", lora_path=path)
        wait_for(lambda: status() == 200, 10)
        assert engine.post("/v1/chat/completions", body, key)[0] == 200
        hashes = sidecar.client.chat(body, block_hashes=how).block_hashes
        events.wait_for(hashes.low_bits)
        lora = {"name": "late", "path": path}
        own = sidecar.client.chat(body | {"model": SMOLLM}, block_hashes=how, lora=lora)
        assert own.block_hashes == hashes
        assert [(one.name, one.path) for one in sidecar.client.model_info().loras] == [
            ("late", path)
        ]
        return hashes

    with together(engine, sidecar):
        assert status() == 404
        first = load(make_adapter(folder / "first"))
        change("unload")
        wait_for(lambda: status() == 404, 10)
        with pytest.raises(CallError, match="NOT_FOUND"):
            sidecar.client.chat(body)
        second = load(make_adapter(folder / "second"))
        assert first != second
        assert sidecar.metrics()[up] == 1

        engine.stop()
        wait_for(lambda: sidecar.metrics()[up] == 0, 10)
        sidecar.workers()[0].kill()  # Its successor must get the list too.
        assert sidecar.client.chat(body, block_hashes=how).block_hashes == second
        assert "secret" not in sidecar.log


def test_every_address_of_a_name_is_asked_and_one_that_is_down_keeps_its_list():
    port, one, two = free_port(), "127.0.0.1", "127.0.0.2"
    addresses, bases, adapters = [one, two], {one: "m", two: "m"}, {one: ["a"], two: ["b", "a"]}
    models = [SimpleNamespace(served_names=["m"], loras={})]

    async def cards(request):
        host = request.get_extra_info("sockname")[0]
        assert request.host == f"engines:{port}"
        if adapters[host] is None:
            return web.Response(text="<html>")
        listed = [{"id": name, "root": f"/{name}", "parent": "m"} for name in adapters[host]]
        return web.json_response({"data": [{"id": bases[host]}, *listed]})

    async def resolve(_):
        return addresses

    async def scenario():
        lists = Engines([f"engines:{port}/v1/"], None, lambda: None, resolve)

        async def known():
            await lists.refresh()
            return [adapter.name for adapter in lists.by_model(models).get("m", ())]

        app = web.Application()
        app.router.add_get("/v1/models", cards)
        async with AsyncExitStack() as stack:
            await (runner := web.AppRunner(app)).setup()
            stack.push_async_callback(runner.cleanup)
            for address in addresses:
                await web.TCPSite(runner, address, port).start()
            assert await known() == ["a", "b"]
            adapters.update({one: ["c"], two: None})
            assert await known() == ["c", "b", "a"]
            addresses.remove(two)
            assert await known() == ["c"]
            bases[one] = "another"
            assert await known() == []
            assert lists.strangers(models) == {f"http://engines:{port}/v1/models"}

    asyncio.run(scenario())


def test_a_url_that_is_none_stops_the_start():
    listeners = "--grpc", "127.0.0.1:0", "--http", "off"
    status, _, err = tokenside("serve", SMOLLM, "--lora-from", "ftp://127.0.0.1", *listeners)
    assert status == 1
    assert "--lora-from needs a URL" in err


def test_a_declared_adapter_keeps_the_layout_of_its_weights():
    stacked = json.dumps({"name": "stacked", "path": "/a", "is_3d_lora_weight": True})
    flags = SMOLLM, "--lora-modules", stacked, "plain=/b"
    status, out = run_forked("-m", "tests.support.declared_adapters", *flags)
    assert status == 0, out
    assert json.loads(out.splitlines()[-1]) == {"stacked": True, "plain": False}
