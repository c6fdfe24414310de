"""Whether a model's text goes through the `tokenizers` library and nothing else."""

from transformers import TokenizersBackend
from vllm.renderers import BaseRenderer, hf

from ....core.fast_paths import StepAside
from ..version import at_least


def require_plain_tokenizer(renderer: BaseRenderer) -> None:
    """Raises `StepAside` if the tokenizer's JSON definition does not decide the tokens alone."""
    tokenizer = renderer.tokenizer
    if not isinstance(tokenizer, TokenizersBackend):
        raise StepAside(f"fastokens has no counterpart of {type(tokenizer).__name__}")
    plain_renderers = [BaseRenderer, hf.BaseHfRenderer] if at_least(0, 35) else [BaseRenderer]
    if (
        type(renderer)._tokenize_prompt not in [plain._tokenize_prompt for plain in plain_renderers]
        or type(tokenizer)._encode_plus is not TokenizersBackend._encode_plus
    ):
        raise StepAside("the model has tokenizing code of its own")
