"""What `make bench` measures: which conversations, on which model, and in which form."""

from collections.abc import Callable
from dataclasses import dataclass

from .forms import as_anthropic, as_responses, for_mistral

BATCH_SIZE = 64


@dataclass(frozen=True)
class Model:
    tool_parser: str
    flags: tuple[str, ...] = ()
    """For all three servers."""
    rust_flags: tuple[str, ...] | None = ()
    """None if vllm-rs lacks the model."""
    context: int = 131072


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

    @property
    def is_slow_on_stock(self) -> bool:
        return self.size >= 160 and self.conversations != "short"


MODELS = {
    "qwen2.5": Model("hermes"),
    "qwen2.5-1m": Model("hermes", context=1_000_000),
    "qwen3.6": Model("qwen3_coder", ("--reasoning-parser", "qwen3"), ("--language-model-only",)),
    "glm5": Model("glm47", ("--reasoning-parser", "glm45")),
    "gemma4": Model("gemma4", (), ("--language-model-only",)),
    "deepseek-v4": Model("deepseek_v4", ("--tokenizer-mode", "deepseek_v4")),
    "gpt-oss": Model("openai"),
    "mistral": Model("mistral", ("--tokenizer-mode", "mistral"), None),
    "qwen2.5-vl": Model("hermes"),
}
WORKLOADS = {
    "short": Workload("short", 1920),
    "short_http": Workload("short", 1920, transport="http"),
    "short_batched": Workload("short", 2048, transport="batch"),
    "document": Workload("document", 60),
    "agent": Workload("agent", 160),
    "agent_typed": Workload("agent", 160, transport="typed"),
    "agent_http": Workload("agent", 160, transport="http"),
    "agent_anthropic": Workload("agent", 160, api="messages", rewrite=as_anthropic),
    "agent_responses": Workload("agent", 160, api="responses", rewrite=as_responses),
    "agent_hashes": Workload("agent", 160, block_size=16),
    "agent_unseen": Workload("unseen_agent", 40),
    "agent_fourth_turns": Workload("every_fourth_turn", 40),
    "agent_late_edit": Workload("edited_agent", 160),
    "agent_first_line": Workload("agent_with_a_clock", 160),
    "long_agent": Workload("long_agent", 320, "qwen2.5-1m"),
    "agent_qwen3.6": Workload("agent", 160, "qwen3.6"),
    "agent_glm5": Workload("agent", 160, "glm5"),
    "agent_gemma4": Workload("agent", 160, "gemma4"),
    "agent_deepseek": Workload("agent", 160, "deepseek-v4"),
    "agent_gpt_oss": Workload("agent", 160, "gpt-oss"),
    "agent_mistral": Workload("agent", 160, "mistral", rewrite=for_mistral),
    "new_image": Workload("new_image", 40, "qwen2.5-vl"),
    "odd_image": Workload("odd_image", 40, "qwen2.5-vl"),
    "image_chat": Workload("image_chat", 40, "qwen2.5-vl"),
}
