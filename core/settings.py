"""Tokenside's own settings. vLLM's flags stay unparsed until vLLM's parser sees them."""

from dataclasses import dataclass, field

from .address import Address
from .generation import Chunking
from .model_files import NO_FILE, ModelFile
from .requests import Payload

MIB = 1 << 20
MAX_CHOICES = 2048
_CACHE_SHARES = {"conversations": 0.6, "settings": 0.06, "tensors": 0.18, "layouts": 0.04}
_UUID_CACHE_SHARE = 0.12


@dataclass(frozen=True, slots=True)
class LogSettings:
    log_level: str = "info"
    log_format: str = "text"


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """What every server takes."""

    grpc: tuple[Address, ...] = ()
    grpc_flag: str = "--grpc"
    """The flag that gave those addresses."""
    http: Address | None = None
    admin: Address | None = None
    socket_mode: int = 0o660
    max_body_mb: float = 128
    max_queue_mb: float | None = None
    client_timeout: float = 30
    max_connection_age: float = 0
    drain_delay: float = 0
    drain_timeout: float = 20
    api_key: tuple[str, ...] = field(default=(), repr=False)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    enable_ssl_refresh: bool = False
    access_log: bool = False
    otlp_traces_endpoint: str | None = None

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * MIB)

    @property
    def budget_bytes(self) -> int:
        return int((self.max_queue_mb or max(512, 4 * self.max_body_mb)) * MIB)


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on one request."""

    max_json_depth: int = 128
    max_json_values: int = 2_000_000
    max_messages: int = 10_000
    max_parts: int = 50_000
    max_batch: int = 1024
    max_image_pixels: int = 178_956_970  # vLLM's own default.
    max_decoded_pixels: int = 65_000_000
    max_clip_seconds: float = 7200
    max_clip_frames: int = 250_000
    max_settings_mb: float = 16
    max_slow_text_mb: float = 1
    max_reply_mb: float = 256
    max_media_mb: float = 64
    media_timeout: float = 10
    allow_private_media_hosts: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RenderSettings:
    """What the parent and its workers need."""

    vllm_args: tuple[str, ...] = field(repr=False)
    config: ModelFile = NO_FILE
    """The `--config` file of the model that is being loaded."""
    models: str | None = None
    """The folder of `--models`."""
    own_flags: tuple[str, ...] = ()
    """Tokenside's own flags, to suggest in place of a mistyped one."""
    workers: int = 1
    fast_paths: bool = True
    hash_model: str | None = None
    default_mm_payload: Payload = "tensors"
    cache_mb: float = 512
    limits: Limits = Limits()
    logs: LogSettings = LogSettings()

    def cache_bytes(self, cache: str) -> int:
        """One worker's budget for one of its caches."""
        return int(self.cache_mb * MIB / self.workers * _CACHE_SHARES[cache])

    @property
    def uuid_cache_bytes(self) -> int:
        """The budget for the files of images with a uuid, which all workers share."""
        return int(self.cache_mb * MIB * _UUID_CACHE_SHARE)


@dataclass(frozen=True, slots=True)
class QueueSettings:
    """How the front admits and watches work."""

    max_queue: int = 256
    render_timeout: float = 30
    audit_every: int = 0
    lora_from: tuple[str, ...] = ()
    lora_api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class GatewaySettings:
    media_payload: str = "source"
    max_choices: int = MAX_CHOICES
    enable_scale_out: bool = False
    sidecar_timeout: float = 2
    probe_every: float = 60
    allowed_origins: tuple[str, ...] = ()
    """vLLM's default of all origins would let any web page use a server on its user's machine."""
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False


@dataclass(frozen=True, slots=True)
class GenerationSettings:
    vllm_args: tuple[str, ...] = field(repr=False)
    config: ModelFile = NO_FILE
    own_flags: tuple[str, ...] = ()
    require_gpu: bool = False
    hash_model: str | None = None
    max_concurrency: int = 1024
    max_choices: int = MAX_CHOICES
    max_decoded_pixels: int = Limits().max_decoded_pixels
    idle_unload: float = 0
    otlp_traces_endpoint: str | None = None
    chunking: Chunking = field(default_factory=Chunking)
    logs: LogSettings = LogSettings()
