"""The LoRA adapters that vLLM's flags declare, and which of them a request gets."""

from argparse import Namespace
from collections.abc import Iterable, Mapping

from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.lora.request import LoRARequest

from ...core.requests import Adapter

FOLLOWS = {
    "block_hashes": [
        "vllm.entrypoints.serve.engine.serving:BaseServing._maybe_get_adapters",
        "vllm.entrypoints.serve.engine.serving:BaseServing._get_active_default_mm_loras",
    ],
}


def declared_adapters(flags: Namespace) -> dict[str, LoRARequest]:
    """One of `--default-mm-loras` has its modality for a name."""
    modules = {lora.name: lora for lora in flags.lora_modules or ()}
    modules |= {
        name: LoRAModulePath(name, at) for name, at in (flags.default_mm_loras or {}).items()
    }
    return {
        name: LoRARequest(name, number, lora.path, is_3d_lora_weight=lora.is_3d_lora_weight)
        for number, (name, lora) in enumerate(modules.items(), 1)
    }


def as_request(adapter: Adapter) -> LoRARequest:
    """For hashing, which does not read its number."""
    return LoRARequest(adapter.name, 1, adapter.path)


def adapter_for(
    adapters: Mapping[str, LoRARequest], model: str | None, modalities: Iterable[str]
) -> LoRARequest | None:
    """The one that the request names, or else the only one that is named after its media."""
    if model and model in adapters:
        return adapters[model]
    defaults = [adapters[modality] for modality in modalities if modality in adapters]
    return defaults[0] if len(defaults) == 1 else None
