"""The server's chat template, and the settings that go with it."""

from typing import Any

from vllm.entrypoints.scale_out.render.serving import ServingRender

_WITH_AND_WITHOUT_TOOLS: tuple[object, ...] = ([{}], None)
"""vLLM may choose another template for a request that has tools."""


def template_setting(serving: ServingRender, name: str) -> Any:
    """What vLLM has made of the flag with this name. Failing that, the flag as it was given."""
    online = serving.online_renderer
    holders = getattr(online, "chat_template_config", None), online, serving.app_state.args
    return next((getattr(one, name) for one in holders if hasattr(one, name)), None)


def chat_templates(serving: ServingRender) -> list[str | None]:
    """The server's Jinja template for a request with tools, and for one without."""
    from vllm.renderers.hf import HfRenderer, resolve_chat_template

    renderer, given = serving.online_renderer.renderer, template_setting(serving, "chat_template")
    if not isinstance(renderer, HfRenderer):
        return [given]
    return [
        resolve_chat_template(renderer.tokenizer, given, tools, model_config=renderer.model_config)
        for tools in _WITH_AND_WITHOUT_TOOLS
    ]


def lacks_a_template(serving: ServingRender) -> bool:
    """Whether the model needs a Jinja template for chats, and has none."""
    return chat_templates(serving) == [None, None] and not serving.online_renderer.use_harmony
