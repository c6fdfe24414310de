"""Limits, media URLs and bad input, on a quantized vision model with two workers."""

import io
import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from PIL import Image

from tokenside.client import CallError
from tokenside.v1 import request_pb2 as pb
from tokenside.v1.render_pb2 import RenderChatRequest
from tokenside.v1.render_pb2_grpc import RenderServiceStub

from .support import folders
from .support.bodies import calls, chat, image, look, picture, prose, result, text, tool
from .support.media_host import MediaHost
from .support.processes import Sidecar, wait_for
from .support.setups import HERMES

ROUTE = "/v1/chat/completions/render"
FILE = picture()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "open").mkdir()
    for path in (folder / "open" / "a.jpg", folder / "closed.jpg"):
        path.write_bytes(FILE)
    return folder


@pytest.fixture(scope="module")
def sidecar(files):
    model = shutil.copytree(folders.model("qwen2.5-vl"), files / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": folders.AWQ}))
    flags = f"""
        --workers 2 --max-body-mb 4 --max-messages 50 --max-json-depth 20 --max-model-len 4096
        --max-image-pixels 9000000 --limit-mm-per-prompt.image 4 --max-media-mb 1 --media-timeout 3
        --allow-private-media-hosts 127.0.0.1 127.0.0.3
        --allowed-media-domains 127.0.0.1 127.0.0.2 localhost
        --allowed-local-media-path {files / "open"} --default-mm-payload none --cache-mb 1
        --no-enable-prefix-caching --mm-processor-cache-gb 0 --trust-request-mm-kwargs
    """
    with Sidecar(model, *HERMES, *flags.split(), env={"HF_HUB_OFFLINE": "1"}) as sidecar:
        workers = sidecar.workers()
        yield sidecar
        assert sidecar.workers() == workers, "a request has ended a worker"
        assert "ERROR" not in sidecar.log


@pytest.fixture
def host():
    with MediaHost() as host:
        yield host


def refused(sidecar, body, words, status=400, **options):
    with pytest.raises(CallError, match=words) as caught:
        sidecar.client.chat(body, **options)
    assert sidecar.post(ROUTE, body)[0] == status
    assert sidecar.client.chat(chat("Hi")).token_ids
    return caught.value


def test_hashes_are_never_counters(sidecar):
    hashes = {sidecar.client.chat(look(FILE)).features[0].hash for _ in range(4)}
    assert len(hashes) == 1
    assert re.fullmatch("(content:)?[0-9a-f]{64}", hashes.pop())


def test_the_default_payload_over_http(sidecar):
    body = chat([image(FILE)])
    assert sidecar.post(ROUTE, body)[1]["features"]["kwargs_data"] is None
    for fields in ({"mm_payload": "tensors"}, {"return_mm_kwargs": True}):
        assert sidecar.post(ROUTE, body | fields)[1]["features"]["kwargs_data"]


def test_body_size(sidecar):
    error = refused(sidecar, chat("Hi", user="x" * (4 << 20)), "larger than max", 413)
    assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert sidecar.client.chat(chat("Hi", user="x" * (3 << 20))).token_ids


def test_json_depth(sidecar):
    refused(sidecar, b'{"messages": ' + b"[" * 1_000_000, "--max-json-depth")
    deep = '{"a":' * 30 + "1" + "}" * 30
    refused(sidecar, chat("Hi", tools=[tool(parameters=json.loads(deep))]), "--max-json-depth")
    with pytest.raises(CallError, match=r"tools\[0\].*--max-json-depth"):
        sidecar.client.chat(pb.Chat(tools=[pb.Tool(name="a", parameters_json=deep)]))


def test_message_count(sidecar):
    assert sidecar.client.chat(chat(*["Hi"] * 50)).token_ids
    assert refused(sidecar, chat(*["Hi"] * 51), "51.*--max-messages").reason == "LIMIT_EXCEEDED"
    refused(sidecar, b'{"messages": [' + b"{}," * 900_000 + b"{}]}", "900001.*--max-messages")
    with pytest.raises(CallError, match="--max-messages"):
        sidecar.client.chat(pb.Chat(messages=[pb.Message()] * 51))


def test_part_count(sidecar):
    refused(sidecar, chat([text("a")] * 50_001), "50001.*--max-parts")
    with pytest.raises(CallError, match="--max-parts"):
        sidecar.client.chat(pb.Chat(tools=[pb.Tool()] * 50_001))
    with pytest.raises(CallError, match="--max-batch"):
        sidecar.client.batch([b"{}"] * 1025)


def test_bytes_that_make_no_character_still_come_in_pieces(sidecar):
    assert sum(map(bool, sidecar.client.detokenize([100] * 1700, pieces=True).pieces)) == 100


def test_a_malformed_http_request_is_not_logged(sidecar):
    with socket.create_connection(("127.0.0.1", sidecar.port), timeout=10) as connection:
        connection.sendall(b"my secret \xff\r\n\r\n")
        assert b"400" in connection.recv(100)
    assert "secret" not in sidecar.log


def test_image_count_and_pixels(sidecar):
    refused(sidecar, look(*[FILE] * 5), "--limit-mm-per-prompt")
    refused(sidecar, look(picture((3001, 3000), "1", "png")), "--max-image-pixels")


def test_context_length(sidecar):
    refused(sidecar, chat("word " * 5000), "maximum context length is 4096")
    refused(sidecar, chat("word " * 700_000), "maximum context length is 4096")
    refused(sidecar, look(picture((2000, 2000))), "maximum context length")


def test_images_far_over_the_context_are_refused_before_their_pixels(sidecar):
    body = look(*[picture((3000, 3000), "L", "png")] * 4, mm_payload="tensors")
    error = refused(sidecar, body, "and sounds take", media_payload="MEDIA_PAYLOAD_TENSORS")
    assert error.reason == "LIMIT_EXCEEDED"
    Image.new("P", (3000, 3000)).save(gif := io.BytesIO(), "gif")
    refused(sidecar, look(*[gif.getvalue()] * 2), "and sounds take")


def test_a_named_host_and_its_redirects_work(sidecar, host):
    expected = sidecar.client.chat(look(FILE))
    for url in (host.url(FILE), host.redirect(host.url(FILE)), host.url(FILE, headers={})):
        assert sidecar.client.chat(look(url)) == expected


def test_other_private_hosts_are_refused_after_lookup_and_at_a_redirect(sidecar, host):
    by_name, by_address = host.url(FILE, host="localhost"), host.url(FILE, host="127.0.0.2")
    for url in (by_name, by_address, host.redirect(by_name), host.redirect(by_address)):
        error = refused(sidecar, look(url), "--allow-private-media-hosts")
        assert error.reason == "MEDIA_REFUSED"
    video = {"type": "video_url", "video_url": {"url": by_name}}
    refused(sidecar, chat([video]), "--allow-private-media-hosts")
    assert set(host.hits) == {"/2", "/3"}  # The two redirects, and neither target.


def test_a_redirect_cannot_leave_the_allowed_domains(sidecar, host):
    with MediaHost("127.0.0.3") as outside:
        url = host.redirect(outside.url(FILE))
        video = {"type": "video_url", "video_url": {"url": url}}
        for body in (look(url), look(host.redirect(url)), chat([video])):
            error = refused(sidecar, body, "127.0.0.3, outside --allowed-media-domains")
            assert error.reason == "MEDIA_REFUSED"
        assert not outside.hits


def test_vllms_own_media_flags_keep_their_meaning(sidecar, host, files):
    refused(sidecar, look(host.url(FILE, host="127.0.0.3")), "allowed domains")
    assert sidecar.client.chat(look(f"file://{files}/open/a.jpg")) == sidecar.client.chat(
        look(FILE)
    )
    for path in ("closed.jpg", "open/../closed.jpg"):
        refused(sidecar, look(f"file://{files}/{path}"), "--allowed-local-media-path")
    refused(sidecar, look("attachment:0"), "must be either")


def test_downloads_that_go_wrong(sidecar, host, files):
    large = FILE + bytes(600_000)
    refused(sidecar, look(host.url(large * 2)), "--max-media-mb")
    refused(
        sidecar, look(host.url(large, headers={}), host.url(large, headers={})), "--max-media-mb"
    )
    refused(sidecar, look(host.url(b"", status=503)), "HTTP 503", 422)
    refused(sidecar, look(host.redirect(f"/{len(host.files)}")), "redirects", 422)
    refused(sidecar, look(host.redirect(f"file://{files}/closed.jpg")), "Could not fetch", 422)
    refused(
        sidecar, look(host.url(FILE, headers={"Content-Length": 10**5})), "Could not fetch", 422
    )
    with pytest.raises(CallError, match=r"FAILED_PRECONDITION.*--media-timeout"):
        sidecar.client.chat(look(host.url(FILE, delay=60)))


def test_a_slow_host_holds_up_no_other_request(sidecar, host):
    with ThreadPoolExecutor(6) as threads:
        slow = [
            threads.submit(sidecar.client.chat, look(host.url(FILE, delay=60))) for _ in range(6)
        ]
        wait_for(lambda: len(host.hits) == 6)
        expected = sidecar.client.chat(look(host.url(FILE)))
        assert not any(call.done() for call in slow)
        host.release.set()
        assert [call.result() for call in slow] == [expected] * 6


def test_a_cancelled_download_is_dropped(sidecar, host):
    body = json.dumps(look(host.url(FILE, delay=60))).encode()
    call = RenderServiceStub(sidecar.client.channel).RenderChat.future(
        RenderChatRequest(openai_json=body)
    )
    wait_for(lambda: host.hits)

    def connections():
        held = [c for worker in sidecar.workers() for c in worker.net_connections("tcp")]
        return [c for c in held if c.raddr and c.raddr.port == host.server_port]

    assert connections()
    call.cancel()
    wait_for(lambda: not connections(), 2)


@pytest.mark.families
def test_memory_levels_off(sidecar):
    """Every cache fills many times over: each conversation is new, and has a history and tools."""
    stub = RenderServiceStub(sidecar.client.channel)

    def conversation(number):
        body = look(picture((30 + number % 200, 30 + number // 200), seed=number))
        words = f"{number} " + prose()[number * 100 :]
        arguments = json.dumps({"lines": words[:1000].split()})
        body["messages"] += calls(arguments, reasoning=words[:15_000]), result(0, words[:6000])
        return body | {"tools": [tool(description=words[:1000])]}

    def send(number):
        request = RenderChatRequest(openai_json=json.dumps(conversation(number)).encode())
        request.options.media_payload = 1 + number % 3
        call = stub.RenderChat.future(request)
        return call.cancel() if number % 10 == 0 else call.result()

    def misses():
        return sidecar.metrics()["tokenside_cache_lookups_total", "messages", "miss"]

    sizes, at_start = [], misses()
    with ThreadPoolExecutor(4) as threads:
        for start in range(0, 2400, 800):
            list(threads.map(send, range(start, start + 800)))
            sizes.append(sum(process.memory_info().rss for process in sidecar.processes()))
    assert sizes[2] - sizes[1] < 10e6  # Kept whole, these 800 conversations would take over 40 MB.
    # A tenth are cancelled, and a few that begin again as heavy requests find their own messages.
    assert misses() - at_start >= 3 * 2400 * 0.85
    for expected in (3, 0):  # An early one has been forgotten, and is now remembered again.
        before = misses()
        send(2)
        assert misses() - before == expected
