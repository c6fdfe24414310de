"""A sidecar beside a stock vLLM server with the same flags, and the comparison of their replies."""

import json
import os
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pytest

from tokenside.client import CallError, RenderClient
from tokenside.core.fast_paths import LAYOUT_PATHS
from tokenside.providers.upstream.version import at_least

from . import engine_hashes, folders
from .planted_faults import Faults
from .processes import SIDECAR, Sidecar
from .replies import as_reply, decoded
from .setups import GIVING_IDS, SETUPS
from .stock import Stock
from .typed import to_typed

_CODES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 422: "FAILED_PRECONDITION"}
ROUTES = {
    "chat": "/v1/chat/completions/render",
    "completion": "/v1/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}
_ID = {"x-request-id": "compare"}


class Pair:
    def __init__(self, name):
        model, shared, own = SETUPS[name]
        self.name, self.model = name, folders.model(model)
        source, how = self.model, {}
        if name == "llava":  # The sidecar loads the engine's model from elsewhere, offline.
            source = Path(self.model).with_name("llava-elsewhere")
            if not source.exists():
                source.symlink_to(self.model)
            own = (*own, "--hash-model", self.model)
            how = {"env": {"HF_HUB_OFFLINE": "1"}, "launcher": SIDECAR}
        if name == "awkward":
            cpu = str(min(os.sched_getaffinity(0)))
            how = {"launcher": ("taskset", "-c", cpu, *SIDECAR)}
        if name == "planted":
            self._folder = tempfile.TemporaryDirectory()
            self.faults = Faults(Path(self._folder.name))
            own, how = (*own, *self.faults.flags), {"env": self.faults.env}
        self.sidecar = Sidecar(source, *shared, *own, **how)
        self.stock = Stock(self.model, *shared, *engine_hashes.FLAGS)
        self.client = self.sidecar.client
        self._named = RenderClient(self.sidecar.address, timeout=120, metadata=_ID)

    def wait_ready(self):
        self.sidecar.wait_ready()
        self.stock.wait_ready()

    def stop(self):
        self._named.close()
        self.sidecar.stop()
        self.stock.stop()

    def renders(self, body, **how):
        """`same`, for a request that must not be refused. Returns stock's reply."""
        reply = self.same(body, **how)
        assert reply is not None, self.stock.post(ROUTES[how.get("api") or _api_of(body)], body)
        return reply

    def refuses(self, body, **how):
        assert self.same(body, **how) is None

    def renders_if(self, condition, body, **how):
        """For a request that must be rendered on some models or versions, and refused on others."""
        return self.renders(body, **how) if condition else self.refuses(body, **how)

    def lays_out(self, body, decoding=None, **how):
        """`renders`, with no work for the processor. Returns stock's features.

        `decoding` counts, by their reasons, the files that the calls together are to decode.
        """
        reply = self.renders(body, may_step_aside=LAYOUT_PATHS.values(), **how)
        counts = self._last_counts
        assert {why: counts[path, why] for path, why in _fallbacks(counts)} == (decoding or {})
        assert {counts[path] for path in _layout_paths(reply)} == {counts["inline"]}
        return reply["features"]

    def lookups(self, call):
        """By cache, the hits and misses of what `call` sends."""
        before = self.sidecar.metrics()
        call()
        grown = {
            key[1:]: value - before[key]
            for key, value in self.sidecar.metrics().items()
            if key[0] == "tokenside_cache_lookups_total"
        }
        return {name: (grown[name, "hit"], grown[name, "miss"]) for name, _ in grown}

    def same(self, body, typed=True, api=None, aside=None, may_step_aside=()):
        """Asserts that every way to the sidecar gives stock's whole reply, or refuses as it does.

        Returns stock's reply, or None for a refusal. Only a test of generated requests, which then
        checks that enough of them were rendered, should leave open which of the two it expects.

        A reply must come from every fast path that is on and applies. `aside` names those that
        must step aside instead, each with its reason, and `may_step_aside` those that may.

        The typed form must be able to say any request that is rendered. If `typed` is false it need
        not, and if it is None the typed form is not tried.
        """
        api = api or _api_of(body)
        payload = "tensors" if isinstance(body, bytes) else body.get("mm_payload", "tensors")
        options = {"return_generation": True, "media_payload": f"MEDIA_PAYLOAD_{payload.upper()}"}
        has_types = typed is not None and api in ("chat", "completion")
        message = to_typed(body) if has_types and not isinstance(body, bytes) else None
        forms, call = [body] if message is None else [body, message], getattr(self._named, api)

        status, expected = self.stock.post(ROUTES[api], body, _ID)
        before = self.sidecar.path_counts()
        our_status, ours = self.sidecar.post(ROUTES[api], body, _ID)
        if status != 200:
            # Where stock fails with a 500, the fault is still the request's.
            assert our_status in ((400, 422) if status == 500 else (status,)), (expected, ours)
            assert ours["error"].keys() == expected["error"].keys()
            assert status == 500 or ours["error"]["type"] == expected["error"]["type"]
            if payload == "metadata" and not at_least(0, 35):
                status, expected = self._metadata_from_tensors(api, body)
                before = self.sidecar.path_counts()
        else:
            assert our_status == 200, ours
            assert _each(decoded, ours) == _each(decoded, expected)
        if status != 200:
            for form in forms:
                with pytest.raises(CallError) as caught:
                    call(form, media_payload=options["media_payload"])
                assert caught.value.code.name == _CODES.get(our_status, "INVALID_ARGUMENT")
            return None
        assert message is not None or not (typed and has_types)
        for form in forms:
            assert _each(as_reply, call(form, **options)) == _each(decoded, expected)
        counts = self._last_counts = self.sidecar.path_counts() - before
        aside = {path: why for path, why in (aside or {}).items() if path in self.paths_on}
        if self.name == "pixtral" and expected["features"]:  # Its tokenizer reads the images.
            aside.pop("history", None)
            may_step_aside = [*may_step_aside, "template", "history", "reply"]
        stepped_aside = {
            (path, why)
            for path, why in _fallbacks(counts)
            if why == "error" or not (path in may_step_aside or why == "tensors" == payload)
        }
        wanted = self._paths_for(api, body, payload, expected).difference(aside, may_step_aside)
        calls = len(forms) + (our_status == 200)
        assert stepped_aside == set(aside.items())
        assert {path: counts[path] for path in wanted} == dict.fromkeys(wanted, calls)
        return expected

    @contextmanager
    def no_fast_path_raising(self):
        """One that raises steps aside, so the reply does not show it."""
        before = self.sidecar.path_counts()
        yield
        assert "error" not in dict(_fallbacks(self.sidecar.path_counts() - before)).values()

    def paths(self, body, **options):
        """The fast paths that one call used, and the reasons of those that stepped aside."""
        before = self.sidecar.path_counts()
        (self.client.completion if "prompt" in body else self.client.chat)(body, **options)
        grown = self.sidecar.path_counts() - before
        return {key for key in grown if isinstance(key, str)}, {why for _, why in _fallbacks(grown)}

    @cached_property
    def served_name(self):
        return self.client.model_info().served_names[0]

    @cached_property
    def paths_on(self):
        return {path.name for path in self.client.model_info().fast_paths if path.enabled}

    def _paths_for(self, api, body, payload, reply):
        """The fast paths that a rendered request is to take."""
        paths = {"inline", "reply"}
        body = json.loads(body) if isinstance(body, bytes) else body
        if api == "completion":
            paths |= {"tokenizer"} if isinstance(body["prompt"][0], str) else set()
        elif "prompt_token_ids" not in (body.get("kv_transfer_params") or ()):
            paths |= {"history", "template"} | (set() if self.name in GIVING_IDS else {"tokenizer"})
            paths |= _layout_paths(reply) if payload != "tensors" else set()
        return paths & self.paths_on

    def _metadata_from_tensors(self, api, body):
        """Before 0.35 only gRPC has that payload. It is vLLM's reply with tensors, less those."""
        status, reply = self.stock.post(ROUTES[api], body | {"mm_payload": "tensors"}, _ID)
        if status == 200:
            reply["features"]["kwargs_data"] = None
        return status, reply


def _layout_paths(reply):
    modalities = reply["features"]["mm_hashes"] if reply["features"] else ()
    return {LAYOUT_PATHS.get(modality, "image_layout") for modality in modalities}


def _fallbacks(counts):
    return [key for key in counts if isinstance(key, tuple)]


def _api_of(body):
    is_chat = b"messages" in body if isinstance(body, bytes) else "prompt" not in body
    return "chat" if is_chat else "completion"


def _each(convert, reply):
    """A completion's reply is a list, and the others' is not."""
    return list(map(convert, reply if isinstance(reply, list) else [reply]))
