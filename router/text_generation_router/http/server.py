"""The HTTP server: uvicorn, with our connections and our way to stop."""

import contextlib
import logging
import resource
import time
from collections.abc import Generator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from text_generation_proto.flags import ConnectionFlags
from text_generation_router.http.connection import SPARE_CONNECTIONS, HttpConnection

logger = logging.getLogger(__name__)

BACKLOG = 4096
_OTHER_FILES = 256  # the shards' channels, image fetches and the like
_TICKS_PER_CHECK = 5  # of 0.1 s each


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: ConnectionFlags) -> None:
        _allow_files(settings.max_connections)
        connection: Any = partial(HttpConnection, settings, {})
        config = uvicorn.Config(
            app,
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=BACKLOG,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `serve` handles them

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_CHECK == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.check(now)
        return await super().on_tick(counter)


def _allow_files(connections: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if most < (needed := connections + SPARE_CONNECTIONS + _OTHER_FILES):
        logger.warning(
            "--max-connections %d needs %d open files, and the system allows %d; raise `ulimit -Hn`",
            *(connections, needed, most),
        )
