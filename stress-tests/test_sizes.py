"""Input past each default limit is refused at once, and what is within them costs in proportion."""

import json
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from openai_routes import CHAT, COMPLETIONS, user
from serving import Server
from wire import answer, connect, head
from worker_helpers import eventually, long_grammar, workers_below

MEMORY_CAP = 1 << 30  # that the router and the shard may each grow by
DEADLINE = 20  # seconds for a compile, by default


@pytest.fixture(scope="module")
def server(tiny_model):

    with Server(tiny_model, "--max-batch-total-tokens", 65_536, "--grammar-workers", 1) as running:
        for child in running.children:  # only now, as a shard reserves far more than it touches
            cap = int(mib_of(child, "VmData") * 2**20) + MEMORY_CAP
            child.rlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
        yield running
        assert "Traceback" not in running.log
        assert "Restarting" not in running.log


def posted(body, route=CHAT):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(len(body), route) + body


def chat(**fields):
    return posted({"messages": user("a"), "max_tokens": 4, "show_schema": False} | fields)


def under(kind, value):
    return chat(grammar={"type": kind, "value": value})


def optional(count):
    return under(
        "json", {"type": "object", "properties": {f"k{i}": {"type": "integer"} for i in range(count)}}
    )


def enum(count):
    return under("json", {"enum": [f"value {i}" for i in range(count)]})


def tools(count):
    """On /generate, which leaves them out of the prompt."""
    schemas = [{"type": "object", "properties": {f"k{i}": {"type": "string"}}} for i in range(count)]
    listed = [{"function": {"name": f"f{i}", "parameters": schema}} for i, schema in enumerate(schemas)]
    return posted({"inputs": "a", "parameters": {"tools": listed, "max_new_tokens": 4}}, "/generate")


def prompt(tokens):
    return posted({"prompt": f"{tokens}" + " word" * tokens, "max_tokens": 1}, COMPLETIONS)


