"""Fetching, against a server on the loopback interface. Names are looked up in a table, never in DNS."""

import asyncio
import gc
import gzip
import logging
import socket
import ssl
from contextlib import suppress
from typing import NamedTuple

import pytest
import trustme
import uvloop

from text_generation_router.images.fetch import ImageFetcher
from text_generation_router.images.image import FetchError, FileTooLarge

LIMIT = 100
NAME = "images.test"
OK = b"HTTP/1.1 200 OK\r\n"
IMAGE = OK + b"Content-Length: 5\r\n\r\nimage"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
HINT = b"HTTP/1.1 103 Early Hints\r\n\r\n"
ZEROS = gzip.compress(bytes(50_000))  # to less than the limit


def redirect(location, status=302, more=""):
    return f"HTTP/1.1 {status} Moved\r\n{more}Location: {location}\r\n\r\n".encode()


# The server hangs up after these.
ANSWERS = {
    "/plain": IMAGE,
    "/a%20b?c=%C3%A9": IMAGE,
    "/a/../b%2F?signature=a%2Bb+c": IMAGE,
    "/chunked": CHUNKED + b"2\r\nim\r\n3\r\nage\r\n0\r\n\r\n",
    "/unframed": OK + b"\r\nimage",
    "/hinted": HINT + IMAGE,
    "/many-headers": OK + b"X: %s\r\n" % (b"y" * 65_000) + b"\r\nimage",
    "/full": OK + b"Content-Length: 100\r\n\r\n" + bytes(LIMIT),
    "/compressed": OK + b"Content-Encoding: gzip\r\n\r\n" + ZEROS,
    **{f"/moved-{status}": redirect("plain", status) for status in (301, 302, 303, 307, 308)},
    **{f"/hops-{hops}": redirect(f"hops-{hops - 1}") for hops in range(1, 5)},
    "/hops-0": IMAGE,
    "/cookie": redirect("plain", more="Set-Cookie: session=1\r\n"),
    "/away": redirect(f"http://{NAME}:PORT/plain"),
    "/to-port": redirect("http://127.0.0.1:OTHER/plain"),
    "/to-ftp": redirect("ftp://127.0.0.1:PORT/plain"),
    "/to-user": redirect("http://name:word@127.0.0.1:PORT/plain"),
    "/to-nowhere": redirect(""),
    "/missing": b"HTTP/1.1 404 Not Found\r\n\r\n",
    "/cut": OK + b"Content-Length: 50\r\n\r\nimage",
    "/cut-chunks": CHUNKED + b"2\r\nim\r\n",
    "/empty": b"",
    "/garbage": b"hello\r\n",
    "/headers": OK + b"X: y\r\n" * 50_000,
    "/hints": HINT * 5000 + IMAGE,
    "/framing": CHUNKED + (b"1;" + b"x" * 20_000 + b"\r\ni\r\n") * 5 + b"0\r\n\r\n",
}
# After these it waits for the client to hang up.
UNFINISHED = {
    "/silent": b"",
    "/stalled": OK + b"Content-Length: 50\r\n\r\nimage",
    "/announced": OK + b"Content-Length: 101\r\n\r\n",
    "/long": OK + b"\r\n" + bytes(LIMIT + 1),
    "/long-chunks": CHUNKED + b"65\r\n" + bytes(LIMIT + 1),
    "/moved-with-body": redirect("plain", more="Content-Length: 1000000\r\n"),
}


class Request(NamedTuple):
    target: str
    headers: dict


