"""Agents that resend their screenshots, in every form, against stock vLLM."""

import base64
import json
import random

import pytest

from .support.bodies import calls, chat, image, picture, prose, result, text, tool, user
from .support.image_files import photo
from .support.pair import ROUTES
from .support.setups import on
from .support.typed import to_typed

FORMS = ("chat", "messages", "responses")


def base64_of(file):
    return base64.b64encode(file).decode()


def part_for(api, file):
    if api == "messages":
        source = {"data": base64_of(file), "media_type": "image/png", "type": "base64"}
        return {"type": "image", "source": source}
    if api == "responses":
        return {"type": "input_image", "detail": "auto"} | {"image_url": _url_of(file)}
    return image(file)


def _url_of(file):
    return image(file)["image_url"]["url"]


def agent(pair, api, first, *screenshots):
    """A question with one image, and then a call with an image for its result, for each other."""
    turns = [user([part_for(api, first)])]
    for number, file in enumerate(screenshots):
        part, call_id = part_for(api, file), f"call0000{number}"
        if api == "messages":
            use = {"type": "tool_use", "id": call_id, "name": "weather", "input": {}}
            outcome = {"type": "tool_result", "tool_use_id": call_id, "content": [part]}
            turns += {"role": "assistant", "content": [use]}, user([outcome])
        elif api == "responses":
            call = {"type": "function_call", "call_id": call_id, "name": "weather"}
            output = {"type": "function_call_output", "call_id": call_id, "output": [part]}
            turns += call | {"arguments": "{}"}, output
        else:
            turns += calls("{}"), result(0, [text("Done."), part])
    body = {"model": pair.served_name, "mm_payload": "none"}
    if api == "responses":
        return body | {"input": turns, "request_id": "fixed"}
    return body | {"messages": turns, "max_tokens": 9}


@on("qwen2.5-vl", "qwen2-vl", "qwen3.5")
@pytest.mark.parametrize("api", FORMS)
def test_only_the_new_screenshot_is_read(pair, api):
    seed = 10 * FORMS.index(api)
    files = [photo((160, 90 + 30 * n), kind, seed + n) for n, kind in enumerate(["png", "bmp"] * 2)]
    for count in (1, 2, 3):
        decoding = {"format": 1} if count == 2 else {}
        pair.lays_out(agent(pair, api, *files[:count]), api=api, decoding=decoding)
    body = agent(pair, api, *files)
    getattr(pair.client, api)(agent(pair, api, *files[:3]))
    counts = pair.lookups(lambda: getattr(pair.client, api)(body))
    assert counts["messages"] in ((5, 2), (6, 1))  # In a chat, all the calls are alike.
    assert counts["verdicts"] == (0, 1)
    pair.lays_out(body, api=api)
    pair.lays_out(agent(pair, api, *files[::-1]), api=api)
    pair.renders(body | {"mm_payload": "tensors"}, api=api)
    sources = getattr(pair.client, api)(body, media_payload="MEDIA_PAYLOAD_SOURCE").features
    assert [feature.source for feature in sources] == files


