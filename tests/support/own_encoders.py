"""Weightless folders for the renderers that use a checkpoint's own encoder, with no template."""

import json

from .bodies import prose
from .vision_folders import SMALL
from .vocabularies import qwen

_QWEN4_TOKENIZER = '''
from transformers import Qwen2Tokenizer


class SegmentTokenizer(Qwen2Tokenizer):
    """Tokenizes each part on its own, so that a marker in a message stays text."""

    def apply_chat_template(self, conversation, tools=None, tokenize=True, enable_thinking=True):
        def plain(text):
            return self.encode(text, add_special_tokens=False, split_special_tokens=True)

        start, end = self.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
        ids = plain(str(tools)) if tools else []
        for message in conversation:
            ids += [start, *plain(message["role"]), *plain(str(message.get("tool_calls", "")))]
            for part in message["content"] or ():
                ids += plain(part if isinstance(part, str) else part["text"])
            ids.append(end)
        return [*ids, start, *plain("think" if enable_thinking else "answer")]
'''


def write_qwen4_tokenizer(path):
    """A tokenizer class of the kind that `--tokenizer-mode qwen4` asks for."""
    qwen(None, 3, size=SMALL).save_pretrained(path)
    (path / "segments.py").write_text(_QWEN4_TOKENIZER)
    config = json.loads((path / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = "SegmentTokenizer"
    config["auto_map"] = {"AutoTokenizer": [None, "segments.SegmentTokenizer"]}
    (path / "tokenizer_config.json").write_text(json.dumps(config))


def write_ergo_tokenizer(path):
    """A small SentencePiece model with the control pieces that `--tokenizer-mode ergo` asks for."""
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(prose()[:60_000].splitlines()),
        model_prefix=str(path / "tokenizer"),
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        control_symbols=[f"<ctrl{number}>" for number in (0, 1, 2, 3, 4, 100)],
        minloglevel=2,
    )
