"""Fuzzers that send broken requests to a `Pair`.

Each fails on an answer that is not stock vLLM's, on an internal error, and on a fast path that
raises, even though that steps aside.
"""

import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenside.client import CallError
from tokenside.core.fast_paths import FAST_PATHS
from tokenside.v1 import request_pb2 as pb

from .bodies import calls, chat, image, picture, prose, result, text, tool, user
from .pair import ROUTES
from .typed import from_typed

FILE = picture()
KEYS = """model messages prompt role content type text image_url url uuid tools function name
    parameters
    tool_calls tool_call_id arguments tool_choice max_tokens n stop seed logit_bias response_format
    json_schema structured_outputs chat_template_kwargs mm_processor_kwargs media_io_kwargs image
    truncate_prompt_tokens cache_salt kv_transfer_params prompt_token_ids mm_payload stream echo
    reasoning continue_final_message add_generation_prompt documents vllm_xargs prompt_embeds
    image_embeds audio_url input_audio suffix priority request_id bad_words""".split()  # noqa: SIM905
# No string here can be a URL: the fuzzer must not make the server call anything.
WORDS = st.sampled_from(
    [*KEYS, "", "user", "tool", "auto", "none", "<|image_pad|>", "\ud800", "\0", "{"]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
TOOL_LOOP = [user([text("Hi"), image(FILE)]), calls("{}"), result(0)]
SEEDS = [
    chat(*TOOL_LOOP, tools=[tool()], tool_choice="auto"),
    # Long enough to be remembered.
    chat(prose()[:4200], *TOOL_LOOP, tools=[tool()], mm_payload="none"),
    chat([text("Hi")], {"role": "assistant", "content": "Yes."}, "More"),
    {"prompt": ["One", "Two"], "max_tokens": 3},
    {"prompt": [[1, 2]]},
]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


def rendered_or_refused(call):
    """The call's result, or None if the request got the blame."""
    try:
        return call()
    except CallError as error:
        assert error.code.name in ("INVALID_ARGUMENT", "NOT_FOUND"), error
        assert error.reason
        return None


def _is_comparable(body):
    # The sidecar refuses a token ID past 32 bits, which vLLM leaves to the engine.
    if re.search(r"\d{10}", json.dumps(body.get("prompt"))):
        return False
    return body.get("mm_payload", "none") == "none"  # Over gRPC the call's options choose it.


def fuzz_json(pair, examples):
    """Gives how many of the requests were rendered."""
    rendered = []

    @settings(max_examples=examples)
    @given(st.data())
    def fuzz(data):
        body = json.loads(json.dumps(data.draw(st.sampled_from(SEEDS))))
        api = "chat" if "messages" in body else "completion"
        for _ in range(data.draw(st.integers(0, 3))):
            spots = list(containers(body))
            spot = spots[data.draw(st.integers(0, len(spots) - 1))]
            if isinstance(spot, list):
                spot.insert(0, data.draw(JUNK))
            else:
                spot[data.draw(st.sampled_from([*spot] * 5 + KEYS))] = data.draw(JUNK)
        call = getattr(pair.client, api)
        rendered_or_refused(lambda: call(body, return_generation=True, return_text=True))
        if _is_comparable(body):
            rendered.append(pair.same(body, typed=None, api=api, may_step_aside=FAST_PATHS))

    fuzz()
    return sum(map(bool, rendered))


STRINGS = WORDS.filter(lambda word: word != "\ud800")
JSON_TEXT = STRINGS | st.dictionaries(WORDS, JUNK, max_size=2).map(json.dumps)


def some(kind, **fields):
    return st.fixed_dictionaries({}, optional=fields).map(lambda chosen: kind(**chosen))


MEDIA = some(pb.Media, data=st.sampled_from([FILE, FILE[:99], b"x"]), detail=STRINGS, uuid=STRINGS)
MESSAGES = st.builds(
    pb.Message, role=st.sampled_from(["user", "assistant", "tool"]), content=STRINGS
) | some(
    pb.Message,
    role=st.sampled_from(["user", "assistant", "tool", "system", "other"]),
    parts=st.lists(some(pb.ContentPart, text=STRINGS, media=MEDIA), max_size=2),
    tool_calls=st.lists(
        some(pb.ToolCall, id=STRINGS, name=STRINGS, arguments=JSON_TEXT), max_size=2
    ),
    reasoning=STRINGS,
)
SHARED = {
    "truncate_prompt_tokens": st.integers(-3, 2**62),
    "truncation_side": st.integers(0, 3),
    "cache_salt": STRINGS,
    "extra_json": JSON_TEXT,
}
CHATS = some(
    pb.Chat,
    tools=st.lists(some(pb.Tool, name=STRINGS, parameters_json=JSON_TEXT), max_size=2),
    tool_choice=some(pb.ToolChoice, mode=STRINGS, function=STRINGS),
    chat_template_kwargs_json=JSON_TEXT,
    mm_processor_kwargs_json=JSON_TEXT,
    continue_final_message=st.booleans(),
    **SHARED,
)
ID_LISTS = st.lists(
    st.builds(pb.TokenList, token_ids=st.lists(st.integers(0, 2**32 - 1), max_size=3))
)
COMPLETIONS = some(
    pb.Completion, texts=st.lists(STRINGS, max_size=2), token_lists=ID_LISTS, **SHARED
)


def fuzz_typed(pair, examples):
    """Gives how many of the requests were rendered."""
    rendered = []

    def compare(api, request, payload):
        options = {"return_generation": True, "return_text": True, "media_payload": payload}
        with pair.no_fast_path_raising():
            prompts = rendered_or_refused(lambda: getattr(pair.client, api)(request, **options))
        if prompts:
            status, expected = pair.stock.post(ROUTES[api], from_typed(request))
            assert status == 200, expected
            if api == "chat":
                prompts, expected = [prompts], [expected]
            assert [one.token_ids for one in prompts] == [one["token_ids"] for one in expected]
            rendered.append(request)

    @settings(max_examples=examples)
    @given(CHATS, st.lists(MESSAGES, max_size=3), COMPLETIONS, st.integers(0, 4))
    def fuzz(request, messages, completion, payload):
        compare("chat", pb.Chat(messages=messages), payload)
        request.messages.extend(messages)
        compare("chat", request, payload)
        compare("completion", completion, payload)

    fuzz()
    return len(rendered)
