"""Logs as gateways write them: what is read from each record, and what the commands make of it."""

import json

import pytest

from tokenside.cli.tools.saved import Reading, Saved, SavedFile

from .support.bodies import chat, image, tool
from .support.logs import ALIAS, cut, har, har_entry, spend_log, standard_payload
from .support.misses import agent, as_lines, planted
from .support.processes import tokenside
from .support.setups import on

BODY = chat("Hi", tools=[tool()], model="main")
HI = BODY["messages"]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def read(tmp_path):
    def read(*records, **how):
        (tmp_path / "log").write_bytes(as_lines(records))
        return list(SavedFile(str(tmp_path / "log"), Reading(**how)))

    return read


@pytest.mark.parametrize(
    ("record", "path"),
    [
        (standard_payload(BODY), None),
        (spend_log(BODY), None),
        (spend_log(BODY, proxy_server_request=BODY), None),
        (spend_log(BODY, proxy_server_request={"url": "/v1/chat/completions", "body": BODY}), None),
        (spend_log(chat("Hi", extra_body={"tools": [tool(strict=True)]})), None),
        (spend_log(BODY, response=cut("A long answer, of which little is kept")), None),
        (har(har_entry(BODY)), None),
        (har_entry(BODY), None),
        ({"request": BODY, "response": {"choices": []}}, None),
        ({"request": json.dumps(BODY), "prompt": "Its title"}, None),
        ({"request": {"method": "POST", "url": "/v1/chat/completions", "body": BODY}}, None),
        ({"event": {"sent": json.dumps(BODY)}}, "event.sent"),
        ({"data": [spend_log(BODY)]}, "data"),
        ({"calls": [5, {"http.body": BODY}]}, ".calls.1.http.body"),
        (BODY | {"metadata": {"system": "billing", "prompt": "v2"}, "usage": {"input": 3}}, None),
        (BODY | {"echo": {"tools": [tool()]}}, None),
        (BODY | {"params": {"tools": [tool("other")]}}, "."),
        ({"a": BODY | {"params": {"tools": [tool("other")]}}}, "a."),
        (BODY | {"request": {"prompt": "x"}, "response": {"tool_choice": "none"}}, None),
        (spend_log(BODY | {"prompt_cache_key": "REDACTED_BY_LITELM"}), None),
    ],
    ids=range(20),
)
def test_the_whole_request_is_found(read, record, path):
    (request,) = read(record, body_path=path)
    assert (request.api, {key: request.body[key] for key in BODY}) == ("chat", BODY)


