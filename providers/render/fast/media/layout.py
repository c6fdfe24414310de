"""Lays out a prompt's media, each item on its own. One that must be decoded costs only itself."""

from math import inf, prod
from typing import Any

from vllm.multimodal.media import MediaDecodedBudget
from vllm.renderers import BaseRenderer, TokenizeParams

from .....core.fast_paths import LAYOUT_PATHS, StepAside
from .....core.limits import most_tokens_of_a_count
from .....core.packed_ids import pack
from .....core.requests import Json, Payload
from .....core.settings import Limits
from .....core.supervision import HEAVY
from ....media.connector import Readers, UnreadIO
from ....media.named_media import Names
from ....upstream.followed.known_code import require_known
from ....upstream.media.light_processor import LightProcessor
from ....upstream.media.pixelless_image import decoded, is_pixelless
from ....upstream.media.unread_file import UnreadFile, is_undecoded
from ....upstream.stock.refusals import blaming_the_request
from ...run import Run
from .expansions import Expansion, check_fit, expansion_of
from .files import FileLayouts, Options
from .images import ImageLayouts
from .splice import splice

_DECODED_BYTES_A_PIXEL = 4
_NOUNS = {"image": "images", "video": "clips", "audio": "sounds"}
Laid = tuple[list[Expansion], list[str]]
"""The items of one modality, and their hashes."""


