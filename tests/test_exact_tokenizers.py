"""Each kind of tokenizer, run on a text's segments, against itself on the whole text."""

from array import array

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


# A name: how it is built, and whether fastokens runs it.
KINDS = {
    "a mark before the text": (lambda: llama(True, legacy=False), True),
    "a mark after each added token": (lambda: llama(legacy=True), True),
    "the same, with a normalized token": (lambda: llama(True, legacy=True), False),
    "no mark": (lambda: llama(add_prefix_space=False), True),
    "a Python class": (lambda: loaded("kimi-k2"), False),
    "the same, with a token inside another": (lambda: loaded("kimi-k2", ["<<think>a"]), False),
    "Unigram": (lambda: loaded("google-t5/t5-small"), False),
    "WordPiece": (lambda: loaded("google-bert/bert-base-cased"), False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_segments_give_the_tokens_of_the_whole(kind):
    from tokenside.core.packed_ids import pack
    from tokenside.core.results import Report
    from tokenside.providers.render.fast.tokens.segments import Segments
    from tokenside.providers.render.fast.tokens.text_tokenizer import TextTokenizer
    from tokenside.providers.render.memory.conversation_cache import NOT_CACHED
    from tokenside.providers.upstream.encoders.tokenizers import with_quick_split

    build, is_native = KINDS[kind]
    texts = TextTokenizer(stock := build())
    assert bool(texts.native) == is_native
    assert (with_quick_split(stock) is not None) == (kind == "a Python class")
    slow, segments, counts = with_quick_split(stock) or stock, Segments(texts.cuts()), []

    def encode(text):
        if texts.native:
            return texts.native.encode(text)
        return pack(slow(text, add_special_tokens=False).input_ids)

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
