"""The benchmark's requests: real text and photographs, with no request repeated."""

import base64
import io
import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.bodies import prose
from tests.support.vocabularies import package_file

MODEL_NAME = "bench"
BATCHED, BATCH_SIZE = "short_batched", 64
TEXT = ("short", BATCHED, "agent", "document")
IMAGES = ("new_image", "odd_image", "image_chat")
SIZES = {"short": 1920, BATCHED: 2048, "agent": 160, "document": 60} | dict.fromkeys(IMAGES, 40)


class Corpus:
    """Python's standard library and then vLLM's source, comments and all, read once through."""

    def __init__(self) -> None:
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._files = iter([*library, *sorted(package_file("vllm", "").rglob("*.py"))])
        self._left = ""

    def take(self, size: int) -> str:
        while len(self._left) < size:
            self._left += next(self._files).read_text(errors="replace")
        text, self._left = self._left[:size], self._left[size:]
        return text


class Workloads:
    def __init__(self) -> None:
        self._corpus, self._random = Corpus(), random.Random(0)
        self._words = prose().split()
        self._photos = [
            Image.open(package_file("llama_models", f"resources/{name}")).convert("RGB")
            for name in ("dog.jpg", "pasta.jpeg")
        ]
        self._tools = [self._tool(number) for number in range(20)]
        self._system = {"role": "system", "content": self._sentence(55)}
        self._sizes = iter(self._random.sample(range(1200, 2000), 800))

    def requests(self, workload: str, size: int) -> list[bytes]:
        bodies = islice(getattr(self, f"_{workload}")(), size)
        fields = {"model": MODEL_NAME, "max_tokens": 64, "mm_payload": "none"}
        return [json.dumps(fields | body).encode() for body in bodies]

    def _short(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._system, {"role": "user", "content": self._sentence(25)}]}

    _short_batched = _short

    def _agent(self) -> Iterator[dict]:
        while True:
            loops = [
                [self._system, {"role": "user", "content": self._sentence(80)}] for _ in "abcd"
            ]
            for step in range(40):
                for messages in loops:
                    arguments = json.dumps({"query": self._sentence(8), "limit": step})
                    function = {"name": f"tool_{step % 20}", "arguments": arguments}
                    call = {"id": f"call_{self._random.getrandbits(48):x}", "type": "function"}
                    messages += [
                        {
                            "role": "assistant",
                            "content": self._sentence(130),
                            "tool_calls": [call | {"function": function}],
                        },
                        {
                            "role": "tool",
                            "tool_call_id": call["id"],
                            "content": self._corpus.take(4096),
                        },
                    ]
                    yield {"messages": list(messages), "tools": self._tools}

    def _document(self) -> Iterator[dict]:
        while True:
            yield {"messages": [{"role": "user", "content": self._corpus.take(135_000)}]}

    def _new_image(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._showing(self._photo(1920, 1080))]}

    def _odd_image(self) -> Iterator[dict]:
        for width in self._sizes:
            yield {"messages": [self._showing(self._photo(width, 2_000_000 // width))]}

    def _image_chat(self) -> Iterator[dict]:
        for _ in count():
            messages = [self._showing(*(self._photo(1920, 1080) for _ in range(3)))]
            for _ in range(10):
                yield {"messages": list(messages)}
                messages.append({"role": "assistant", "content": self._sentence(60)})
                messages.append({"role": "user", "content": self._sentence(15)})

    def _showing(self, *files: bytes) -> dict:
        urls = [f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in files]
        parts: list[dict] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {"role": "user", "content": [*parts, {"type": "text", "text": self._sentence(15)}]}

    def _photo(self, width: int, height: int) -> bytes:
        """A crop of a photograph, with grain to give it the file size of a camera's."""
        photo = self._random.choice(self._photos)
        box = (self._random.randrange(60), self._random.randrange(60), *photo.size)
        pixels = np.asarray(photo.resize((width, height), box=box), np.int16)
        grain = np.random.default_rng(self._random.getrandbits(32)).integers(
            -7, 8, (height, width, 1)
        )
        file = io.BytesIO()
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(
            file, "jpeg", quality=87
        )
        return file.getvalue()

    def _sentence(self, words: int) -> str:
        start = self._random.randrange(len(self._words) - words)
        return " ".join(self._words[start : start + words]) + f" ({self._random.getrandbits(20)})"

    def _tool(self, number: int) -> dict:
        kinds = {"query": "string", "limit": "integer", "path": "string", "recursive": "boolean"}
        fields = {name: {"type": t, "description": self._sentence(14)} for name, t in kinds.items()}
        schema = {"type": "object", "properties": fields, "required": ["query"]}
        function = {
            "name": f"tool_{number}",
            "description": self._sentence(50),
            "parameters": schema,
        }
        return {"type": "function", "function": function}
