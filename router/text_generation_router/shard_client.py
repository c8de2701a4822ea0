"""The router's end of the gRPC connections to the shards."""

import asyncio

import grpc

from text_generation_proto import GRPC_OPTIONS
from text_generation_proto import generate_pb2 as pb
from text_generation_proto.generate_pb2_grpc import ShardStub
from text_generation_router.errors import GenerationFailed, InvalidRequest
from text_generation_router.images.image import Image

# The shards are still loading when we first knock, and gRPC's back-off would add seconds to that.
_RETRY_SOON = [(f"grpc.{which}_reconnect_backoff_ms", 50) for which in ("initial", "max")]
# Of each kind. Rank 0 works on one while the next arrives, and each takes one of its threads.
_IMAGE_CALLS = 2


class ShardLost(Exception):
    """The group can run no further step."""


class ShardClient:
    def __init__(self, addresses: list[str]) -> None:
        options = [*GRPC_OPTIONS, *_RETRY_SOON, ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        self._stubs = [ShardStub(grpc.aio.insecure_channel(address, options)) for address in addresses]
        self._streams: list[grpc.aio.StreamStreamCall[pb.Step, pb.StepResult]] = []
        self._measuring = asyncio.Semaphore(_IMAGE_CALLS)
        self._encoding = asyncio.Semaphore(_IMAGE_CALLS)

    async def connect(self) -> pb.InfoResponse:
        """Waits until every shard is loaded, and returns what rank 0 says."""
        infos = [await stub.Info(pb.InfoRequest(), wait_for_ready=True) for stub in self._stubs]
        self._streams = [stub.Steps() for stub in self._stubs]
        return infos[0]

    async def prepare(self, request: pb.PrepareRequest) -> None:
        try:
            response = await self._stubs[0].Prepare(request)
        except grpc.aio.AioRpcError as error:
            raise GenerationFailed(f"the shard could not prepare the request: {error.details()}") from error
        if response.refusal:
            raise InvalidRequest(response.refusal)

    async def warpers(self) -> pb.WarpersResponse:
        try:
            return await self._stubs[0].Warpers(pb.WarpersRequest())
        except grpc.aio.AioRpcError as error:
            raise GenerationFailed(f"the shard did not answer: {error.details()}") from error

    async def measure_image(self, request: pb.MeasureRequest) -> pb.MeasureResponse:
        try:
            async with self._measuring:
                return await self._stubs[0].MeasureImage(request)
        except grpc.aio.AioRpcError as error:
            raise GenerationFailed(f"the shard could not read an image: {error.details()}") from error

    async def encode_image(self, image: Image) -> bytes:
        try:
            async with self._encoding:
                response = await self._stubs[0].EncodeImage(
                    pb.Image(file=image.file, low_detail=image.link.low_detail)
                )
        except grpc.aio.AioRpcError as error:
            raise GenerationFailed(f"the shard could not encode an image: {error.details()}") from error
        if response.refusal:
            raise image.link.refusal(response.refusal)
        return response.rows

    async def send(self, step: pb.Step) -> None:
        try:
            await asyncio.gather(*(stream.write(step) for stream in self._streams))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise ShardLost("a shard has stopped") from error

    async def receive(self) -> pb.StepResult:
        try:
            result = await self._streams[0].read()
        except grpc.aio.AioRpcError as error:
            raise ShardLost("a shard has stopped") from error
        if not isinstance(result, pb.StepResult):
            raise ShardLost("a shard has ended its stream")
        return result
