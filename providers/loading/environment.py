"""What must be set before vLLM is imported. This module imports none of it."""

import logging
import os
import re
import sys
from typing import Any, cast

from ...core.cpus import usable_cpus
from ..upstream import version
from .engine_process import join_service

_PLATFORM = "TOKENSIDE_VLLM_PLATFORM"
CPU_ENGINE = "tokenside.providers.engine.cpu.platform.TorchCpuPlatform"
CPU_ENGINE_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",  # An empty one would make vLLM believe that Triton works.
    "TORCHDYNAMO_DISABLE": "1",  # Or the first grammar waits 25 s for a C++ compiler.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CONFIGURE_LOGGING": "0",
}
_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
    "FASTOKENS_BPE_THREADS",
    "VLLM_MEDIA_LOADING_THREAD_COUNT",
)
# vLLM imports these if it finds them, which costs 190 MB. The sidecar's image has none of them.
_GPU_ONLY = ("triton", "cuda", "cutlass", "flashinfer", "quack", "tilelang")
# Each reports at import that Triton or CUDA is missing, or that an older vLLM uses old names.
_NOISY_LOGGERS = (
    "torch._library.opaque_object",
    "torch._opaque_base",
    "torch._library.triton",
    "torch.utils.cpp_extension",
    "torch.utils.flop_counter",
    "vllm.multimodal.media.audio",  # For each sound, that torchcodec is not there.
    "vllm.model_executor.layers.fused_moe.config",
    "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe",
    "vllm.model_executor.layers.fused_moe.oracle.mxfp4",
)


def platform_plugin() -> str | None:
    """Every vLLM in the environment calls this entry point. It acts only in Tokenside's own."""
    join_service()  # This is the first code of ours that an engine's process runs.
    return os.environ.get(_PLATFORM)


def use_platform(qualified_name: str) -> None:
    os.environ[_PLATFORM] = qualified_name
    os.environ.pop("VLLM_TARGET_DEVICE", None)  # It would make vLLM skip the plugin.


def prepare_for_generating() -> bool:
    """Whether there is no GPU, so that the CPU fall-back was selected."""
    version.require_for_generating()
    _prepare()
    os.environ.update(_QUIET, VLLM_WORKER_MULTIPROC_METHOD="spawn")  # gRPC does not survive a fork.
    import torch

    # A build of vLLM for other hardware has a version such as "0.35.0+cpu", and its own kernels.
    other_build = (version.INSTALLED.local or "").startswith(("cpu", "tpu", "xpu"))
    if other_build or torch.cuda.device_count():
        return False
    use_platform(CPU_ENGINE)
    os.environ.update(CPU_ENGINE_ENVIRONMENT)
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cpus()))
    return True


def prepare_for_rendering(max_image_pixels: int) -> None:
    _prepare()
    use_platform("tokenside.providers.loading.platform.RenderPlatform")
    # Workers are the parallelism. One thread a pool follows any CPU quota, and survives a fork.
    os.environ.update(dict.fromkeys(_THREAD_POOLS, "1"))
    os.environ.update(
        _QUIET,
        TOKENIZERS_PARALLELISM="false",
        CUDA_VISIBLE_DEVICES="",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        VLLM_MEDIA_CONNECTOR="tokenside",
        VLLM_MAX_IMAGE_PIXELS=str(max_image_pixels),
        # An engine's environment may set these. The first patches the stock path's tokenizer;
        # the second would look for an adapter under every unknown model name.
        VLLM_USE_FASTOKENS="0",
        VLLM_ALLOW_RUNTIME_LORA_UPDATING="0",
        VLLM_USE_V2_MODEL_RUNNER="0",  # Or 0.33 warns that a runner it will not use lacks Triton.
    )
    sys.modules.update(dict.fromkeys(_GPU_ONLY, cast(Any, None)))  # None makes an import fail.
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).disabled = True
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Or a download leaves a thread behind, even with no bar to draw.


def _prepare() -> None:
    version.warn_if_untested()
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += ",tokenside"
    # Kubernetes sets VLLM_PORT=tcp://... for a Service named vllm, and vLLM wants a number there.
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"VLLM_(\w+_)?PORT", name) and "://" in value:
            del os.environ[name]
