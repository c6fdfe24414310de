"""Block hashes, against those that stock vLLM's own steps give for the same request."""

import json
from itertools import product

import pytest

from tokenside.client import CallError

from .support import engine_hashes, folders
from .support.bodies import chat, image, look, picture, prose
from .support.clips import asking, clip, part, sound
from .support.engines import together
from .support.processes import Sidecar
from .support.setups import on
from .support.stock import Stock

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


@on("omni")
def test_clips_and_sounds_enter_the_hashes(pair):
    how = {"block_size": 16, "algorithm": "sha256", "lookahead_tokens": 0}
    bodies = [
        asking(part("video", clip(seed=seed)), image(picture()), part("audio", sound(1, pitch)))
        for seed, pitch in ((0, 440), (1, 440), (0, 220))
    ]
    assert len({compared(pair, body, **how) for body in bodies}) == 3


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


@pytest.mark.families
def test_the_engines_flags_set_the_hashes_and_a_calls_options_go_above_them(tmp_path):
    draft = {"method": "eagle", "model": folders.SMOLLM, "num_speculative_tokens": 2}
    files = {
        "pasted": {"block-size": 64, "prefix-caching-hash-algo": "xxhash_cbor"},
        "drafting": {
            "block-size": 16,
            "speculative-config": draft,
            "enable-tower-connector-lora": True,
        },
        "unread": {"block-size": 16, "speculative-config": draft | {"model": "/on/the/engine"}},
        "hybrid": {"model": folders.model("qwen3.5"), "block-size": 16},
        "compressed": {"model": folders.model("deepseek-v4"), "block-size": 256},
        "sliding": {"block-size": 16, "hf-overrides": {"sliding_window": 512}},
        "windows": {"block-size": 16, "hf-overrides": {"window_sizes": [512, 0]}},
        "skipping": {"block-size": 16, "kv-cache-dtype-skip-layers": ["0"]},
        "packed": {"block-size": 16, "kv-cache-dtype": "turboquant_k8v4"},
        "unit": {"model": folders.model("qwen3.5"), "block-size": 64, "prefix-match-unit": 32},
    }
    for name, settings in files.items():
        settings = {"model": folders.SMOLLM, "served-model-name": name} | settings
        (tmp_path / f"{name}.yaml").write_text(json.dumps(settings))
    of_unknown_size = "hybrid", "compressed", "sliding", "windows", "skipping", "packed", "unread"
    seed, body = {"PYTHONHASHSEED": "7"}, chat(prose()[:1500])

    def expected(block_size, algorithm, lookahead_tokens):
        how = dict(block_size=block_size, algorithm=algorithm, lookahead_tokens=lookahead_tokens)
        return stock.post(
            engine_hashes.ROUTE, dict(how, body=body, adapter=None, tower_lora=False)
        )[1]

    def ours(model, **how):
        hashes = sidecar.client.chat(body, model=model, block_hashes=how).block_hashes
        return [digest.hex() for digest in hashes.digests]

    sidecar = Sidecar(f"--models={tmp_path}", "--no-fast-paths", env=seed)
    with together(sidecar, stock := Stock(folders.SMOLLM, *engine_hashes.FLAGS, env=seed)):
        reported = {
            model.served_names[0]: (
                how.block_size,
                how.algorithm,
                how.lookahead_tokens,
                how.tower_connector_lora,
            )
            for model in sidecar.client.model_info().models
            for how in [model.block_hashes]
        }
        assert reported == {
            "pasted": (64, "xxhash_cbor", 0, False),
            "drafting": (16, "sha256", 1, True),
            **dict.fromkeys(of_unknown_size, (0, "sha256", 0, False)),
            "unit": (32, "sha256", 0, False),
        }
        assert ours("pasted") == expected(64, "xxhash_cbor", 0)
        assert ours("pasted", algorithm="xxhash") == expected(64, "xxhash", 0)
        assert ours("pasted", block_size=16) == expected(16, "xxhash_cbor", 0)
        assert ours("drafting") == expected(16, "sha256", 1)
        assert ours("drafting", block_size=32, ignore_flags=True) == expected(32, "sha256", 0)
        with pytest.raises(CallError, match="cannot read the draft model"):
            ours("unread", block_size=16)
        assert ours("unread", block_size=16, lookahead_tokens=1) == expected(16, "sha256", 1)
        for name in of_unknown_size:
            with pytest.raises(CallError, match="--prefix-match-unit"):
                ours(name)
        assert "block-size" not in sidecar.log
