"""What `make bench` measures: which conversations, on which model, and in which form."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .forms import as_anthropic, as_codex, as_responses, for_mistral, with_tool_search

BATCH_SIZE = 64


@dataclass(frozen=True)
class Model:
    tool_parser: str
    flags: tuple[str, ...] = ()
    """For all three servers."""
    rust_flags: tuple[str, ...] | None = ()
    """None if vllm-rs lacks the model."""
    more_flags: tuple[str, ...] = ()
    """For the two Python servers."""
    context: int = 131072
    folder: str = ""
    """If it is not the model's name."""


@dataclass(frozen=True)
class Workload:
    conversations: str
    """A method of `Conversations`."""
    size: int
    model: str = "qwen2.5"
    api: str = "chat"
    rewrite: Callable[[dict], dict] = dict
    """vllm-rs gets the conversation as plain chat, without this."""
    transport: str = "json"
    """Or "typed", "batch" or "http"."""
    block_size: int = 0
    stock_takes_one_in: int = 1
    """Where it is slow, and earlier requests do not change what one costs it."""
    rust_takes_it: bool = True


MODELS = {
    "qwen2.5": Model("hermes"),
    "qwen2.5-1m": Model("hermes", context=1_000_000),
    "qwen3": Model("hermes", ("--reasoning-parser", "qwen3")),
    "qwen3.6": Model("qwen3_coder", ("--reasoning-parser", "qwen3"), ("--language-model-only",)),
    "glm5": Model("glm47", ("--reasoning-parser", "glm45")),
    "gemma4": Model("gemma4", (), ("--language-model-only",)),
    "deepseek-v4": Model("deepseek_v4", ("--tokenizer-mode", "deepseek_v4")),
    "deepseek-v3.2": Model(
        "deepseek_v32", ("--tokenizer-mode", "deepseek_v32"), folder="deepseek-v4"
    ),
    "deepseek-v4.1": Model(
        "deepseek_v41", ("--tokenizer-mode", "deepseek_v41"), None, folder="deepseek-v4"
    ),
    "llama2": Model("hermes", rust_flags=None),
    "kimi-k2": Model("hermes", ("--trust-remote-code",), None),
    "kimi-k3": Model("hermes", ("--trust-remote-code", "--tokenizer-mode", "kimi_k3"), None),
    "inkling": Model("hermes", ("--tokenizer-mode", "inkling"), None),
    "cohere": Model("hermes", ("--tokenizer-mode", "cohere"), None),
    "qwen4": Model("hermes", ("--trust-remote-code", "--tokenizer-mode", "qwen4"), None),
    "ergo": Model("hermes", ("--tokenizer-mode", "ergo"), None),
    "unlimited-ocr2": Model("hermes", (), None, ("--limit-mm-per-prompt.video", "0")),
    "gpt-oss": Model("openai"),
    "mistral": Model("mistral", ("--tokenizer-mode", "mistral"), None),
    "qwen2.5-vl": Model("hermes"),
    "qwen2.5-omni": Model(
        "hermes", rust_flags=None, more_flags=("--limit-mm-per-prompt.video", "0")
    ),
}
_AGENT = Workload("agent", 480, stock_takes_one_in=15)
_CLIPS = Workload("new_clip", 32, "qwen2.5-vl", stock_takes_one_in=4, rust_takes_it=False)
WORKLOADS = {
    "short": Workload("short", 1920),
    "short_http": Workload("short", 1920, transport="http"),
    "short_batched": Workload("short", 2048, transport="batch"),
    "document": Workload("document", 120, stock_takes_one_in=3),
    "agent": _AGENT,
    "agent_typed": replace(_AGENT, transport="typed"),
    "agent_http": replace(_AGENT, transport="http"),
    "agent_anthropic": replace(_AGENT, api="messages", rewrite=as_anthropic),
    "agent_responses": replace(_AGENT, api="responses", rewrite=as_responses),
    "agent_codex": replace(_AGENT, api="responses", rewrite=as_codex),
    "agent_tool_search": replace(_AGENT, api="messages", rewrite=with_tool_search),
    "agent_hashes": replace(_AGENT, block_size=16),
    "agent_unseen": Workload("unseen_agent", 60, stock_takes_one_in=3),
    "agent_fourth_turns": Workload("every_fourth_turn", 120, stock_takes_one_in=5),
    "agent_late_edit": replace(_AGENT, conversations="edited_agent"),
    "agent_first_line": replace(_AGENT, conversations="agent_with_a_clock"),
    "long_agent": Workload("long_agent", 320, "qwen2.5-1m", stock_takes_one_in=10),
    "agent_qwen3.6": replace(_AGENT, model="qwen3.6"),
    "agent_glm5": replace(_AGENT, model="glm5"),
    "agent_gemma4": replace(_AGENT, model="gemma4"),
    "agent_deepseek": replace(_AGENT, model="deepseek-v4"),
    "agent_deepseek_v3.2": replace(_AGENT, model="deepseek-v3.2"),
    "agent_deepseek_v4.1": replace(_AGENT, model="deepseek-v4.1"),
    "agent_llama2": replace(_AGENT, model="llama2"),
    "agent_kimi_k2": replace(_AGENT, model="kimi-k2"),
    "agent_kimi_k3": replace(_AGENT, model="kimi-k3"),
    "agent_inkling": replace(_AGENT, model="inkling"),
    "agent_cohere": replace(_AGENT, model="cohere"),
    "agent_qwen4": replace(_AGENT, model="qwen4"),
    "agent_ergo": replace(_AGENT, model="ergo"),
    "agent_gpt_oss": replace(_AGENT, model="gpt-oss"),
    "agent_mistral": replace(_AGENT, model="mistral", rewrite=for_mistral),
    "new_image": Workload("new_image", 96, "qwen2.5-vl", stock_takes_one_in=3),
    "new_image_ocr2": Workload("new_image", 32, "unlimited-ocr2"),
    "odd_image": Workload("odd_image", 96, "qwen2.5-vl", stock_takes_one_in=3),
    "image_chat": Workload("image_chat", 80, "qwen2.5-vl"),
    "phone_photo": Workload("phone_photo", 96, "qwen2.5-vl", stock_takes_one_in=4),
    "mixed_images": Workload("mixed_images", 48, "qwen2.5-vl", stock_takes_one_in=2),
    "three_photos": Workload("three_photos", 32, "qwen2.5-vl", stock_takes_one_in=4),
    "photos_and_clip": replace(_CLIPS, conversations="photos_and_clip"),
    "new_clip": _CLIPS,
    "clip_chat": replace(_CLIPS, conversations="clip_chat", size=40, stock_takes_one_in=1),
    "new_sound": Workload("new_sound", 48, "qwen2.5-omni"),
    "sound_chat": Workload("sound_chat", 160, "qwen2.5-omni"),
    "photo_chat": Workload("photo_chat", 160, "qwen2.5-omni"),
}
