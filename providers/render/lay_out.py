"""The layout stage: expands each media item's placeholder, and finds its span and hash."""

from contextlib import nullcontext
from time import perf_counter, time
from typing import TYPE_CHECKING

from vllm.inputs import tokens_input
from vllm.renderers import BaseRenderer
from vllm.renderers.inputs.preprocess import extract_target_prompt

from ...core.requests import Json, Payload
from ...core.supervision import HEAVY
from ..media.connector import Readers
from ..media.named_media import NamedMedia, Names
from ..upstream.calls.paused_call import PromptSpec
from .run import Run

if TYPE_CHECKING:
    from .fast.media.layout import MediaLayout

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
        self, renderer: BaseRenderer, named: NamedMedia | None, fast: "MediaLayout | None"
    ) -> None:
        self._renderer, self._named, self._fast = renderer, named, fast
        self._has_encoder = renderer.model_config.is_encoder_decoder

    def readers(self, run: Run) -> Readers:
        """The fast paths need few files decoded, so none must be decoded before them."""
        return self._fast.readers(run) if self._fast else {}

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
            names.report(with_files=payload == "source")
        run.report.seconds["media"] = perf_counter() - start
        return engine_input

    def _with_media(
        self, prompt: Json, names: Names | None, spec: PromptSpec, payload: Payload, run: Run
    ) -> Json:
        target = extract_target_prompt(self._renderer.model_config, prompt)
        if self._fast and (paths := self._fast.paths_for(target, run)):
            arguments = target, names, spec.tokenize_params, payload, run
            if engine_input := run.attempt(paths[0], self._fast.lay_out, *arguments):
                for path in paths[1:]:
                    run.used(path)
                return engine_input
        run.media.supervisor.expect(HEAVY)
        if self._fast:
            target["multi_modal_data"] = self._fast.decoded(target["multi_modal_data"], run)
        target["prompt_token_ids"] = list(target["prompt_token_ids"][:])
        if names:
            names.put_first_files_into(target)
        engine_input = self._stock(prompt, spec)
        if self._fast and self._fast.images and payload == "tensors":
            self._fast.images.learn_tensor_size(engine_input)
        return names.with_vllms_hashes(engine_input) if names else engine_input

    def _stock(self, prompt: Json, spec: PromptSpec) -> Json:
        return self._renderer.process_for_engine(
            prompt, time(), skip_mm_cache=True, tok_params=spec.tokenize_params
        )
