"""A loaded model: its stock renderer, and the pipeline that is built around it."""

import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from msgspec.structs import replace
from vllm import envs
from vllm.config import VllmConfig
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.renderers import BaseRenderer

from ...core.errors import Reason, RequestError
from ...core.fast_paths import ALL_PATHS, with_dependents
from ...core.limits import most_tokens_of_a_count
from ...core.requests import Adapter, RenderRequest
from ...core.results import Rendered
from ...core.settings import RenderSettings
from ..loading import stock
from ..loading.adapters import as_request
from ..loading.describe import describe, hashing_of
from ..loading.flags import parse_render_flags
from ..loading.optional import if_possible, needed_for, unavailable
from ..media.decoders import require_decoders
from ..media.urls import has_uuids
from ..upstream.followed.known_code import require_known
from ..upstream.stock.serving import tokenize_limit
from ..upstream.stock.template_settings import lacks_a_template
from .block_hashes import BlockHasher
from .detokenize import Detokenizer
from .fast.build import FastPaths
from .memory.conversation_cache import ConversationCache
from .options import OptionalFields
from .pipeline import Pipeline
from .read import Reader, Truncates
from .run import Run
from .slow_tokenizer import guard_tokenizer
from .vllm_routes import VllmRoutes

if TYPE_CHECKING:
    from ..media.named_media import NamedMedia
    from .stages import Stages

log = logging.getLogger(__name__)

_MAYBE_ABOUT_LENGTH = Reason.INVALID_REQUEST, Reason.LIMIT_EXCEEDED