@on("qwen2.5-vl")
@pytest.mark.parametrize("api", FORMS)
def test_resent_images_that_change_move_or_go(pair, api):
    chance = random.Random(api)
    files = [photo((100, 100), "bmp", 200 + 10 * FORMS.index(api) + n) for n in range(4)]
    for _ in range(10):
        at = chance.randrange(1, len(files))
        file = bytearray(files[at])
        file[chance.choice([100, len(file) // 2, -1])] ^= 1
        files[at : at + 1] = chance.choice(
            [
                [bytes(file)],
                [files[at], bytes(file)],
                [files[0]],
                [] if len(files) > 2 else [files[at]],
            ]
        )
        body = {"seed": 10 ** chance.randrange(9)} | agent(pair, api, *files)
        expected = pair.stock.post(ROUTES[api], body)[1]
        reply = getattr(pair.client, api)(body, media_payload="MEDIA_PAYLOAD_SOURCE")
        assert reply.token_ids == expected["token_ids"]
        assert [one.hash for one in reply.features] == expected["features"]["mm_hashes"]["image"]
        assert [one.source for one in reply.features] == files


@on("qwen2.5-vl")
def test_a_known_image_where_the_whole_body_is_needed(pair):
    files = [photo((130, 130), "png", 300 + n) for n in range(2)]
    body = agent(pair, "chat", *files)
    only_python_reads = json.dumps(body)[:-1].encode() + b', "unknown": NaN}'
    pair.client.chat(body)
    expected = pair.client.chat(body)
    assert pair.client.chat(only_python_reads).features == expected.features
    pair.client.chat(body)
    pair.lays_out(body | {"user": _url_of(files[1])})
    pair.client.chat(body)
    pair.refuses(body | {"max_tokens": 10**9})
    pair.lays_out(body)


@on("qwen2.5-vl")
def test_long_base64_where_no_image_is_read_stays_text(pair):
    file = photo((120, 120), "png")
    url, data, shown = _url_of(file), base64_of(file), image(file)
    for content in (url, [text(url)], [text(data), shown], [text(f'"{data}'), shown]):
        pair.renders(chat(content, mm_payload="none"))
    described = tool(description=data)
    pair.lays_out(chat([shown], tools=[described], mm_payload="none"))
    pair.lays_out({"user": data} | chat([shown], mm_payload="none") | {"stop": [data]})
    pair.lays_out(chat([shown | {"uuid": data}], mm_payload="none"))
    block = part_for("messages", file)
    outcome = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    said = chat("Hi", {"role": "assistant", "content": [outcome]}, "So?", max_tokens=9)
    assert not pair.renders(said | {"model": pair.served_name}, api="messages")["features"]
    system = {"model": pair.served_name, "system": data, "mm_payload": "none"}
    pair.lays_out(system | chat([block], max_tokens=9), api="messages")


@on("qwen2.5-vl")
def test_one_file_as_an_image_and_as_text(pair):
    file = photo((60, 60), "png") + bytes(30_000)
    file += bytes(-(len(file) - 1) % 3)  # So that its base64 ends in spare bits.
    url, shown, answer = _url_of(file), image(file), {"role": "assistant", "content": "So."}
    other_spare_bits = f"{url[:-3]}{chr(ord(url[-3]) + 1)}=="
    for first in ([shown, text(url)], [shown, shown], url, other_spare_bits, [shown]):
        for later in ((), (answer, [shown]), (answer, url), (answer, other_spare_bits)):
            pair.renders(chat(first, *later, mm_payload="none"))


@on("qwen2.5-vl")
def test_short_chats_that_differ_only_in_their_images_are_all_resumed(pair):
    def send(seed, turns):
        later = [{"role": "assistant", "content": "So."}, user("And?")] * turns
        system = {"role": "system", "content": "Describe it."}
        pair.client.chat(chat(system, [image(photo((150, 150), "png", 70 + seed))], *later))

    for seed in range(3):
        send(seed, 1)
    for seed in range(3):
        assert pair.lookups(lambda: send(seed, 2))["messages"][1] <= 2  # noqa: B023


@on("qwen2.5-vl")
def test_a_large_image_as_other_encoders_write_it(pair):
    file = photo((130, 130), "png")
    sent = json.dumps(chat([image(file)], mm_payload="none"))
    middle = len(sent) // 2
    for other in (
        sent.replace("/", "\\/"),
        sent.replace("+", "\\u002B"),
        sent.replace("data:", "DATA:"),
    ):
        expected = pair.stock.post(ROUTES["chat"], other.encode())[1]
        ours = pair.sidecar.post(ROUTES["chat"], other.encode())[1]
        assert ours["features"] == expected["features"]
    for damage in ("!", "\n", "\\n", "=", "A", "é"):
        pair.refuses((sent[:middle] + damage + sent[middle:]).encode())
    pair.refuses(chat([image(base64_of(file))]))
    pair.refuses(chat([image(picture()), image("attachment:0")]), typed=None)


@on("qwen2.5-vl")
def test_thirty_screenshots_in_a_body_of_40_mib(pair):
    files = [photo((600, 600), "png", seed, compress_level=0) for seed in range(30)]
    body = agent(pair, "chat", *files)
    assert len(json.dumps(body)) > 40 << 20
    pair.lays_out(body, typed=None)
    body["messages"] += {"role": "assistant", "content": "So."}, user(prose()[:99])
    assert pair.lookups(lambda: pair.client.chat(body))["messages"] == (59, 2)
    assert pair.client.chat(to_typed(body)).features == pair.client.chat(body).features
