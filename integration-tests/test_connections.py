"""Clients that are too many, too slow or too wordy are refused, and cost the others nothing."""

import json
import select
import time
from contextlib import ExitStack
from itertools import islice

import pytest
from serving import Server
from wire import answer, connect, head, refusal, request
from worker_helpers import eventually

PROBE = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
WORDY = {"ignore_eos": True, "top_n_tokens": 64}  # 5 kB a token


@pytest.fixture(scope="module")
def server(tiny_model):
    """It runs one request at a time, so one that was not cancelled would block the next."""
    timeouts = ["--header-timeout", 3, "--body-timeout", 3, "--keep-alive-timeout", 1, "--write-timeout", 2]
    sizes = ["--payload-limit", 300_000, "--max-buffered-bytes", 300_000, "--max-connections", 20]
    with Server(tiny_model, *timeouts, *sizes, "--max-batch-size", 1) as running:
        yield running
        assert "Traceback" not in running.log


def assert_serves(server):
    assert server.generate("a", max_new_tokens=2, ignore_eos=True)["details"]["generated_tokens"] == 2


def probe_with(headers):
    return PROBE[:-2] + headers + b"\r\n"


def test_headers_up_to_the_limits_are_read(server):
    for headers in (b"a: b\r\n" * 255, b"a: " + b"b" * 65_000 + b"\r\n"):
        with connect(server, probe_with(headers)) as connection:
            assert answer(connection).status == 200


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (probe_with(b"a: b\r\n" * 256), "256 headers (--max-headers)"),
        (probe_with(b"a: " + b"b" * 66_000 + b"\r\n"), "65536 bytes (--max-header-bytes)"),
        (PROBE[:-2] + b"endless: " + b"b" * 5_000_000, "--max-header-bytes"),
        (b"GET /" + b"b" * 5_000_000, "--max-header-bytes"),
        (
            b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\ntrailer: "
            + b"b" * 5_000_000,
            "--max-header-bytes",
        ),
    ],
    ids=["many", "long", "endless", "url", "trailer"],
)
def test_headers_past_the_limits_get_a_431(server, sent, named):
    with connect(server, sent) as connection:
        assert named in refusal(connection, 431)
        assert connection.recv(1) == b""


def test_refusals_of_the_connection_have_the_routes_shape(server):
    with connect(server, head(0, "/v1/completions", "a: b\r\n" * 300)) as connection:
        assert refusal(connection, 431)["type"] == "invalid_request_error"
    with connect(server, b"\x16\x03\x01 no HTTP") as connection:
        assert "not valid HTTP" in refusal(connection, 400)


def test_a_body_that_is_declared_too_large_is_refused_unread(server):
    with connect(server, head(10**12, more="expect: 100-continue\r\n")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with connect(server, head(20_000_000, more="connection: close\r\n") + b" " * 20_000_000) as connection:
        assert "20000000 bytes, and the limit is 300000 (--payload-limit)" in refusal(connection, 413)
        assert connection.recv(1) == b""


def test_stalled_clients_are_timed_out_and_a_steady_one_is_not(server):
    whole = request(max_new_tokens=1)
    with (
        connect(server) as silent,
        connect(server, PROBE[:-2] + b"a: ") as dripping,
        connect(server, whole[:-5]) as stalled,
        connect(server, PROBE) as idle,
        connect(server, whole[:-40]) as steady,
    ):
        assert answer(idle).status == 200
        for byte in whole[-40:]:
            time.sleep(0.1)
            steady.sendall(bytes([byte]))
            if not select.select([dripping], [], [], 0)[0]:
                dripping.sendall(b"b")
        assert answer(steady).status == 200
        assert "3 s (--header-timeout)" in refusal(silent, 408)
        assert "3 s (--header-timeout)" in refusal(dripping, 408)
        assert "3 s (--body-timeout)" in refusal(stalled, 408)
        assert idle.recv(1) == b""


def test_a_connection_is_used_again_but_not_for_pipelined_requests(server):
    with connect(server, PROBE) as connection:
        assert answer(connection).getheader("connection") is None
        connection.sendall(request(max_new_tokens=1) + PROBE * 3)
        assert answer(connection).getheader("connection") == "close"
        assert connection.recv(1) == b""
    with connect(server, request("/generate_stream", ignore_eos=True) + PROBE) as endless:
        assert endless.recv(12) == b"HTTP/1.1 200"
    assert_serves(server)


def test_connections_past_the_limit_get_a_429_but_probes_are_answered(server):
    with ExitStack() as held:
        for _ in range(20):
            connection = held.enter_context(connect(server, request("/generate_stream", ignore_eos=True)))
            assert connection.recv(12) in (b"HTTP/1.1 200", b"HTTP/1.1 429")
        with connect(server, request(max_new_tokens=1)) as connection:
            assert "20 connections (--max-connections)" in refusal(connection, 429)
        assert server.http.get("/health").status_code == 200
    eventually(lambda: server.post("").status_code == 422)
    assert_serves(server)


def test_large_bodies_share_a_budget_that_small_ones_are_outside_of(server):
    body = json.dumps({"inputs": "a", "parameters": {"ignore_eos": True}}).encode().ljust(290_000)
    with connect(server, head(len(body), "/generate_stream") + body) as holder:
        assert holder.recv(12) == b"HTTP/1.1 200"
        with connect(server, head(len(body)) + body) as connection:
            assert "300000 bytes of bodies (--max-buffered-bytes)" in refusal(connection, 429)
        assert server.http.post("/tokenize", content=body[:60_000]).status_code == 200
    eventually(lambda: server.http.post("/tokenize", content=body).status_code == 200)


def test_a_client_that_stops_reading_is_dropped(server):
    with connect(server, request("/generate_stream", **WORDY), receive_buffer=4096) as stuck:
        assert stuck.recv(12) == b"HTTP/1.1 200"
        assert_serves(server)
    assert "it has read nothing for 2 s (--write-timeout)" in server.log


@pytest.mark.slow
def test_a_client_that_falls_behind_holds_nobody_up_and_is_dropped(tiny_model):
    with Server(tiny_model, "--max-unsent-bytes", 100_000, "--write-timeout", 600) as server:
        events = server.stream("b", ignore_eos=True)
        with connect(server, request("/generate_stream", **WORDY), receive_buffer=4096):
            while "100000 bytes behind its stream (--max-unsent-bytes)" not in server.log:
                assert sum("token" in event for event in islice(events, 100)) == 100
        assert "token" in next(events)
        events.close()
        whole = server.generate("a", max_new_tokens=100, **WORDY)  # one answer may be larger
        assert len(json.dumps(whole)) > 100_000
