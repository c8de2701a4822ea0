"""The gRPC connections to one group of shards, from its start to its loss."""

import asyncio
from collections.abc import Sequence
from functools import partial

import grpc

from text_generation_proto import GRPC_OPTIONS
from text_generation_proto import generate_pb2 as pb
from text_generation_proto.generate_pb2_grpc import ShardStub
from text_generation_proto.remote import PING_SECONDS, SECRET_HEADER

_OPTIONS = [
    *GRPC_OPTIONS,
    # The shards are still loading when we first connect, and gRPC's back-off would add seconds to that.
    *((f"grpc.{which}_reconnect_backoff_ms", 50) for which in ("initial", "max")),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or new channels would get the old ones' connections
]
_PING_INTERVAL = 0.5
_INFO_SECONDS = 10


class ShardLost(Exception):
    """The group can run no further step."""


class ShardHung(ShardLost):
    """Its processes may all still be there, so the launcher has to be told."""


class ShardChannels:
    def __init__(self, addresses: Sequence[str], step_seconds: float, secret: str | None = None) -> None:
        self.lost: asyncio.Future[ShardLost] = asyncio.get_running_loop().create_future()
        self._channels = [grpc.aio.insecure_channel(address, _OPTIONS) for address in addresses]
        self._stubs = [ShardStub(channel) for channel in self._channels]
        if secret:  # gRPC's own credentials need TLS, and its interceptors add a task to every call
            for stub in self._stubs:
                for name, call in list(vars(stub).items()):
                    setattr(stub, name, partial(call, metadata=((SECRET_HEADER, secret),)))
        self.rank0 = self._stubs[0]
        self._step_seconds = step_seconds
        self._streams: list[grpc.aio.StreamStreamCall[pb.Step, pb.StepResult]] = []
        self._pings: list[asyncio.Task[None]] = []

    async def open(self) -> pb.InfoResponse:
        """Waits until every shard is loaded, and returns what rank 0 says. Raises ShardLost."""
        try:
            infos = await asyncio.gather(
                *(
                    stub.Info(pb.InfoRequest(), wait_for_ready=True, timeout=_INFO_SECONDS)
                    for stub in self._stubs
                )
            )
        except grpc.aio.AioRpcError as error:
            raise ShardLost(error.details()) from error
        self._streams = [stub.Steps() for stub in self._stubs]
        self._pings = [asyncio.create_task(self._ping(rank)) for rank in range(len(self._stubs))]
        return infos[0]

    async def close(self) -> None:
        """Cancels the calls under way. A shard whose stream ends gives up."""
        self.lose(ShardLost("the router has left the shards"))
        for ping in self._pings:
            ping.cancel()
        for channel in self._channels:
            await channel.close()

    def lose(self, reason: ShardLost) -> ShardLost:
        """Returns the first reason that was given."""
        if not self.lost.done():
            self.lost.set_result(reason)
        return self.lost.result()

    async def send(self, step: pb.Step) -> None:
        try:
            async with asyncio.timeout(self._step_seconds):
                await asyncio.gather(*(stream.write(step) for stream in self._streams))
        except TimeoutError:
            raise self._overdue() from None
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise self.lose(ShardLost("a shard has stopped")) from error

    async def receive(self) -> pb.StepResult:
        try:
            async with asyncio.timeout(self._step_seconds):
                result = await self._streams[0].read()
        except TimeoutError:
            raise self._overdue() from None
        except grpc.aio.AioRpcError as error:
            raise self.lose(ShardLost("a shard has stopped")) from error
        if not isinstance(result, pb.StepResult):
            raise self.lose(ShardLost("a shard has ended its stream"))
        return result

    def _overdue(self) -> ShardLost:
        return self.lose(ShardHung(f"a step took over {self._step_seconds:g} s (--step-timeout)"))

    async def _ping(self, rank: int) -> None:
        """Finds a shard that is gone, frozen or cut off, even while there is no work."""
        seconds = min(self._step_seconds, PING_SECONDS)
        try:
            while not self._streams[rank].done():
                await self._stubs[rank].Ping(pb.PingRequest(), timeout=seconds)
                await asyncio.sleep(_PING_INTERVAL)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self.lose(ShardHung(f"shard {rank} has not answered for {seconds:g} s"))
        self.lose(ShardLost(f"shard {rank} has stopped"))
