"""Connects to the shards, opens the port, and serves until a signal comes."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Callable, Generator
from functools import partial

import uvicorn

from text_generation_proto.generate_pb2 import InfoResponse
from text_generation_proto.launch import RouterSettings, StartupError, report_hang
from text_generation_router.api.access import guard
from text_generation_router.api.app import create_app
from text_generation_router.api.context import Context
from text_generation_router.chat.model import ChatModel
from text_generation_router.engine import Engine
from text_generation_router.errors import TemplateError
from text_generation_router.images.reader import ImageReader
from text_generation_router.images.store import ImageStore
from text_generation_router.limits import TokenLimits
from text_generation_router.prefix_cache import PrefixCache
from text_generation_router.remote_shards import RemoteShards
from text_generation_router.scheduler import Scheduler
from text_generation_router.shard_client import ShardClient
from text_generation_router.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_LEAST_IDLE_BLOCKS = 256  # that the prefix cache keeps by default, however small the model
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `serve` handles them


async def serve(settings: RouterSettings, announce_ready: Callable[[], None]) -> None:
    context = await _connect(settings, announce_ready)
    engine = context.engine
    config = uvicorn.Config(
        guard(create_app(context), settings),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    loop = asyncio.get_running_loop()

    def stop(after: float) -> None:
        server.should_exit = True  # it closes the port, and waits for the open requests
        loop.call_later(after, engine.close, "the server is shutting down")
        loop.call_later(after + 1, setattr, server, "force_exit", True)  # for clients that have stalled

    loop.add_signal_handler(signal.SIGTERM, stop, settings.drain_seconds)
    loop.add_signal_handler(signal.SIGINT, stop, 0)
    steps = asyncio.create_task(engine.run(partial(_replace_scheduler, context), report_hang))
    steps.add_done_callback(lambda _: stop(0))

    listener = socket.socket(fileno=settings.listener)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:  # another server bound it while neither of us was listening
        port = listener.getsockname()[1]
        raise StartupError(
            f"cannot listen on port {port}: {error.strerror}; choose another --port"
        ) from error
    gc.freeze()
    announce_ready()
    await server.serve([listener])
    if steps.done():
        steps.result()


async def _connect(settings: RouterSettings, announce_ready: Callable[[], None]) -> Context:
    remote = RemoteShards(settings, announce_ready) if settings.first_shard else None
    shards = remote or ShardClient(
        [settings.shard_address(rank) for rank in range(settings.shards)], settings.step_timeout
    )
    model = await shards.connect()
    settings = remote.settings() if remote else settings
    limits = TokenLimits.settle(settings, model)
    tokenizer = Tokenizer(model.tokenizer, settings.validation_workers)
    scheduler = _scheduler(settings, model)
    # More rows than the KV cache has tokens could not run at once, and a row is far smaller than a token.
    images = ImageStore(shards.encode_image, model.blocks * model.block_tokens)
    engine = Engine(
        shards, scheduler, tokenizer, images, settings.max_concurrent_requests, settings.queue_timeout
    )
    chat, reader = _chat_model(settings, model, tokenizer), ImageReader(settings, model, shards)
    return Context(settings, model, limits, tokenizer, chat, engine, shards, reader)


def _scheduler(settings: RouterSettings, model: InfoResponse) -> Scheduler:
    kept = settings.prefix_cache_tokens
    most_idle = (
        max(model.weight_blocks, _LEAST_IDLE_BLOCKS) if kept is None else -(-kept // model.block_tokens)
    )
    cache = PrefixCache(model.blocks, model.block_tokens, most_idle)
    return Scheduler(cache, settings.step_tokens, settings.max_batch_size)


def _replace_scheduler(context: Context, model: InfoResponse) -> Scheduler:
    """New shards size their cache by the memory that is free by then."""
    if model.tokenizer != context.model.tokenizer:
        raise StartupError("the shards have come back with another tokenizer")
    if (tokens := model.blocks * model.block_tokens) < context.limits.max_total_tokens:
        raise StartupError(f"the shards have come back with room for only {tokens} tokens; free some memory")
    return _scheduler(context.settings, model)


def _chat_model(settings: RouterSettings, model: InfoResponse, tokenizer: Tokenizer) -> ChatModel:
    tokens = {**model.tokenizer.template_tokens, **settings.template_tokens}
    sources = settings.chat_templates or model.tokenizer.chat_templates
    try:
        return ChatModel(sources, tokens, tokenizer, model.vision.token)
    except TemplateError as error:
        if settings.chat_templates:
            raise StartupError(f"--tokenizer-config-path: {error}") from None
        logger.warning(
            "Chat requests will be refused, as %s. Give another with --tokenizer-config-path", error
        )
        return ChatModel({}, tokens, tokenizer)
