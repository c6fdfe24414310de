"""What must be set before vLLM is imported. This module imports none of it."""

import os

_PLATFORM = "TOKENSIDE_VLLM_PLATFORM"
_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
    "FASTOKENS_BPE_THREADS",
    "VLLM_MEDIA_LOADING_THREAD_COUNT",
)


def platform_plugin() -> str | None:
    """Every vLLM in the environment calls this entry point. It acts only in Tokenside's own."""
    return os.environ.get(_PLATFORM)


def use_platform(qualified_name: str) -> None:
    os.environ[_PLATFORM] = qualified_name
    # Either of these would make vLLM skip the plugin.
    os.environ.pop("VLLM_TARGET_DEVICE", None)
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += ",tokenside"


def prepare_for_rendering(max_image_pixels: int) -> None:
    use_platform("tokenside.providers.platform.RenderPlatform")
    # Workers are the parallelism. One thread a pool follows any CPU quota, and survives a fork.
    os.environ.update(dict.fromkeys(_THREAD_POOLS, "1"))
    os.environ.update(
        TOKENIZERS_PARALLELISM="false",
        CUDA_VISIBLE_DEVICES="",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        VLLM_CONFIGURE_LOGGING="0",
        VLLM_MEDIA_CONNECTOR="tokenside",
        VLLM_MAX_IMAGE_PIXELS=str(max_image_pixels),
        # An engine's environment may set these. The first patches the stock path's tokenizer;
        # the second would look for an adapter under every unknown model name.
        VLLM_USE_FASTOKENS="0",
        VLLM_ALLOW_RUNTIME_LORA_UPDATING="0",
    )
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Or a download leaves a thread behind, even with no bar to draw.
