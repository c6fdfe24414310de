"""Holds a sidecar's block hashes against an engine's KV events, and finds the setting at fault."""

import base64
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import gcd
from typing import Any

from tokenside.v1.render_pb2 import GetModelInfoResponse

from ....core.errors import FatalError
from ....core.requests import HASH_ALGORITHMS, Json
from ..saved import Place, Saved
from ..target import Target
from .kv_events import KvEvents, Stored
from .reference import Reference

_LENGTHS = (296, 2344, 8488)
"""Of the prompts to try, until one fills a block. None ends near the end of one."""
_MOST_ADAPTERS = 4
_FLAGS = {
    "block_size": "--block-size (--prefix-match-unit with several kinds of cache)",
    "algorithm": "--prefix-caching-hash-algo",
    "lookahead_tokens": "--speculative-config, by its lookahead tokens",
    "tower_connector_lora": "--enable-tower-connector-lora",
}


@dataclass(frozen=True, slots=True)
class Options:
    block_size: int
    algorithm: str
    lookahead_tokens: int
    tower_connector_lora: bool


@dataclass(frozen=True, slots=True)
class Finding:
    text: str
    is_fault: bool = True


class HashCheck:
    """Each probe adds one ingredient. Once a setting is found wrong, the engine's value is used."""

    def __init__(
        self, target: Target, model: GetModelInfoResponse, engine: Reference, events: KvEvents
    ) -> None:
        self._target, self._model, self._engine, self._events = target, model, engine, events
        own = model.block_hashes
        self._options = Options(
            own.block_size,
            own.algorithm or "sha256",
            own.lookahead_tokens,
            own.tower_connector_lora,
        )
        self._length = 0
        self.probes = 0

    def findings(self) -> Iterator[Finding]:
        request, stored = self._first_probe()
        found = next(
            (one for one in self._guesses(stored) if self._agree(request, stored, one)), None
        )
        if found is None:
            yield from self._unexplained(stored)
            return
        yield from self._adopt(found)
        if not self._agree(*self._probe(self._text(cache_salt=secrets.token_hex(8)))):
            yield Finding("cache_salt: only salted blocks differ. Compare the versions of vLLM")
        adapters = []
        for name, path in list(self._engine.adapters.items())[:_MOST_ADAPTERS]:
            if fault := self._check_adapter(name, path):
                yield Finding(fault)
            else:
                adapters.append(name)
        if "image" in self._model.modalities:
            yield from self._check_images(adapters)

    def _first_probe(self) -> tuple[Saved, Stored]:
        longest = min(self._model.max_model_len, self._engine.max_model_len) - 2
        for length in _LENGTHS:
            self._length = min(length, longest)
            if stored := self._send(request := self._text()):
                return request, stored
        raise FatalError(
            "the engine has stored no block of our prompts. It needs prefix caching, and "
            "--kv-events must be the endpoint of the very engine that answers at --vllm"
        )

    def _guesses(self, stored: Stored) -> Iterator[Options]:
        """A hybrid model hashes at a divisor of the sizes in its events."""
        own, size = self._options, gcd(*stored.block_sizes)
        divisors = [one for one in range(size, 0, -1) if size % one == 0]
        sizes = dict.fromkeys([own.block_size] * bool(own.block_size) + divisors)
        algorithms = dict.fromkeys([own.algorithm, *HASH_ALGORITHMS])
        lookaheads = dict.fromkeys([own.lookahead_tokens, stored.lookahead_tokens, 0, 1])
        for size, algorithm, lookahead in product(sizes, algorithms, lookaheads):
            yield Options(size, algorithm, lookahead, own.tower_connector_lora)

    def _adopt(self, found: Options) -> Iterator[Finding]:
        own, self._options = asdict(self._options), found
        for name, value in asdict(found).items():
            if name == "block_size" and not own[name]:
                text = f"The sidecar has no block size, so its callers must set block_size={value}."
                yield Finding(text, is_fault=False)
            elif value != own[name]:
                yield Finding(
                    f"{_FLAGS[name]}: the engine has {value}, and the sidecar {own[name]}"
                )

    def _unexplained(self, stored: Stored) -> Iterator[Finding]:
        size, own = gcd(*stored.block_sizes), self._options.block_size
        if own and size % own:
            yield Finding(f"{_FLAGS['block_size']}: the engine has {size}, and the sidecar {own}")
        yield Finding(
            "PYTHONHASHSEED: no block size, algorithm or lookahead gives the engine's hashes. Set "
            "it to one value on both, or on neither. The xxhash algorithms need it set"
        )

    def _check_adapter(self, name: str, path: str) -> str | None:
        request = self._text(model=name)
        if isinstance(self._target.render_or_refusal(request), str):
            return f"--lora-modules or --lora-from: the sidecar lacks the engine's adapter {name}"
        request, stored = self._probe(request)
        if self._agree(request, stored):
            return None
        if self._agree(request, stored, lora={"name": name, "path": path}):
            return f"--lora-modules: the engine has the adapter {name} at another path, {path}"
        return f"the blocks of the adapter {name} differ. Compare the versions of vLLM"

    def _check_images(self, adapters: list[str]) -> Iterator[Finding]:
        for name in [self._engine.name, *adapters[:1]]:
            if not (stored := self._send(request := self._image(name))):
                yield Finding("--mm-processor-kwargs, else the template: an image's tokens differ")
                return
            if self._agree(request, stored):
                continue
            other = replace(
                self._options, tower_connector_lora=not self._options.tower_connector_lora
            )
            if self._agree(request, stored, other):
                yield from self._adopt(other)
                continue
            yield Finding(
                f"--hash-model: an image's blocks differ. Try --hash-model {self._engine.model}, "
                "else compare --mm-hasher-algorithm, --media-io-kwargs and --default-mm-loras"
            )
            return

    def _text(self, **fields: Any) -> Saved:
        """Its tokens are given as IDs, so that only the hashing can differ."""
        digits = " ".join(str(secrets.randbelow(1000)) for _ in range(self._length))
        ids = self._target.client.tokenize(digits, add_special_tokens=False, model=self._name)
        body = {"model": self._engine.name, "prompt": ids[: self._length], **fields}
        return Saved(Place("a probe"), body, "completion")

    def _image(self, model: str) -> Saved:
        file = b"P5 64 64 255\n" + secrets.token_bytes(64 * 64)
        url = f"data:image/x-portable-graymap;base64,{base64.b64encode(file).decode()}"
        filler = {"type": "text", "text": " a" * (self._length // 2)}
        parts = [{"type": "image_url", "image_url": {"url": url}}, filler]
        # The salt makes even the blocks of the template's own system prompt new.
        body: Json = {"model": model, "cache_salt": secrets.token_hex(8)}
        return Saved(
            Place("a probe"), body | {"messages": [{"role": "user", "content": parts}]}, "chat"
        )

    @property
    def _name(self) -> str:
        return self._model.served_names[0]

    def _send(self, request: Saved) -> Stored | None:
        prompts = self._target.render_or_refusal(request, model=self._name)
        if isinstance(prompts, str):
            raise FatalError(f"the sidecar refuses a probe: {prompts}")
        self._engine.generate_one_token(request)
        self.probes += 1
        return self._events.stored(prompts[0].token_ids[:])

    def _probe(self, request: Saved) -> tuple[Saved, Stored]:
        if not (stored := self._send(request)):
            raise FatalError("a probe's KV events did not come. Is a load balancer at --vllm?")
        return request, stored

    def _agree(
        self, request: Saved, stored: Stored, options: Options | None = None, **more: Any
    ) -> bool:
        """An engine may publish only some of the hashes that it makes."""
        how = asdict(options or self._options) | {"ignore_flags": True}
        if request.body["model"] == self._engine.name:
            more["model"] = self._name
        prompts = self._target.render_or_refusal(request, block_hashes=how, **more)
        if isinstance(prompts, str):  # As xxhash is, with no seed.
            return False
        return stored.hashes <= {
            *prompts[0].block_hashes.low_bits,
            *prompts[0].block_hashes.digests,
        }
