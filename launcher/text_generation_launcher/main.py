"""The launcher's life: check, download, start, supervise, stop."""

import logging
import os
import platform
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, NoReturn

from text_generation_launcher.cluster import network
from text_generation_launcher.cluster.agent import end_with_torchrun, stop_torchrun
from text_generation_launcher.cluster.interfaces import choose_interface
from text_generation_launcher.cluster.settings import under_torchrun, with_remote_shards
from text_generation_launcher.cluster.watchdog import ShardWatchdog
from text_generation_launcher.flags.parser import log_ignored, parse_flags
from text_generation_launcher.flags.resolve import Flags
from text_generation_launcher.flags.torchrun import TorchrunEnv
from text_generation_launcher.machine import host
from text_generation_launcher.model.chat_template import ChatTemplates, read_chat_templates
from text_generation_launcher.processes.child import Child
from text_generation_launcher.processes.settings import router_settings
from text_generation_launcher.processes.shards import LOST_FILES, ShardStarter
from text_generation_launcher.processes.supervisor import Supervisor
from text_generation_proto.launch import StartupError
from text_generation_proto.logs import configure_logging

if TYPE_CHECKING:  # imported late, so that --help and mistakes in the flags are answered at once
    from text_generation_launcher.processes.fetch import ModelFiles

logger = logging.getLogger(__name__)

_SECOND_TRY_SECONDS = 10


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which lets open requests finish. Ctrl-C does not."""


def main() -> NoReturn:
    configure_logging("INFO", as_json=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background jobs with it ignored
    signal.signal(signal.SIGTERM, _terminate)
    status = 0
    try:
        flags = parse_flags(sys.argv[1:], os.environ)
        configure_logging(flags.log_level, flags.json_output)
        status = 1 if flags.torchrun else 0  # torchrun would take 0 for a finished job, and restart nothing
        with ExitStack() as cleanup:
            _run(flags, cleanup)
    except StartupError as error:
        logger.error("%s", error)
        status = 1
        if not error.transient:
            stop_torchrun()
    except KeyboardInterrupt:
        pass
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for the threads of an interrupted download


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def _run(flags: Flags, cleanup: ExitStack) -> None:
    log_ignored(flags, os.environ)
    if flags.env:
        packages = ("text-generation-server", "torch", "transformers", "llguidance", "outlines-core")
        versions = ", ".join(f"{name} {version(name)}" for name in packages)
        logger.info("Python %s on %s; %s", platform.python_version(), platform.platform(), versions)
    if flags.torchrun:
        return _run_under_torchrun(flags, flags.torchrun)
    with host.bind(flags.hostname, flags.port) as listener:
        url = host.url_of(listener)
        supervisor = _start(flags, listener, cleanup)
    supervisor.wait_until_ready()

    def request_stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, _terminate)  # a second signal ends the wait
        supervisor.request_stop()

    signal.signal(signal.SIGTERM, request_stop)
    logger.info("The playground is at %s/playground", url)
    print(f"Ready: {flags.model_id} at {url}", flush=True)
    supervisor.serve()
    logger.info("Stopping when the open requests have finished")
    supervisor.drain(flags.graceful_termination_timeout)


def _run_under_torchrun(flags: Flags, torchrun: TorchrunEnv) -> None:
    """As on one host, a refusal is final at the first start, and gets a second try after a restart."""
    end_with_torchrun()
    try:
        with ExitStack() as cleanup:
            return _run_one_shard(flags, torchrun, cleanup)
    except StartupError as error:
        if error.transient or not torchrun.restarted:
            raise
        logger.error("Trying once more in %d s: %s", _SECOND_TRY_SECONDS, error)
    time.sleep(_SECOND_TRY_SECONDS)
    with ExitStack() as cleanup:
        _run_one_shard(flags, torchrun, cleanup)


def _run_one_shard(flags: Flags, torchrun: TorchrunEnv, cleanup: ExitStack) -> None:
    rank = torchrun.rank
    try:
        address = network.address_towards(torchrun.master_addr, torchrun.master_port)
        interface = choose_interface(torchrun, address, flags.device == "cuda")
    except StartupError as error:
        error.transient = torchrun.restarted  # they passed at the first start, so a link is down
        raise
    host.bind(address, flags.shard_port + rank, "--shard-port").close()  # before a long load
    templates = _get_templates(flags) if rank == 0 else ChatTemplates()
    private = cleanup.enter_context(host.private_folder(flags.shard_uds_path))
    files = _get_files(flags, private, rank, templates)
    starter = cleanup.enter_context(closing(ShardStarter(flags, private, files, templates)))
    (settings,) = starter.prepare(range(rank, rank + 1))
    settings = under_torchrun(
        settings, flags, torchrun, address, interface, files.sha, files.adapters.digests()
    )
    shard = Child(f"shard {rank}", "text_generation_server", settings)
    watchdog = ShardWatchdog(shard, settings.ping_seconds)
    cleanup.callback(watchdog.stop)
    try:
        watchdog.wait_until_ready(flags.start_timeout)
    finally:
        if starter.has_lost_files():
            raise StartupError(LOST_FILES, transient=True)
    try:
        print(f"Ready: shard {rank} of {flags.model_id} at {settings.address}", flush=True)
        watchdog.serve()
    except _Terminated:
        logger.info("Stopping when the router has left")
        watchdog.drain(flags.graceful_termination_timeout)


def _start(flags: Flags, listener: socket.socket, cleanup: ExitStack) -> Supervisor:
    templates = _get_templates(flags)
    private = cleanup.enter_context(host.private_folder(flags.shard_uds_path))
    files = None if flags.shard_host else _get_files(flags, private, 0, templates)
    inbox, outbox = map(cleanup.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
    starter = None
    if files:
        starter = cleanup.enter_context(closing(ShardStarter(flags, private, files, templates)))
    supervisor = Supervisor(starter, outbox.fileno(), flags.max_restarts, flags.start_timeout)
    cleanup.callback(supervisor.stop)
    supervisor.start_shards()
    settings = router_settings(flags, private, listener.fileno(), files.sha if files else None, templates)
    settings = replace(settings, handover=inbox.fileno())
    if flags.shard_host:
        settings = with_remote_shards(settings, flags, flags.shard_host)
    supervisor.router = Child(
        "the router", "text_generation_router", settings, [listener.fileno(), inbox.fileno()]
    )
    return supervisor


def _get_templates(flags: Flags) -> ChatTemplates:
    return read_chat_templates(path) if (path := flags.tokenizer_config_path) else ChatTemplates()


def _get_files(flags: Flags, private: str, rank: int, templates: ChatTemplates) -> "ModelFiles":
    from text_generation_launcher.processes.fetch import fetch_files

    return fetch_files(flags, private, rank, templates)
