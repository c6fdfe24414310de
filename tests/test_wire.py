"""Cutting a field out of a message by hand, against protobuf's own parser."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from tokenside.sidecar.worker.wire import cut_out, field
from tokenside.v1.render_pb2 import RenderChatRequest

JSON, OPTIONS = RenderChatRequest.OPENAI_JSON_FIELD_NUMBER, RenderChatRequest.OPTIONS_FIELD_NUMBER
TEXT = RenderChatRequest(openai_json=b"x" * 20_000).SerializeToString()
MODEL = RenderChatRequest(options={"model": "main"}).SerializeToString()
TYPED = RenderChatRequest(chat={"cache_salt": "a"}).SerializeToString()


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_383, 16_384, 3 << 20])
def test_a_field_is_written_as_protobuf_writes_it(size):
    expected = RenderChatRequest(openai_json=b"x" * size).SerializeToString()
    assert b"".join(field(JSON, b"x" * (size // 2), b"x" * (size - size // 2))) == expected


@pytest.mark.parametrize("message", [TEXT, TEXT + MODEL, MODEL + TEXT], ids=len)
def test_the_options_may_come_first_or_last(message):
    content, rest = cut_out(memoryview(message), JSON, OPTIONS)
    assert (message[content], rest) == (b"x" * 20_000, message.replace(TEXT, b""))


@given(
    st.lists(
        st.sampled_from([TEXT, MODEL, TYPED, TEXT[:-1], TEXT[:2]]) | st.binary(max_size=7)
    ).map(lambda pieces: b"".join(pieces[:3]))
)
def test_a_cut_changes_no_messages_meaning(message):
    def parsed(data, **more):
        try:
            request = RenderChatRequest.FromString(data)
        except DecodeError:
            return None
        request.MergeFrom(RenderChatRequest(**more))
        return request

    if parts := cut_out(memoryview(message), JSON, OPTIONS):
        assert parsed(parts[1], openai_json=message[parts[0]]) == parsed(message)
    else:
        assert message not in (TEXT, TEXT + MODEL, MODEL + TEXT)
