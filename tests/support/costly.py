"""Requests that would cost far more than they weigh, for Qwen2.5-VL with the default limits."""

import io
import json
from functools import cache
from typing import NamedTuple

from PIL import Image

from tokenside.v1 import render_pb2 as pb

from .bodies import calls, chat, look, prose, result
from .clips import asking, claiming, clip, part, with_fields

_PROMPTS = ["Hi"] * 1024


class Costly(NamedTuple):
    api: str
    body: bytes
    words: str
    """Of its refusal."""

    def send(self, client):
        if self.api == "raw":
            return client.channel.unary_unary("/tokenside.v1.RenderService/RenderChat")(self.body)
        return getattr(client, self.api)(self.body, media_payload="MEDIA_PAYLOAD_TENSORS")


def flat(side, mode, kind):
    Image.new(mode, (side, side)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def long_text(size):
    return (prose() * (size // len(prose()) + 1))[:size]


@cache
def costly_requests():
    offsets = {"prompt": long_text(4_000_000), "return_token_offsets": True}
    bias = {str(token): 1 for token in range(10_000)}
    arguments = "[" + "[]," * 5_000_000 + "[]]"
    cases = {
        "4 MB past the context, with offsets": (offsets, "maximum context length"),
        "The same, to be truncated": (
            offsets | {"truncate_prompt_tokens": 9},
            "--max-slow-text-mb",
        ),
        "100 prompts of 100 KB, with offsets": (
            offsets | {"prompt": [long_text(100_000)] * 100},
            "--max-slow-text-mb",
        ),
        "1,024 prompts with a 500 KB stop": (
            {"prompt": _PROMPTS, "stop": "a" * 500_000},
            "--max-settings-mb",
        ),
        "1,024 prompts with 10,000 biases": (
            {"prompt": _PROMPTS, "logit_bias": bias},
            "--max-settings-mb",
        ),
        "A million wrong allowed_token_ids": (
            chat("Hi", allowed_token_ids=["a"] * 1_000_000),
            "allowed_token_ids",
        ),
        "A million wrong prompts": ({"prompt": [None] * 1_000_000}, "prompt"),
        "40,000 wrong parts": (chat([{"type": 5}] * 40_000), ""),
        "Five million lists": (chat("Hi", extra=[[]] * 5_000_000), "--max-json-values"),
        "The same, in a call's arguments": (
            chat("Hi", calls(arguments), result(0)),
            "--max-json-values",
        ),
        "A GIF of 13000 x 13000": (look(flat(13_000, "P", "gif")), "--max-decoded-pixels|reply"),
        "A clip of 2 KB that claims 100 million frames": (
            asking(part("video", claiming(10**8, clip(codec="libx264")))),
            "--max-clip-frames",
        ),
        "The same claim in its sound track": (
            asking(part("video", claiming(10**8, clip()))),
            "--max-clip-frames",
        ),
        "A clip that claims 16000 x 16000": (
            asking(part("video", b"YUV4MPEG2 W16000 H16000 F25:1 Ip A1:1 C420jpeg\nFRAME\n")),
            "--max-decoded-pixels",
        ),
        "A clip that claims to last days": (
            asking(part("video", with_fields(clip(codec="libx264"), b"stts", 12, 1 << 28))),
            "--max-clip-seconds",
        ),
        "Three flat PNGs of 3584 x 3584, with tensors": (
            look(*[flat(3584, "RGB", "png")] * 3),
            "--max-reply-mb",
        ),
    }
    requests = {
        name: Costly("completion" if "prompt" in body else "chat", json.dumps(body).encode(), words)
        for name, (body, words) in cases.items()
    }
    empty = pb.RenderChatRequest(chat={"messages": [{}]}).SerializeToString()
    return requests | {"Ten million typed messages": Costly("raw", empty * 10_000_000, "fields")}
