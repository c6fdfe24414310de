"""The server's chat template, called directly, and resumed."""

import msgspec
from jinja2 import TemplateSyntaxError
from vllm.renderers import ChatParams
from vllm.renderers.online_renderer import OnlineRenderer

from .....core.fast_paths import StepAside
from .....core.requests import Json
from ....loading.stock import chat_templates
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.encoders.jinja import TemplateCall, TemplateCalls, as_template_sees, changes_turns
from ...memory.compare import same_items
from ...memory.conversation_cache import NO_TRAIL
from ...parsed import Parsed
from ...run import Run
from .resumable import LoopRuns, ResumableTemplate, weight_of

_TURN_BYTES = 200  # transformers may give the template a copy of a turn.


class _Prepared(msgspec.Struct):
    params: ChatParams | None
    call: TemplateCall


class _Rendered(_Prepared):
    seen: list[Json]
    """The call's turns, as the template saw them."""
    loops: LoopRuns


class JinjaTemplate:
    def __init__(self, online: OnlineRenderer) -> None:
        self._calls = TemplateCalls(online.renderer)
        self._last_small: _Prepared | None = None
        sources = filter(None, set(chat_templates(online)))
        try:
            self._templates = {source: ResumableTemplate(source) for source in sources}
        except TemplateSyntaxError as error:
            raise StepAside(f"the template does not compile: {error}") from error

    def render(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> Json:
        assert conversation
        params, turns = spec.chat_params, conversation.turns
        last: _Rendered | None = parsed.trail.recall(self)
        known = last if last and last.params is params else self._last_small
        if known and known.params is params and not changes_turns(turns):
            call = TemplateCall(known.call.source, turns, known.call.variables)
        else:
            call = self._calls.prepare(turns, params)
        if (template := self._templates.get(call.source)) is None:
            raise StepAside("request")  # A request's own template stays in the plain sandbox.
        # Without `messages`, nothing has charged the trail for the turns and tools.
        if parsed.trail is NO_TRAIL or not parsed.messages:
            text = template.render_once(call.variables | {"messages": as_template_sees(call.turns)})
            if parsed.messages:
                self._last_small = _Prepared(params, call)
            return conversation.as_prompt([text] if parsed.messages else text)
        seen, loops = [], {}
        if last and last.call.source == call.source:
            seen, loops = last.seen[: same_items(call.turns, last.call.turns)], last.loops
        seen += as_template_sees(call.turns[len(seen) :])
        pieces, loops = template.render(call.variables | {"messages": seen}, loops)
        skipped = sum([loop.skipped for loop in loops.values()])
        run.report.caches.append(("template", skipped, max(len(pieces) - skipped, 0)))
        weight = weight_of(pieces, loops) + _TURN_BYTES * len(seen)
        parsed.trail.keep(self, _Rendered(params, call, seen, loops), weight)
        return conversation.as_prompt(pieces)
