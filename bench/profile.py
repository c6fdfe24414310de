"""`python -m bench.profile WORKLOAD...`: where a worker's time goes, with no transport."""

import asyncio
import cProfile
import gc
import pstats
import sys
import time

from tokenside.core.fast_paths import FAST_PATHS
from tokenside.core.settings import RenderSettings
from tokenside.providers.loading.environment import prepare_for_rendering
from tokenside.v1.render_pb2 import RenderChatRequest

from .contenders import PYTHON_FLAGS, folder
from .workloads import SIZES, TEXT, Workloads


async def main(workloads: list[str]) -> None:
    model_name = "qwen2.5" if set(workloads) <= set(TEXT) else "qwen2.5-vl"
    settings = RenderSettings((folder(model_name), *PYTHON_FLAGS))
    gc.disable()
    prepare_for_rendering(settings.limits.max_image_pixels)
    from tokenside.providers.media.connector import RequestMedia
    from tokenside.providers.render.model import Model
    from tokenside.providers.render.run import Run
    from tokenside.sidecar.frames import Kind, Work
    from tokenside.sidecar.handlers import Handlers

    handlers = Handlers(Model(settings, lambda _: None))
    job, source = Work(0, Kind.GRPC_CHAT, frozenset(FAST_PATHS), "profile"), Workloads()
    gc.freeze()
    gc.enable()
    for workload in workloads:
        for profiler in (None, None, cProfile.Profile()):
            bodies = source.requests(workload, SIZES[workload])
            messages = [RenderChatRequest(openai_json=b).SerializeToString() for b in bodies]
            start = time.process_time()
            if profiler:
                profiler.enable()
            for message in messages:
                await handlers.answer(job, message, Run(job.paths, RequestMedia(settings.limits)))
            if profiler:
                pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(70)
            else:
                print(f"{workload}: {(time.process_time() - start) / len(bodies) * 1e3:.2f} ms")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
