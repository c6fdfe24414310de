"""vLLM's own flags, read by vLLM's own parser."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import NoReturn

from vllm.entrypoints.common.cli_args import (
    init_parser_plugin,
    make_arg_parser,
    validate_api_server_args,
    validate_chat_template,
    validate_reasoning_effort_map,
)
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ...core.errors import FatalError

log = logging.getLogger(__name__)

# Only decides what the log calls engine-only: vLLM's model configuration sees the others too.
_AFFECT_RENDERING = """
    model model_tag config served_model_name lora_modules tokenizer tokenizer_mode revision
    tokenizer_revision code_revision trust_remote_code hf_token hf_overrides hf_config_path
    config_format model_impl model_class_overrides runner convert dtype max_model_len
    disable_sliding_window generation_config override_generation_config chat_template
    chat_template_content_format default_chat_template_kwargs trust_request_chat_template
    trust_request_mm_kwargs reasoning_effort_map enable_auto_tool_choice tool_call_parser
    tool_parser_plugin tool_strict_level exclude_tools_when_tool_choice_none reasoning_parser
    reasoning_parser_plugin structured_outputs_config cohere_format max_tokenize_tokens
    anthropic_disabled_thinking_effort enable_prompt_embeds language_model_only
    limit_mm_per_prompt enable_mm_embeds media_io_kwargs mm_processor_kwargs mm_hasher_algorithm
    interleave_mm_strings video_pruning_rate video_pruning_method mm_device_do_normalize
    allowed_local_media_path allowed_media_domains
"""
# These ask for a GPU or for shared memory, and change no token.
_NEED_A_DEVICE = """
    enable_sleep_mode enable_cumem_allocator enable_nccl_comm_suspend checkpoint_prepare_on_startup
    sleep_mode_offload_cudagraph mm_processor_cache_type mm_shm_cache_max_object_size_mb
    mm_shm_cache_buffer_name mm_tensor_ipc mm_processor_device mm_ipc_gpu_memory_gb
"""
_READ_BY_TOKENSIDE = (
    "Tokenside reads it first: spell it in full on the command line, not in --config"
)
_REFUSED = {
    "skip_tokenizer_init": "rendering needs the tokenizer",
    "tokens_only": "rendering needs the tokenizer",
    "tool_server": "tool servers are not supported",
    "middleware": "a middleware may change requests, and Tokenside cannot run it",
    "uds": "use --http unix:PATH",
    "grpc_port": "use --grpc HOST:PORT",
    "ssl_ciphers": "the ciphers cannot be chosen",
    **dict.fromkeys(("host", "port", "api_key", "ssl_keyfile", "ssl_certfile"), _READ_BY_TOKENSIDE),
    **dict.fromkeys(("ssl_ca_certs", "ssl_cert_reqs"), _READ_BY_TOKENSIDE),
}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FatalError(message)


def parse_flags(argv: Sequence[str]) -> tuple[Namespace, Namespace]:
    """The flags as given, and their defaults."""
    parser = make_arg_parser(_Parser())
    flags, defaults = parser.parse_args(list(argv)), parser.parse_args([])
    if flags.model_tag:
        flags.model = flags.model_tag
    elif not flags.config and not any(arg.split("=")[0] == "--model" for arg in argv):
        raise FatalError("no MODEL was given; put its hub name or folder first")
    for name, why in _REFUSED.items():
        if vars(flags).get(name) != vars(defaults).get(name):
            raise FatalError(f"{_spelled([name])} is refused: {why}")
    if flags.enable_auto_tool_choice and not flags.tool_call_parser:
        raise FatalError("--enable-auto-tool-choice needs --tool-call-parser")
    init_parser_plugin(flags)
    validate_api_server_args(flags)
    validate_chat_template(flags.chat_template)
    validate_reasoning_effort_map(flags.reasoning_effort_map)
    return flags, defaults


def parse_render_flags(argv: Sequence[str]) -> Namespace:
    flags, defaults = parse_flags(argv)
    given = {name for name, default in vars(defaults).items() if vars(flags)[name] != default}
    if engine_only := given.difference(_AFFECT_RENDERING.split()):
        log.info("These flags have no effect on rendering: %s", _spelled(engine_only))
    vars(flags).update(
        {name: vars(defaults)[name] for name in given.intersection(_NEED_A_DEVICE.split())}
    )
    return flags


def _spelled(names: Iterable[str]) -> str:
    return " ".join("--" + name.replace("_", "-") for name in sorted(names))