@pytest.mark.parametrize(
    ("call", "logged", "api", "body"),
    [
        ("atext_completion", chat("A"), "completion", {"prompt": "A"}),
        ("atext_completion", chat("A", "B"), "completion", {"prompt": ["A", "B"]}),
        (
            "aresponses",
            chat("Hi", instructions="So"),
            "responses",
            {"instructions": "So", "input": HI},
        ),
        ("anthropic_messages", chat(SYSTEM, "Hi"), "messages", chat("Hi", system="Be brief.")),
    ],
)
def test_the_standard_payload_keeps_every_api_as_messages(read, call, logged, api, body):
    (request,) = read(standard_payload(logged, call=call))
    assert (request.api, request.body) == (api, body | {"model": "main"})


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (spend_log(chat(cut("word " * 999))), "MAX_STRING_LENGTH_PROMPT_IN_DB"),
        (
            chat("Hi", tools=[tool(description=cut("word " * 999))]),
            "MAX_STRING_LENGTH_PROMPT_IN_DB",
        ),
        (spend_log({}), "store_prompts_in_spend_logs"),
        (standard_payload(chat("redacted-by-litellm")), "turn_off_message_logging"),
        (
            standard_payload(chat([image("data:image/png;base64,[base64_data truncated: 2.2KB]")])),
            "MAX_BASE64_LENGTH_FOR_LOGGING",
        ),
        (
            standard_payload(
                {
                    "messages": "[{'...truncated by litellm, this logger "
                    "does not support large content"
                }
            ),
            "cut its messages for this logger",
        ),
        (standard_payload(BODY, call="anthropic_messages"), "may leave out the system prompt"),
        (standard_payload(BODY, call="aembedding"), "aembedding calls are not supported"),
        (har(har_entry(None)), "Export the HAR file with its content"),
        (chat("Hi", params={"tools": [tool()]}), '"tools" under "params" would be ignored'),
        (
            chat("Hi", a={"b": json.dumps({"system": "So"})}),
            '"system" under "a.b" would be ignored',
        ),
        (chat("Hi", extra_body={"cache_salt": "a"}), '"cache_salt" under "extra_body"'),
        (chat("Hi", metadata={"tools": [tool()]}), '"tools" under "metadata"'),
        ({"input": BODY, "output": "Hello"}, "Give --body-path input"),
        ({"event": {"sent": BODY}}, "Give --body-path event.sent"),
        ({"prompt": "Its title", "payload": BODY}, "Give --body-path payload"),
        ({"request": {"payload": BODY}}, "Give --body-path request.payload"),
        ({"request": chat("Hi"), "tools": [tool()]}, '"tools" beside "request"'),
        ({"body": chat("Hi", extra={"tools": [tool()]})}, "give --body-path body. if"),
        (chat("Hi", spans=[{}, {"llm.tools": json.dumps([tool()])}]), '"tools" under "spans"'),
        (spend_log(chat("Hi", chat_template_kwargs={"key": "REDACTED_BY_LITELM"})), "masked"),
        ({"path": "/v1/embeddings", "body": {"input": "a"}}, "not supported"),
        ({"input": ["a", "b"]}, "embeddings, which are not supported"),
        ({"input": "a", "encoding_format": "base64"}, "embeddings"),
        ({"input": "a", "model": "Qwen3-Embedding-4B"}, "embeddings"),
    ],
    ids=range(25),
)
def test_a_part_of_a_request_is_never_taken_for_the_whole(read, record, words):
    bad, good = read(record, BODY)
    assert words in bad.problem
    assert good.body == BODY


def test_a_chat_about_litellms_marks_is_whole(read):
    body = chat('What do (litellm_truncated) and "redacted-by-litellm" mean?')
    assert read(standard_payload(body))[0].body["messages"] == body["messages"]


def test_an_archive_gives_its_calls_for_text_in_the_order_of_their_times(read):
    archive = har(
        har_entry(None, 0, "https://gateway/index.html", "GET"),
        har_entry(chat("Later", max_tokens=9), 9, "https://gateway/v1/messages?beta=true"),
        har_entry({"input": "a"}, 1, "https://gateway/v1/embeddings"),
        har_entry(BODY, 2, "https://gateway/v1/messages/count_tokens"),
        har_entry({"prompt": "shown"}, 3, "https://gateway/telemetry"),
        har_entry(chat("Hi"), 4, "https://gateway/scorecard/chat"),
        har_entry({"text": "Hi"}, 5, "https://gateway/channels/1/messages"),
        har_entry(BODY, 6) | {"response": {"status": 429}},
    )
    assert [(one.place.in_file, one.api, one.left_out) for one in read(archive)] == [
        ("entry 6", "chat", ""),
        ("entry 8", "chat", "the call failed"),
        ("entry 2", "messages", ""),
    ]


def test_a_record_that_lacks_the_path_is_reported(read):
    found = read({"a": BODY}, {"b": BODY}, {"a": [BODY, 5]}, body_path="a")
    assert [(one.place.in_file, isinstance(one, Saved)) for one in found] == [
        ("line 1", True),
        ("line 2", False),
        ("line 3", True),
        ("line 3, item 2", False),
    ]


FORMATS = {
    "standard": lambda log: as_lines(map(standard_payload, log)),
    "spend": lambda log: json.dumps(list(map(spend_log, log))).encode(),
    "har": lambda log: json.dumps(har(*map(har_entry, log, range(60))), indent=2).encode(),
    "wrapped": lambda log: as_lines({"time": 1, "request": body} for body in log),
}