class Host:
    """In URLs and entries, PORT stands for its port, and OTHER for one of ours that refuses connections."""

    def __init__(self):
        self.requests, self.looked_up = [], []
        self.addresses = ["127.0.0.1"]  # of every name
        self.tls = None
        self.pause = 0  # before each answer
        self.reads = True

    @property
    def targets(self):
        return [request.target for request in self.requests]

    def fetch(self, url, hosts=("127.0.0.1",), seconds=30):
        """Fails unless the client closes each of its connections itself."""
        gc.disable()
        try:
            with socket.socket() as closed, socket.socket() as self._second_address:
                closed.bind(("127.0.0.1", 0))
                self.other = closed.getsockname()[1]
                return uvloop.run(self._fetch(url, hosts, seconds))
        finally:
            gc.enable()

    async def _fetch(self, url, hosts, seconds):
        self._handlers = []
        asyncio.get_running_loop().getaddrinfo = self._look_up
        async with await asyncio.start_server(self._answer, "127.0.0.1", 0, ssl=self.tls) as server:
            self.port = server.sockets[0].getsockname()[1]
            self._second_address.bind(("127.0.0.2", self.port))  # it refuses connections too
            fetcher = ImageFetcher(map(self._with_ports, hosts), seconds)
            try:
                return await fetcher.get(self._with_ports(url), LIMIT)
            finally:
                await asyncio.wait_for(asyncio.gather(*self._handlers), 30)

    def _with_ports(self, text):
        return text.replace("PORT", str(self.port)).replace("OTHER", str(self.other))

    async def _look_up(self, host, port, **_):
        self.looked_up.append(host)
        addresses = [host] if host == "127.0.0.1" else self.addresses
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in addresses]

    async def _answer(self, reader, writer):
        self._handlers.append(asyncio.current_task())
        with suppress(ConnectionError, asyncio.IncompleteReadError):  # the client may leave at any point
            await self._converse(reader, writer)
        writer.close()

    async def _converse(self, reader, writer):
        if self.reads:
            start, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            target = start.split()[1]
            self.requests.append(Request(target, dict(field.split(": ", 1) for field in fields)))
            await asyncio.sleep(self.pause)
            if not writer.is_closing():
                answer = (ANSWERS | UNFINISHED)[target].decode("latin-1")
                writer.write(self._with_ports(answer).encode("latin-1"))
        if not self.reads or target in UNFINISHED:
            await reader.read()


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def secure_host(host, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    host.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(NAME).configure_cert(host.tls)
    return host


@pytest.mark.parametrize(
    "path",
    [
        *("/plain", "/a b?c=é", "/a/../b%2F?signature=a%2Bb+c", "/plain#part", "/chunked", "/unframed"),
        *("/hinted", "/many-headers", "/hops-3", "/moved-with-body"),
        *(f"/moved-{status}" for status in (301, 302, 303, 307, 308)),
    ],
)
def test_a_listed_host_is_fetched(host, path):
    assert host.fetch(f"http://127.0.0.1:PORT{path}") == b"image"


@pytest.mark.parametrize("written", [NAME, "Images.Test."])
def test_a_name_is_looked_up_once_and_may_lead_to_a_private_address_that_is_listed(host, written):
    assert host.fetch(f"http://{written}:PORT/plain", [NAME.upper(), "127.0.0.1:PORT"]) == b"image"
    assert host.looked_up == [NAME]
    assert host.requests[0].headers["Host"] == f"{NAME}:{host.port}"


def test_a_redirect_may_lead_to_another_listed_host(host):
    assert host.fetch("http://127.0.0.1:PORT/away", [NAME, "127.0.0.1"]) == b"image"
    names = [request.headers["Host"] for request in host.requests]
    assert names == [f"127.0.0.1:{host.port}", f"{NAME}:{host.port}"]


def test_each_allowed_address_is_tried_and_no_other(host):
    host.addresses = ["127.0.0.2", "127.0.0.1"]
    with pytest.raises(FetchError, match="failed: Connection refused"):
        host.fetch(f"http://{NAME}:PORT/plain", [NAME, "127.0.0.2"])
    assert not host.requests
    assert host.fetch(f"http://{NAME}:PORT/plain", [NAME, *host.addresses]) == b"image"


@pytest.mark.parametrize(
    ("url", "hosts", "reason"),
    [
        (f"http://{NAME}:PORT/plain", ["127.0.0.1"], "not listed"),
        (f"http://a.{NAME}:PORT/plain", [NAME, "127.0.0.1"], "not listed"),
        ("http://127.0.0.1:PORT/plain", ["127.0.0.1:OTHER"], "not listed"),
        (f"http://{NAME}:PORT/plain", [NAME], "no public address"),
        (f"http://{NAME}:PORT/plain", [NAME, "127.0.0.1:OTHER"], "no public address"),
        ("http://name@127.0.0.1:PORT/plain", ["127.0.0.1"], "credentials"),
        ("http://127.0.0.1:x/plain", ["127.0.0.1"], "not valid"),
        ("http://127.0.0.1:65536/plain", ["127.0.0.1"], "not valid"),
        pytest.param("http://127.0.0.1:PORT/" + "a" * 8192, ["127.0.0.1"], "8192 characters", id="long"),
    ],
)
def test_other_urls_are_not_even_asked_for(host, url, hosts, reason):
    with pytest.raises(FetchError, match=reason):
        host.fetch(url, hosts)
    assert not host.requests


def test_the_address_of_a_redirect_is_checked_again(host):
    host.addresses = ["127.0.0.2"]
    with pytest.raises(FetchError, match="no public address"):
        host.fetch("http://127.0.0.1:PORT/away", [NAME, "127.0.0.1"])
    assert host.targets == ["/away"]


def test_a_fourth_redirect_is_not_followed(host):
    with pytest.raises(FetchError, match="more than 3 times"):
        host.fetch("http://127.0.0.1:PORT/hops-4")
    assert host.targets == ["/hops-4", "/hops-3", "/hops-2", "/hops-1"]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/away", f"'{NAME}:[0-9]+' is not listed"),
        ("/to-port", "is not listed"),
        ("/to-ftp", "must be http"),
        ("/to-user", "without credentials"),
        ("/to-nowhere", "status 302"),
        ("/missing", "status 404"),
        *((path, "hung up") for path in ("/cut", "/cut-chunks", "/empty")),
        ("/garbage", "not answer in HTTP"),
        *((path, "65536 bytes of headers") for path in ("/headers", "/hints", "/framing")),
    ],
)
def test_bad_answers(host, path, reason):
    with pytest.raises(FetchError, match=reason):
        host.fetch(f"http://127.0.0.1:PORT{path}", ["127.0.0.1:PORT"])
    assert host.targets == [path]