class MediaLayout:
    def __init__(self, stock: BaseRenderer, limits: Limits, cache_bytes: int) -> None:
        """It serves no modality until `take` has been called for that."""
        self._stock, self._limits, self._cache_bytes = stock, limits, cache_bytes
        self._context = stock.model_config.max_model_len
        self._servers_options = stock.model_config.multimodal_config.mm_processor_kwargs or {}
        self._light = LightProcessor(stock)
        self._files = FileLayouts(stock, self._light, cache_bytes // 2)
        self._readers: Readers = {}
        self.images: ImageLayouts | None = None

    def take(self, modality: str) -> "MediaLayout":
        """Raises `StepAside` if that modality's fast path must stay off."""
        if not self._stock.mm_processor.info.allowed_mm_limits.get(modality):
            raise StepAside(f"the model takes no {_NOUNS[modality]}")
        require_known(LAYOUT_PATHS[modality])
        if modality == "image":
            self.images = ImageLayouts(
                self._stock, self._light, self._limits, self._cache_bytes // 2
            )
            self._readers[modality] = self.images.header_reader
            return self
        require_known("clips_and_sounds")
        if not self._light.treats_items_apart:
            raise StepAside("this model's processor takes all of a prompt's media together")
        self._readers[modality] = UnreadIO
        return self

    def readers(self, run: Run) -> Readers:
        """These leave a file undecoded, for `lay_out` to decide."""
        return {name: one for name, one in self._readers.items() if LAYOUT_PATHS[name] in run.paths}

    def paths_for(self, prompt: Json, run: Run) -> list[str]:
        readers = self.readers(run)
        return [LAYOUT_PATHS[name] for name in prompt["multi_modal_data"] if name in readers]

    def lay_out(
        self, prompt: Json, names: Names | None, params: TokenizeParams, payload: Payload, run: Run
    ) -> Json | None:
        """None for a prompt that has embeddings, or files that `readers` did not read."""
        media, readers = prompt["multi_modal_data"], self.readers(run)
        for modality, items in media.items():
            if type(items) is not list or modality not in _NOUNS:
                return None
            sent = [item for item in items if item is not None]
            is_unread = modality not in readers or all(map(is_undecoded, sent))
            if not is_unread or (len(sent) < len(items) and not names):
                return None
        if media.keys() != {"image"}:
            self._require_items_apart(prompt)
        most_tokens = min(params.max_total_tokens or inf, most_tokens_of_a_count(self._context))
        laid: dict[str, Laid] = {}
        if self.images and "image" in media.keys() & readers:
            laid["image"] = self.images.lay_out(prompt, names, most_tokens, payload, run)
        if payload == "tensors":
            raise StepAside("tensors")
        budget = _budget_after_images(media)
        for modality in [name for name in media if name not in laid]:
            lay_out = self._by_files if modality in readers else self._by_processor
            laid[modality] = lay_out(prompt, modality, names, budget, run)
        items = {modality: laid[modality][0] for modality in media}
        hashes = {modality: laid[modality][1] for modality in media}
        check_fit([one for some in items.values() for one in some], most_tokens, self._context)
        ids = prompt["prompt_token_ids"]
        takes_embeddings = self._stock.model_config.enable_prompt_embeds
        is_plain = params.truncate_prompt_tokens is None and not takes_embeddings
        if is_plain and (made := splice(pack(ids), items, hashes)):
            return made
        processed = {modality: [one.processed for one in some] for modality, some in items.items()}
        own = prompt | {"prompt_token_ids": list(ids[:])}
        return self._light.apply(own, processed, hashes, params)

    def decoded(self, media: Json, run: Run) -> Json:
        """A prompt's media as they would be without `readers`."""
        budget, made = _budget_after_images(media), dict(media)
        for modality, items in media.items():
            if type(items) is not list:
                continue
            for image in filter(is_pixelless, items):
                run.media.before_decoding(prod(image.media.size))
            with blaming_the_request():
                made[modality] = [
                    run.media.decode(one, budget) if type(one) is UnreadFile else decoded(one)
                    for one in items
                ]
        return made

    def _require_items_apart(self, prompt: Json) -> None:
        """A list holds a value for each clip, and a clip's sound may go inside its span."""
        options = self._servers_options | (prompt.get("mm_processor_kwargs") or {})
        scopes = [options, *[one for one in options.values() if type(one) is dict]]
        has_lists = any(type(value) is list for scope in scopes for value in scope.values())
        if has_lists or any(scope.get("use_audio_in_video") for scope in scopes):
            raise StepAside("options")
        if not self._light.treats_items_apart:
            raise StepAside("other_media")

    def _by_files(
        self, prompt: Json, modality: str, names: Names | None, budget: Any, run: Run
    ) -> Laid:
        items, options = prompt["multi_modal_data"][modality], _options_of(prompt)
        layouts: list[Any] = [one and self._files.of(one, options, run) for one in items]
        with blaming_the_request():
            budget.charge(sum(one.decoded_bytes for one in layouts if one))
        hashes = [one and one.hash for one in layouts]
        firsts = names.first_items(modality, options[1], self.readers(run)) if names else []
        for named, first in firsts:
            layouts[named.index] = self._files.of(first, options, run)
            hashes[named.index] = named.hash
        return [one.expansion for one in layouts], hashes

    def _by_processor(
        self, prompt: Json, modality: str, _names: Names | None, _budget: Any, run: Run
    ) -> Laid:
        """For decoded items, of a modality whose fast path is off."""
        if any(uuid is not None for uuid in prompt["multi_modal_uuids"][modality]):
            raise StepAside("other_media")
        run.media.supervisor.expect(HEAVY)
        with blaming_the_request():
            made = [
                self._light.process_alone(modality, item, *_options_of(prompt))
                for item in prompt["multi_modal_data"][modality]
            ]
        return [expansion_of(one, self._light, False) for one, _ in made], [one for _, one in made]


def _options_of(prompt: Json) -> Options:
    return prompt.get("mm_processor_kwargs") or {}, prompt.get("media_io_kwargs") or {}


def _budget_after_images(media: Json) -> MediaDecodedBudget:
    """vLLM has one budget of decoded bytes for all of a request's media."""
    budget, images = MediaDecodedBudget(), media.get("image")
    if type(images) is list:
        pixels = sum(prod(one.media.size) for one in images if is_pixelless(one))
        budget.used = _DECODED_BYTES_A_PIXEL * pixels
    return budget
