"""A real LiteLLM proxy on the docs' recipe. Its counts must be those of what it then sends on."""

import json
import secrets
import subprocess
from contextlib import suppress

import yaml

from tokenside.core.routes import INPUT_TOKENS_PATH

from .support.bodies import calls, chat, result, tool
from .support.engines import together
from .support.folders import ROOT
from .support.pages import blocks
from .support.pair import Repeat, on
from .support.processes import Process, free_port, http_call
from .support.tap import Tap

ENVIRONMENT = ".cache/tools/litellm"
LOOP = chat({"role": "system", "content": "Be brief."}, "Weather?", calls("{}"), result(0))
FUNCTION = tool()["function"]
ANTHROPIC_TOOL = {"name": "weather", "description": "Looks", "input_schema": FUNCTION["parameters"]}
# LiteLLM's route that counts, its route that generates, and a body for both.
ASKED = [
    ("/utils/token_counter?call_endpoint=true", "/v1/chat/completions", chat("Hello")),
    ("/utils/token_counter?call_endpoint=true", "/v1/chat/completions", LOOP | {"tools": [tool()]}),
    (
        "/v1/messages/count_tokens",
        "/v1/messages",
        chat("Hi", max_tokens=20, tools=[ANTHROPIC_TOOL]),
    ),
    (
        INPUT_TOKENS_PATH,
        "/v1/responses",
        {"input": "Hi", "tools": [FUNCTION | {"type": "function"}]},
    ),
]


class LiteLlm(Process):
    def __init__(self, config):
        subprocess.run(["make", "--silent", f"{ENVIRONMENT}/.ready"], cwd=ROOT, check=True)
        port, key = free_port(), f"sk-{secrets.token_hex(32)}"
        self.key = {"Authorization": f"Bearer {key}"}
        flags = "--config", config, "--host", "127.0.0.1", "--port", port
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": key}
        super().__init__([ROOT / ENVIRONMENT / "bin/litellm", *flags], port, env)

    def health(self):
        with suppress(OSError):
            return http_call(self.port, "/health/liveliness")[0]


@on(Repeat("qwen2.5"), "llama3.1")
def test_litellms_counts_are_exact(pair, tmp_path):
    """The sidecar generates nothing, so stock vLLM renders what LiteLLM has sent it instead."""
    tap, (recipe,) = Tap(pair.sidecar.port), blocks("docs/keep-your-engines.md", "yaml")
    recipe = recipe.replace("http://127.0.0.1:8080", tap.url).replace("MODEL", pair.served_name)
    adds_a_bos = len(pair.client.tokenize("")) == 1
    config = yaml.safe_load(recipe.replace("# model_info", "model_info") if adds_a_bos else recipe)
    config["router_settings"] = {"disable_cooldowns": True, "num_retries": 0}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with together(tap, LiteLlm(tmp_path / "config.yaml")) as (_, litellm):
        for counting, generating, body in ASKED:
            body = body | {"model": config["model_list"][0]["model_name"]}
            status, reply = litellm.post(counting, body, litellm.key)
            assert (status, tap.seen[-1].target) == (200, INPUT_TOKENS_PATH), reply
            litellm.post(generating, body, litellm.key)
            sent = tap.seen[-1]
            status, rendered = pair.stock.post(f"{sent.target}/render", json.loads(sent.body))
            assert status == 200, rendered
            count = reply.get("total_tokens") or reply["input_tokens"]
            assert count == len(rendered["token_ids"]), sent
