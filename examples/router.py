"""A small router: it sends each chat to the vLLM engine that has the most of it in its cache.

docs/routing.md walks through it.
"""

import argparse
import asyncio
from collections import Counter
from itertools import takewhile

import msgspec
import zmq.asyncio
from aiohttp import ClientSession, ClientTimeout, web

from tokenside.client import AsyncRenderClient, CallError

ROUTE = "/v1/chat/completions"


class Engine:
    def __init__(self, url: str, events_address: str) -> None:
        self.url, self.events_address = url, events_address
        self.blocks = Counter[int]()  # An engine can hold one block twice.
        self.open_calls = 0

    async def follow_events(self) -> None:
        socket = zmq.asyncio.Context.instance().socket(zmq.SUB)
        socket.subscribe(b"")
        socket.connect(self.events_address)
        while True:
            _topic, _sequence, payload = await socket.recv_multipart()
            for event in msgspec.msgpack.decode(payload)[1]:
                if event["type"] == "BlockStored":
                    self.blocks.update(event["block_hashes"])
                elif event["type"] == "BlockRemoved":
                    for block in event["block_hashes"]:
                        self.blocks[block] -= 1
                        if self.blocks[block] <= 0:
                            del self.blocks[block]
                elif event["type"] == "AllBlocksCleared":
                    self.blocks.clear()

    def hits(self, hashes: list[int]) -> int:
        """A block is of use only if all those before it are there too."""
        return len(list(takewhile(self.blocks.__contains__, hashes)))


async def serve(sidecar: AsyncRenderClient, engines: list[Engine], port: int) -> None:
    block_size = (await sidecar.model_info()).block_hashes.block_size
    if not block_size:
        raise SystemExit("Start the sidecar with the engines' --block-size.")
    session = ClientSession(timeout=ClientTimeout(sock_read=600))

    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.read()
        try:
            prompt = await sidecar.chat(body, block_hashes={}, omit_token_ids=True)
            # An engine always computes the last token, so a block that holds it is no hit.
            hashes = prompt.block_hashes.low_bits[: (prompt.token_count - 1) // block_size]
        except CallError:  # Any engine can answer without us, or tell the client what is wrong.
            hashes = []
        best = max(engines, key=lambda one: (one.hits(hashes), -one.open_calls, -len(one.blocks)))
        told = {"X-Engine": best.url, "X-Predicted-Hits": str(best.hits(hashes) * block_size)}
        headers = {"Authorization": request.headers.get("Authorization", "")}
        headers["Content-Type"] = "application/json"
        best.open_calls += 1
        try:
            async with session.post(best.url + ROUTE, data=body, headers=headers) as answer:
                told["Content-Type"] = answer.content_type
                reply = web.StreamResponse(status=answer.status, headers=told)
                await reply.prepare(request)
                async for chunk in answer.content.iter_any():
                    await reply.write(chunk)
                return reply
        finally:
            best.open_calls -= 1

    app = web.Application(client_max_size=128 << 20)
    app.router.add_post(ROUTE, chat)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    print(f"Routing http://127.0.0.1:{port}{ROUTE}", flush=True)
    await asyncio.gather(*(engine.follow_events() for engine in engines))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sidecar", default="127.0.0.1:50051")
    parser.add_argument("--engine", nargs=2, action="append", required=True, metavar=("URL", "KV"))
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    async with AsyncRenderClient(args.sidecar) as sidecar:
        await serve(sidecar, [Engine(*pair) for pair in args.engine], args.port)


asyncio.run(main())
