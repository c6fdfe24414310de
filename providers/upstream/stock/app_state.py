"""Has vLLM's own launcher build the objects behind the routes of `vllm launch render`."""

import copy
from argparse import Namespace
from contextlib import suppress
from typing import Any

from starlette.datastructures import State
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.render import app_state
from vllm.renderers import BaseRenderer

from ..copies import rebound
from .threadless import run_threadless


def render_app_state(config: VllmConfig, flags: Namespace) -> State:
    """Starts no thread, so the process may be forked afterwards. Call it outside an event loop."""
    state, flags, initialize = State(), copy.copy(flags), app_state.init_render_app_state
    flags.enable_log_requests = False  # vLLM would log the prompts.
    with suppress(AttributeError):  # Then vLLM warms up, and the start only takes longer.
        initialize = rebound(initialize, renderer_from_config=_renderer_without_warm_up)
    run_threadless(initialize(config, state, flags))  # It renders a few probes.
    return state


def skip_warm_up(renderer: BaseRenderer) -> None:
    """vLLM warms up on the model's largest media, which can take a minute and gigabytes."""
    renderer.warmup = lambda *_, **__: None


def _renderer_without_warm_up(*arguments: Any, **options: Any) -> BaseRenderer:
    renderer = app_state.renderer_from_config(*arguments, **options)
    skip_warm_up(renderer)
    return renderer