# What the refusal must mention, and the request.
PAST = [
    ("--payload-limit", lambda: posted(b" " * (2**25 + 1))),
    ("--max-body-values", lambda: posted(b'{"a": [' + b"[]," * 11_000_000 + b"0]}")),
    ("200 levels", lambda: posted(b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}")),
    ("--max-header-bytes", lambda: head(0, more=f"a: {'b' * 2**24}\r\n")),
    ("--max-headers", lambda: head(0, more="a: b\r\n" * 10**6)),
    ("--max-input-tokens", lambda: prompt(70_000)),
    ("--max-input-tokens", lambda: prompt(6_000_000)),
    ("--max-input-tokens", lambda: chat(messages=user("word " * 6_000_000))),
    ("--max-total-tokens", lambda: posted({"prompt": [5] * 65_000, "max_tokens": 1000}, COMPLETIONS)),
    ("--max-concurrent-requests", lambda: posted({"prompt": ["a"] * 1024, "n": 128}, COMPLETIONS)),
    ("--max-messages", lambda: chat(messages=user("a") * 16_385)),
    ("--max-stop-sequences", lambda: chat(stop=["a"] * 65)),
    ("--max-stop-length", lambda: chat(stop="a" * 1025)),
    ("--max-stop-token-ids", lambda: chat(stop_token_ids=list(range(257)))),
    ("--max-best-of", lambda: chat(n=129)),
    ("--max-client-batch-size", lambda: posted({"prompt": ["a"] * 1025}, COMPLETIONS)),
    ("--max-top-n-tokens", lambda: chat(logprobs=True, top_logprobs=65)),
    ("--max-tools", lambda: tools(1025)),
    ("--max-tool-name-length", lambda: chat(tools=[{"function": {"name": "f" * 257}}])),
    ("--max-warpers", lambda: chat(warpers=[{"name": "dry"}] * 17)),
    ("--max-warper-bytes", lambda: chat(warpers=[{"name": "dry", "params": {"a": "b" * 2**16}}])),
    ("--max-schema-bytes", lambda: under("json", {"title": "a" * 2**22})),
    ("--max-schema-depth", lambda: under("json", '{"items": ' * 129 + "{}" + "}" * 129)),
    ("--max-schema-properties", lambda: optional(50_001)),
    ("--max-enum-values", lambda: enum(100_001)),
    ("--max-regex-bytes", lambda: under("regex", "a" * (2**18 + 1))),
    ("--max-ebnf-bytes", lambda: under("ebnf", "a" * (2**20 + 1))),
    ("--max-choice-bytes", lambda: under("choice", ["a" * 2**23])),
    ("at most", lambda: under("regex", f"a{{0,{2**31}}}")),
]


def timed(server, sent):
    start = time.monotonic()
    with connect(server, sent) as connection:
        return answer(connection), time.monotonic() - start


def processes_of(server):
    eventually(lambda: workers_below(server.process.pid))
    return psutil.Process(server.process.pid).children(recursive=True)


def mib_of(process, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def peak_mib(process):
    return mib_of(process, "VmHWM")


def cost(server, sent):
    """The processor seconds, and the MiB by which the processes' peaks passed their sizes before."""
    before = processes_of(server)
    for process in before:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    sizes = {process: peak_mib(process) for process in before}
    seconds = sum(sum(process.cpu_times()[:4]) for process in before)
    with ThreadPoolExecutor(1) as pool:
        running, peaks = pool.submit(timed, server, sent), {}
        while True:  # a compiling process that has grown is replaced, so it must be watched
            ended = running.done()
            for process in before:
                with suppress(OSError, TypeError):
                    peaks[process] = peak_mib(process)
            if ended:
                break
            time.sleep(0.01)
    assert (response := running.result()[0]).status == 200, response.content
    seconds = sum(sum(process.cpu_times()[:4]) for process in processes_of(server)) - seconds
    return seconds, sum(peaks[process] - sizes[process] for process in before)


@pytest.mark.parametrize(("make", "usual"), [(prompt, 500), (optional, 500), (enum, 5000), (tools, 100)])
def test_ten_times_the_size_costs_in_proportion(server, make, usual):
    cost(server, make(3))
    (seconds, mib), (more_seconds, more_mib) = (cost(server, make(size)) for size in (usual, 10 * usual))
    print(
        f"\n{make.__name__}, {usual} to {10 * usual}: "
        f"{seconds:.2f} to {more_seconds:.2f} processor seconds, {mib:.0f} to {more_mib:.0f} MiB."
    )
    # Twice linear, above a floor for the noise. Attention over a prompt needs up to the square.
    assert more_seconds < (100 if make is prompt else 20) * max(seconds, 0.05)
    assert more_mib < 20 * max(mib, 8)


def test_input_past_each_limit_is_refused_within_a_second(server, probing):
    waits = []
    processes_of(server)
    with probing(server) as probes:
        for named, make in PAST:
            response, seconds = timed(server, make())
            assert response.status in (400, 413, 422, 431), named
            assert named in response.content.decode()
            waits.append((seconds, named))
    slowest = ", ".join(f"{named} {seconds:.2f} s" for seconds, named in sorted(waits, reverse=True)[:4])
    print(f"\n{len(waits)} refusals. The slowest: {slowest}. /health answered within {max(probes):.2f} s.")
    print(f"No process passed {max(map(peak_mib, processes_of(server))):.0f} MiB.")
    assert max(waits)[0] < 1


def test_the_largest_object_compiles_and_harder_grammars_are_refused_by_the_deadline(server):
    response, seconds = timed(server, optional(10_000))
    assert response.status == 200, response.content
    print(f"\n10,000 optional properties were served in {seconds:.1f} s.")
    for name, sent in [
        ("50,000 optional properties", optional(50_000)),
        ("1 MB of recursive rules", chat(grammar=long_grammar("a", 19_000))),
    ]:
        processes_of(server)
        response, seconds = timed(server, sent)
        message = json.loads(response.content)["error"]["message"]
        print(f"{name} were refused in {seconds:.1f} s: {message}")
        assert response.status == 400
        assert seconds < DEADLINE + 2


def test_health_answers_beside_the_bodies_that_are_slowest_to_parse(server, probing):
    sent = posted({"instances": [{"inputs": "a"}] * 260_000}, "/vertex")
    with probing(server) as probes, ThreadPoolExecutor(6) as pool:
        for response, _ in pool.map(timed, [server] * 6, [sent] * 6):
            assert b"--max-client-batch-size" in response.content
    print(f"\nBeside six bodies of 520,000 values, /health answered within {max(probes):.2f} s.")
    assert max(probes) < 3
