"""Before the first request: checks the fast paths on the model at hand, and warms a worker up."""

import logging
from collections.abc import Set
from contextlib import suppress
from time import time

from msgspec.structs import replace
from PIL import Image

from ...core.errors import RequestError, explain
from ...core.fast_paths import ALL_PATHS, LAYOUT_PATHS, with_dependents
from ...core.requests import RenderRequest
from ...core.settings import Limits
from ..media.connector import RequestMedia
from .check import Answer, judge
from .model import Model
from .run import Run
from .samples import (
    clip_and_sound_checks,
    image_checks,
    resuming_checks,
    text_checks,
    tool_item_checks,
    typed_checks,
)

log = logging.getLogger(__name__)


async def check_fast_paths(model: Model) -> dict[str, str]:
    """The fast paths that must be off on this model, each with its reason."""
    check = _Check(model)
    tokenizer = model.stock.online_renderer.renderer.tokenizer
    added_tokens = [] if "tokenizer" in check.off else list(tokenizer.get_added_vocab())
    used: set[str] = set()
    for request in text_checks(added_tokens, model.info.max_model_len):
        await check.compare(request, {"tokenizer"})  # It also serves vLLM's own renderer.
    for request in _text_requests(model, added_tokens):
        if run := await check.compare(request):
            used.update(run.report.fast_paths)
    check.off = with_dependents(check.off)
    for path in {"tokenizer", "reply", "template", "history", "block_hashes"} - used:
        check.off.setdefault(path, "the start-up check rendered no request that takes it")
    for modality, path in LAYOUT_PATHS.items() if "inline" not in check.off else ():
        # With its own path off, a modality's items still go through `inline`.
        if modality in model.info.modalities and (modality == "image" or path not in check.off):
            await _check_layout(model, modality, check)
    return with_dependents(check.off)


async def warm_up(model: Model) -> None:
    """Pays for first-use imports and compilation. A model may refuse any of these requests."""
    paths = model.paths_on
    requests = _text_requests(model, [])
    if "image" in model.info.modalities:
        Image.init()  # Pillow imports most of its decoders when it first meets a rare file.
        requests += image_checks(False, 1) + image_checks(False, 1, "tensors")
    for modality in ("video", "audio"):
        if LAYOUT_PATHS[modality] in paths:
            requests += clip_and_sound_checks(modality, 1)[:1]
    for request in requests:
        with suppress(RequestError):
            await model.pipeline.render(request, Run(paths, RequestMedia(model.settings.limits)))


def _text_requests(model: Model, added_tokens: list[str]) -> list[RenderRequest]:
    info = model.info
    hashed = "block_hashes" not in info.paths_off
    return [
        *text_checks(added_tokens, info.max_model_len),
        *resuming_checks(info.served_names[0], info.max_model_len, hashed),
        *tool_item_checks(info.served_names[0]),
        *typed_checks(model.settings.limits),
    ]


class _Check:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.off = dict(model.info.paths_off)

    async def compare(self, request: RenderRequest, among: Set[str] = ALL_PATHS) -> Run | None:
        """Switches off the paths that get this request wrong. Gives its run, unless refused."""
        if not (paths := among - with_dependents(self.off).keys()):
            return None
        request = replace(request, request_id="check")
        runs: list[Run] = []

        async def render(paths: Set[str]) -> object:
            runs.append(run := Run(paths, RequestMedia(Limits())))
            try:
                # A path that raises still gives the right answer, by stepping aside every time.
                return await self._model.pipeline.render(request, run), bool(run.faults)
            except RequestError as error:
                run.faults.clear()
                return error.status

        began_at = time()
        outcome = await render(paths)
        for path in (await judge(Answer(outcome, paths, began_at), render)).paths_at_fault:
            self.off[path] = _reason(path, runs)
        return None if isinstance(outcome, int) else runs[0]


async def _check_layout(model: Model, modality: str, check: _Check) -> None:
    path, images = LAYOUT_PATHS[modality], model.fast.layout and model.fast.layout.images
    has_options = model.stock.model_config.multimodal_config.mm_processor_kwargs
    most = model.stock.online_renderer.renderer.mm_processor.info.allowed_mm_limits[modality]
    is_image = modality == "image"
    thorough = is_image and bool(images and (not images.family.tested or has_options))
    requests = image_checks(thorough, most) if is_image else clip_and_sound_checks(modality, most)
    rendered = 0
    for request in requests:
        if run := await check.compare(request):
            rendered += 1
            if path not in run.report.fast_paths:
                check.off.setdefault(path, "this model's layout needs its processor")
            if path in check.off:
                return
    if rendered < (2 if thorough else 1):
        check.off.setdefault(path, "the start-up check could not render its samples")


def _reason(path: str, runs: list[Run]) -> str:
    """A fault outside any one fast path is recorded under `inline`."""
    for run in runs:
        for at, error in run.faults if path in run.paths else ():
            if at in (path, "inline"):
                log.debug("Fast path %s raised in the start-up check", path, exc_info=error)
                return f"it raised in the start-up check ({explain(error)})"
    return "it differed from the stock path in the start-up check"
