"""What vLLM and transformers do on the way from a conversation to Jinja's `render`."""

import inspect
from typing import Any

import msgspec
from jinja2 import Environment
from jinja2.utils import Namespace
from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ..copies import shallow_copy

FOLLOWS = {
    "template/jinja": [
        "vllm.renderers.hf:safe_apply_chat_template",
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase.apply_chat_template",
        "transformers.utils.chat_template_utils:render_jinja_template",
        "transformers.utils.chat_template_utils:_cached_compile_jinja_template",
    ],
}

_OPTIONS = frozenset(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {
    "add_generation_prompt"
}
# The versions of transformers that vLLM allows differ in these two. `TemplateCalls` tries them out.
_DROPS_NULLS = hasattr(chat_template_utils, "_normalize_chat_messages")
_alias_reasoning = getattr(chat_template_utils, "_alias_reasoning_fields", None)
_PROBE_TURNS: list[Json] = [
    {"role": "developer", "content": [{"type": "text", "text": "a", "b": None}], "tools": None},
    {"role": "assistant", "content": None, "reasoning": "c", "reasoning_content": "c"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"d": None}}}]},
]


class TemplateCall(msgspec.Struct):
    source: str
    turns: list[Json]
    """As vLLM hands them to transformers. Pass them through `as_template_sees`."""
    variables: Json
    """All but `messages`."""


class TemplateCalls:
    """Works out the call that Jinja would get, without transformers' two deep copies.

    The copies turn Python objects into plain data, which a request from JSON already is, and the
    sandbox keeps a template from changing it.
    """

    def __init__(self, renderer: HfRenderer) -> None:
        tokenizer = renderer.tokenizer
        # vLLM's own classes only wrap the call.
        owners = [c for c in type(tokenizer).__mro__ if "apply_chat_template" in vars(c)]
        owners = [c for c in owners if not c.__module__.startswith("vllm.tokenizers.hf")]
        if owners != [PreTrainedTokenizerBase]:
            raise StepAside("the model's tokenizer applies its template in its own way")
        seen = tokenizer.apply_chat_template(
            _PROBE_TURNS, chat_template="{{ messages }}", tokenize=False
        )
        if seen != str(as_template_sees(_PROBE_TURNS)):
            raise StepAside("this version of transformers prepares messages in an unknown way")
        self._config = renderer.model_config
        self._defaults = {"add_generation_prompt": False} | tokenizer.special_tokens_map
        # vLLM ends by calling the tokenizer. This copy of it gives back the call's arguments.
        self._recorder = shallow_copy(tokenizer)
        vars(self._recorder)["apply_chat_template"] = _own_arguments

    def prepare(self, turns: list[Json], params: ChatParams) -> TemplateCall:
        """Raises `StepAside` if transformers would do more than render the template."""
        asked = params.get_apply_chat_template_kwargs()
        variables = safe_apply_chat_template(self._config, self._recorder, turns, **asked)
        source, turns = variables.pop("chat_template"), variables.pop("conversation")
        tools = variables.pop("tools")
        if "documents" in variables or "messages" in variables or not turns:
            raise StepAside("request")
        if any([variables.pop(name) for name in _OPTIONS.intersection(variables)]):  # noqa: C419
            raise StepAside("request")
        if not (tools is None or (type(tools) is list and all(type(t) is dict for t in tools))):
            raise StepAside("request")
        variables = self._defaults | variables | {"tools": tools, "documents": None}
        return TemplateCall(source, turns, variables)


def namespace_values(namespace: Namespace) -> Json:
    """The dict in which a template's namespace holds its values."""
    return object.__getattribute__(namespace, "_Namespace__attrs")


def as_template_sees(turns: list[Json]) -> list[Json]:
    if _DROPS_NULLS:
        turns = [_without_nulls(turn) if None in turn.values() else turn for turn in turns]
    return _alias_reasoning(turns) if _alias_reasoning else turns


def sandbox_for(source: str) -> Environment:
    """A copy of the environment in which transformers runs this template."""
    return chat_template_utils._compile_jinja_template(source).environment.overlay()


def _own_arguments(**arguments: Any) -> Json:
    return arguments


def _without_nulls(turn: Json) -> Json:
    return {key: value for key, value in turn.items() if value is not None}
