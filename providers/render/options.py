"""The last stage: the fields of a result that vLLM's reply lacks, as the call's options ask."""

from typing import Any

from pydantic import BaseModel
from vllm.sampling_params import SamplingParams

from ...core.errors import RequestError
from ...core.limits import check_reply_size, check_value_count
from ...core.packed_ids import PackedIds
from ...core.requests import RenderRequest
from ...core.results import Rendered
from ...core.settings import Limits
from ..media.connector import RequestMedia
from ..media.item_files import kind_of_file
from ..upstream.stock.refusals import blaming_the_request
from .parsed import Parsed
from .run import Run

_SAME_NAME = frozenset(SamplingParams.__struct_fields__)
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "response_format": "structured_outputs",
    "vllm_xargs": "extra_args",
}


class OptionalFields:
    def __init__(self, tokenizer: Any, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits

    def add_fields(
        self, results: list[Rendered], request: RenderRequest, parsed: Parsed, run: Run
    ) -> None:
        settings = parsed.request_model
        for result in results:
            result.model = request.adapter.name if request.adapter else settings.model
            result.cache_salt, result.omit_ids = parsed.cache_salt, request.omit_ids
            if request.only_tokens and vars(settings).get("return_token_strs"):
                result.token_strings = self._token_strings(result)
            if request.want_text:
                result.text = self._text(result)
            if request.want_generation:
                result.set_by_client = _set_by_client(settings)
            if result.features and parsed.payload != "tensors":  # vLLM may have given more.
                result.features["kwargs_data"] = None
            if result.features and parsed.payload in ("none", "source"):
                result.features["mm_metadata"] = None
            if result.features and parsed.payload in ("source", "tensors"):
                result.uuids = run.media.uuids
            if result.features and parsed.payload == "source":
                size = sum(len(file) for files in run.media.files.values() for file in files)
                check_reply_size(size, self._limits)
                _add_sources(result, settings, run.media)

    def _token_strings(self, result: Rendered) -> list[str]:
        check_value_count(result.token_count, self._limits)
        pieces = self._tokenizer.convert_ids_to_tokens(PackedIds(result.token_ids)[:])
        return [one.decode(errors="replace") if type(one) is bytes else one for one in pieces]

    def _text(self, result: Rendered) -> str:
        with blaming_the_request():  # The IDs may be the client's own.
            return self._tokenizer.decode(PackedIds(result.token_ids)[:], skip_special_tokens=False)


def _add_sources(result: Rendered, settings: Any, media: RequestMedia) -> None:
    assert result.features
    for modality, hashes in result.features["mm_hashes"].items():
        if len(files := media.files[kind_of_file(modality)]) != len(hashes):
            raise RequestError(
                "MEDIA_PAYLOAD_SOURCE is for images, clips and sounds that come with a URL or "
                "bytes. Ask for MEDIA_PAYLOAD_TENSORS.",
                "options.media_payload",
            )
        sources = [file.encode() if isinstance(file, str) else file for file in files]
        result.sources = result.sources | {modality: sources}
    result.mm_processor_kwargs = vars(settings).get("mm_processor_kwargs")
    result.media_io_kwargs = vars(settings).get("media_io_kwargs")


def _set_by_client(request: BaseModel) -> list[str]:
    """Keys of `SamplingParams`. What a parser set for the client's tools counts as the client's."""
    values = vars(request)
    keys = {
        _RENAMED.get(key, key) for key in request.model_fields_set if values.get(key) is not None
    }
    if values.get("max_tokens") is not None:
        keys.add("max_tokens")  # A completion's default of 16 belongs to its API, not to a server.
    return sorted(keys & _SAME_NAME)
