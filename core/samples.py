"""Requests that touch the places where two renderers tend to part."""

import base64

from .requests import Json

TEXT = (
    "  It's 3.14159 o'clock, WE'LL see:\tnaïve cafe\u0301, ＡＢＣ, 漢字かな, Привет, مرحبا, "
    "👩‍👩‍👧 🇳🇴\r\n\r\n    def f(x):\n\treturn x**2  # \u00a0\u2003 1234567 </s> \n\n\n"
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Météo for a city",
        "parameters": {
            "type": "object",
            "properties": {"days": {"type": "integer", "maximum": 12}, "city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Tromsø", "days": 3.0}'},
}


def text_samples() -> list[Json]:
    question = {"role": "user", "content": TEXT}
    answer = {"role": "assistant", "content": "Yes.", "reasoning": "It is simple."}
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    tool_turns = [
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "call00001", "content": '{"°C": -4}'},
    ]
    return [
        {"prompt": TEXT},
        {"prompt": TEXT, "add_special_tokens": False},
        {"messages": [{"role": "user", "content": "Hello"}]},
        {"messages": [{"role": "system", "content": "Be brief."}, question], "max_tokens": 5},
        {"messages": [question, answer, {"role": "user", "content": parts}], "temperature": 0},
        # Without a tool parser vLLM accepts tools only with this choice.
        {"messages": [question, *tool_turns], "tools": [_TOOL], "tool_choice": "none"},
        {"messages": [question], "tools": [_TOOL]},
    ]


def image_sample() -> Json:
    """A grey ramp as a PGM file, large enough to meet a lowered cap on pixels."""
    file = b"P5 1280 900 255\n" + bytes(range(256)) * (5 * 900)
    url = f"data:image/x-portable-graymap;base64,{base64.b64encode(file).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": parts}]}
