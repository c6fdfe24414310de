"""A real LiteLLM proxy. Its counts, and ours of its logs, must be those of what it sends on."""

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
from .support.processes import Process, free_port, http_call, tokenside, wait_for
from .support.setups import Repeat, on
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


# The spend log needs a database, so the callback writes the row that LiteLLM would store.
CALLBACK = """
import json
from pathlib import Path

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy.spend_tracking.spend_tracking_utils import get_logging_payload


class ToFiles(CustomLogger):
    async def async_log_failure_event(self, kwargs, response_obj, start_time, end_time):
        spend = get_logging_payload(kwargs, response_obj, start_time, end_time)
        for name, record in (("standard", kwargs["standard_logging_object"]), ("spend", spend)):
            with Path(__file__).with_name(name).open("a") as file:
                print(json.dumps(record, default=str), file=file)


to_files = ToFiles()
"""


@on(Repeat("qwen2.5"))
def test_litellms_logs_give_the_tokens_of_what_it_sent(pair, tmp_path):
    """The sidecar generates nothing, so each call fails. It is logged all the same."""
    tap = Tap(pair.sidecar.port)
    engine = {"model": "hosted_vllm/main", "api_base": f"{tap.url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "team-chat", "litellm_params": engine}],
        "litellm_settings": {"callbacks": "callback.to_files"},
        "general_settings": {"store_prompts_in_spend_logs": True},
        "router_settings": {"disable_cooldowns": True, "num_retries": 0},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "callback.py").write_text(CALLBACK)
    asked = [
        ("/v1/chat/completions", LOOP | {"tools": [tool(strict=True)]}),
        ("/v1/completions", {"prompt": "Once upon a time"}),
        ("/v1/responses", ASKED[-1][2] | {"instructions": "Be brief."}),
        ("/v1/chat/completions", chat("word " * 1000)),
    ]
    expected, spend = [], tmp_path / "spend"
    with together(tap, LiteLlm(tmp_path / "config.yaml")) as (_, litellm):
        for route, body in asked:
            litellm.post(route, body | {"model": "team-chat"}, litellm.key)
            _, reply = pair.stock.post(f"{route}/render", json.loads(tap.seen[-1].body))
            expected.append((reply[0] if "prompt" in body else reply)["token_ids"])
            wait_for(lambda: spend.exists() and spend.read_text().count("\n") == len(expected))
    for name, whole in (("standard", expected), ("spend", [*expected[:-1], None])):
        _, out, err = tokenside(
            "render", tmp_path / name, "--server", pair.sidecar.address, "--json"
        )
        assert [json.loads(line).get("token_ids") for line in out.splitlines()] == whole, err
    assert "line 4: LiteLLM has cut its texts" in err
