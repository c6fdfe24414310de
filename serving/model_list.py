"""Describes a model: over gRPC, and in vLLM's shape for `GET /v1/models`."""

import secrets
import time
from dataclasses import asdict
from importlib.metadata import version

from aiohttp import web

from tokenside.v1.prompt_pb2 import Fingerprint
from tokenside.v1.render_pb2 import BlockHashOptions, GetModelInfoResponse, Lora

from ..core.json_text import write
from ..core.requests import Json
from ..core.results import ModelInfo

_VERSION = version("tokenside")


def model_info(info: ModelInfo) -> GetModelInfoResponse:
    return GetModelInfoResponse(
        model=info.model,
        served_names=info.served_names,
        loras=[Lora(name=name, path=path) for name, path in info.loras.items()],
        max_model_len=info.max_model_len,
        modalities=info.modalities,
        reads_clock=info.reads_clock,
        vllm_version=info.vllm_version,
        tokenside_version=_VERSION,
        fingerprint=Fingerprint(**asdict(info.fingerprint)),
        block_hashes=BlockHashOptions(
            block_size=info.hashing.block_size,
            algorithm=info.hashing.algorithm,
            lookahead_tokens=info.hashing.lookahead_tokens,
            tower_connector_lora=info.hashing.tower_lora,
        ),
    )


def models_response(*models: GetModelInfoResponse) -> web.Response:
    cards = []
    for info in models:
        cards += [_card(name, info.model, None, info.max_model_len) for name in info.served_names]
        cards += [_card(lora.name, lora.path, info.served_names[0], None) for lora in info.loras]
    return web.Response(
        body=write({"object": "list", "data": cards}), content_type="application/json"
    )


def _card(name: str, root: str, parent: str | None, max_model_len: int | None) -> Json:
    now = int(time.time())
    permission = {
        "id": f"modelperm-{secrets.token_hex(8)}",
        "object": "model_permission",
        "created": now,
        **{f"allow_{what}": True for what in ("sampling", "logprobs", "view")},
        **{f"allow_{what}": False for what in ("create_engine", "search_indices", "fine_tuning")},
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_model_len,
        "permission": [permission],
    }
