"""A shard's gRPC service."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future

import grpc

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.generate_pb2_grpc import ShardServicer
from text_generation_server.grammar import GrammarError
from text_generation_server.sampler import Sampler
from text_generation_server.step import ModelRunner
from text_generation_server.warpers.plugin import WarperError

logger = logging.getLogger(__name__)


class ShardService(ShardServicer):
    def __init__(self, info: pb.InfoResponse, runner: ModelRunner, sampler: Sampler | None) -> None:
        self.failed = threading.Event()
        self._info = info
        self._runner = runner
        self._sampler = sampler

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        return self._info

    def Prepare(self, request: pb.PrepareRequest, context: grpc.ServicerContext) -> pb.PrepareResponse:
        gone: Future[None] = Future()
        context.add_callback(lambda: gone.set_result(None))  # however the call ends
        try:
            if not context.is_active():  # too late for the callback
                raise CancelledError
            self._rank_0(context).prepare(request, gone)
        except CancelledError:
            context.abort(grpc.StatusCode.CANCELLED, "the compile was stopped")
        except GrammarError as error:
            return pb.PrepareResponse(refusal=f"invalid grammar: {error}")
        except WarperError as error:
            return pb.PrepareResponse(refusal=str(error))
        return pb.PrepareResponse()

    def Warpers(self, request: pb.WarpersRequest, context: grpc.ServicerContext) -> pb.WarpersResponse:
        return self._rank_0(context).warpers.describe()

    def Steps(
        self, request_iterator: Iterator[pb.Step], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResult]:
        for step in request_iterator:
            try:
                if self._sampler and self._runner.needed is not None:
                    self._sampler.narrow(step, self._runner.needed)
                logits = self._runner.run(step)
                if self._sampler:
                    yield self._sampler.choose(step, logits)
                    self._sampler.anticipate()
            except Exception:
                # Not one request's fault, and the other ranks would wait for this one for ever.
                logger.exception("A step failed")
                self.failed.set()
                raise

    def close(self) -> None:
        """Ends the requests that are still open."""
        if self._sampler:
            self._sampler.close()

    def _rank_0(self, context: grpc.ServicerContext) -> Sampler:
        if self._sampler is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "only rank 0 answers this call")
        return self._sampler
