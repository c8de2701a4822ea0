"""Metrics as Prometheus' own parser reads them, the log, and traces as a collector gets them."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from serving import Server

TGI_COUNTERS = """request_count request_success request_failure batch_concat batch_inference_count
    batch_inference_success batch_inference_failure"""
TGI_GAUGES = (
    "queue_size batch_current_size batch_current_max_tokens batch_max_total_tokens batch_total_tokens"
)
TGI_HISTOGRAMS = """request_duration request_validation_duration request_queue_duration
    request_inference_duration request_mean_time_per_token_duration request_input_length
    request_generated_tokens request_max_new_tokens batch_next_size batch_inference_duration
    batch_forward_duration batch_decode_duration batch_filter_duration batch_concat_duration"""
SECRET = "a prompt that no log may show"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context):
        self.batches += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    listener, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    collector.url = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield collector
    listener.stop(0)


@pytest.fixture(scope="module")
def server(tiny_model, collector):
    flags = ["--json-output", "--otlp-endpoint", collector.url, "--otlp-service-name", "ours"]
    with Server(tiny_model, *flags, "--max-batch-size", 1) as running:
        yield running


def scrape(server):
    """By name and label values. The parser adds `_total` to counters."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name.removesuffix("_total"), *each.labels.values()): each.value for each in samples}


def eventually(find):
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_tgis_metrics_have_its_names_types_and_buckets(server):
    text = server.http.get("/metrics").text
    for kind, names in (("counter", TGI_COUNTERS), ("gauge", TGI_GAUGES), ("histogram", TGI_HISTOGRAMS)):
        for name in names.split():
            assert f"# TYPE tgi_{name} {kind}\n" in text
    assert "\ntgi_request_count 0\n" in text
    bounds = [float(key[1]) for key in scrape(server) if key[0] == "tgi_request_duration_bucket"]
    assert bounds == pytest.approx([*(0.0001 * 1.5**k for k in range(1, 36)), float("inf")])


def test_the_counts_are_those_of_the_requests(server):
    before = scrape(server)
    prompt = "word " * 40
    plain = server.generate(prompt, max_new_tokens=7, ignore_eos=True, warpers=[{"name": "dry"}])
    forced = server.generate(prompt, grammar={"type": "regex", "value": "[ab] is the whole answer"})
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "n": 2, "ignore_eos": True}
    assert server.http.post("/v1/chat/completions", json=chat).status_code == 200
    assert server.post("a", temperature=-1).status_code == 422
    assert server.post("a", route="/tokenize").status_code == 200

    gained = {key: value - before.get(key, 0) for key, value in scrape(server).items()}
    assert gained["tgi_request_count",] == 4
    assert gained["tgi_request_success",] == gained["tgi_request_first_token_duration_count",] == 3
    assert gained["tgi_request_failure", "validation"] == 1
    tokens = sum(answer["details"]["generated_tokens"] for answer in (plain, forced)) + 2 * 3
    assert gained["tgi_request_generated_tokens_sum",] == tokens
    assert gained["tgi_request_duration_bucket", "+Inf"] == 3
    assert gained["tgi_prefix_cache_hit_tokens",] >= 32
    assert gained["tgi_grammar_compile_duration_count",] == 1
    assert 3 <= gained["tgi_grammar_forced_tokens",] < forced["details"]["generated_tokens"]
    assert gained["tgi_grammar_mask_seconds",] > 0 < gained["tgi_warper_seconds", "dry"]
    assert gained["tgi_batch_inference_success", "prefill"] == 4
    assert (
        gained["tgi_batch_inference_count", "decode"]
        == gained["tgi_batch_forward_duration_count", "decode"]
        > 6
    )


def test_the_gauges_follow_the_load(server, tiny_model):
    def gauges():
        values = scrape(server)
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        running, waiting, usage = (values[f"vllm:{name}", str(tiny_model)] for name in names)
        assert (running, waiting) == (values["tgi_batch_current_size",], values["tgi_queue_size",])
        return running, waiting, usage > 0

    dropped = scrape(server)["tgi_request_failure", "dropped"]
    body = {"inputs": "a", "parameters": {"ignore_eos": True, "max_new_tokens": 100_000}}
    with (
        server.http.stream("POST", "/generate_stream", json=body),
        server.http.stream("POST", "/generate_stream", json=body),
    ):
        eventually(lambda: gauges() == (1, 1, True))
    eventually(lambda: gauges() == (0, 0, False))
    assert scrape(server)["tgi_request_failure", "dropped"] == dropped + 2


def test_each_request_has_one_log_line_with_its_id_and_without_its_text(server):
    def send(request_id, **parameters):
        body = {"inputs": SECRET, "parameters": {"max_new_tokens": 2, "ignore_eos": True} | parameters}
        return server.http.post("/generate", json=body, headers={"x-request-id": request_id})

    def line_of(response):
        (line,) = eventually(
            lambda: [
                line
                for line in map(json.loads, server.log.splitlines())
                if line.get("id") == response.headers["x-request-id"]
            ]
        )
        return line

    assert line_of(send("mine-1")).items() >= {"id": "mine-1", "status": 200, "generated_tokens": 2}.items()
    refused = line_of(send(f"not an id: {SECRET}", warpers=[{"name": SECRET}]))
    assert (refused["status"], refused["error"], refused["route"]) == (422, "validation", "/generate")
    assert SECRET not in server.log


def test_a_trace_continues_the_clients_and_is_sent_before_the_server_stops(server, collector):
    body = {"inputs": SECRET, "parameters": {"max_new_tokens": 2}}
    server.http.post("/generate", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    spans = [span for batch in collector.batches for scope in batch.scope_spans for span in scope.spans]
    ours = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    whole = ours.pop("POST /generate")
    assert whole.parent_span_id.hex() == PARENT
    assert list(ours) == ["validation", "queue", "inference"]
    for part in ours.values():
        assert part.parent_span_id == whole.span_id
        assert whole.start_time_unix_nano <= part.start_time_unix_nano <= part.end_time_unix_nano
    assert abs(whole.end_time_unix_nano / 1e9 - time.time()) < 120
    assert '"ours"' in str(collector.batches[0].resource)
    assert SECRET not in str(collector.batches)
