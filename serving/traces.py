"""OpenTelemetry spans that continue the caller's trace. Imported only when traces are on."""

import os
import time
from collections.abc import Mapping

from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode


class Traces:
    def __init__(self, service: str, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME", service)
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("tokenside")

    def record(
        self,
        name: str,
        headers: Mapping[str, str],
        seconds: float,
        attributes: Mapping[str, str | int | float],
        failed: bool,
    ) -> None:
        """Records a call that has just ended."""
        end = time.time_ns()
        span = self._tracer.start_span(
            name,
            context=extract(headers),
            kind=SpanKind.SERVER,
            attributes={f"tokenside.{key}": value for key, value in attributes.items()},
            start_time=end - int(seconds * 1e9),
        )
        if failed:
            span.set_status(StatusCode.ERROR)
        span.end(end)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    # The variable and its default are those that vLLM follows.
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=2)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(
        endpoint, insecure=not endpoint.startswith("https"), timeout=2
    )
