"""Where a text is cut for the tokenizer, against the `tokenizers` library on small vocabularies."""

import json

from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models

from tokenside.providers.render.fast.tokens.cuts import Cuts

from .support.examples import examples

LETTERS = "a <|>"
FLAGS = ("normalized", "lstrip", "rstrip", "single_word")
contents = st.sampled_from(["<a>", "<a|>", "<a|a>", "|a", "|>", "<a", "><", "<a><a>", "<|"])
vocabularies = st.dictionaries(contents, st.sets(st.sampled_from(FLAGS), max_size=1), max_size=4)


def test_the_parts_give_the_tokens_of_the_whole():
    compared = []

    @settings(max_examples=examples(600))
    @given(vocabularies, st.lists(contents | st.sampled_from(LETTERS), max_size=6).map("".join))
    @example({"<a|a>": {"normalized"}, "|a": set()}, "a <a|a>")
    def compare(added, text):
        pairs = [(one, "<") for one in LETTERS]  # So that a wrong cut before a `<` shows.
        vocabulary = {token: n for n, token in enumerate([*LETTERS, *map("".join, pairs)])}
        tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
        tokenizer.add_tokens(
            [AddedToken(one, **{flag: flag in on for flag in FLAGS}) for one, on in added.items()]
        )
        cuts = Cuts(json.loads(tokenizer.to_str())["added_tokens"], normalizes=False)
        for start in range(len(text)):
            if (offset := cuts.early_in(text[start:])) >= 0:
                parts = text[: start + offset], text[start + offset :]
                ids = [one for part in parts for one in tokenizer.encode(part).ids]
                assert ids == tokenizer.encode(text).ids
                compared.append(parts)

    compare()
    assert sum(map(all, compared)) > 100  # Cuts with text on both sides.