def test_the_size_is_exact_and_is_refused_without_waiting_for_the_end(host):
    assert host.fetch("http://127.0.0.1:PORT/full") == bytes(LIMIT)
    for path in ("/announced", "/long", "/long-chunks"):
        with pytest.raises(FileTooLarge):
            host.fetch(f"http://127.0.0.1:PORT{path}")


def test_nothing_is_decompressed(host):
    assert host.fetch("http://127.0.0.1:PORT/compressed") == ZEROS
    assert host.requests[0].headers["Accept-Encoding"] == "identity"


@pytest.mark.parametrize("path", ["/silent", "/stalled"])
def test_the_time_is_bounded(host, path):
    with pytest.raises(FetchError, match=r"more than 0\.3 s"):
        host.fetch(f"http://127.0.0.1:PORT{path}", seconds=0.3)


def test_redirects_share_the_time(host):
    host.pause = 0.2
    with pytest.raises(FetchError, match=r"more than 0\.5 s"):
        host.fetch("http://127.0.0.1:PORT/hops-3", seconds=0.5)


def test_a_handshake_that_stalls_is_bounded_and_leaves_no_socket_open(host):
    host.reads = False
    with pytest.raises(FetchError, match=r"more than 0\.3 s"):
        host.fetch("https://127.0.0.1:PORT/plain", seconds=0.3)


def test_no_proxy_credential_or_cookie_is_used_and_no_url_is_logged(host, monkeypatch, tmp_path, caplog):
    (tmp_path / "netrc").write_text("default login name password word")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    caplog.set_level(logging.INFO)
    with socket.socket() as proxy:  # which would refuse
        proxy.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert host.fetch("http://127.0.0.1:PORT/cookie") == b"image"
    sent = {"Host", "User-Agent", "Accept", "Accept-Encoding", "Connection"}
    assert [set(request.headers) for request in host.requests] == [sent, sent]
    assert not caplog.records


def test_tls_is_verified_against_the_name_and_the_systems_authorities(secure_host, monkeypatch):
    names, hosts = [], [NAME, "other.test", "127.0.0.1"]
    secure_host.tls.sni_callback = lambda _, name, __: names.append(name)
    assert secure_host.fetch(f"https://{NAME}:PORT/plain", hosts) == b"image"
    assert names == [NAME]
    for other in hosts[1:]:
        with pytest.raises(FetchError, match="mismatch"):
            secure_host.fetch(f"https://{other}:PORT/plain", hosts)
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(FetchError, match="CERTIFICATE_VERIFY_FAILED"):
        secure_host.fetch(f"https://{NAME}:PORT/plain", hosts)
    assert secure_host.targets == ["/plain"]


def test_headers_are_bounded_under_tls_too(secure_host):
    with pytest.raises(FetchError, match="65536 bytes of headers"):
        secure_host.fetch(f"https://{NAME}:PORT/hints", [NAME, "127.0.0.1"])
