"""The `template` fast path: the server's chat template, without transformers' two deep copies.

The copies turn Python objects into plain data, which a request from JSON already is, and the
sandbox keeps a template from changing it. The whole template runs for every request.
"""

import inspect
from typing import Any

from jinja2 import Template
from jinja2.runtime import LoopContext
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _alias_reasoning_fields, _compile_jinja_template
from vllm.renderers import BaseRenderer
from vllm.renderers.hf import HfRenderer

from ...core.requests import Json
from ..run import CURRENT, StepAside
from ..stock import chat_templates

_DICT_METHODS = frozenset(dir(dict))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0", "length"})
_STOCK = PreTrainedTokenizerBase.apply_chat_template
_OPTIONS = frozenset(inspect.signature(_STOCK).parameters) - {"add_generation_prompt"}


class DirectTemplate:
    def __init__(self, renderer: BaseRenderer, source: str | None) -> None:
        """`source` is `--chat-template`. Raises `StepAside` if the model renders in its own way."""
        stock = self._stock = renderer.tokenizer
        # vLLM's own classes only wrap the call.
        owners = [c for c in type(stock).__mro__ if "apply_chat_template" in vars(c)]
        owners = [c for c in owners if not c.__module__.startswith("vllm.tokenizers.hf")]
        if not isinstance(renderer, HfRenderer) or owners != [PreTrainedTokenizerBase]:
            raise StepAside("the model has no Jinja template, or applies it in its own way")
        sources = set(chat_templates(renderer, source))
        try:
            self._templates = {text: _compile(text) for text in sources if text}
        except Exception as error:
            raise StepAside(f"the template does not compile: {error}") from error
        self._special_tokens = stock.special_tokens_map
        self.tokenizer = object.__new__(type(stock))
        """The stock tokenizer in all but `apply_chat_template`."""
        vars(self.tokenizer).update(vars(stock), apply_chat_template=self._apply)

    def _apply(self, **call: Any) -> Any:
        run = CURRENT.get()
        if "template" not in run.paths:
            return self._stock.apply_chat_template(**call)
        variables = dict(call)
        template = self._templates.get(variables.pop("chat_template"))
        conversation, tools = variables.pop("conversation"), variables.pop("tools")
        options = [variables.pop(name) for name in _OPTIONS.intersection(variables)]
        # A request's own template stays in the plain sandbox.
        if (
            template is None
            or any(options)
            or "documents" in call
            or "messages" in call
            or not conversation
            or not (tools is None or (type(tools) is list and all(type(t) is dict for t in tools)))
        ):
            run.stepped_aside("template", "request")
            return self._stock.apply_chat_template(**call)
        run.used("template")
        messages = [_without_nulls(message) for message in conversation]
        return template.render(
            {"add_generation_prompt": False} | self._special_tokens | variables,
            messages=_alias_reasoning_fields(messages),
            tools=tools,
            documents=None,
        )


def _without_nulls(message: Json) -> Json:
    if None in message.values():
        return {key: value for key, value in message.items() if value is not None}
    return message


def _compile(source: str) -> Template:
    sandbox = _compile_jinja_template(source).environment.overlay()
    checked = sandbox.getattr

    def get(owner: Any, name: str) -> Any:
        """For `message.role`, the sandbox first raises and catches an AttributeError."""
        if type(owner) is dict:
            if name in owner and name not in _DICT_METHODS:
                return owner[name]
        elif type(owner) is LoopContext and name in _LOOP_VALUES:
            return getattr(owner, name)
        return checked(owner, name)

    sandbox.getattr = get
    return sandbox.from_string(source)
