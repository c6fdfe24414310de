"""The layout stage: expands each media item's placeholder, and finds its span and hash."""

from contextlib import nullcontext
from time import perf_counter, time
from typing import TYPE_CHECKING

from vllm.inputs import tokens_input
from vllm.renderers import BaseRenderer
from vllm.renderers.inputs.preprocess import extract_target_prompt

from ...core.requests import Json, Payload
from ...core.supervision import HEAVY
from ..media.connector import ImageReader
from ..media.named_media import NamedMedia, Names
from ..upstream.calls.paused_call import PromptSpec
from .run import Run

if TYPE_CHECKING:
    from .fast.images.layout import ImageLayout

FOLLOWS = {
    "inline": [
        "vllm.renderers.base:BaseRenderer.process_for_engine",
        "vllm.renderers.base:BaseRenderer.process_for_engine_async",
        "vllm.renderers.base:BaseRenderer._process_singleton_async",
        "vllm.renderers.base:BaseRenderer._process_tokens",
        "vllm.renderers.base:BaseRenderer._process_tokens_async",
        "vllm.renderers.hf:HfRenderer._process_tokens",
        "vllm.renderers.hf:HfRenderer._process_tokens_async",
    ],
}

_ONLY_TEXT = {"prompt", "prompt_token_ids"}


class LayoutStage:
    def __init__(
        self, renderer: BaseRenderer, named: NamedMedia | None, fast: "ImageLayout | None"
    ) -> None:
        self._renderer, self._named, self._fast = renderer, named, fast
        self._has_encoder = renderer.model_config.is_encoder_decoder

    def image_reader(self, run: Run) -> ImageReader | None:
        """The fast path needs only the images' headers, so they must not be decoded before it."""
        return self._fast.header_reader if self._fast and "image_layout" in run.paths else None

    def lay_out(self, prompt: Json, spec: PromptSpec, payload: Payload, run: Run) -> Json:
        """Gives vLLM's input for an engine."""
        if prompt.keys() <= _ONLY_TEXT and not self._has_encoder:
            return tokens_input(prompt["prompt_token_ids"])  # No reply holds the other keys.
        target = extract_target_prompt(self._renderer.model_config, prompt)
        target.update(spec.extras)
        if not target.get("multi_modal_data"):
            return self._stock(prompt, spec)
        start = perf_counter()
        names = self._named.names_in(target, run.media) if self._named else None
        with names.keeping_new_files() if names else nullcontext():
            engine_input = self._with_media(prompt, names, spec, payload, run)
        if names:
            names.report_images(with_files=payload == "source")
        run.report.seconds["media"] = perf_counter() - start
        return engine_input

    def _with_media(
        self, prompt: Json, names: Names | None, spec: PromptSpec, payload: Payload, run: Run
    ) -> Json:
        target = extract_target_prompt(self._renderer.model_config, prompt)
        if self._fast:
            arguments = target, names, spec.tokenize_params, payload, run
            if engine_input := run.attempt("image_layout", self._fast.lay_out, *arguments):
                return engine_input
        run.media.supervisor.expect(HEAVY)
        if self._fast:
            target["multi_modal_data"] = self._fast.with_pixels(target["multi_modal_data"], run)
        target["prompt_token_ids"] = list(target["prompt_token_ids"][:])
        if names:
            names.put_first_files_into(target)
        engine_input = self._stock(prompt, spec)
        if self._fast and payload == "tensors":
            self._fast.learn_tensor_size(engine_input)
        return names.with_vllms_hashes(engine_input) if names else engine_input

    def _stock(self, prompt: Json, spec: PromptSpec) -> Json:
        return self._renderer.process_for_engine(
            prompt, time(), skip_mm_cache=True, tok_params=spec.tokenize_params
        )
