"""The benchmark's chats: real text and photographs, with no request repeated."""

import json
import random
import sysconfig
from base64 import b64encode
from collections.abc import Callable, Iterator
from itertools import count, cycle, islice
from pathlib import Path

from tests.support.bodies import picture, prose
from tests.support.clips import clip
from tests.support.vocabularies import package_file

from .media_files import MediaFiles

MODEL_NAME = "bench"
_MEDIA_TYPES = {"image": "image/jpeg", "video": "video/mp4", "audio": "audio/wav"}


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


class Conversations:
    def __init__(self) -> None:
        self._corpus, self._random = Corpus(), random.Random(0)
        self._words = prose().split()
        self._files = MediaFiles(self._random)
        self._tools = [self._tool(number) for number in range(20)]
        self._system = {"role": "system", "content": self._sentence(55)}
        self._sizes = iter(self._random.sample(range(1200, 2000), 800))

    def chats(self, kind: str, size: int) -> list[dict]:
        fields = {"model": MODEL_NAME, "max_tokens": 64, "mm_payload": "none"}
        return [fields | body for body in islice(getattr(self, f"_{kind}")(), size)]

    def short_turns(self, count: int, words: int = 8) -> Iterator[dict]:
        """A chat of about `count` messages that gains a question each time, five times over."""
        roles = cycle(("user", "assistant"))
        start = [{"role": next(roles), "content": self._words_alone(words)} for _ in range(count)]
        while True:
            messages = list(start)
            for _ in range(5):
                messages.append({"role": "user", "content": self._sentence(words)})
                yield {"model": MODEL_NAME, "messages": list(messages)}
                messages.append({"role": "assistant", "content": self._sentence(words)})

    def _short(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._system, {"role": "user", "content": self._sentence(25)}]}

    def _agent(self, loops: int = 4, steps: int = 40) -> Iterator[dict]:
        while True:
            histories = [self._opening() for _ in range(loops)]
            for step in range(steps):
                for messages in histories:
                    messages += self._step(step)
                    yield {"messages": list(messages), "tools": self._tools}

    def _long_agent(self) -> Iterator[dict]:
        return self._agent(loops=2, steps=160)

    def _unseen_agent(self) -> Iterator[dict]:
        while True:
            steps = [message for step in range(20) for message in self._step(step)]
            yield {"messages": self._opening() + steps, "tools": self._tools}

    def _every_fourth_turn(self) -> Iterator[dict]:
        return (body for body in self._agent() if len(body["messages"]) % 8 == 2)

    def _edited_agent(self) -> Iterator[dict]:
        """Each request has the result of three steps before cut short, and the next has not."""
        for body in self._agent():
            if len(messages := body["messages"]) > 8:
                messages[-7] = messages[-7] | {"content": messages[-7]["content"][:200]}
            yield body

    def _agent_with_a_clock(self) -> Iterator[dict]:
        for seconds, body in enumerate(self._agent()):
            first_line = f"It is {seconds} seconds past noon.\n"
            body["messages"][0] = self._system | {"content": first_line + self._system["content"]}
            yield body

    def _opening(self) -> list[dict]:
        return [self._system, {"role": "user", "content": self._sentence(80)}]

    def _step(self, step: int) -> list[dict]:
        arguments = json.dumps({"query": self._sentence(8), "limit": step})
        function = {"name": f"tool_{step % 20}", "arguments": arguments}
        call = {
            "id": f"{self._random.getrandbits(36):09x}",
            "type": "function",
            "function": function,
        }
        return [
            {"role": "assistant", "content": self._sentence(130), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": self._corpus.take(4096)},
        ]

    def _document(self) -> Iterator[dict]:
        while True:
            yield {"messages": [{"role": "user", "content": self._corpus.take(135_000)}]}

    def _new_image(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._showing(image=[self._files.photo(1920, 1080)])]}

    def _odd_image(self) -> Iterator[dict]:
        for width in self._sizes:
            photo = self._files.photo(width, 2_000_000 // width)
            yield {"messages": [self._showing(image=[photo])]}

    def _phone_photo(self) -> Iterator[dict]:
        """With a short clip, a maker's tag or padding after the file's end."""
        for number in count():
            clip = b"\0\0\0\x18ftypmp42" + self._random.randbytes(200_000)
            tag = b"Image_UTC_Data%dSEFT" % self._random.getrandbits(40)
            after = (clip, tag, b"\xff" * 4096)[number % 3]
            yield {"messages": [self._showing(image=[self._files.photo(1920, 1080) + after])]}

    def _mixed_images(self) -> Iterator[dict]:
        for kind in cycle(("gif", "tiff", "bmp")):
            icon = picture((32, 32), kind=kind, seed=self._random.getrandbits(32))
            yield {"messages": [self._showing(image=[*self._photos(2), icon])]}

    def _image_chat(self) -> Iterator[dict]:
        return self._chats_about(lambda: self._showing(image=self._photos(3)))

    def _three_photos(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._showing(image=self._photos(3))]}

    def _photos_and_clip(self) -> Iterator[dict]:
        while True:
            tiny = clip(codec="libx264", seed=self._random.getrandbits(32))
            yield {"messages": [self._showing(image=self._photos(3), video=[tiny])]}

    def _new_clip(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._showing(video=[self._files.clip()])]}

    def _clip_chat(self) -> Iterator[dict]:
        return self._chats_about(lambda: self._showing(video=[self._files.clip()]))

    def _new_sound(self) -> Iterator[dict]:
        while True:
            yield {"messages": [self._showing(audio=[self._files.sound()])]}

    def _sound_chat(self) -> Iterator[dict]:
        return self._chats_about(lambda: self._showing(audio=[self._files.sound()]))

    def _photo_chat(self) -> Iterator[dict]:
        return self._chats_about(lambda: self._showing(image=self._photos(1)))

    def _chats_about(self, opening: Callable[[], dict]) -> Iterator[dict]:
        """Chats of ten turns, each of which resends the first message."""
        while True:
            messages = [opening()]
            for _ in range(10):
                yield {"messages": list(messages)}
                messages.append({"role": "assistant", "content": self._sentence(60)})
                messages.append({"role": "user", "content": self._sentence(15)})

    def _showing(self, **files_by_modality: list[bytes]) -> dict:
        parts: list[dict] = []
        for modality, files in files_by_modality.items():
            kind, head = f"{modality}_url", f"data:{_MEDIA_TYPES[modality]};base64,"
            parts += ({"type": kind, kind: {"url": head + b64encode(f).decode()}} for f in files)
        return {"role": "user", "content": [*parts, {"type": "text", "text": self._sentence(15)}]}

    def _photos(self, count: int) -> list[bytes]:
        return [self._files.photo(1920, 1080) for _ in range(count)]

    def _sentence(self, words: int) -> str:
        return f"{self._words_alone(words)} ({self._random.getrandbits(20)})"

    def _words_alone(self, count: int) -> str:
        start = self._random.randrange(len(self._words) - count)
        return " ".join(self._words[start : start + count])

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
