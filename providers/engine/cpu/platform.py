"""The platform that selects vLLM's Triton-free model runner and plain PyTorch layers."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_KV_CACHE_BYTES = 1 << 30


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # For each one that it knows, vLLM calls compiled kernels.

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        if vllm_config.model_config and (missing := _unsupported(vllm_config)):
            raise ValueError(f"There is no GPU, and the CPU fall-back cannot run {missing}.")
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _KV_CACHE_BYTES
        super().check_and_update_config(vllm_config)
        parallel.worker_cls = "tokenside.providers.engine.cpu.worker.TorchCpuWorker"
        parallel.distributed_executor_backend = "uni"


def _unsupported(config: "VllmConfig") -> str:
    model, parallel = config.model_config, config.parallel_config
    window = model.get_sliding_window()
    needs = {
        "quantized weights": model.quantization,
        "a mixture of experts": model.is_moe,
        "latent attention": model.use_mla,
        "state-space layers": model.is_hybrid or model.is_attention_free,
        "an encoder-decoder model": model.is_encoder_decoder,
        "multimodal rotary positions (M-RoPE)": model.uses_mrope,
        "ALiBi": model.uses_alibi,
        "a sliding window": window and window < model.max_model_len,
        "a quantized KV cache": config.cache_config.cache_dtype != "auto",
        "more than one device": parallel.world_size * parallel.data_parallel_size > 1,
    }
    return ", ".join(name for name, needed in needs.items() if needed)
