"""What vLLM has had since 0.36, against stock vLLM."""

import json

import pytest

from tokenside.core.routes import FINGERPRINT_PATH
from tokenside.providers.upstream.version import at_least

from .support.bodies import calls, chat, look, picture, prose, result, tool
from .support.processes import http_call
from .support.setups import on

since_0_36 = pytest.mark.skipif(not at_least(0, 36), reason="it is new in vLLM 0.36")


@on("qwen2.5", "qwen3", "qwen2.5-vl", "smolvlm", "mistral", "gpt-oss", "awkward", "qwen2-vl")
def test_the_render_fingerprint(pair):
    theirs, ours = (http_call(one.port, FINGERPRINT_PATH)[:2] for one in (pair.stock, pair.sidecar))
    assert ours[0] == theirs[0] == (200 if at_least(0, 36) else 404)
    if at_least(0, 36):
        assert json.loads(ours[1]) == json.loads(theirs[1])
        assert pair.client.call_route(FINGERPRINT_PATH) == ours[1]
        assert http_call(pair.sidecar.port, f"{FINGERPRINT_PATH}?model=other")[0] == 404


@since_0_36
@on("qwen2.5", "qwen3")
def test_a_clients_own_ids_count_only_with_the_flag(pair):
    body = chat("Hi", kv_transfer_params={"prompt_token_ids": [1001, 1002]})
    reply = pair.renders(body, aside={"history": "token_ids"})
    assert (reply["token_ids"] == [1001, 1002]) == (pair.name == "qwen2.5")


@since_0_36
@on("qwen2.5", "qwen3")
def test_namespaced_custom_tools_and_messages_of_agents(pair):
    patch = {"type": "custom", "name": "patch", "description": "Edits a file"}
    tools = [{"type": "namespace", "name": "files", "description": "On disk", "tools": [patch]}]
    made = {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "+ a line"}
    output = {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done"}
    told = {"type": "agent_message", "content": [{"type": "input_text", "text": "Go on."}]}
    items = [{"role": "user", "content": prose()[:3000]}, made | {"namespace": "files"}, output]
    for given in (items, [*items, told], [*items, told, made, output]):
        body = {"model": pair.served_name, "request_id": "fixed", "tools": tools, "input": given}
        ids = pair.renders(body, api="responses")["token_ids"]
    text = pair.client.detokenize(ids).text
    assert text.count("files__patch") == 2
    assert "Go on." in text


@since_0_36
@on("qwen2.5-vl")
def test_the_limit_on_an_images_file(pair):
    file = picture((300, 200))
    for bytes_over, is_taken in ((0, True), (-1, False)):
        limit = {"image": {"max_filesize_mb": (len(file) + bytes_over) / (1 << 20)}}
        pair.renders_if(is_taken, look(file, media_io_kwargs=limit))


@since_0_36
@on("qwen4", "ergo")
def test_a_checkpoints_own_encoder(pair):
    loop = [prose()[:3000], calls('{"city": "Oslo"}', "{}"), result(1), result(0, "<|im_end|>")]
    for body in (
        chat("Hi"),
        chat(*loop, tools=[tool()]),
        chat(*loop, "And?", tools=[tool()], chat_template_kwargs={"enable_thinking": False}),
        {"prompt": prose()[:3000]},
    ):
        pair.renders(body)
    assert "inline" in pair.paths_on


@since_0_36
@on("unlimited-ocr2")
def test_a_renderer_that_checks_the_finished_prompt(pair):
    pair.refuses(chat("It has no page."))
    assert pair.renders(look(picture()))["features"]
    assert "inline" not in pair.paths_on
