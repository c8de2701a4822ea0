"""The comparison against mock servers that answer well, badly or not at all."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks import compare, report
from benchmarks.servers import Config
from benchmarks.workloads import Vocabulary

VALUES = {"boolean": True, "integer": 7, "string": "x"}


class MockServer(BaseHTTPRequestHandler):
    """The request's `fault` says what goes wrong."""

    def do_GET(self):
        self._answer(json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault, text = body["fault"], "text"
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
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockServer) as server:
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
    options = f"--results {results} --workloads single json1 --runs 1 --requests-scale 0.05"
    for _ in range(2):
        compare.main([str(servers), *options.split()])

    records = [json.loads(line) for line in results.read_text().splitlines()]
    assert [(each["workload"], each["server"], each["figures"].get("% valid")) for each in records] == [
        ("single", "none", None),
        ("single", "invalid", None),
        ("json1", "none", 100),
        ("json1", "invalid", 0),
        ("json1", "short", 0),
    ]
    complaints = capsys.readouterr().err
    assert "short: FAILED: a stream ended after 127 of 128" in complaints and "broken" in complaints
    assert "| invalid | 0 | ∞ |" in results.with_suffix(".md").read_text()
    assert "<svg" in results.with_suffix(".svg").read_text()


@pytest.mark.parametrize(
    ("workload", "metric", "row"),
    [
        ("single", "tokens/s", "| ours | 30 | high | 20 | 1.50x |"),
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
