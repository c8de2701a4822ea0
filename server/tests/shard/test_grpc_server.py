"""A shard's TCP port, on the loopback interface, and the router's first call to it."""

import asyncio
import socket
from types import SimpleNamespace

import grpc
import pytest

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.launch import StartupError
from text_generation_proto.remote import SECRET_HEADER
from text_generation_router.shards.remote import RemoteShards
from text_generation_server.shard.grpc_server import listen

SECRET = "Sixteen characters"


class Greeter:
    def Greet(self, request, context):
        return pb.Greeting(shared_settings={"the version": "1"})

    def __getattr__(self, name):
        return lambda request, context: context.abort(grpc.StatusCode.UNIMPLEMENTED, "it got through")


@pytest.fixture
def settings():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = SimpleNamespace(address=address, secret=SECRET, ping_seconds=5, rank=0)
    server = listen(Greeter(), settings)
    yield settings
    server.stop(0).wait()


def send(channel, method, secret):
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    return call(iter([b""]), timeout=10, metadata=[(SECRET_HEADER, secret)] if secret else None)


def test_every_call_needs_the_exact_secret(settings, caplog):
    with grpc.insecure_channel(settings.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Shard"].methods:
            for secret in (None, SECRET.lower(), SECRET[:-1], SECRET + "s"):
                assert send(channel, method, secret).code() == grpc.StatusCode.UNAUTHENTICATED
            if method.name != "Greet":
                assert send(channel, method, SECRET).details() == "it got through"
    assert caplog.text.count("Refused a call") == 1 and SECRET[:-1] not in caplog.text


def test_a_port_is_never_shared(settings):
    with pytest.raises(StartupError, match="--shard-port"):
        listen(Greeter(), settings)


@pytest.mark.parametrize(
    ("secret", "named"),
    [("wrong", "another SHARD_SECRET"), (SECRET, "the version is 2 for the router, but 1")],
)
def test_the_router_says_why_it_does_not_fit(settings, secret, named):
    router = SimpleNamespace(
        first_shard=settings.address, secret=secret, step_timeout=5, shared_settings={"the version": "2"}
    )
    with pytest.raises(StartupError, match=named):
        asyncio.run(asyncio.wait_for(RemoteShards(router).connect(), 20))
