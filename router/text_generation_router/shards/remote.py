"""Shards that torchrun starts. Rank 0 says where the others are, and what they were started with."""

import asyncio
import json
import logging
from dataclasses import replace

import grpc

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.launch import RouterSettings, StartupError, report_hang
from text_generation_proto.remote import disagreement, misplaced
from text_generation_router.shards.channels import ShardChannels, ShardLost
from text_generation_router.shards.client import ShardClient

logger = logging.getLogger(__name__)

_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.5


class RemoteShards(ShardClient):
    """Tells the launcher of each loss, since it can't see these shards, but bounds the wait."""

    def __init__(self, settings: RouterSettings) -> None:
        super().__init__([], settings.step_timeout)
        assert settings.first_shard
        self._first = settings.first_shard
        self._settings = settings
        self._agreed: dict[str, str] = {}  # the first group's shared settings, which the later ones must keep
        self._trouble = ""

    def settings(self) -> RouterSettings:
        """The router's own, completed by those of the shards."""
        shared = {name: json.loads(value) for name, value in self._agreed.items()}
        return replace(
            self._settings,
            num_shard=shared["--num-shard"],
            max_batch_prefill_tokens=shared["--max-batch-prefill-tokens"],
            max_batch_total_tokens=shared["--max-batch-total-tokens"],
            max_total_tokens=shared["--max-total-tokens"],
            step_timeout=shared["--step-timeout"],
            disable_grammar_support=bool(shared["--disable-grammar-support"]),
            model_sha=shared["the model's commit"],
        )

    async def disconnect(self) -> None:
        await super().disconnect()
        report_hang(str(self.channels.lost.result()))

    async def _open(self) -> pb.InfoResponse:
        try:
            greeting = await self._greet()
            shared = dict(greeting.shared_settings)
            if reason := disagreement(
                self._agreed or self._settings.shared_settings, shared, "the router", "the shards"
            ) or misplaced(self._settings.given_flags, greeting.given_flags):
                raise StartupError(reason)
            self.channels = ShardChannels(
                greeting.addresses, json.loads(shared["--step-timeout"]), self._settings.secret
            )
            info = await self.channels.open()
        except ShardLost as trouble:
            if str(trouble) != self._trouble:
                logger.info("Waiting for the shards at %s: %s", self._first, trouble)
            self._trouble = str(trouble)
            await asyncio.sleep(_RETRY_SECONDS)
            raise
        self._agreed, self._trouble = self._agreed or shared, ""
        return info

    async def _greet(self) -> pb.Greeting:
        self.channels = ShardChannels([self._first], _GREETING_SECONDS, self._settings.secret)
        try:
            greeting: pb.Greeting = await self.channels.rank0.Greet(
                pb.GreetRequest(), timeout=_GREETING_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise StartupError(
                    f"the shard at {self._first} has another SHARD_SECRET; make it the same on every host"
                ) from error
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise StartupError(
                    f"{self._first} is no shard; check --shard-host and --shard-port"
                ) from error
            raise ShardLost(error.details()) from error
        finally:
            await self.channels.close()
        return greeting
