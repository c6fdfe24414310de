"""The models and flags on which the sidecar is compared with stock vLLM, by their names."""

import json

import pytest

from tokenside.providers.upstream.version import at_least

from . import folders
from .vocabularies import package_file


def _parser(name):
    return "--enable-auto-tool-choice", "--tool-call-parser", name


HERMES = _parser("hermes")
MEDIA = ("--trust-request-mm-kwargs", "--max-model-len", "65536")
MISTRAL = ("--tokenizer-mode", "mistral", *_parser("mistral"))
NO_VIDEO = ("--limit-mm-per-prompt.video", "0")  # Stock vLLM warms up on the longest one.
_SHORT_CLIPS = {"video": {"count": 4, "num_frames": 4, "width": 64, "height": 64}}
SHORT_CLIPS = ("--limit-mm-per-prompt", json.dumps(_SHORT_CLIPS))
ADAPTER = ("--lora-modules", "sql=/adapters/sql")
ONE_TILE = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
ON_GREY = ("--media-io-kwargs", '{"image": {"rgba_background_color": [9, 9, 9]}}')
TAKES_IDS = ("--enable-prompt-token-ids",) * at_least(0, 36)
LOOPBACK = ("--allow-private-media-hosts", "127.0.0.1")
# A name: the model, vLLM's flags for both servers, and the sidecar's own.
SETUPS = {
    "smollm2": (folders.SMOLLM, (), ()),
    "qwen2.5": (
        "qwen2.5",
        (*HERMES, "--served-model-name", "main", "alias", *ADAPTER, *TAKES_IDS),
        ("--workers", "2"),
    ),
    "qwen3": (
        "qwen3",
        (
            *HERMES,
            *("--reasoning-parser", "qwen3", "--trust-request-chat-template"),
            "--enable-tokenizer-info-endpoint",
            *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
        ),
        (),
    ),
    "qwen3.6": ("qwen3.6", (*_parser("qwen3_coder"), "--reasoning-parser", "qwen3"), ()),
    "glm5": ("glm5", (*_parser("glm47"), "--reasoning-parser", "glm45"), ()),
    "llama3.1": ("llama3.1", _parser("llama3_json"), ()),
    "mistral": ("mistral", MISTRAL, ()),
    "deepseek-v4": (
        "deepseek-v4",
        ("--tokenizer-mode", "deepseek_v4", *_parser("deepseek_v4")),
        (),
    ),
    "deepseek-v3.2": ("deepseek-v4", ("--tokenizer-mode", "deepseek_v32", *HERMES), ()),
    "deepseek-v4.1": ("deepseek-v4", ("--tokenizer-mode", "deepseek_v41", *HERMES), ()),
    "gemma4-text": ("gemma4", HERMES, ()),
    "llama2": ("llama2", HERMES, ()),
    "kimi-k2": ("kimi-k2", (*HERMES, "--trust-remote-code"), ()),
    "kimi-k3": ("kimi-k3", (*HERMES, "--trust-remote-code", "--tokenizer-mode", "kimi_k3"), ()),
    "inkling": ("inkling", (*HERMES, "--tokenizer-mode", "inkling"), ()),
    "cohere": ("cohere", (*HERMES, "--tokenizer-mode", "cohere"), ()),
    "gpt-oss": ("gpt-oss", _parser("openai"), ()),
    "awkward": (
        "awkward",
        (
            *("--chat-template", str(package_file("trl", "chat_templates/gemma3.jinja"))),
            *("--chat-template-content-format", "openai"),
        ),
        (),
    ),
    "smolvlm": (folders.SMOLVLM, ("--trust-request-mm-kwargs",), ()),
    "qwen2.5-vl": ("qwen2.5-vl", (*HERMES, *MEDIA, *ADAPTER), LOOPBACK),
    "qwen2-vl": (
        "qwen2-vl",
        (
            *MEDIA,
            *NO_VIDEO,
            *("--chat-template-content-format", "string", "--mm-hasher-algorithm", "sha256"),
            *("--mm-processor-kwargs", '{"max_pixels": 401408}'),
            *("--enable-lora", "--default-mm-loras", '{"image": "/adapters/see"}'),
        ),
        (),
    ),
    "qwen3-vl": ("qwen3-vl", (*MEDIA, *SHORT_CLIPS), ()),
    "llava": ("llava", MEDIA, ()),
    "gemma3": ("gemma3", MEDIA, ()),
    "qwen3.5": ("qwen3.5", (*MEDIA, *SHORT_CLIPS), ()),
    "gemma4": ("gemma4-vl", (*MEDIA, *SHORT_CLIPS), ()),
    "llama4": ("llama4", MEDIA, ()),
    "mistral3": ("mistral3", MEDIA, ()),
    "glm4.6v": ("glm4.6v", (*MEDIA, *SHORT_CLIPS), ()),
    "internvl": ("internvl", (*MEDIA, *SHORT_CLIPS, "--trust-remote-code"), ()),
    "internvl-hf": ("internvl-hf", (*MEDIA, *NO_VIDEO), ()),
    "uuids": ("qwen3-vl", (*MEDIA, *NO_VIDEO, *ON_GREY), ("--workers", "2")),
    "uuids-on-stock": ("qwen3-vl", (*MEDIA, *NO_VIDEO), ("--workers", "2", "--no-fast-paths")),
    "omni": (
        "qwen2.5-omni",
        (*MEDIA, "--limit-mm-per-prompt", json.dumps(_SHORT_CLIPS | {"audio": 4})),
        ("--workers", "2", *LOOPBACK),
    ),
    "onevision": ("onevision", (*MEDIA, *SHORT_CLIPS), ()),
    "qwen2-audio": ("qwen2-audio", MEDIA, ()),
    "kimi": ("kimi-k2.5", MEDIA, ()),
    "llava-next": ("llava-next", MEDIA, ()),
    "pixtral": ("pixtral", (*MISTRAL, "--config-format", "mistral"), LOOPBACK),
    "qwen4": ("qwen4", (*HERMES, "--tokenizer-mode", "qwen4", "--trust-remote-code"), ()),
    "ergo": ("ergo", (*HERMES, "--tokenizer-mode", "ergo"), ()),
    "unlimited-ocr2": ("unlimited-ocr2", (*MEDIA, *NO_VIDEO), ()),
    "no-fast-paths": (folders.SMOLVLM, (), ("--no-fast-paths",)),
    "planted": (folders.SMOLVLM, (*HERMES, *ONE_TILE), ()),
}


