"""Block hashes, against those that stock vLLM's own steps give for the same request."""

from itertools import product

import pytest

from tokenside.client import CallError

from .support import engine_hashes
from .support.bodies import chat, look, picture, prose
from .support.pair import on

ADAPTER = ("sql", "/adapters/sql")


def compared(pair, body, adapter=None, tower_lora=False, **how):
    asked = {"body": body, "adapter": adapter, "tower_lora": tower_lora, **how}
    status, expected = pair.stock.post(engine_hashes.ROUTE, asked)
    assert status == 200, expected
    options = how | {"tower_connector_lora": tower_lora}
    ours = pair.client.chat(body, block_hashes=options, model=adapter[0] if adapter else "")
    assert [digest.hex() for digest in ours.block_hashes.digests] == expected
    assert len(expected) > 2
    return expected[-1]


@on("qwen2.5", "qwen2.5-vl")
def test_each_algorithm_and_lookahead_with_salts_adapters_and_images(pair):
    body = chat(prose()[:700])
    if pair.name == "qwen2.5-vl":  # The repeated image is small enough to be in one block twice.
        body = look(picture((200, 150)), picture((20, 20)), picture((20, 20)), picture((90, 300)))
    variants = [(body, None, False), (body | {"cache_salt": "tenant"}, None, False)]
    variants += [(body, ADAPTER, False)] + [(body, ADAPTER, True)] * (pair.name == "qwen2.5-vl")
    last_hashes = [
        compared(pair, *variant, block_size=size, algorithm=algorithm, lookahead_tokens=lookahead)
        for variant, size, algorithm, lookahead in product(
            variants, (16, 32), ("sha256", "sha256_cbor"), (0, 1, 3)
        )
    ]
    assert len(set(last_hashes)) == len(last_hashes)


@on("qwen2-vl")
def test_a_request_with_an_image_gets_the_default_adapter(pair):
    how = {"block_size": 16, "algorithm": "sha256", "lookahead_tokens": 0}
    for body, adapter in (
        (look(picture((300, 200))), ("image", "/adapters/see")),
        (chat(prose()[:700]), None),
    ):
        unnamed = pair.client.chat(body, block_hashes=how).block_hashes.digests[-1].hex()
        assert unnamed == compared(pair, body, adapter, **how)


@on("qwen2.5")
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"block_size": 0}, "block_size"),
        ({"algorithm": "md5"}, "sha256_cbor"),
        ({"algorithm": "xxhash"}, "PYTHONHASHSEED"),
    ],
    ids=["size", "algorithm", "seed"],
)
def test_options_that_cannot_be_met(pair, how, words):
    with pytest.raises(CallError, match=f"INVALID_ARGUMENT.*{words}"):
        pair.client.chat(chat("Hi"), block_hashes={"block_size": 16} | how)
