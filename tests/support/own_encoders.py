"""Weightless folders for the models that bring a tokenizer class or an encoder of their own."""

import json

from .bodies import prose
from .vision_folders import SMALL
from .vocabularies import QWEN3_PLAIN, QWEN_PLAIN, QWEN_SPECIAL, package_file, qwen, template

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

_RANKS_TOKENIZER = '''
import json

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PythonBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX


class RanksTokenizer(PythonBackend):
    """Like Kimi K2's: over tiktoken, with cuts of its own and a step before the template."""

    vocab_files_names = {"vocab_file": "ranks.tiktoken"}

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        ranks, letters = load_tiktoken_bpe(vocab_file), bytes_to_unicode()
        marks = {token.content: number for number, token in added_tokens_decoder.items()}
        self._bpe = tiktoken.Encoding(
            "ranks", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens=marks
        )
        self._ids = {"".join(map(letters.get, key)): n for key, n in ranks.items()} | marks
        self._names = {number: name for name, number in self._ids.items()}
        options["special_tokens_pattern"] = "none"
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self):
        return len(self._ids)

    def get_vocab(self):
        return self._ids

    def _encode_text_piece(self, text, allow_special_tokens=True):
        how = {"allowed_special": "all"} if allow_special_tokens else {"disallowed_special": ()}
        return [one for part in _parts(text) for one in self._bpe.encode(part, **how)]

    def _tokenize(self, text):
        return [self._names[one] for one in self._encode_text_piece(text)]

    def _convert_token_to_id(self, token):
        return self._ids.get(token)

    def _convert_id_to_token(self, number):
        return self._names.get(number, "")

    def convert_tokens_to_string(self, tokens):
        return self._bpe.decode([self._ids[token] for token in tokens])

    def apply_chat_template(self, conversation, tools=None, thinking=True, **options):
        tools = json.loads(json.dumps(tools, sort_keys=True))
        options["add_generation_prompt"] = thinking and options.get("add_generation_prompt")
        return super().apply_chat_template(conversation, tools=tools, **options)


class PiecesTokenizer(RanksTokenizer):
    """Like Kimi K3's: it has no template, and a marker in a message stays text."""

    def apply_chat_template(self, conversation, tools=None, thinking=True, **_):
        pieces = [(json.dumps(tools, sort_keys=True), False)]
        for turn in conversation:
            content = turn["content"] or ""
            texts = [content] if isinstance(content, str) else [part["text"] for part in content]
            texts += [json.dumps(turn.get(key)) for key in ("tool_calls", "tool", "index")]
            pieces += [("<|im_start|>" + turn["role"], True), *[(one, False) for one in texts]]
        pieces.append(("<think>" if thinking else "</think>", True))
        ids = []
        for text, is_marker in pieces:
            ids += self._encode_text_piece(text, allow_special_tokens=is_marker)
        return ids


def _parts(text):
    """Cuts every 400,000 characters, and every 25,000 of a word or of white space."""
    start = run = 0
    for at, character in enumerate(text):
        run = run + 1 if at and character.isspace() == text[at - 1].isspace() else 1
        if run > 25_000 or (at and at % 400_000 == 0):
            yield text[start:at]
            start, run = at, 1
    yield text[start:]
'''
INKLING_TOKENS = [
    *(f"<|message_{role}|>" for role in ("user", "model", "system", "tool")),
    *(f"<|content_{kind}|>" for kind in ("text", "image", "thinking", "xml", "invoke_tool_json")),
    *("<|content_model_end_sampling|>", "<|end_message|>"),
]


def write_ranks_tokenizer(path, name, size=None):
    """`name` is a class of `_RANKS_TOKENIZER`. It runs over Qwen's ranks."""
    ranks = (
        package_file("dashscope", "resources/qwen.tiktoken").read_bytes().splitlines(True)[:size]
    )
    (path / "ranks.tiktoken").write_bytes(b"".join(ranks))
    (path / "ranks.py").write_text(_RANKS_TOKENIZER)
    marks = enumerate([*QWEN_SPECIAL, *QWEN_PLAIN, *QWEN3_PLAIN], len(ranks))
    config = {
        "tokenizer_class": name,
        "auto_map": {"AutoTokenizer": [f"ranks.{name}", None]},
        "added_tokens_decoder": {
            number: {"content": mark, "special": mark in QWEN_SPECIAL} for number, mark in marks
        },
        "eos_token": "<|im_end|>",
        "chat_template": template("qwen2_5"),
    }
    (path / "tokenizer_config.json").write_text(json.dumps(config))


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
