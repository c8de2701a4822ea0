"""The process that the launcher starts for each rank."""

import gc
from collections.abc import Callable

from text_generation_proto.launch import ShardSettings, run_child


def _main(settings: ShardSettings, announce_ready: Callable[[], None]) -> None:
    gc.disable()  # collecting during the imports takes over a second
    if settings.check_only:
        from text_generation_server.shard.preflight import check_without_weights

        gc.freeze()
        gc.enable()
        check_without_weights(settings)
        return announce_ready()

    from text_generation_server.shard.serve import serve

    serve(settings, announce_ready)


if __name__ == "__main__":
    run_child(ShardSettings, _main)
