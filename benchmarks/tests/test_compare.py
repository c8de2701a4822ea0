"""The comparison against mock servers that answer well, badly or not at all."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks import compare, report
from benchmarks.servers import Config, Server
from benchmarks.workloads import Vocabulary

VALUES = {"boolean": True, "integer": 7, "string": "x"}


class MockServer(BaseHTTPRequestHandler):
    """The request's `fault` says what goes wrong."""

    def do_GET(self):
        self._answer(json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault, text = body["fault"], "text"
        self.server.bodies.append(body)
        if asked := body.get("response_format"):
            fields = asked["json_schema"]["schema"]["properties"]
            values = VALUES | ({"integer": 1000} if fault == "invalid" else {})
            text = json.dumps(
                {key: each.get("enum", [values[each["type"]]])[0] for key, each in fields.items()}
            )
        short = fault == "short"
        usage = {"prompt_tokens": 5, "completion_tokens": body["max_tokens"] - short}
        events = [
            {"choices": [{"delta": {"content": part}}]} for part in (text[:3], text[3 : -short or None])
        ]
        events.append({"error": "broken"} if fault == "error" else {"choices": [], "usage": usage})
        self._answer("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    def _answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def received():
    return []


@pytest.fixture
def url(received):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockServer) as server:
        server.bodies = received
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_only_valid_and_whole_answers_count_and_a_run_resumes(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Vocabulary, "words", [f"word{number}" for number in range(20)])
    servers, results = tmp_path / "servers.toml", tmp_path / "results.jsonl"
    entries = (
        f'[[server]]\nname = "{fault}"\nurl = "{url}"\nrequest = {{ fault = "{fault}" }}\n'
        + 'group = "peers"\n' * (fault != "none")
        for fault in ("none", "invalid", "short", "error")
    )
    servers.write_text('model = "mock"\n' + "".join(entries))
    options = f"--results {results} --workloads batch json --runs 1 --requests-scale 0.05"
    for _ in range(2):
        compare.main([str(servers), *options.split()])

    records = [json.loads(line) for line in results.read_text().splitlines()]
    assert [(each["workload"], each["server"], each["figures"].get("% valid")) for each in records] == [
        ("batch", "none", None),
        ("batch", "invalid", None),
        ("json", "none", 100),
        ("json", "invalid", 0),
        ("json", "short", 0),
    ]
    complaints = capsys.readouterr().err
    assert "short: FAILED: a stream ended after 127 of 128" in complaints and "broken" in complaints
    assert "| invalid | 0 | ∞ |" in results.with_suffix(".md").read_text()
    assert "<svg" in results.with_suffix(".svg").read_text()


def test_servers_get_the_same_natural_requests_and_none_twice(url, received, tmp_path):
    prompts = [{"category": kind, "text": f"{kind} {n}"} for kind in ("math", "rag", "qa") for n in range(42)]
    prompts += [{"category": "rag", "text": "long " * 700}] * 42
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    tools = [{"function": {"name": "add", "parameters": schema}}]
    tasks = [
        {"kind": kind, "messages": [{"role": "user", "content": f"{kind} {n}"}], "tools": tools}
        for kind in ("simple", "parallel")
        for n in range(42)
    ]
    for name, lines in (("prompts", prompts), ("tool-calls", tasks)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    servers = tmp_path / "servers.toml"
    entries = (f'[[server]]\nname = "{n}"\nurl = "{url}"\nrequest = {{ fault = "{n}" }}\n' for n in "ab")
    servers.write_text('model = "mock"\n' + "".join(entries))
    options = f"{servers} --results {tmp_path}/results.jsonl --workloads chat1 chat16 read args1 args16"
    options += " --requests-scale 0.25"

    with pytest.raises(SystemExit, match="needs --data"):
        compare.main(options.split())
    with pytest.raises(SystemExit, match="too few requests for run 3"):
        compare.main(f"{options} --data {tmp_path} --runs 3".split())
    assert not received
    compare.main(f"{options} --data {tmp_path} --runs 2".split())

    chats = [body for body in received if "messages" in body and "Warming" not in str(body)]
    a, b = (sorted(each["messages"][-1]["content"] for each in chats if each["fault"] == n) for n in "ab")
    assert a == b and len(set(a)) == len(a)
    assert Counter(text.split()[0] for text in a) == {"math": 34, "rag": 2, "simple": 36}
    for body in chats:
        if "response_format" in body:
            assert json.dumps(schema) in body["messages"][0]["content"] and body["show_schema"] is False


def test_requests_name_the_models_in_turn(url, received):
    config = Config("mock", url=url, request={"fault": ""}, models=["a", "b", "c"])
    with Server(config, "mock") as server:
        server.connect().send([{"prompt": "Hi", "max_tokens": 1}] * 6, clients=2)
    assert Counter(body["model"] for body in received) == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize(
    ("workload", "metric", "row"),
    [
        ("batch", "tokens/s", "| ours | 30 | high | 20 | 1.50x |"),
        ("stall", "p99 ms between chunks", "| ours | 30 | low | 10 | 0.33x |"),
    ],
)
def test_the_ratio_is_of_medians_and_to_the_best_peer(workload, metric, row):
    figures = {"ours": [30, 90, 29], "low": [10, 99, 9], "high": [1, 20, 21]}
    same = {"workload": workload, "requests": 3, "seconds": 1}
    same["cpu_seconds"] = {"server": 1, "client": 0, "others": 0}
    records = [
        same | {"server": name, "figures": {metric: value}} for name in figures for value in figures[name]
    ]
    configs = [Config(name, group=None if name == "ours" else "peers") for name in figures]
    assert row in report.table(report.standings(records, configs))
