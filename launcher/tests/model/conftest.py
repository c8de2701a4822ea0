"""A Hub on loopback, on which every repository has the same files."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "c0" * 20


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.paths.append(path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in path:
            listed = [{"type": "file", "path": n, "size": self.size(n), "oid": etag(n)} for n in files]
            body = json.dumps(listed).encode()
        elif "/api/" in path:
            siblings = [{"rfilename": n} for n in files]
            body = json.dumps({"id": "a/b", "sha": self.server.commit, "siblings": siblings}).encode()
        else:
            body = self.content(name)
        missing, part = name and name not in files, self.server.has_ranges and self.headers["range"]
        if part:
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_response(404 if missing else 206 if part else 200)
        if missing:
            self.send_header("x-error-code", "EntryNotFound")
        self.send_header("x-repo-commit", self.server.commit)
        self.send_header("etag", etag(name))
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        if self.headers["range"]:
            self.server.ranged_bytes += len(body)
        elif name:
            self.server.fetched.append(name)
        with contextlib.suppress(ConnectionError):  # the client may want only the start
            self.wfile.write(body)

    def content(self, name):
        content = self.server.contents.get(name, "{}")
        return content.encode() if isinstance(content, str) else content

    def size(self, name):
        return self.server.sizes.get(name) or len(self.content(name))

    def log_message(self, *_):
        pass


def etag(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.contents, server.fetched, server.paths = [], {}, [], []
        server.commit, server.sizes, server.has_ranges, server.ranged_bytes = COMMIT, {}, True, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield server
        server.shutdown()
