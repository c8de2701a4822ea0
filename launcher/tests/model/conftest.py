"""A Hub on loopback, on which every repository has the same files."""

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
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(self.content(n)), "oid": etag(n)} for n in files]
            )
        elif "/api/" in path:
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]})
        else:
            body = self.content(name)
        missing = name and name not in files
        self.send_response(404 if missing else 200)
        if missing:
            self.send_header("x-error-code", "EntryNotFound")
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("etag", etag(name))
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        if name:
            self.server.fetched.append(name)
        self.wfile.write(body.encode())

    def content(self, name):
        return self.server.contents.get(name, "{}")

    def log_message(self, *_):
        pass


def etag(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.contents, server.fetched, server.paths = [], {}, [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield server
        server.shutdown()
