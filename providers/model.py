"""A loaded model that renders requests: the fast paths, with the stock path behind them."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from pydantic import ValidationError
from vllm import envs
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMClientError
from vllm.utils.mistral import is_mistral_tokenizer

from ..core.errors import RequestError
from ..core.json_text import read_body
from ..core.requests import Json, RenderRequest
from ..core.results import FAST_PATHS, Rendered
from ..core.settings import RenderSettings
from . import refusals, stock
from .block_hashes import block_hashes
from .describe import describe
from .fast.history import History
from .fast.image_layout import ImageLayout
from .fast.packed import PackedIds, pack
from .fast.renderer import FastPaths, fast_twin
from .fast.reply import render_directly
from .fast.sharing import few_copies, forgo_threads
from .fast.template import DirectTemplate
from .fast.tokenizer import FastTokenizer
from .flags import parse_render_flags
from .media import embed_media, may_wait
from .run import CURRENT, Run, StepAside
from .sampling import set_by_client
from .text import TextCodec

# Each API's schema, and the method of `ServingRender` that renders it.
_APIS = {
    "chat": (ChatCompletionRequest, ServingRender.render_chat_request),
    "completion": (CompletionRequest, ServingRender.render_completion_request),
    "messages": (AnthropicMessagesRequest, ServingRender.render_messages_request),
    "responses": (ResponsesRequest, ServingRender.render_responses_request),
}


class Model:
    def __init__(self, settings: RenderSettings, begin: Callable[[str], None]) -> None:
        """Loads the model, and tells `begin` of each step. Starts no thread, so may be forked."""
        self.settings = settings
        begin("reading vLLM's flags")
        flags = parse_render_flags(settings.vllm_args)

        begin("loading the configuration")
        config = stock.load_config(flags, settings.cache_bytes("tensors"))
        hash_model = settings.hash_model or config.model_config.model

        begin("loading the tokenizer, template and processor")
        sharing = few_copies(config.model_config, flags.chat_template)
        with sharing if settings.fast_paths else nullcontext():
            renderer = stock.load_renderer(config, hash_model)
        self.stock = stock.build_serving(flags, renderer)
        self.info = describe(self.stock, hash_model)
        self._reads_urls = is_mistral_tokenizer(renderer.tokenizer) and renderer.mm_processor

        self.paths = FastPaths()
        if settings.fast_paths:
            begin("building the fast paths")
            forgo_threads(renderer)
            online, size = self.stock.online_renderer, settings.cache_bytes
            self.paths = FastPaths(
                self._build("tokenizer", FastTokenizer, renderer, size("segments")),
                self._build("template", DirectTemplate, renderer, online.chat_template),
                self._build("history", History, online, size("messages")),
                self._build("image_layout", ImageLayout, renderer, size("layouts")),
            )
        else:
            self.info.paths_off = dict.fromkeys(FAST_PATHS, "--no-fast-paths")
        self._fast = copy.copy(self.stock)
        self._fast.online_renderer = copy.copy(self.stock.online_renderer)
        self._fast.online_renderer.renderer = fast_twin(renderer, self.paths)
        self.codec = TextCodec(self.stock, self._fast, flags.max_tokenize_tokens)
        envs.enable_envs_cache()  # As vLLM's own servers do once they are up.

    def _build(self, path: str, kind: type, *arguments: object) -> Any:
        try:
            return kind(*arguments)
        except StepAside as reason:
            self.info.paths_off[path] = str(reason)
            return None

    async def render(self, request: RenderRequest, run: Run) -> list[Rendered]:
        """Raises only `RequestError`."""
        CURRENT.set(run)
        run.inline = request.inline
        try:
            if "inline" in run.paths:
                try:
                    return await self._render(request, run)
                except (RequestError, VLLMClientError):
                    raise
                except StepAside as reason:
                    run.stepped_aside("reply", str(reason))
                except Exception:  # The request's fault or a fast path's: the stock path tells.
                    run.stepped_aside("inline", "error")
            run.paths = frozenset()
            run.report.fast_paths.clear()
            return await self._render(request, run)
        except Exception as error:
            raise refusals.from_exception(error) from error

    async def _render(self, request: RenderRequest, run: Run) -> list[Rendered]:
        start = perf_counter()
        run.images, run.history = [], []
        body = self._body(request, run)
        run.may_wait = not run.history and may_wait(body)
        if self._reads_urls:
            await embed_media(body, self.stock.model_config)
        schema, stock_method = _APIS[request.api]
        try:
            parsed = schema.model_validate(body, from_attributes=True)
        except ValidationError as error:
            if run.history:  # The error would count only the new messages.
                run.paths -= {"history"}
                return await self._render(request, run)
            raise refusals.from_validation(error) from None
        if self.paths.history and run.history:
            self.paths.history.restore(parsed, run)
        run.payload = request.payload or parsed.mm_payload
        run.report.seconds["parse"] = perf_counter() - start

        serving = self.stock
        if "inline" in run.paths:
            serving = self._fast
            run.used("inline")
        if "reply" in run.paths and request.api in ("chat", "completion"):
            results = await render_directly(serving, parsed, request.want_generation)
            run.used("reply")
        else:
            results = _from_reply(await stock_method(serving, parsed), request)
        for result in results:
            self._complete(result, request, parsed, run)
        run.report.tokens += sum(len(result.token_ids) for result in results) // 4
        return results

    def _body(self, request: RenderRequest, run: Run) -> Json:
        if isinstance(request.body, bytes):
            history = (
                self.paths.history if request.api == "chat" and "history" in run.paths else None
            )
            shortened = history.read(request.body, run) if history else None
            body = shortened or read_body(request.body, self.settings.limits)
        else:
            body = request.body()
        if request.model:
            body["model"] = request.model
        if request.request_id is not None and request.api in ("chat", "completion"):
            body["request_id"] = request.request_id
        if request.payload:
            body["mm_payload"] = "none" if request.payload == "source" else request.payload
        elif body.get("return_mm_kwargs") is None:  # vLLM's older name for the same choice.
            body.setdefault("mm_payload", self.settings.default_mm_payload)
        return body

    def _complete(self, result: Rendered, request: RenderRequest, parsed: Any, run: Run) -> None:
        result.model, result.cache_salt = parsed.model, parsed.cache_salt
        if request.want_text:
            result.text = self.codec.decode(PackedIds(result.token_ids)[:])
        if request.want_generation:
            result.set_by_client = set_by_client(parsed)
        if request.block_hashing:
            adapter = self.stock.models.lora_requests.get(parsed.model)
            result.block_hashes = block_hashes(result, request.block_hashing, adapter)
        if request.payload == "source" and result.features:
            hashes = result.features["mm_hashes"]
            if list(hashes) != ["image"] or len(hashes["image"]) != len(run.images):
                raise RequestError(
                    "MEDIA_PAYLOAD_SOURCE is for images that come with a URL or bytes. "
                    "Ask for MEDIA_PAYLOAD_TENSORS.",
                    "options.media_payload",
                )
            result.sources = run.images
            result.mm_processor_kwargs = vars(parsed).get("mm_processor_kwargs")
            result.media_io_kwargs = vars(parsed).get("media_io_kwargs")


def _from_reply(reply: Any, request: RenderRequest) -> list[Rendered]:
    if isinstance(reply, ErrorResponse):
        raise refusals.from_reply(reply)
    if request.api == "messages" and request.request_id:  # That body has no field for it.
        reply.request_id = f"chatcmpl-{request.request_id}"
    return [
        Rendered(
            pack(one.token_ids),
            one.features and one.features.model_dump(),
            one.model_dump(exclude={"token_ids", "features"}) if request.want_generation else None,
        )
        for one in (reply if isinstance(reply, list) else [reply])
    ]
