"""The server's chat template, called directly, and resumed."""

import msgspec
from jinja2 import TemplateSyntaxError
from vllm.entrypoints.scale_out.render.serving import ServingRender

from .....core.fast_paths import StepAside
from .....core.requests import Json
from ....upstream.calls.paused_call import PromptSpec
from ....upstream.conversations.conversation import Conversation
from ....upstream.encoders.jinja import TemplateCall, TemplateCalls, as_template_sees
from ....upstream.stock.template_settings import chat_templates
from ...memory.compare import same_items
from ...parsed import Parsed
from ...run import Run
from .resumable import LoopRuns, ResumableTemplate, weight_of

_TURN_BYTES = 200  # transformers may give the template a copy of a turn.


class _LastRender(msgspec.Struct):
    call: TemplateCall
    seen: list[Json]
    """The call's turns, as the template saw them."""
    loops: LoopRuns


class JinjaTemplate:
    def __init__(self, stock: ServingRender) -> None:
        self._calls = TemplateCalls(stock.online_renderer.renderer)
        sources = filter(None, set(chat_templates(stock)))
        try:
            self._templates = {source: ResumableTemplate(source) for source in sources}
        except TemplateSyntaxError as error:
            raise StepAside(f"the template does not compile: {error}") from error

    def render(
        self, spec: PromptSpec, conversation: Conversation | None, parsed: Parsed, run: Run
    ) -> Json:
        assert conversation
        last: _LastRender | None = parsed.cached.recall(self)
        call = self._calls.prepare(
            conversation.turns, spec.chat_params, last.call if last else None
        )
        if (template := self._templates.get(call.source)) is None:
            raise StepAside("request")  # A request's own template stays in the plain sandbox.
        if not parsed.messages:  # Then the cache has not been charged for the turns and tools.
            pieces, _, _ = template.render(
                call.variables | {"messages": as_template_sees(call.turns)}, {}
            )
            return conversation.as_prompt("".join(pieces))
        seen, loops = [], {}
        if last and last.call.source == call.source:
            seen, loops = last.seen[: same_items(call.turns, last.call.turns)], last.loops
        seen += as_template_sees(call.turns[len(seen) :])
        pieces, loops, passes = template.render(call.variables | {"messages": seen}, loops)
        run.report.caches.append(("template", *passes))
        weight = weight_of(pieces, loops) + _TURN_BYTES * len(seen) + call.weight
        parsed.cached.keep(self, _LastRender(call, seen, loops), weight)
        return conversation.as_prompt(pieces)
