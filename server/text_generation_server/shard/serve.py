"""A shard's life: it loads, serves one stream of steps, and ends."""

import faulthandler
import gc
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

from text_generation_proto.launch import ShardSettings, StartupError, release_memory
from text_generation_server.shard.grpc_server import listen
from text_generation_server.shard.service import ShardService
from text_generation_server.shard.startup import load_shard

_GRACE_SECONDS = 1  # for the launcher, which usually knows better why the stream has ended


def serve(settings: ShardSettings, announce_ready: Callable[[], None]) -> None:
    sys.setswitchinterval(0.0002)  # how long a step may wait for the GIL, which a slow request's job has
    gc.freeze()  # spares each full collection the million objects that the imports made
    gc.set_threshold(700, 10, 2)  # a full collection holds the GIL, so little garbage may pile up for one
    gc.enable()
    service = load_shard(settings)
    gc.freeze()
    release_memory()
    _server = listen(service, settings)  # it stops when it is collected
    signal.signal(
        signal.SIGTERM, partial(_leave, service) if settings.address else signal.default_int_handler
    )
    announce_ready()
    try:
        while not service.ended.wait(1 if settings.address else None):
            announce_ready()
        time.sleep(_GRACE_SECONDS)
    except KeyboardInterrupt:
        service.close()
        return
    if service.stepping:
        faulthandler.dump_traceback()
    else:
        service.close()
    raise StartupError(f"shard {settings.rank} has lost its stream of steps", transient=True)


def _leave(service: ShardService, *_: object) -> None:
    """On several hosts all get SIGTERM at once, and the router needs its shards to finish the requests."""
    if not service.taken:
        raise KeyboardInterrupt
