"""Fetching, against a server on the loopback interface."""

import asyncio
from ipaddress import ip_address

import pytest

from text_generation_proto.launch import StartupError
from text_generation_router.images.fetch import FetchError, FileTooLarge, ImageFetcher, is_public

OK = b"HTTP/1.1 200 OK\r\n"
ANSWERS = {
    "/plain": OK + b"Content-Length: 5\r\n\r\nimage",
    "/a%20b?c=%C3%A9": OK + b"Content-Length: 5\r\n\r\nimage",
    "/chunked": OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nim\r\n3\r\nage\r\n0\r\n\r\n",
    "/unframed": OK + b"\r\nimage",
    "/hinted": b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Content-Length: 5\r\n\r\nimage",
    "/moved": b"HTTP/1.1 302 Found\r\nLocation: plain\r\n\r\n",
    "/away": b"HTTP/1.1 302 Found\r\nLocation: http://localhost:PORT/plain\r\n\r\n",
    "/to-ftp": b"HTTP/1.1 302 Found\r\nLocation: ftp://127.0.0.1:PORT/plain\r\n\r\n",
    "/loop": b"HTTP/1.1 307 Again\r\nLocation: /loop\r\n\r\n",
    "/missing": b"HTTP/1.1 404 Not Found\r\n\r\n",
    "/cut": OK + b"Content-Length: 50\r\n\r\nimage",
    "/garbage": b"hello\r\n",
    "/headers": OK + b"X: y\r\n" * 50_000,
    "/announced": OK + b"Content-Length: 101\r\n\r\n",
    "/long": OK + b"\r\n" + bytes(101),
}


def fetch(url, hosts=("127.0.0.1",), seconds=10, seen=None):
    """PORT stands for the server's port. `seen` gets the path of each request that reaches it."""

    async def main():
        async def answer(reader, writer):
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            if seen is not None:
                seen.append(path)
            if path in ANSWERS:
                writer.write(ANSWERS[path].replace(b"PORT", port.encode()))
            else:
                await reader.read()  # until the client gives up
            writer.close()

        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            port = str(server.sockets[0].getsockname()[1])
            fetcher = ImageFetcher([host.replace("PORT", port) for host in hosts], seconds)
            return await fetcher.get(url.replace("PORT", port), 100)

    return asyncio.run(main())


@pytest.mark.parametrize("path", ["/plain", "/a b?c=é", "/chunked", "/unframed", "/hinted", "/moved"])
def test_a_listed_host_is_fetched(path):
    assert fetch(f"http://127.0.0.1:PORT{path}") == b"image"


def test_a_name_may_lead_to_a_private_address_that_is_listed():
    assert fetch("http://127.0.0.1:PORT/away", ["LocalHost", "127.0.0.1:PORT"]) == b"image"


@pytest.mark.parametrize(
    ("url", "hosts", "reason"),
    [
        ("http://127.0.0.1:PORT/plain", [], "fetches no URLs"),
        ("http://localhost:PORT/plain", ["127.0.0.1"], "not listed"),
        ("http://127.0.0.1:PORT/plain", ["127.0.0.1:1"], "not listed"),
        ("http://localhost:PORT/plain", ["localhost"], "no public address"),
        ("http://name@127.0.0.1:PORT/plain", ["127.0.0.1"], "credentials"),
        ("http://127.0.0.1:x/plain", ["127.0.0.1"], "not valid"),
    ],
)
def test_other_urls_are_not_even_asked_for(url, hosts, reason):
    with pytest.raises(FetchError, match=reason):
        fetch(url, hosts, seen=(seen := []))
    assert not seen


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/away", "'localhost:[0-9]+' is not listed"),
        ("/to-ftp", "must be http"),
        ("/loop", "more than 3 times"),
        ("/missing", "status 404"),
        ("/cut", "hung up"),
        ("/garbage", "not answer in HTTP"),
        ("/headers", "bytes of headers"),
    ],
)
def test_bad_answers(path, reason):
    with pytest.raises(FetchError, match=reason):
        fetch(f"http://127.0.0.1:PORT{path}", seen=(seen := []))
    assert set(seen) == {path}


def test_bytes_and_time_are_bounded():
    for path in ("/announced", "/long"):
        with pytest.raises(FileTooLarge):
            fetch(f"http://127.0.0.1:PORT{path}")
    with pytest.raises(FetchError, match=r"more than 0\.1 s"):
        fetch("http://127.0.0.1:PORT/silent", seconds=0.1)


def test_which_addresses_are_public():
    private = ["127.0.0.2", "10.1.2.3", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fe80::1"]
    private += ["fd00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert not [address for address in private if is_public(ip_address(address))]
    assert all(
        is_public(ip_address(each)) for each in ("93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822")
    )


@pytest.mark.parametrize("entry", ["https://example.com", "example.com/images", "*.example.com", "a:b"])
def test_an_entry_that_could_match_nothing_stops_the_start(entry):
    with pytest.raises(StartupError, match="--image-hosts"):
        ImageFetcher([entry])