class Model:
    def __init__(
        self,
        settings: RenderSettings,
        begin: Callable[[str], None],
        cache: ConversationCache | None = None,
    ) -> None:
        """Loads the model, and tells `begin` of each step. Starts no thread, so may be forked."""
        self.settings = settings
        begin("reading vLLM's flags")
        flags = parse_render_flags(settings.vllm_args, settings.config, settings.own_flags)

        begin("loading the configuration")
        config = stock.load_config(flags, settings.cache_bytes("tensors"))
        hash_model = flags.hash_model or settings.hash_model or config.model_config.model

        begin("loading the tokenizer, template and processor")
        if settings.models:
            with needed_for("--models"):
                from ..upstream.start_up import process_state

                process_state.forget_processor_template(config.model_config.tokenizer)
        load = _load_for_one_thread if settings.fast_paths else stock.load_serving
        self.stock = load(config, flags, hash_model)
        renderer = self.stock.online_renderer.renderer
        require_decoders(renderer)
        self._tokenize_limit = tokenize_limit(self.stock)
        self._guard(renderer, count_limit=None)
        if settings.models:
            process_state.give_own_parser(self.stock.online_renderer)
            process_state.give_own_parser(self.stock.app_state.online_derenderer)
        self.info = describe(self.stock, hash_model)
        self.info.hashing = hashing_of(flags, config)

        self.name = self.info.served_names[0]
        self._declared = dict(self.stock.models.lora_requests)
        if if_possible("the check for a chat template", partial(lacks_a_template, self.stock)):
            log.warning(
                "%s has no chat template, so chats will be refused. See --chat-template", self.name
            )
        self._named_media, self._refuses_uuids = None, False
        if renderer.mm_processor:
            self._named_media = if_possible("media by uuid", self._share_named_media)
            self._refuses_uuids = self._named_media is None  # vLLM would share them among tenants.

        if settings.fast_paths:
            begin("building the fast paths")
        cache = cache or ConversationCache(settings.cache_bytes("conversations"))
        self.fast = FastPaths(self.stock, settings, cache)
        self.reader = Reader(self.stock, settings, cache, self.fast.reader)
        adapters, limits = self.stock.models.lora_requests, settings.limits
        self._hasher = BlockHasher(self.info, adapters, limits, self.fast.blocks)
        self._options = OptionalFields(renderer.tokenizer, limits)
        self.pipeline = self._pipeline(self.stock)
        self._counting_pipelines: dict[float, Pipeline] = {}
        self.set_paths_off(with_dependents(self.fast.off))
        self.detokenizer = Detokenizer(self.stock)
        self.vllm_routes = VllmRoutes(self.stock, settings.limits)
        envs.enable_envs_cache()  # As vLLM's own servers do once they are up.

    async def render(self, request: RenderRequest, run: Run) -> list[Rendered]:
        """Renders a request. A count has no limit on the context, unless it is to be truncated.

        A count to be truncated first gets the real context, which decides the cut. Any refusal
        leads to a try without it, since vLLM refuses a length in many different words.
        """
        if self._refuses_uuids and has_uuids(self.reader.plain_body(request)):
            raise unavailable("Media with a uuid")
        if request.only_tokens and not self._tokenize_limit:
            return await self._count(request, run)
        wants_more = request.only_tokens or request.want_generation or request.want_text
        if wants_more or not request.omit_ids:
            return await self.pipeline.render(request, run)
        with suppress(Truncates):
            return await self._count(request, replace(run, may_truncate=False))
        try:
            return await self.pipeline.render(request, run)
        except RequestError as error:
            if error.reason not in _MAYBE_ABOUT_LENGTH:
                raise
        run.faults.clear()  # A fast path raises for a request that stock vLLM refuses too.
        return await self._count(request, run)

    async def _count(self, request: RenderRequest, run: Run) -> list[Rendered]:
        context = self.stock.model_config.max_model_len
        limit = most_tokens_of_a_count(context) if request.block_hashing else inf
        if limit not in self._counting_pipelines:
            from ..upstream.stock.endless import without_context_limit

            serving = without_context_limit(self.stock)
            self._guard(serving.online_renderer.renderer, limit)
            self._counting_pipelines[limit] = self._pipeline(serving)
        return await self._counting_pipelines[limit].render(
            request, replace(run, count_limit=limit)
        )

    def _pipeline(self, serving: ServingRender) -> Pipeline:
        def stages() -> "Stages":
            from .stages import Stages

            return Stages(serving, self._named_media, self.fast)

        inline = self.fast.build("inline", stages)
        return Pipeline(serving, self.reader, inline, self.fast.texts, self._hasher, self._options)

    def _guard(self, renderer: BaseRenderer, count_limit: float | None) -> None:
        arguments = renderer, self.settings.limits, self._tokenize_limit, count_limit
        if_possible("the guard of the slow tokenizer", partial(guard_tokenizer, *arguments))

    def set_paths_off(self, paths_off: dict[str, str]) -> None:
        self.info.paths_off, self.paths_on = paths_off, ALL_PATHS.difference(paths_off)

    def names(self) -> set[str]:
        """The names by which a request may ask for the model or its adapters."""
        return {*self.info.served_names, *self.stock.models.lora_requests}

    def follow(self, adapters: list[Adapter]) -> None:
        """Takes an engine's adapters. One with a declared adapter's name replaces that."""
        known = self.stock.models.lora_requests
        wanted = {one.name: as_request(one) for one in adapters}
        if self.fast.reader and known.keys() - wanted.keys() - self._declared.keys():
            self.fast.reader.known_settings.forget()  # Some may name a removed adapter.
        known.clear()
        known.update(self._declared | wanted)

    def _share_named_media(self) -> "NamedMedia":
        require_known("uuids")
        from ..media.named_media import NamedMedia

        return NamedMedia(self.stock.online_renderer.renderer, self.settings.uuid_cache_bytes)


def _load_for_one_thread(config: VllmConfig, flags: Namespace, hash_model: str) -> ServingRender:
    """Saves the threads and tokenizer copies that vLLM needs to render several requests at once."""

    def few_copies() -> AbstractContextManager[None]:
        from ..upstream.start_up import sharing

        return sharing.few_copies(config.model_config, flags.chat_template)

    def no_threads() -> None:
        from ..upstream.start_up import sharing

        sharing.copy_once_for_processors(serving.online_renderer.renderer)
        sharing.bypass_thread_pools(serving.online_renderer.renderer)

    with if_possible("sharing the tokenizer", few_copies) or nullcontext():
        serving = stock.load_serving(config, flags, hash_model)
    if_possible("skipping vLLM's thread pools", no_threads)
    return serving
