"""What vLLM keeps for the whole process, on the belief that it serves one model for good."""

from vllm.renderers import hf
from vllm.renderers.chat_utils import chat_template
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tokenizers import registry
from vllm.transformers_utils import processor, repo_utils

_PARSER_SETTINGS = ("reasoning_parser_cls", "tool_parser_cls", "tool_strict_level")


def forget_loaded_files() -> None:
    """So that a changed file is read again, and a removed model is freed."""
    for module in (chat_template, registry, processor, repo_utils):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()
    hf._CONTENT_FORMATS.clear()


def forget_processor_template(tokenizer_name: str) -> None:
    """Only this model's: vLLM looks the others' up at each request, and they must not change."""
    for key in [key for key in hf._PROCESSOR_CHAT_TEMPLATES if key[0] == tokenizer_name]:
        del hf._PROCESSOR_CHAT_TEMPLATES[key]


def give_own_parser(online: OnlineRenderer) -> None:
    """vLLM writes a gpt-oss model's flags onto the one `HarmonyParser` class."""
    if online.use_harmony and (parser := online.parser):
        settings = {name: getattr(parser, name) for name in _PARSER_SETTINGS}
        online.parser = type(parser.__name__, (parser,), settings)
