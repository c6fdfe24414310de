"""The generation service as far as its engine, for models and flags that the CPU cannot run.

Takes vLLM's flags, and prompts in hexadecimal on standard input. Prints the speculative tokens of
the engine's configuration, and then the engine's input for each prompt.
"""

import json
import os
import sys

from tokenside.core.generation import Chunking
from tokenside.core.settings import GenerationSettings
from tokenside.generation.wire import read_request
from tokenside.providers.loading.environment import prepare_for_rendering
from tokenside.v1.generation_pb2 import GenerateRequest


def main():
    prepare_for_rendering(10**8)
    del os.environ["VLLM_USE_V2_MODEL_RUNNER"]
    from tokenside.providers.engine.model import EngineModel
    from tokenside.providers.loading.platform import RenderPlatform
    from tokenside.providers.loading.stock import skip_model_inspection

    RenderPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: False)  # As on a GPU.
    skip_model_inspection()
    model = EngineModel(GenerationSettings(tuple(sys.argv[1:])), False, lambda _step: None)
    print(model.engine_config().num_speculative_tokens)
    for line in sys.stdin:
        asked = GenerateRequest.FromString(bytes.fromhex(line))
        made = model.media.engine_input(read_request(asked, model.info.fingerprint, Chunking()))
        grids = [item["grid_thws"].data.tolist() for item in made["mm_kwargs"]["vision_chunk"]]
        print(json.dumps([made["mm_hashes"], grids]))


if __name__ == "__main__":
    main()
