"""The reply of `GET /v1/models`, in vLLM's shape."""

import secrets
import time

from tokenside.v1.render_pb2 import GetModelInfoResponse

from ..core.requests import Json


def model_list(info: GetModelInfoResponse) -> Json:
    cards = [_card(name, info.model, None, info.max_model_len) for name in info.served_names]
    cards += [_card(lora.name, lora.path, info.served_names[0], None) for lora in info.loras]
    return {"object": "list", "data": cards}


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