@pytest.fixture
def run(pair, tmp_path):
    def run(command, data, *arguments):
        (tmp_path / "log").write_bytes(data)
        files = [f"{tmp_path}/log{one}" for one in arguments if one[0] == ":"] or [tmp_path / "log"]
        flags = [one for one in arguments if one[0] != ":"]
        status, out, err = tokenside(command, *files, "--server", pair.sidecar.address, *flags)
        return status, json.loads(out) if out and "--json" in flags else out, err

    return run


@on("qwen2.5")
@pytest.mark.parametrize("name", FORMATS)
def test_reuse_counts_the_tools_and_cites_what_diff_takes(pair, run, name):
    old, new, _ = planted(1)["tool_order"]
    log = [chat("Hello"), old, chat("Again"), new]
    status, found, _ = run("reuse", data := FORMATS[name](log), "--json", "--block-size=16")
    assert (status, found["tokens"]) == (0, sum(len(pair.renders(one)["token_ids"]) for one in log))
    (cause,) = found["causes"]
    cited = [
        f":{side['line']}" + f":{side['item']}" * (side["item"] > 1) for side in cause["example"]
    ]
    assert cited == ([":1:2", ":1:4"] if name == "spend" else [":2", ":4"])
    assert cause["kind"] == run("diff", data, *cited, "--json")[1]["kind"] == "tool_order"


@on("qwen2.5")
def test_lines_that_fail_alike_give_one_message(run):
    log = [spend_log(chat(cut("word " * (500 + n)))) for n in range(30)] + [spend_log(BODY)]
    log += [spend_log(BODY, prompt_tokens=5), spend_log(BODY, cache_hit="True")]
    log += [standard_payload(BODY, status="failure")]
    status, found, err = run("reuse", as_lines(log), "--json", "--block-size=16")
    assert (status, found["requests"], found["skipped"]) == (1, 2, 30)
    assert (found["left_out"], found["other_counts"]) == (2, 1)
    cut_lines, from_its_cache, failed, other_count = err.splitlines()
    assert "line 34: left out, since the call failed" in failed
    assert "line 1: LiteLLM has cut" in cut_lines
    assert "30 requests alike; also line 2;" in cut_lines
    assert "line 33: left out" in from_its_cache
    assert "line 32: counted as" in other_count


@on("qwen2.5")
def test_a_gateways_name_for_a_model_is_mapped_as_the_error_says(pair, run):
    log = as_lines([agent(model=ALIAS), agent(model="hosted_vllm/m"), spend_log(BODY, "other")])
    verify = "verify", log, f"--vllm=http://127.0.0.1:{pair.stock.port}"
    for status, _, err in (run("reuse", log), run(*verify)):
        assert status == 1
        assert f"--map-model {ALIAS}=main" in err
    maps = f"--map-model={ALIAS}=main", "--map-model=hosted_vllm/*=alias"
    assert run("reuse", log, "--json", *maps)[1]["requests"] == 3
    assert run(*verify, *maps)[:2] == (0, "3 same\n")


@on("qwen2.5")
def test_the_http_port_is_not_taken_for_the_server(pair):
    server = f"127.0.0.1:{pair.sidecar.port}"
    assert "speaks HTTP" in tokenside("render", "--server", server, stdin=as_lines([BODY]))[2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("diff -:1 -:9 --server unix:none", "no request begins at standard input, line 9"),
        ("diff - -:2 --server unix:none", "Name a line, as in LOG:410"),
        ("diff -:1 -:3 --server unix:none", "line 3: LiteLLM has cut"),
        ("reuse - --server http://127.0.0.1:8000", "gRPC address, as HOST:PORT or unix:PATH"),
    ],
)
def test_what_a_command_expects(arguments, words):
    log = as_lines([BODY, BODY, chat(cut("word " * 9))])
    status, _, err = tokenside(*arguments.split(), stdin=log)
    assert (status, words in err) == (1, True), err
