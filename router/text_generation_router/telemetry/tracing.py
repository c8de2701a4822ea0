"""OpenTelemetry traces over OTLP/gRPC. Spans are written when a request has ended, so steps pay nothing."""

import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from text_generation_router.telemetry.request_stats import Fields, RequestStats

_EXPORT_SECONDS = 3  # less than the router gets to stop


class OtlpTracer:
    def __init__(self, endpoint: str, service: str) -> None:
        self._provider = TracerProvider(resource=Resource.create({SERVICE_NAME: service}))
        exporter = OTLPSpanExporter(
            endpoint if "://" in endpoint else f"http://{endpoint}", timeout=_EXPORT_SECONDS
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("text-generation-server")

    def __call__(self, stats: RequestStats, fields: Fields, now: float) -> None:
        offset = time.time() - time.perf_counter()

        def clock(moment: float) -> int:
            return int((moment + offset) * 1e9)

        whole = self._tracer.start_span(
            f"POST {stats.route}",
            TraceContextTextMapPropagator().extract({"traceparent": stats.traceparent}),
            trace.SpanKind.SERVER,
            fields,
            start_time=clock(stats.received_at),
        )
        if stats.failure:
            whole.set_status(trace.StatusCode.ERROR, stats.failure)
        inside = trace.set_span_in_context(whole)
        for name, (start, end) in stats.phases(now).items():
            self._tracer.start_span(name, inside, start_time=clock(start)).end(clock(end))
        whole.end(clock(now))

    def close(self) -> None:
        """Sends what is left."""
        self._provider.shutdown()
