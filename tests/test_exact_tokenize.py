"""`Tokenize` and `Detokenize`, against stock vLLM."""

import pytest

from tokenside.client import CallError
from tokenside.core.samples import TEXT

from .support.setups import TEXT_MODELS, on


@on(*TEXT_MODELS, "no-fast-paths")
def test_tokenize_and_detokenize(pair):
    for special in (True, False):
        _, expected = pair.stock.post("/tokenize", {"prompt": TEXT, "add_special_tokens": special})
        ids = pair.client.tokenize(TEXT, add_special_tokens=special)
        assert ids == expected["tokens"]
    decoded = pair.client.detokenize(ids, pieces=True)
    assert decoded.text == pair.stock.post("/detokenize", {"tokens": ids})[1]["prompt"]
    assert len(decoded.pieces) == len(ids)
    assert "".join(decoded.pieces) == decoded.text
    assert pair.client.tokenize("", add_special_tokens=False) == []
    with pytest.raises(CallError, match=r"INVALID_ARGUMENT.*vocabulary"):
        pair.client.detokenize([2**31])
