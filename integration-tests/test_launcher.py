"""Starting, refusing to start, and stopping."""

import http.server
import json
import os
import signal
import socket
import stat
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from serving import LAUNCHER, SMOLLM, Server
from traffic import wait_for_health
from wire import answer, connect, head, request
from worker_helpers import eventually


def assert_all_end(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        if not any(map(alive, processes)):
            return
        time.sleep(0.1)
    pytest.fail("a process was left behind")


def refusal(*flags):
    command = [LAUNCHER, "--hostname", "127.0.0.1", "--port", "0", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | OFFLINE)
    assert result.returncode == 1
    assert not result.stdout
    return result.stderr.splitlines()


NO_DEVICES = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": ""}  # or the log would name them
OFFLINE = {"HF_HUB_OFFLINE": "1", "LOG_LEVEL": "warn"} | NO_DEVICES


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a Unix socket
        yield Path(folder)


@pytest.mark.parametrize("model", ["nobody/no-such-model", "/no/such/folder"])
def test_a_wrong_model_id_gives_one_line(model):
    (line,) = refusal("--model-id", model)
    assert model in line


def test_a_busy_port_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        (line,) = refusal("--model-id", SMOLLM, "--port", port := busy.getsockname()[1])
    assert f"{port}: Address already in use" in line


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--tokenizer-config-path", "/no/such/file.json"], "No such file"),
        (["--num-shard", 7], "6 attention heads"),
        (["--num-shard", 2, "--cpu-kernels", "mmx"], "mmx"),
        (["--warper", "mine=no_such_module:Mine"], "No module named 'no_such_module'"),
        (["--max-total-tokens", 200_001], "200000 positions"),
    ],
)
def test_what_the_model_or_machine_cannot_do_gives_one_line(tiny_model, flags, named):
    (line,) = refusal("--model-id", tiny_model, *flags)
    assert named in line


def test_a_start_that_takes_too_long_is_given_up(tiny_model):
    assert "0.01 s (--start-timeout)" in refusal("--model-id", tiny_model, "--start-timeout", 0.01)[-1]


def test_ctrl_c_stops_everything(tiny_model, sockets):
    flags = ["--num-shard", 2, "--shard-uds-path", sockets / "s", "--cpu-kernels", "portable"]
    with Server(tiny_model, *flags) as server:
        assert server.http.get("/info").json()["kernels"] == "portable"
        assert len(server.children) == 3
        (folder,) = sockets.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        launcher = psutil.Process(server.process.pid)
        everyone = [launcher, *launcher.children(recursive=True)]
        opened = [each for process in everyone for each in process.net_connections("inet")]
        assert [each.laddr for each in opened if not each.raddr] == [("127.0.0.1", server.http.base_url.port)]
        named = {each.laddr for process in everyone for each in process.net_connections("unix")} - {""}
        assert named == {str(folder / f"shard-{rank}") for rank in range(2)}
        # Memory that has no name can't be left behind.
        mapped = {each.path for process in server.children for each in process.memory_maps()}
        assert not [path for path in mapped if path.startswith(("/dev/shm/", "/SYSV"))]

        events = server.stream("a", ignore_eos=True)
        next(events)
        server.process.send_signal(signal.SIGINT)
        assert list(events)[-1] == {"error": "the server is shutting down", "error_type": "generation"}
        assert server.process.wait(30) == 0
        assert_all_end(server.children)
        assert not list(sockets.iterdir())
        assert "Traceback" not in server.log


def test_ctrl_c_stops_a_download(tmp_path, tiny_model):
    files = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    downloading, finished = threading.Event(), threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        """Has one model, whose weights never arrive."""

        def do_HEAD(self):
            self.send_response(200)
            self.send_header("x-repo-commit", "0" * 40)
            self.send_header("etag", Path(self.path).stem)
            self.send_header("content-length", str(len(self.body())))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.path.endswith(".safetensors"):
                downloading.set()
                finished.wait(120)
            else:
                self.wfile.write(self.body())

        def body(self):
            if "/tree/" in self.path:
                return json.dumps(
                    [{"type": "file", "path": n, "size": len(data), "oid": "1"} for n, data in files.items()]
                ).encode()
            if "/api/" in self.path:
                siblings = [{"rfilename": name} for name in files]
                return json.dumps({"id": "a/b", "sha": "0" * 40, "siblings": siblings}).encode()
            return files[Path(self.path).name]

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        launcher = subprocess.Popen([LAUNCHER, "--model-id", "a/b", "--port", "0"], env=env)
        try:
            assert downloading.wait(60)
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(30) == 0
        finally:
            finished.set()
            launcher.kill()
            hub.shutdown()


def test_sigterm_refuses_new_work_and_lets_open_requests_finish(tiny_model):
    with Server(tiny_model) as server, connect(server, (whole := request(max_new_tokens=3))[:-1]) as upload:
        events = server.stream("a", ignore_eos=True, max_new_tokens=1500)
        next(events)
        server.process.terminate()
        wait_for_health(server, 503)
        late = server.post("a")
        assert (late.status_code, late.json()["error_type"]) == (503, "draining")
        assert server.http.post("/v1/completions", json={}).json()["error"]["type"] == "server_error"
        assert list(events)[-1]["index"] == 1500
        upload.sendall(whole[-1:])
        assert answer(upload).status == 200
        assert server.process.wait(30) == 0
        assert_all_end(server.children)


@pytest.mark.slow
def test_what_is_open_when_the_drain_ends_gets_an_error(tiny_model):
    with Server(tiny_model, "--graceful-termination-timeout", 1) as server, connect(server, head(9)):
        events = server.stream("a", ignore_eos=True)
        next(events)
        server.process.terminate()
        assert list(events)[-1] == {"error": "the server is shutting down", "error_type": "generation"}
        assert server.process.wait(30) == 0
        assert_all_end(server.children)


def test_nothing_outlives_a_killed_launcher_even_if_it_is_frozen(tiny_model, sockets):
    with Server(tiny_model, "--shard-uds-path", sockets / "s") as server:
        for child in server.children:
            child.suspend()
        server.process.kill()
        assert_all_end(server.children)
        assert not list(sockets.iterdir())


def test_nothing_outlives_a_launcher_that_is_killed_while_a_loading_shard_holds_the_gil(
    tiny_model, sockets, tmp_path
):
    # Calls through PyDLL keep the GIL.
    (tmp_path / "stuck.py").write_text("import ctypes\nopen('stuck', 'w')\nctypes.PyDLL(None).sleep(100)")
    flags = ["--port", "0", "--shard-uds-path", sockets / "s", "--warper", "stuck=stuck:Stuck"]
    with subprocess.Popen([LAUNCHER, "--model-id", tiny_model, *flags], cwd=tmp_path) as launcher:
        try:
            eventually((tmp_path / "stuck").exists)
            children = psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    assert_all_end(children)
    assert not list(sockets.iterdir())
