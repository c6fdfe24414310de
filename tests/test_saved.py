"""Logs as people have them: their encodings, layouts, APIs and bad lines."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenside.cli.tools.file_args import split_files
from tokenside.cli.tools.saved import Reading, Saved, SavedFile
from tokenside.core.errors import FatalError

from .support.bodies import calls, chat, image, result, text, tool

ONE, TWO = chat("Café 漢"), {"prompt": "Two"}
LINES = f"{json.dumps(ONE, ensure_ascii=False)}\n{json.dumps(TWO)}\n"
LONG = chat("Say {\n}", calls('{"a": [1, {}]}'), result(0), tools=[tool()], temperature=0.5)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "saved"

    def read(data, api=None):
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(SavedFile(str(path), Reading(api)))

    return read


def outcomes(requests):
    return [
        (one.place.line, one.body if isinstance(one, Saved) else one.problem) for one in requests
    ]


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-le"),
        LINES.encode("utf-16-be"),
        gzip.compress(LINES.encode("utf-16")),
        LINES.replace("\n", "\r\n\r\n  "),
        LINES.replace("\n", "\r"),
        b"".join(line.encode("utf-8-sig") for line in LINES.splitlines()),
        json.dumps([ONE, TWO]),
        json.dumps(ONE).replace("[{", "\n  [\n{") + json.dumps(TWO),
        json.dumps([ONE, TWO], indent=2),
        json.dumps([ONE, TWO], indent=0),
        json.dumps(ONE, indent=2) + json.dumps({"url": "/v1/completions", "body": TWO}, indent=2),
        json.dumps({"body": json.dumps(ONE)}) + json.dumps({"time": 1, "body": TWO}),
    ],
    ids=range(15),
)
def test_files_as_people_save_them(read, data):
    assert [(one.api, one.body) for one in read(data)] == [("chat", ONE), ("completion", TWO)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": }', "not valid JSON at column 12"),
        (b'{"prompt": "Caf\xe9"}', "not UTF-8"),
        (b'{"messages": [', "cut short"),
        (b"2026-01-02 12:00:00 INFO [a] started {", "a request is a JSON object"),
        (b"null", "a request is a JSON object"),
        (b"Traceback (most recent call last):", "not valid JSON"),
        (b'{"prompt":' + b"[" * 100_000, "cannot be read"),
        (b'{"text": "Hi"}', '"messages", "prompt" or "input"'),
        (b'{"url": "/v1/embeddings", "body": {"input": "Hi"}}', "/v1/embeddings is no route"),
        (b'{"url": "/v1/messages", "body": 5}', "its body is not a JSON object"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_and_the_rest_go_on(read, line, words):
    first, second, (number, problem), *rest = outcomes(
        read(LINES.encode() + line + b"\n" + LINES.encode())
    )
    assert [first, second, *rest] == [(1, ONE), (2, TWO), (4, ONE), (5, TWO)]
    assert (number, words in problem) == (3, True), problem


@given(st.lists(st.none() | st.integers(1, len(json.dumps(LONG)) - 1), min_size=1, max_size=6))
def test_a_line_cut_anywhere_costs_only_itself(read, cuts):
    requests = read("\n".join(json.dumps(LONG)[:cut] for cut in cuts))
    assert [(one.place.line, isinstance(one, Saved)) for one in requests] == [
        (number, cut is None) for number, cut in enumerate(cuts, 1)
    ]


def test_a_first_line_that_is_cut_does_not_take_in_the_second(read):
    assert outcomes(read('{"messages": [\n' + LINES)) == [(1, "cut short"), (2, ONE), (3, TWO)]


def test_a_fault_in_an_indented_request_costs_only_that_request(read):
    whole = json.dumps(LONG, indent=2) + "\n"
    requests = read(whole + whole.replace("0.5", "half") + whole[:100] + "\n" + whole)
    assert [isinstance(one, Saved) for one in requests] == [True, False, False, True]
    assert f"at line {2 * whole.count(chr(10)) - 1}, column" in requests[1].problem
    assert requests[1].problem.endswith(f" to {2 * whole.count(chr(10))} are skipped")
    assert [str(one.place)[-6:] for one in read('[{"prompt": "a"}, 5, {"prompt": "b"}]')][1:] == [
        "item 2",
        "item 3",
    ]


@pytest.mark.parametrize(
    "layout",
    ["BAD\n  GOOD\n  GOOD", "[BAD, GOOD, GOOD]", "[BAD,\n GOOD,\n GOOD]", "BADGOOD\nGOOD"],
)
@pytest.mark.parametrize("bad", ['{"model": oops}', '{"model": "m", "messages": '])
def test_whole_requests_after_a_bad_one_in_any_layout(read, layout, bad):
    if layout.startswith("BADGOOD") and "oops" not in bad:
        bad += '[{"ro'
    requests = read(layout.replace("BAD", bad).replace("GOOD", json.dumps(LONG)))
    assert [getattr(one, "body", None) for one in requests] == [None, LONG, LONG]


def test_a_cut_gzip_file_gives_what_it_has(read):
    lines = "".join(json.dumps(chat(str(number))) + "\n" for number in range(5000))
    *requests, end = read(gzip.compress(lines.encode())[:-2000])
    assert len([one for one in requests if isinstance(one, Saved)]) > 3000
    assert "file is cut" in end.problem


def test_an_empty_file(read):
    with pytest.raises(FatalError, match="holds no request"):
        read("\n []\n")


CLAUDE = {"model": "m", "max_tokens": 9, "system": "Be brief.", **chat("Hi")}
PICTURE = {"type": "image", "source": {"type": "url", "url": "http://host/a.png"}}


@pytest.mark.parametrize(
    ("body", "api", "expected"),
    [
        (CLAUDE, None, "messages"),
        (CLAUDE, "chat", "messages"),
        (chat("Hi", tools=[{"name": "a", "input_schema": {}}]), None, "messages"),
        (chat([{"type": "tool_result", "tool_use_id": "a"}]), None, "messages"),
        (chat([PICTURE]), None, "messages"),
        (chat([image("http://host/a.png")]), "messages", "chat"),
        (LONG, "messages", "chat"),
        (chat([text("Hi")], max_tokens=9), None, "chat"),
        (chat([text("Hi")], max_tokens=9), "messages", "messages"),
        (CLAUDE | LONG, "chat", "chat"),
        ({"input": "Hi", "prompt": {"id": "a"}}, None, "responses"),
        ({"url": "/v1/chat/completions", "body": CLAUDE}, "messages", "chat"),
        ({"url": "https://host/v1/messages?beta=true", "body": ONE}, "chat", "messages"),
        ({"url": "/v1/responses/render", "body": {}}, None, "responses"),
        ({"url": "/invocations", "body": CLAUDE}, None, "messages"),
        ({"url": None, "body": TWO | {"input": None}}, None, "completion"),
        (chat("Hi", max_tokens=9, thinking={"type": "disabled"}), None, "messages"),
        (LONG | {"max_tokens": 9, "thinking": {"type": "disabled"}}, None, "chat"),
        ({"custom_id": "a", "params": ONE}, None, "messages"),
    ],
    ids=range(19),
)
def test_the_api_comes_from_the_url_then_the_shape_then_the_flag(read, body, api, expected):
    assert [one.api for one in read(json.dumps(body), api)] == [expected]


def test_a_body_of_two_apis_is_not_guessed(read):
    (request,) = read(json.dumps(CLAUDE | LONG))
    assert 'Anthropic\'s "system" and OpenAI\'s "function" tool. Give --api' in request.problem


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("--tool-call-parser hermes", []),
        ("--enable-auto-tool-choice --served-model-name a b", []),
        ("--chat-template template.json --config saved", []),
        ("saved --tool-call-parser hermes", ["saved"]),
        ("--tool-call-parser hermes saved", ["saved"]),
        ("--enable-auto-tool-choice saved --tool-call-parser hermes", ["saved"]),
        ("--served-model-name a b missing.jsonl", ["missing.jsonl"]),
        ("--dtype=float32 missing", ["missing"]),
        ("--language-model-only a.json -", ["a.json", "-"]),
        ("--served-model-name llama3:8 a.har:4 saved:1:2", ["a.har:4", "saved:1:2"]),
    ],
)
def test_files_are_told_from_the_values_of_vllms_flags(tmp_path, monkeypatch, line, files):
    monkeypatch.chdir(tmp_path)
    for name in ("saved", "hermes"):
        (tmp_path / name).touch()
    found, flags = split_files(line.split(), 0, 2)
    assert (found, len(flags)) == (files, len(line.split()) - len(files))
