"""OpenTelemetry spans that continue the caller's trace. Imported only when traces are on."""

import os
import time
from collections.abc import Mapping

from opentelemetry.propagate import extract, inject
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context


class Traces:
    def __init__(self, service: str, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME", service)
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("tokenside")

    def begin(self, name: str, headers: Mapping[str, str], seconds_ago: float) -> Span:
        start = time.time_ns() - int(seconds_ago * 1e9)
        return self._tracer.start_span(name, extract(headers), SpanKind.SERVER, start_time=start)

    @staticmethod
    def headers_within(span: Span) -> dict[str, str]:
        headers: dict[str, str] = {}
        inject(headers, set_span_in_context(span))
        return headers

    @staticmethod
    def end(span: Span, attributes: Mapping[str, str | int | float], failed: bool) -> None:
        span.set_attributes({f"tokenside.{key}": value for key, value in attributes.items()})
        if failed:
            span.set_status(StatusCode.ERROR)
        span.end()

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