class Repeat(str):
    """A setup's name, in a test that leaves that setup to `make test-families`."""


TEXT_MODELS = (
    "smollm2",
    Repeat("smolvlm"),
    "qwen2.5",
    "qwen3",
    "qwen2.5-vl",
    "llama3.1",
    "mistral",
)
_NEWER = ("qwen3.5", "gemma4", "llama4", "mistral3", "glm4.6v", "internvl", "internvl-hf")
FAMILIES = ("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "smolvlm", "llava", "gemma3", *_NEWER)
_OLDER = ("qwen2-vl", "llava", "llava-next", "gemma3", "pixtral")
_MORE_TEXT_MODELS = ("qwen3.6", "glm5", "llama3.1", "deepseek-v4", "gpt-oss", "awkward")
_MORE_TEXT_MODELS += ("deepseek-v3.2", "deepseek-v4.1", "gemma4-text", "llama2", "kimi-k2")
PIECEWISE = ("kimi-k3", "inkling", "qwen4", "ergo")
GIVING_IDS = (*PIECEWISE, "gpt-oss", "mistral", "deepseek-v4.1")
"""Their encoders tokenize."""
_OWN_RENDERERS = (*PIECEWISE, "kimi", "cohere", "unlimited-ocr2")
_MORE_FAMILIES = (
    *_MORE_TEXT_MODELS,
    "qwen3-vl",
    "uuids-on-stock",
    "onevision",
    "qwen2-audio",
    *_OWN_RENDERERS,
    *_OLDER,
    *_NEWER,
)
"""`make test` leaves these to `make test-families`."""
_ONE_OF_EACH_KIND = ("qwen3", "qwen2.5-vl", "mistral", "deepseek-v4", "gpt-oss", "omni")
"""`make test-encoders` runs only these: one for each encoder, and for each kind of media."""


def on(*names):
    """Runs a test once for each of these setups, which it gets as `pair`."""
    params = [pytest.param(str(name), marks=list(_marks(name))) for name in names]
    return pytest.mark.parametrize("pair", params, indirect=True)


def _marks(name):
    yield pytest.mark.xdist_group(str(name))
    if name in _MORE_FAMILIES or isinstance(name, Repeat):
        yield pytest.mark.families
    if name not in _ONE_OF_EACH_KIND:
        yield pytest.mark.same_encoder
