"""Real engines on the CPU: Tokenside's generation service, and stock `vllm serve`."""

import json
from contextlib import ExitStack, contextmanager, suppress

import msgspec
import numpy as np
import psutil
import zmq
from safetensors.numpy import save_file

from tokenside.client import GenerationClient
from tokenside.providers.loading.environment import CPU_ENGINE, CPU_ENGINE_ENVIRONMENT

from .forking import ENGINES, has_launchers
from .processes import BIN, Process, free_port, wait_for

# Two servers share two cores here, and threads that spin would starve each other.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
ONE_TILE = ("--dtype", "float32", "--mm-processor-kwargs", '{"do_image_splitting": false}')


class Generator(Process):
    def __init__(self, model, *flags, env=ONE_THREAD):
        port, self.address = free_port(), f"127.0.0.1:{free_port()}"
        listeners = ["--grpc", self.address, "--http", f"127.0.0.1:{port}"]
        super().__init__([BIN / "tokenside", "generate", model, *listeners, *flags], port, env)
        self.client = GenerationClient(self.address)

    def cores(self):
        """The engine's processes."""
        with suppress(psutil.NoSuchProcess):
            return [process for process in self.processes() if process.name().startswith("VLLM::")]
        return self.cores()

    def running(self):
        """The engine's own count."""
        return sum(v for key, v in self.metrics().items() if key[0] == "vllm:num_requests_running")

    def stop(self):
        self.client.close()
        super().stop()


def stock_engine(model, *flags, may_fork=True):
    """Under pytest it is forked, and then does not see the variables that a test has set."""
    port = free_port()
    argv = ["serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    if may_fork and has_launchers():
        return Process(argv, port, forked_by=ENGINES)
    env = {"TOKENSIDE_VLLM_PLATFORM": CPU_ENGINE, "VLLM_NO_USAGE_STATS": "1"}
    return Process([BIN / "vllm", *argv], port, env | CPU_ENGINE_ENVIRONMENT | ONE_THREAD)


def make_adapter(folder, language_model="model", seed=0, base_model=None):
    folder.mkdir()
    layer, noise = (
        f"base_model.model.{language_model}.layers.0.self_attn.o_proj",
        np.random.default_rng(seed),
    )
    shapes = {"A": (8, 576), "B": (576, 8)}
    weights = {
        f"{layer}.lora_{name}.weight": noise.random(shape, np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    config |= {"peft_type": "LORA", "base_model_name_or_path": base_model}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


@contextmanager
def together(*servers):
    """Waits for servers that are starting side by side, and stops them all at the end."""
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
        yield [server.wait_ready() for server in servers]


class KvEvents:
    """Listens for an engine's KV events on a Unix socket."""

    def __init__(self, folder):
        self.endpoint = endpoint = f"ipc://{folder}/events"
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
        self.flags = ("--kv-events-config", json.dumps(config))
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.connect(endpoint)
        self._socket.subscribe(b"")
        self._stored = []

    def wait_for(self, hashes):
        """Asserts that the engine stores these blocks, in this order."""

        def stored():
            while self._socket.poll(0):
                _, events, *_ = msgspec.msgpack.decode(self._socket.recv_multipart()[-1])
                self._stored += (
                    h for e in events if e["type"] == "BlockStored" for h in e["block_hashes"]
                )
            return [one for one in self._stored if one in hashes] == list(hashes)

        assert hashes
        wait_for(stored, 10, f"{hashes} being stored")


def text_of(replies, index=0, field="text"):
    return "".join(
        getattr(c, field) for reply in replies for c in reply.choices if c.index == index
    )


def ids_of(replies, index=0):
    return [t for reply in replies for c in reply.choices if c.index == index for t in c.token_ids]
