"""A sidecar beside a stock vLLM server with the same flags, and the comparison of their replies."""

import base64
import json
import os
from pathlib import Path

import msgspec
import pytest

from tokenside.client import CallError, RenderClient

from . import folders
from .processes import BIN, Sidecar
from .stock import Stock
from .typed import to_typed
from .vocabularies import package_file

HERMES = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
MEDIA = ("--trust-request-mm-kwargs", "--max-model-len", "65536")
MISTRAL = (
    "--tokenizer-mode",
    "mistral",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "mistral",
)
LOOPBACK = ("--allow-private-media-hosts", "127.0.0.1")
# A name: the model, vLLM's flags for both servers, and the sidecar's own.
SETUPS = {
    "smollm2": (folders.SMOLLM, (), ()),
    "qwen2.5": (
        "qwen2.5",
        (*HERMES, "--served-model-name", "main", "alias", "--lora-modules", "sql=/adapters/sql"),
        ("--workers", "2"),
    ),
    "qwen3": (
        "qwen3",
        (
            *HERMES,
            *("--reasoning-parser", "qwen3", "--trust-request-chat-template"),
            *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
        ),
        (),
    ),
    "llama3.1": (
        "llama3.1",
        ("--enable-auto-tool-choice", "--tool-call-parser", "llama3_json"),
        (),
    ),
    "mistral": ("mistral", MISTRAL, ()),
    "awkward": (
        "awkward",
        (
            *("--chat-template", str(package_file("trl", "chat_templates/gemma3.jinja"))),
            *("--chat-template-content-format", "openai"),
        ),
        (),
    ),
    "smolvlm": (folders.SMOLVLM, ("--trust-request-mm-kwargs",), ()),
    "qwen2.5-vl": ("qwen2.5-vl", (*HERMES, *MEDIA), LOOPBACK),
    "qwen2-vl": (
        "qwen2-vl",
        (
            *MEDIA,
            *("--chat-template-content-format", "string", "--mm-hasher-algorithm", "sha256"),
            *("--mm-processor-kwargs", '{"max_pixels": 401408}'),
        ),
        (),
    ),
    "qwen3-vl": ("qwen3-vl", MEDIA, ()),
    "llava": ("llava", MEDIA, ()),
    "gemma3": ("gemma3", MEDIA, ()),
    "llava-next": ("llava-next", MEDIA, ()),
    "pixtral": ("pixtral", (*MISTRAL, "--config-format", "mistral"), LOOPBACK),
    "no-fast-paths": (folders.SMOLVLM, (), ("--no-fast-paths",)),
}
TEXT_MODELS = ("smollm2", "smolvlm", "qwen2.5", "qwen3", "qwen2.5-vl", "llama3.1", "mistral")
FAMILIES = ("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "smolvlm", "llava", "gemma3")
_CODES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 422: "FAILED_PRECONDITION"}
_ROUTES = {
    "chat": "/v1/chat/completions/render",
    "completion": "/v1/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}
_ID = {"x-request-id": "compare"}


def on(*names):
    """Runs a test once for each of these setups, which it gets as `pair`."""
    params = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize("pair", params, indirect=True)


class Pair:
    def __init__(self, name):
        model, shared, own = SETUPS[name]
        self.name, self.model = name, folders.model(model)
        source, how = self.model, {}
        if name == "llava":  # The sidecar loads the engine's model from elsewhere, offline.
            source = Path(self.model).with_name("llava-elsewhere")
            if not source.exists():
                source.symlink_to(self.model)
            own, how = (*own, "--hash-model", self.model), {"env": {"HF_HUB_OFFLINE": "1"}}
        if name == "awkward":
            cpu = str(min(os.sched_getaffinity(0)))
            how = {"launcher": ("taskset", "-c", cpu, BIN / "tokenside")}
        self.sidecar = Sidecar(source, *shared, *own, **how)
        self.stock = Stock(self.model, *shared)
        self.client = self.sidecar.client
        self._named = RenderClient(self.sidecar.address, timeout=120, metadata=_ID)

    def wait_ready(self):
        self.sidecar.wait_ready()
        self.stock.wait_ready()

    def stop(self):
        self._named.close()
        self.sidecar.stop()
        self.stock.stop()

    def same(self, body, typed=True, api=None):
        """Asserts that every way to the sidecar gives stock's whole reply, or refuses as it does.

        Returns stock's reply, or None for a refusal. Unless `typed` is false, the typed form must
        be able to say any request that is rendered.
        """
        if not api:
            is_chat = b"messages" in body if isinstance(body, bytes) else "prompt" not in body
            api = "chat" if is_chat else "completion"
        path, single, call = _ROUTES[api], api != "completion", getattr(self._named, api)
        status, expected = self.stock.post(path, body, _ID)
        our_status, ours = self.sidecar.post(path, body, _ID)
        has_types = api in ("chat", "completion")
        message = to_typed(body) if has_types and not isinstance(body, bytes) else None
        forms = [body] if message is None else [body, message]
        payload = "tensors" if isinstance(body, bytes) else body.get("mm_payload", "tensors")
        options = {"return_generation": True, "media_payload": f"MEDIA_PAYLOAD_{payload.upper()}"}
        if status != 200:
            # Where stock fails with a 500, the fault is still the request's.
            assert our_status in ((400, 422) if status == 500 else (status,)), (expected, ours)
            assert ours["error"].keys() == expected["error"].keys()
            assert status == 500 or ours["error"]["type"] == expected["error"]["type"]
            for form in forms:
                with pytest.raises(CallError) as caught:
                    call(form, media_payload=options["media_payload"])
                assert caught.value.code.name == _CODES.get(our_status, "INVALID_ARGUMENT")
            return None
        assert our_status == 200, ours
        assert message is not None or not (typed and has_types)
        replies = [_decoded(one) for one in ([expected] if single else expected)]
        assert [_decoded(one) for one in ([ours] if single else ours)] == replies
        for form in forms:
            prompts = call(form, **options)
            assert [_as_reply(p) for p in ([prompts] if single else prompts)] == replies
        return expected

    def renders(self, body, typed=True):
        """`same`, for a request that must not be refused."""
        reply = self.same(body, typed)
        assert reply is not None, self.sidecar.post("/v1/chat/completions/render", body)
        return reply

    def paths(self, body, **options):
        """The fast paths that one call used, and the reasons of those that stepped aside."""
        before = self.sidecar.metrics()
        (self.client.completion if "prompt" in body else self.client.chat)(body, **options)
        grown = [key for key, value in self.sidecar.metrics().items() if value > before[key]]
        used = {key[1] for key in grown if key[0] == "tokenside_fast_path_total"}
        return used, {key[2] for key in grown if key[0] == "tokenside_fast_path_fallbacks_total"}


def _unpacked(data):
    """Serialized tensors differ in field order between processes."""
    item = msgspec.msgpack.decode(data) if data else None
    for element in (item or {}).values():
        # Where the item stood in the batch that was first processed, which vLLM's cache decides.
        element["field"][1].pop("slices", None)
    return item


def _decoded(reply):
    if not reply["features"]:
        return reply
    features = dict(reply["features"])
    for key in ("kwargs_data", "mm_metadata"):
        features[key] = features[key] and {
            modality: [_unpacked(item and base64.b64decode(item)) for item in items]
            for modality, items in features[key].items()
        }
    return reply | {"features": features}


def _as_reply(prompt):
    """vLLM's HTTP reply, rebuilt from nothing but a `RenderedPrompt`."""

    def by_modality(value):
        modalities = {feature.modality for feature in prompt.features}
        lists = {m: [value(f) for f in prompt.features if f.modality == m] for m in modalities}
        return lists if any(item for items in lists.values() for item in items) else None

    features = {
        "mm_hashes": by_modality(lambda f: f.hash),
        "mm_placeholders": by_modality(
            lambda f: {"offset": f.offset, "length": f.length, "is_embed": f.is_embed[:] or None}
        ),
        "kwargs_data": by_modality(lambda f: _unpacked(f.tensors)),
        "kwargs_refs": None,
        "mm_metadata": by_modality(lambda f: _unpacked(f.metadata)),
    }
    offsets = [feature.offset for feature in prompt.features]
    assert offsets == sorted(offsets)
    rest = json.loads(prompt.generation.request_json)
    assert (prompt.model, prompt.cache_salt) == (rest["model"] or "", rest["cache_salt"] or "")
    return rest | {
        "token_ids": prompt.token_ids[:],
        "features": features if prompt.features else None,
        "sampling_params": json.loads(prompt.generation.sampling_params_json),
        "parse_context": json.loads(prompt.generation.parse_context_json or "null"),
    }
