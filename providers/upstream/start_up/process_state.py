"""What vLLM keeps for the whole process, on the belief that it serves one model for good."""

from importlib import import_module
from typing import Any

from vllm.entrypoints.launchers.render.app_state import load_chat_template
from vllm.renderers import hf

_MODULES_THAT_READ_FILES = (
    load_chat_template.__module__,
    "vllm.tokenizers.registry",
    "vllm.transformers_utils.processor",
    "vllm.transformers_utils.repo_utils",
)
_PARSER_SETTINGS = ("reasoning_parser_cls", "tool_parser_cls", "tool_strict_level")


def forget_loaded_files() -> None:
    """So that a changed file is read again, and a removed model is freed."""
    for name in _MODULES_THAT_READ_FILES:
        for function in vars(import_module(name)).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()
    hf._CONTENT_FORMATS.clear()


def forget_processor_template(tokenizer_name: str) -> None:
    """Only this model's: vLLM looks the others' up at each request, and they must not change."""
    for key in [key for key in hf._PROCESSOR_CHAT_TEMPLATES if key[0] == tokenizer_name]:
        del hf._PROCESSOR_CHAT_TEMPLATES[key]


def give_own_parser(online: Any) -> None:
    """Takes an `OnlineRenderer` or an `OnlineDerenderer`.

    vLLM writes a gpt-oss model's flags onto the one `HarmonyParser` class.
    """
    if online.use_harmony and (parser := online.parser):
        settings = {
            name: getattr(parser, name) for name in _PARSER_SETTINGS if hasattr(parser, name)
        }
        online.parser = type(parser.__name__, (parser,), settings)
