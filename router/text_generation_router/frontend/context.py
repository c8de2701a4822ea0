"""The parts of the router that routes work with."""

from dataclasses import dataclass

from text_generation_proto.asgi import Scope
from text_generation_proto.callers import caller_of
from text_generation_proto.generate_pb2 import InfoResponse
from text_generation_proto.launch import RouterSettings
from text_generation_router.chat.model import ChatModel
from text_generation_router.engine.engine import Engine
from text_generation_router.frontend.adapters import Adapters
from text_generation_router.generation.limits import TokenLimits
from text_generation_router.http.body_parser import BodyParser
from text_generation_router.http.connection import PEER
from text_generation_router.images.reader import ImageReader
from text_generation_router.shards.client import ShardClient
from text_generation_router.telemetry.metrics import Metrics
from text_generation_router.telemetry.request_stats import StatsReporter
from text_generation_router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class AppContext:
    settings: RouterSettings
    model: InfoResponse
    adapters: Adapters
    limits: TokenLimits
    bodies: BodyParser
    tokenizer: Tokenizer
    chat: ChatModel
    engine: Engine
    shards: ShardClient
    images: ImageReader
    metrics: Metrics
    reporter: StatsReporter

    def caller(self, scope: Scope) -> bytes:
        return caller_of(scope, scope[PEER], bool(self.settings.api_key))
