"""Stops the start of a server for an audio model that lacks a package to decode with."""

from importlib import import_module

from vllm.multimodal.media import AudioMediaIO
from vllm.renderers import BaseRenderer

from ...core.errors import FatalError
from ...core.faults import causes
from .sample_files import sample_sound

_RATE_THAT_IS_RESAMPLED = 11_025


def require_decoders(renderer: BaseRenderer) -> None:
    """vLLM imports them only for the first sound, and would then blame its sender."""
    info = renderer.mm_processor and renderer.mm_processor.info
    if not (info and info.allowed_mm_limits.get("audio")):
        return
    options = renderer.model_config.multimodal_config.media_io_kwargs.get("audio", {})
    try:
        import_module("soundfile")
        sound = AudioMediaIO(**options).load_bytes(sample_sound(0.5, _RATE_THAT_IS_RESAMPLED))
        info.parse_mm_data({"audio": [sound]}, validate=False)
    except (ImportError, OSError) as error:
        *_, cause = causes(error)
        raise FatalError(
            f"this model takes sounds, and a package for them is missing ({str(cause)[:200]}). "
            "Install it, or give --limit-mm-per-prompt.audio 0"
        ) from None
