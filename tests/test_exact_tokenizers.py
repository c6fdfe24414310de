"""Each kind of tokenizer, run on a text's segments, against itself on the whole text."""

from array import array
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from .support import folders, vocabularies
from .support.examples import examples

pytestmark = pytest.mark.xdist_group("test_exact_templates")  # Those import vLLM here too.
MARKS = ["<|im_start|>", "<|im_end|>", "<think>", "<|left|>", "<|right|>"]
PARTS = [*MARKS, "<s>", "</s>", "[SEP]", "<|im_", "<", " ", "  ", "\n", "▁", "a", "Word", "é漢"]


def marks(normalized=False):
    from tokenizers import AddedToken

    flags = [{}, {}, {"normalized": normalized}, {"lstrip": True}, {"rstrip": True}]
    return [AddedToken(m, **{"normalized": False} | f) for m, f in zip(MARKS, flags, strict=True)]


def loaded(name, added=()):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folders.model(name), trust_remote_code=True)
    tokenizer.add_tokens([*marks(), *added])
    return tokenizer


def llama(normalized=False, **options):
    return vocabularies.sentencepiece(None, marks(normalized), **options)


def words(**own_methods):
    """A Python class that knows few words. Any other word is a token outside its vocabulary."""
    from transformers import PythonBackend

    ids = {"?": 0, "a": 1, "Word": 2}
    methods = {
        "vocab_size": len(ids),
        "get_vocab": lambda self: ids | self.added_tokens_encoder,
        "_tokenize": lambda _, text: text.split(),
        "_convert_token_to_id": lambda _, token: ids.get(token, 0),
    }
    tokenizer = type("Words", (PythonBackend,), methods | own_methods)()
    tokenizer.add_tokens(marks())
    return tokenizer


def repeats_unknown(tokenizer, tokens):
    """Gives an "a" another ID after an "a"."""
    from transformers import PythonBackend

    if not isinstance(tokens, str):
        is_repeat = [one == last == "a" for last, one in pairwise(["", *tokens])]
        tokens = ["?" if repeat else one for one, repeat in zip(tokens, is_repeat, strict=True)]
    return PythonBackend.convert_tokens_to_ids(tokenizer, tokens)


# A name: how it is built, and what runs it on a new segment.
KINDS = {
    "a mark before the text": (lambda: llama(True, legacy=False), "native"),
    "a mark after each added token": (lambda: llama(legacy=True), "native"),
    "the same, with a normalized token": (lambda: llama(True, legacy=True), "stock"),
    "no mark": (lambda: llama(add_prefix_space=False), "native"),
    "a Python class": (lambda: loaded("kimi-k2"), "python"),
    "the same, with a token inside another": (lambda: loaded("kimi-k2", ["<<think>a"]), "python"),
    "a class with unknown words": (words, "python"),
    "a class that converts lists": (lambda: words(convert_tokens_to_ids=repeats_unknown), "stock"),
    "Unigram": (lambda: loaded("google-t5/t5-small"), "stock"),
    "WordPiece": (lambda: loaded("google-bert/bert-base-cased"), "stock"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_segments_give_the_tokens_of_the_whole(kind):
    from tokenside.core.packed_ids import pack
    from tokenside.core.results import Report
    from tokenside.providers.render.fast.tokens.segments import Segments
    from tokenside.providers.render.fast.tokens.text_tokenizer import TextTokenizer
    from tokenside.providers.render.memory.conversation_cache import NOT_CACHED

    build, runner = KINDS[kind]
    texts = TextTokenizer(stock := build())
    assert (bool(texts.native), bool(texts.in_python)) == (runner == "native", runner == "python")
    segments, counts = Segments(texts.cuts()), []

    def as_stock(text):
        return pack(stock(text, add_special_tokens=False).input_ids)

    encode = texts.native.encode if texts.native else texts.in_python or as_stock

    @settings(max_examples=examples(250))
    @given(st.lists(st.lists(st.sampled_from(PARTS), max_size=5).map("".join), min_size=1))
    def compare(pieces):
        ids = segments.encode(pieces, encode, float("inf"), 0, NOT_CACHED, Report())
        whole = array("I", texts.finish(ids, True, None)).tolist()
        assert whole == stock("".join(pieces)).input_ids
        counts.append(len(ids))

    compare()
    assert sum(count > 2 for count in counts) > 30


def test_a_class_that_sees_a_whole_text_is_left_alone():
    from tokenside.core.fast_paths import StepAside
    from tokenside.providers.render.fast.tokens.text_tokenizer import TextTokenizer

    tokenizer = loaded("kimi-k2")
    own = {"prepare_for_tokenization": lambda _, text, **options: (" " + text, options)}
    tokenizer.__class__ = type("Prefixing", (type(tokenizer),), own)
    with pytest.raises(StepAside, match="code of its own"):
        TextTokenizer(tokenizer)
