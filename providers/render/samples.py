"""The requests on which the fast paths must equal the stock path before they are used."""

import json
from collections.abc import Iterator
from io import BytesIO

import pybase64
from PIL import Image

from tokenside.v1 import request_pb2 as pb

from ...core.requests import PART_TYPES, Api, BlockHashing, Json, Payload, RenderRequest
from ...core.samples import TEXT, text_samples
from ...core.settings import Limits
from ..media.sample_files import sample_clip, sample_sound
from .typed import TypedChat

_TURNS = ("user", "assistant") * 2 + ("user",)
_FEW_SIZES = [[(333, 90), (45, 61)]]
# Tiny, thin, around common patch multiples, and over common caps; alone and several together,
# since some models tile differently, or share one token budget, when there are several.
_MANY_SIZES = [
    [(1, 1)],
    [(640, 481)],
    [(3, 500)],
    [(4300, 3100)],
    [(1500, 97), (335, 673)],
    [(1920, 1080), (448, 448), (1000, 2100), (57, 55)],
]


def text_checks(added_tokens: list[str], context: int) -> list[RenderRequest]:
    # Each added token beside spaces, letters and itself, since some strip or join their neighbours.
    chosen = added_tokens if len(added_tokens) <= 60 else added_tokens[:30] + added_tokens[-30:]
    marked = [f"a {token} b{token}{token}\n{token}c" for token in chosen]
    bodies = [
        *text_samples(),
        {"messages": [{"role": "user", "content": _long_text(30, context)}], "max_tokens": 5},
        *_with_history(text_samples(), _long_text(30, context)),
        {"messages": [{"role": role, "content": "".join(marked[:4]) or TEXT} for role in _TURNS]},
        *({"prompt": ["".join(marked[i::4]) or TEXT for i in range(4)]} for _ in ("cold", "warm")),
        {"prompt": TEXT, "truncate_prompt_tokens": 9, "add_special_tokens": False},
    ]
    return [_request(body, "none") for body in bodies]


def _long_text(repeats: int, context: int) -> str:
    """Shorter if it might not fit the context."""
    return TEXT * max(min(repeats, context // len(TEXT.encode())), 1)


def _with_history(samples: list[Json], text: str) -> Iterator[Json]:
    """Each chat that has an answer, with a long first message, and then grown or changed."""
    for body in samples:
        if len(messages := body.get("messages", ())) > 2:
            first = [messages[0] | {"content": text}, *messages[1:]]
            more = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
            longer, other_start = first + more, [first[0] | {"content": "Now " + text}]
            changed = [first, first + first[1:], longer, other_start + longer[1:]]
            yield from (body | {"messages": turns} for turns in changed)


def resuming_checks(model: str, context: int, hashed: bool) -> Iterator[RenderRequest]:
    """A request that grows, in each API, with the options whose results are resumed too."""
    call = {"id": "call00001", "name": "weather"}
    text = _long_text(60, context)
    question = {"role": "user", "content": text}
    use = {"role": "assistant", "content": [{"type": "tool_use", **call, "input": {"a": 1.0}}]}
    outcome = {"type": "tool_result", "tool_use_id": call["id"], "content": "Snow"}
    made = {"type": "function_call", "call_id": call["id"], "name": "weather", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": call["id"], "output": "Snow"}
    listed = output | {"output": [{"type": "input_text", "text": "Rain"}]}
    said = {"type": "message", "role": "assistant"}
    answer = said | {"content": [{"type": "output_text", "text": "It snows."}]}
    asked = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Why?"}]}
    for steps, more in ((1, []), (2, [made, listed, answer, asked, answer, question])):
        turns = [question, *[use, {"role": "user", "content": [outcome]}] * steps]
        items = [question, made, output, *more]
        bodies: dict[Api, Json] = {
            "completion": {"prompt": text + "And then? " * 5 * steps, "max_tokens": 5},
            "messages": {"messages": turns, "system": "Be brief.", "max_tokens": 5},
            "responses": {"input": items, "instructions": "Be brief.", "request_id": "check"},
        }
        for api, body in bodies.items():
            yield RenderRequest(
                api,
                json.dumps(body | {"model": model}).encode(),
                payload="none",
                want_generation=True,
                block_hashing=BlockHashing(16, "sha256", 0, False) if hashed else None,
            )


def tool_item_checks(model: str) -> Iterator[RenderRequest]:
    """Responses whose items bring tools. A worker's first such request would take 25 ms."""
    weather, time = ({"type": "function", "name": name, "strict": False} for name in ("a", "b"))
    search = {"call_id": "call00001", "execution": "client", "status": "completed"}
    thought = [{"type": "reasoning_text", "text": "Hm."}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [weather]},
        {"role": "user", "content": "Hello"},
        {"type": "reasoning", "summary": [], "content": thought},
        {"type": "tool_search_call", "arguments": {"query": "time"}, **search},
        {"type": "tool_search_output", "tools": [time], **search},
    ]
    for count in (2, 5):
        body = {"model": model, "input": items[:count], "request_id": "check"}
        yield RenderRequest(
            "responses", json.dumps(body).encode(), payload="none", want_generation=True
        )


def typed_checks(limits: Limits) -> Iterator[RenderRequest]:
    """A tool loop that grows, in typed fields."""
    call = pb.ToolCall(id="call00001", name="weather", arguments='{"days": 3.0}')
    outcome = pb.Message(role="tool", tool_call_id=call.id, content="Snow")
    step = [pb.Message(role="assistant", tool_calls=[call]), outcome]
    for steps in range(3):
        chat = pb.Chat(messages=[pb.Message(role="user", content=TEXT), *step * steps])
        body = TypedChat(chat, {}, limits)
        yield RenderRequest("chat", body, payload="none", want_generation=True)


def image_checks(thorough: bool, most: int, payload: Payload = "none") -> list[RenderRequest]:
    requests = []
    for sizes in _MANY_SIZES if thorough else _FEW_SIZES:
        parts = [_image(size, index) for index, size in enumerate(sizes[:most])]
        parts.insert(1, {"type": "text", "text": "What differs?"})
        requests.append(_request({"messages": [{"role": "user", "content": parts}]}, payload))
    return requests


def clip_and_sound_checks(modality: str, most: int) -> list[RenderRequest]:
    """One item, and two together."""
    if modality == "video":
        files = [sample_clip(96, 64, 9), sample_clip(130, 210, 4)]
    else:
        files = [sample_sound(1.37, 22_050), sample_sound(0.8, 16_000)]
    kind, question = PART_TYPES[modality], {"type": "text", "text": "What is this?"}
    urls = [f"data:;base64,{pybase64.b64encode_as_string(file)}" for file in files]
    parts = [{"type": kind, kind: {"url": url}} for url in urls]
    contents = [[parts[0], question], [*parts[:most], question]]
    return [_request({"messages": [{"role": "user", "content": one}]}, "none") for one in contents]


def _image(size: tuple[int, int], index: int) -> Json:
    mode, kind = [("RGB", "jpeg"), ("RGBA", "png"), ("L", "jpeg"), ("RGB", "webp")][index]
    file = BytesIO()
    Image.linear_gradient("L").resize(size, Image.Resampling.NEAREST).convert(mode).save(file, kind)
    url = f"data:image/{kind};base64,{pybase64.b64encode_as_string(file.getvalue())}"
    return {"type": "image_url", "image_url": {"url": url}}


def _request(body: Json, payload: Payload) -> RenderRequest:
    api: Api = "chat" if "messages" in body else "completion"
    return RenderRequest(api, json.dumps(body).encode(), payload=payload, want_generation=True)
