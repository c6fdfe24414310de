"""The `template` fast path: the server's chat template, called directly.

The whole template runs for every request.
"""

from typing import Any

from jinja2 import Template, TemplateSyntaxError
from jinja2.runtime import LoopContext
from vllm.renderers import ChatParams
from vllm.renderers.online_renderer import OnlineRenderer

from ....core.fast_paths import StepAside
from ....core.requests import Json
from ...loading.stock import chat_templates
from ...upstream.conversation import has_two_steps
from ...upstream.jinja import TemplateCalls, as_template_sees, sandbox_for

_DICT_METHODS = frozenset(dir(dict))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0", "length"})


class DirectTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        if not has_two_steps(online.renderer):
            raise StepAside("the model has no Jinja template, or applies it in its own way")
        self._calls = TemplateCalls(online.renderer)
        try:
            self._templates = {text: _compile(text) for text in set(chat_templates(online)) if text}
        except TemplateSyntaxError as error:
            raise StepAside(f"the template does not compile: {error}") from error

    def render(self, turns: list[Json], params: ChatParams) -> str:
        call = self._calls.prepare(turns, params)
        if (template := self._templates.get(call.source)) is None:
            raise StepAside("request")  # A request's own template stays in the plain sandbox.
        return template.render(call.variables, messages=as_template_sees(call.turns))


def _compile(source: str) -> Template:
    sandbox = sandbox_for(source)
    checked = sandbox.getattr

    def get(owner: Any, name: str) -> Any:
        """For `message.role`, the sandbox first raises and catches an AttributeError."""
        if type(owner) is dict:
            if name in owner and name not in _DICT_METHODS:
                return owner[name]
        elif type(owner) is LoopContext and name in _LOOP_VALUES:
            return getattr(owner, name)
        return checked(owner, name)

    sandbox.getattr = get  # type: ignore[assignment]
    return sandbox.from_string(source)
