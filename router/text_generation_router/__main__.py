"""The router process, which the launcher starts."""

from collections.abc import Callable

from text_generation_proto.launch import RouterSettings, run_child


def _main(settings: RouterSettings, announce_ready: Callable[[], None]) -> None:
    import uvloop

    from text_generation_router.serve import serve

    uvloop.run(serve(settings, announce_ready))


if __name__ == "__main__":
    run_child(RouterSettings, _main)
