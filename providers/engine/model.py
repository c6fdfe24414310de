"""The generation service's model: all that stays loaded while the engine comes and goes."""

import copy
import logging
from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from ...core.errors import FatalError
from ...core.settings import GenerationSettings, Limits
from ..loading import stock
from ..loading.describe import describe, hashing_of
from ..loading.flags import parse_flags
from ..media.decoders import require_decoders
from ..upstream.blocks.hash_settings import hashing_of_engine
from ..upstream.generation.api_servers import ApiServers
from .media_inputs import MediaInputs

log = logging.getLogger(__name__)


class EngineModel:
    def __init__(
        self, settings: GenerationSettings, on_fall_back: bool, begin: Callable[[str], None]
    ) -> None:
        begin("reading vLLM's flags")
        flags, _ = parse_flags(settings.vllm_args, settings.config, settings.own_flags)
        if flags.headless:
            raise FatalError(
                "--headless is refused: run `vllm serve --headless` on the other nodes"
            )
        if (flags.lora_modules or flags.default_mm_loras) and not flags.enable_lora:
            raise FatalError("--lora-modules and --default-mm-loras need --enable-lora")
        if on_fall_back:
            log.warning("There is no GPU, so this runs on the CPU: for trying out and testing only")
            flags.enforce_eager = True
            if flags.dtype == "auto":
                flags.dtype = "float32"  # Most CPUs only emulate the 16-bit types.
            stock.skip_model_inspection()

        begin("loading the configuration")
        flags.otlp_traces_endpoint = settings.otlp_traces_endpoint or flags.otlp_traces_endpoint
        self._flags = flags
        # The engine has a renderer too, and only one of them can own the shared memory.
        self.config = self.engine_config(mm_processor_cache_type="lru", mm_ipc_gpu_memory_gb=0)
        if self.config.model_config.runner_type != "generate":
            raise FatalError("this model does not generate text")
        self.device: str = current_platform.device_type

        begin("loading the tokenizer and processor")
        hash_model = flags.hash_model or settings.hash_model or self.config.model_config.model
        self.serving = stock.load_serving(self.config, flags, hash_model)
        self.info = describe(self.serving, hash_model)
        self.info.hashing = hashing_of(flags, self.config)
        self.parsers = self.serving.app_state.online_derenderer
        online, limits = (
            self.serving.online_renderer,
            Limits(max_decoded_pixels=settings.max_decoded_pixels),
        )
        require_decoders(online.renderer)
        modalities = [one for one in self.info.modalities if one != "text"]
        self.media = MediaInputs(online, modalities, limits) if modalities else None

    def start_engine(self) -> AsyncLLM:
        """Blocks until the weights are loaded."""
        # A new configuration each time: an engine writes what it measured into its own.
        config = self.engine_config()
        engine = AsyncLLM.from_vllm_config(config, disable_log_stats=self._flags.disable_log_stats)
        # With `--max-model-len auto` the engine has just lowered it to what fits.
        self.info.max_model_len = config.model_config.max_model_len
        return engine

    async def ask_for_hashing(self, engine: AsyncLLM) -> None:
        self.info.hashing = await hashing_of_engine(engine, self.info.hashing)

    async def api_servers(self, engine: AsyncLLM) -> ApiServers:
        """Also loads the declared adapters."""
        servers = await ApiServers.on(engine, self._flags)
        self.serving.models.lora_requests.update(servers.adapters)  # With the engine's numbers.
        return servers

    def engine_config(self, **other_flags: object) -> VllmConfig:
        flags = copy.deepcopy(self._flags)  # vLLM writes into the values that it is given.
        vars(flags).update(other_flags)
        return AsyncEngineArgs.from_cli_args(flags).create_engine_config(
            UsageContext.OPENAI_API_SERVER  # It decides the default batch sizes.
        )
