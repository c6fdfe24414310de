"""Holds the fast paths against the stock path: at start-up, and on sampled requests after."""

from collections.abc import Set
from dataclasses import replace

from PIL import Image

from ...core.errors import RequestError
from ...core.requests import RenderRequest
from ...core.results import FAST_PATHS, Rendered
from ..model import Model
from ..run import Run
from .image_header import is_damaged
from .samples import image_checks, text_checks

Outcome = list[Rendered] | RequestError


async def check_at_start(model: Model) -> dict[str, str]:
    """The fast paths that must be off on this model, each with its reason."""
    off = dict(model.info.paths_off)
    if "inline" in off:
        return off
    tokenizer = model.stock.online_renderer.renderer.tokenizer
    added = [] if "tokenizer" in off else list(tokenizer.get_added_vocab())
    for request in text_checks(added):
        run = Run(model.settings.limits, set(FAST_PATHS) - set(off))
        for path in await paths_at_fault(model, request, run):
            off[path] = "it differed from the stock path in the start-up check"
    if "inline" in off:
        return dict.fromkeys(FAST_PATHS, off["inline"]) | off
    if model.paths.layout and (reason := await _check_images(model, set(FAST_PATHS) - set(off))):
        off["image_layout"] = reason
    return off


async def _check_images(model: Model, paths: Set[str]) -> str | None:
    assert model.paths.layout
    media = model.stock.model_config.multimodal_config
    thorough = not model.paths.layout.family.tested or bool(media.mm_processor_kwargs)
    shown = 0
    for request in image_checks(thorough, _most_images(model)):
        run = Run(model.settings.limits, paths)
        fast = await _outcome(model, request, run)
        if not isinstance(fast, RequestError) and "image_layout" not in run.report.fast_paths:
            return "this model's layout cannot be had without its processor"
        if not _same(fast, await _outcome(model, request, Run(run.limits, frozenset()))):
            return "it differed from the processor in the start-up check"
        shown += not isinstance(fast, RequestError)
    return None if shown > thorough else "the start-up check could not render its images"


async def warm_up(model: Model, paths: Set[str]) -> None:
    """Pays for first-use imports and compilation. A model may refuse any of these requests."""
    requests = text_checks([])
    if "image" in model.info.modalities:
        Image.init()  # Pillow imports most of its decoders when it first meets a rare file.
        requests += image_checks(False, 1) + image_checks(False, 1, "tensors")
    for request in requests:
        await _outcome(model, request, Run(model.settings.limits, paths))


async def paths_at_fault(model: Model, request: RenderRequest, first: Run) -> list[str]:
    """Empty if the request renders alike with the paths of `first` and without."""
    request = replace(request, want_generation=True, request_id="check")
    paths = first.paths

    async def attempt(paths: Set[str]) -> Outcome:
        return await _outcome(
            model,
            request,
            Run(first.limits, paths, waiting=first.waiting, downloads=first.downloads),
        )

    fast, stock = await _outcome(model, request, first), await attempt(frozenset())
    if _same(fast, stock):
        return []
    if first.has_uuids:
        return []  # The answer depends on what each path has seen under that uuid before.
    if any(map(is_damaged, first.images)):
        return []  # Damage that only a full decode finds: the one difference that is allowed.
    if not _same(await attempt(frozenset()), stock):
        return []  # The stock path differs from itself, as when a template prints the time.
    for path in reversed(FAST_PATHS):
        if path in paths and path != "inline" and _same(await attempt(paths - {path}), stock):
            return [path]
    return list(paths)


def _most_images(model: Model) -> int:
    return model.stock.online_renderer.renderer.mm_processor.info.allowed_mm_limits["image"]


async def _outcome(model: Model, request: RenderRequest, run: Run) -> Outcome:
    try:
        return await model.render(replace(request, request_id="check"), run)
    except RequestError as error:
        return error


def _same(one: Outcome, other: Outcome) -> bool:
    if isinstance(one, RequestError) and isinstance(other, RequestError):
        return one.status == other.status
    return one == other
