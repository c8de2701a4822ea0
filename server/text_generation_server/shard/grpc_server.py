"""A shard's gRPC server: on a private Unix socket, or on TCP for callers that know the secret."""

import hmac
import logging
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import grpc

from text_generation_proto import GRPC_OPTIONS, MAX_PREPARING, SPARE_PREPARING
from text_generation_proto.generate_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from text_generation_proto.launch import ShardSettings, StartupError
from text_generation_proto.private_folder import is_ours, scratch_folder
from text_generation_proto.remote import SECRET_HEADER

logger = logging.getLogger(__name__)

_BIND_TRIES = 20  # a cleaner may come between any two calls


def listen(service: ShardServicer, settings: ShardSettings) -> grpc.Server:
    options = list(GRPC_OPTIONS)
    guards: list[grpc.ServerInterceptor] = []
    if settings.address:
        assert settings.secret
        guards.append(_Guard(settings.secret))
        patience = int(settings.ping_seconds * 1000)
        options += [
            ("grpc.so_reuseport", 0),  # or two servers could share a port unnoticed
            # A cut link closes no connection, so only these pings end the stream of steps.
            ("grpc.keepalive_time_ms", 2000),
            ("grpc.keepalive_timeout_ms", patience),
            ("grpc.http2.ping_timeout_ms", patience),
            ("grpc.http2.max_pings_without_data", 0),
        ]
    # Threads for the requests being prepared, for the stream of steps, and for quick calls.
    threads = ThreadPoolExecutor(MAX_PREPARING + SPARE_PREPARING + 8)
    server = grpc.server(threads, interceptors=guards, options=options)
    add_ShardServicer_to_server(service, server)
    if not settings.address:
        _start_for_this_host(server, settings)
        return server
    try:
        server.add_insecure_port(settings.address)
    except RuntimeError as error:
        raise StartupError(
            f"shard {settings.rank} cannot listen on {settings.address}; change --shard-port"
        ) from error
    server.start()
    return server


def _start_for_this_host(server: grpc.Server, settings: ShardSettings) -> None:
    """The router gets a descriptor of the socket's file, so the name has to last only until that is open."""
    for _ in range(_BIND_TRIES):
        try:
            descriptor = _bind(server, settings.private_folder, f"shard-{settings.rank}")
            break
        except (OSError, RuntimeError) as error:
            reason = error
    else:
        raise StartupError(f"shard {settings.rank} cannot listen: {reason}; change --shard-uds-path")
    server.start()
    with socket.socket(fileno=settings.handover) as handover:
        socket.send_fds(handover, [b"%d" % settings.rank], [descriptor])
    os.close(descriptor)


def _bind(server: grpc.Server, private: str, name: str) -> int:
    with nullcontext(private) if is_ours(private) else scratch_folder(private) as folder:
        server.add_insecure_port(f"unix:{folder}/{name}")
        descriptor = os.open(f"{folder}/{name}", os.O_PATH | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"another user has replaced {folder}")
    return descriptor


class _Guard(grpc.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self._warned = False

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], details: grpc.HandlerCallDetails
    ) -> Any:
        given = dict(details.invocation_metadata).get(SECRET_HEADER, "")
        if hmac.compare_digest(given.encode() if isinstance(given, str) else given, self._secret):
            return continuation(details)
        # As a stream, whatever the call's kind: gRPC would first read a single message of any size.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, _requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        if not self._warned:  # once, or callers could fill the log
            self._warned = True
            logger.warning("Refused a call from %s, which lacks this shard's SHARD_SECRET", context.peer())
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "the secret is wrong")
