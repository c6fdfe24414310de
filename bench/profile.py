"""`python -m bench.profile WORKLOAD...`: where a worker's time goes, with no transport.

The workloads must be on one model.
"""

import asyncio
import cProfile
import gc
import pstats
import sys
import time

from tests.support.typed import to_typed
from tokenside.core.settings import RenderSettings
from tokenside.providers.loading.environment import prepare_for_rendering
from tokenside.sidecar.ipc.frames import Work
from tokenside.v1 import render_pb2 as pb

from .contenders import encoded, folder, python_flags
from .conversations import Conversations
from .workloads import WORKLOADS, Workload


def as_job(workload: Workload, chat: dict) -> tuple[str, bytes]:
    body = encoded(workload.rewrite(chat))
    if workload.transport == "http":
        return "/v1/chat/completions/render", body
    if workload.api == "messages":
        return "RenderMessages", pb.RenderMessagesRequest(anthropic_json=body).SerializeToString()
    if workload.api == "responses":
        return "RenderResponses", pb.RenderResponsesRequest(openai_json=body).SerializeToString()
    request = pb.RenderChatRequest(openai_json=body)
    if workload.transport == "typed":
        request.chat.CopyFrom(to_typed(chat))
    if workload.block_size:
        request.options.block_hashes.block_size = workload.block_size
    return "RenderChat", request.SerializeToString()


def main(names: list[str]) -> None:
    (model_name,) = {WORKLOADS[name].model for name in names}
    settings = RenderSettings((folder(model_name), *python_flags(model_name)))
    gc.disable()
    prepare_for_rendering(settings.limits.max_image_pixels)
    from tokenside.providers.media.connector import RequestMedia
    from tokenside.providers.render.catalog import Catalog
    from tokenside.providers.render.model import Model
    from tokenside.providers.render.run import Run
    from tokenside.sidecar.worker.handlers import Handlers

    model, source = Model(settings, lambda _: None), Conversations()
    handlers, paths = Handlers(Catalog([model], settings.limits)), model.paths_on

    async def answer_all(jobs: list[tuple[str, bytes]]) -> Run:
        for route, body in jobs:
            run = Run(paths, RequestMedia(settings.limits))
            await handlers.answer(Work(0, route, "profile"), body, run)
            for _, error in run.faults:
                raise error
        return run

    gc.freeze()
    gc.enable()
    for name in names:
        workload = WORKLOADS[name]
        for profiler in (None, None, cProfile.Profile()):
            jobs = [
                as_job(workload, c) for c in source.chats(workload.conversations, workload.size)
            ]
            start = time.process_time()
            if profiler:
                profiler.enable()
            run = asyncio.run(answer_all(jobs))
            if profiler:
                pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(70)
            else:
                ms = (time.process_time() - start) / len(jobs) * 1e3
                print(f"{name}: {ms:.2f} ms, off: {model.info.paths_off}, last: {run.report}")


if __name__ == "__main__":
    main(sys.argv[1:])
