"""A tool parser plugin, which makes the Hermes parser raise when the model says one rare word."""

FLAGS = ("--tool-parser-plugin", __file__)
WORD = "xyzzy"


def _plant():
    from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser as Parser

    def raising(real):
        def parse(*args, **kwargs):
            if any(WORD in text for text in (*args, *kwargs.values()) if isinstance(text, str)):
                raise ValueError(f"cannot parse {WORD}")
            return real(*args, **kwargs)

        return parse

    Parser.extract_tool_calls = raising(Parser.extract_tool_calls)
    Parser.extract_tool_calls_streaming = raising(Parser.extract_tool_calls_streaming)


if __name__ == "faulty_parser":  # As vLLM loads it, and not as the tests import it.
    _plant()
