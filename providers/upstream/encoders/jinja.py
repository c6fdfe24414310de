"""What vLLM and transformers do on the way from a conversation to Jinja's `render`."""

import inspect
from contextlib import suppress
from functools import wraps
from time import time
from typing import Any

import msgspec
from jinja2 import Environment
from jinja2.utils import Namespace
from msgspec.structs import replace
from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ....core.weigh import weigh
from ..copies import shallow_copy
from .tokenizers import only_wraps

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
    params: ChatParams
    minute: float
    """When the variables were worked out."""
    weight: int
    """The memory of the variables, if it is not that of `params`."""


class TemplateCalls:
    """Works out the call that Jinja would get, without transformers' two deep copies.

    The copies turn Python objects into plain data, which a request from JSON already is, and the
    sandbox keeps a template from changing it.
    """

    def __init__(self, renderer: HfRenderer) -> None:
        tokenizer = renderer.tokenizer
        kind: Any = next(one for one in type(tokenizer).__mro__ if not only_wraps(one))
        self._own_step = None
        if kind.apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
            self._own_step = shallow_copy(tokenizer, type(kind.__name__, (kind, _Recorder), {}))
        seen = PreTrainedTokenizerBase.apply_chat_template(
            tokenizer, _PROBE_TURNS, chat_template="{{ messages }}", tokenize=False
        )
        if seen != str(as_template_sees(_PROBE_TURNS)):
            raise StepAside("this version of transformers prepares messages in an unknown way")
        self._config = renderer.model_config
        self._defaults = {"add_generation_prompt": False} | tokenizer.special_tokens_map
        # vLLM ends by calling the tokenizer. This copy of it gives back the call's arguments.
        self._recorder = shallow_copy(tokenizer)
        record = wraps(tokenizer.apply_chat_template)(lambda **arguments: arguments)
        vars(self._recorder)["apply_chat_template"] = record

    def prepare(
        self, turns: list[Json], params: ChatParams, last: TemplateCall | None
    ) -> TemplateCall:
        """Raises `StepAside` if transformers would do more than render the template."""
        asked = params.get_apply_chat_template_kwargs()
        variables = safe_apply_chat_template(self._config, self._recorder, turns, **asked)
        turns, minute = variables.pop("conversation"), time() // 60
        if not turns:
            raise StepAside("request")
        # A tokenizer's own step may read the clock, so its result is not used for long.
        if last and last.params is params and last.minute == minute:
            return replace(last, turns=turns)
        if self._own_step:
            variables = self._after_own_step(variables)
        source, tools = variables.pop("chat_template"), variables.pop("tools")
        if "documents" in variables or "messages" in variables:
            raise StepAside("request")
        if any([variables.pop(name) for name in _OPTIONS.intersection(variables)]):  # noqa: C419
            raise StepAside("request")
        if not (tools is None or (type(tools) is list and all(type(t) is dict for t in tools))):
            raise StepAside("request")
        variables = self._defaults | variables | {"tools": tools, "documents": None}
        weight = weigh(variables) if self._own_step else 0
        return TemplateCall(source, turns, variables, params, minute, weight)

    def _after_own_step(self, arguments: Json) -> Json:
        """What a tokenizer's own `apply_chat_template` hands to that of transformers.

        Kimi's sorts the tools, and adds a variable. It must not touch the turns or the text.
        """
        assert self._own_step
        turns, text = _Untouched([{}]), object()
        self._own_step.calls, self._own_step.text = [], text
        with suppress(Exception):  # Stock vLLM will run it on the real turns.
            result = self._own_step.apply_chat_template(conversation=turns, **arguments)
            ((passed_on, options),) = self._own_step.calls
            if result is text and passed_on is turns and not turns.was_read:
                return options
        raise StepAside("own_template_code")


class _Recorder(PreTrainedTokenizerBase):
    """As a tokenizer's last base but one, it takes the place of transformers' method."""

    def apply_chat_template(self, conversation: Any, tools: Any = None, **options: Any) -> Any:
        self.calls.append((conversation, options | {"tools": tools}))
        return self.text


class _Untouched(list[Json]):
    """Stands for the turns, and notices if they are read."""

    was_read = False

    def _read(self, *_: object) -> Any:
        self.was_read = True
        raise LookupError

    __iter__ = __reversed__ = __len__ = __getitem__ = __eq__ = __add__ = copy = insert = _read
    append = extend = _read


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


def _without_nulls(turn: Json) -> Json:
    return {key: value for key, value in turn.items() if value is not None}
