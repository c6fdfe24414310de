"""The read stage: validates a request as vLLM does, and finds its cached conversation."""

from time import perf_counter
from typing import TYPE_CHECKING

from msgspec.structs import replace
from pydantic import ValidationError
from vllm.entrypoints.scale_out.render.serving import ServingRender

from ...core.errors import RequestError
from ...core.fast_paths import StepAside
from ...core.json_text import read_body, text_size, write
from ...core.limits import past_limit
from ...core.requests import Json, RenderRequest
from ...core.settings import MIB, Limits, RenderSettings
from ..loading.optional import if_possible, unavailable
from ..media.connector import current_media, downloads_are_guarded
from ..media.urls import embed_media, needs_fetching, tokenizer_reads_urls
from ..upstream.stock.refusals import blaming_the_request, from_validation
from ..upstream.stock.serving import payload_fields, validator_for
from .memory.conversation_cache import NOT_CACHED, CachedConversation, ConversationCache
from .parsed import Parsed
from .run import Run
from .slow_tokenizer import check_offsets

if TYPE_CHECKING:
    from .fast.history.reader import HistoryReader

# vLLM's reply repeats a request's settings, which are all of its fields but these.
_NOT_SETTINGS = frozenset(
    {"messages", "input", "prompt", "prompt_embeds", "system", "instructions", "user", "metadata"}
)
_SECONDS_A_SETTINGS_BYTE = 1e-7


class Truncates(RequestError):
    """See `Run.may_truncate`."""


class Reader:
    def __init__(
        self,
        stock: ServingRender,
        settings: RenderSettings,
        conversations: ConversationCache,
        fast: "HistoryReader | None",
    ) -> None:
        self._settings, self._conversations, self._fast = settings, conversations, fast
        renderer = stock.online_renderer.renderer
        self._config = renderer.model_config
        self._tokenizer_reads_urls = tokenizer_reads_urls(renderer)
        self._may_fetch = if_possible(
            "media by URL", lambda: downloads_are_guarded(settings.limits)
        )

    async def read(self, request: RenderRequest, run: Run) -> Parsed:
        start, parsed = perf_counter(), None
        if (
            self._fast
            and self._may_fetch
            and "history" in run.paths
            and request.api != "completion"
        ):
            with run.attempting("history"):
                parsed = await self._fast.read(request, self._validate_for_reuse, run)
                run.used("history")
        if parsed is None:
            parsed = await self._read_whole(request, run)
        run.report.seconds["parse"] = perf_counter() - start
        if not run.may_truncate and parsed.truncates:
            raise Truncates("The request asks for truncation.")
        return parsed

    def plain_body(self, request: RenderRequest) -> Json:
        body = request.body
        return read_body(body, self._settings.limits) if isinstance(body, bytes) else body()

    async def _read_whole(self, request: RenderRequest, run: Run) -> Parsed:
        body = self.plain_body(request)
        may_wait = needs_fetching(body, run.media)
        if may_wait and not self._may_fetch:
            raise unavailable("Media by URL")
        if self._tokenizer_reads_urls:
            with blaming_the_request():
                await embed_media(body, self._config, self._settings.limits)
        parsed = self._validate(request, body, may_wait)
        if "inline" in run.paths:
            parsed.cached = self._find_by_prefix(request, parsed)
        return parsed

    def _find_by_prefix(self, request: RenderRequest, parsed: Parsed) -> CachedConversation:
        scope = "whole", parsed.cache_salt
        if request.api == "completion":
            prompt = parsed.body.prompt or ""
            several = type(prompt) is list and type(prompt[0]) is not int
            return self._conversations.by_prefix(scope, prompt[0] if several else prompt)
        if isinstance(request.body, bytes):
            start = request.body.find(b'"input"' if request.api == "responses" else b'"messages"')
            return self._conversations.by_prefix(scope, request.body, max(start, 0))
        return NOT_CACHED

    def _validate_for_reuse(self, request: RenderRequest, body: Json) -> Parsed:
        parsed = self._validate(replace(request, request_id=None), body)
        if parsed.has_odd_settings:
            raise StepAside("request")
        return parsed

    def _validate(self, request: RenderRequest, body: Json, may_wait: bool = False) -> Parsed:
        """Lays the call's own options over the body first."""
        if request.model:
            body["model"] = request.model
        takes_id = request.api in ("chat", "completion") and type(body.get("request_id", "")) is str
        if takes_id and request.request_id is not None:  # vLLM refuses an ID of another type.
            body["request_id"] = request.request_id
        payload = request.payload
        # `return_mm_kwargs` is vLLM's older name for the same choice.
        if not payload and "mm_payload" not in body and body.get("return_mm_kwargs") is None:
            payload = self._settings.default_mm_payload
        if payload:
            body.update(payload_fields(payload))
        is_text = _check_settings(body, self._settings.limits)
        with blaming_the_request():
            try:
                validated = validator_for(request.api, request.only_tokens)(body)
            except ValidationError as error:
                raise from_validation(error) from None
        if request.only_tokens and request.api == "messages":  # vLLM's model has dropped it.
            vars(validated)["cache_salt"] = body.get("cache_salt")
        if request.api == "completion" and vars(validated).get("return_token_offsets"):
            prompts = validated.prompt if type(validated.prompt) is list else []
            check_offsets(prompts, self._config.max_model_len, self._settings.limits)
        return Parsed(
            validated,
            payload or vars(validated).get("mm_payload", "tensors"),
            may_wait,
            validated,
            has_odd_settings=not is_text,
        )


def _check_settings(body: Json, limits: Limits) -> bool:
    """vLLM copies them for each prompt. Gives whether they are free of half surrogate pairs."""
    settings = {key: value for key, value in body.items() if key not in _NOT_SETTINGS}
    size, prompts = text_size(settings), body.get("prompt")
    count = len(prompts) if type(prompts) is list and prompts and type(prompts[0]) is not int else 1
    total = count * (size or len(write(settings)))
    if total > limits.max_settings_mb * MIB:
        what = f"The request's tools and settings take {total / MIB:.0f} MiB"
        what += f" for its {count} prompts" if count > 1 else ""
        raise past_limit(
            f"{what}, and the limit is {limits.max_settings_mb:g}", "--max-settings-mb"
        )
    current_media().supervisor.expect(total * _SECONDS_A_SETTINGS_BYTE)
    return size is not None
