"""Reads TGI's flags and environment variables. A flag beats its variable."""

import argparse
import ipaddress
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from text_generation_launcher.flags.resolve import Flags, resolve
from text_generation_launcher.flags.tgi import IGNORED, IGNORED_VARIABLES, REFUSED
from text_generation_proto.flag_values import boolean
from text_generation_proto.flags import FLAGS, SECTIONS, Flag
from text_generation_proto.launch import StartupError

logger = logging.getLogger(__name__)

_LOG_LEVELS = {
    "trace": "DEBUG",
    "debug": "DEBUG",
    "info": "INFO",
    "warn": "WARNING",
    "warning": "WARNING",
    "error": "ERROR",
    "off": "ERROR",  # a failure to start must still say why
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see --help)")


def parse_flags(arguments: Sequence[str], environment: Mapping[str, str]) -> Flags:
    parsed, strays = _parser().parse_known_args(arguments)
    if strays:
        _refuse_strays(strays)

    def read(flag: Flag) -> Any:
        value = getattr(parsed, flag.key)
        return _from_environment(flag, environment) if value is None else value

    given = {flag.key: value for flag in FLAGS if (value := read(flag)) is not None}
    ignored = tuple(filter(read, IGNORED))
    if refused := list(filter(read, REFUSED)):
        raise StartupError(f"{refused[0].name} ({refused[0].variable}) is not supported; {refused[0].help}")
    if not given.get("model_id"):
        raise StartupError("name a model, as in --model-id HuggingFaceTB/SmolLM2-360M-Instruct")
    levels = [_LOG_LEVELS[part] for part in _log_directives(environment) if part in _LOG_LEVELS]
    flags = Flags(
        **given,
        given=frozenset(given),
        ignored=ignored,
        env=parsed.env,
        log_level=levels[-1] if levels else "INFO",
        compute_type=environment.get("COMPUTE_TYPE") or None,
    )
    return resolve(flags, environment)


def log_ignored(flags: Flags, environment: Mapping[str, str]) -> None:
    for flag in flags.ignored:
        logger.warning("%s is ignored: %s", flag.name, flag.help)
    for name, reason in IGNORED_VARIABLES.items():
        if environment.get(name):
            logger.warning("%s is ignored: %s", name, reason)
    if not (flags.torchrun or flags.shard_host):
        unused = {
            "--shard-port": "shard_port" in flags.given,
            "SHARD_SECRET": environment.get("SHARD_SECRET"),
        }
        for name in filter(unused.get, unused):
            logger.warning("%s is ignored: without torchrun or --shard-host, shards use Unix sockets", name)
    if flags.num_shard > 1 and not (flags.shard_host or (flags.torchrun and flags.torchrun.spans_hosts)):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if environment.get(name, "").removeprefix("=") not in ("", "lo"):
                logger.warning("%s is ignored: shards on one host meet over the loopback interface", name)
    if flags.torchrun:  # no refusal, as other programs set these variables too
        for key in sorted(flags.given & {"hostname", "port"}):
            logger.warning("--%s is ignored: only the router serves HTTP", key)
    if not flags.shard_host and flags.device == "cpu":
        for key in sorted(flags.given & {"cuda_graphs", "cuda_memory_fraction"}):
            logger.warning("--%s is ignored: the model runs on the CPU", key.replace("_", "-"))
        if trouble := "--backend fused does not use GPUs" if flags.gpus.count else flags.gpus.trouble:
            logger.warning("The model runs on the CPU: %s", trouble)
    for part in _log_directives(environment):
        if part not in _LOG_LEVELS:
            logger.warning("%r in LOG_LEVEL is ignored: give one of debug, info, warn and error", part)
    if environment.get("API_KEY") == "" and not flags.api_key:
        logger.warning("API_KEY is empty, so requests need no key")


def _log_directives(environment: Mapping[str, str]) -> list[str]:
    """TGI takes a list, such as `info,text_generation_router=debug`."""
    return environment.get("LOG_LEVEL", "").lower().replace(",", " ").split()


def _refuse_strays(arguments: Sequence[str]) -> NoReturn:
    """Repeats no value, since it may be a key that follows a misspelt flag."""
    names = [found[1] for text in arguments if (found := re.match(r"(--[\w-]+|-\w)(=|$)", text))]
    if names:
        raise StartupError(f"there is no flag {names[0]} (see --help)")
    raise StartupError(
        "an argument belongs to no flag; a switch takes no value, "
        "and a flag and its value are two arguments (see --help)"
    )


def _parser() -> _Parser:
    parser = _Parser(
        prog="text-generation-launcher",
        usage="%(prog)s --model-id MODEL [options]",
        description="Serve a language model over HTTP. A flag beats the environment variable in brackets.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-V", "--version", action="version", version=f"%(prog)s {version('text-generation-server')}"
    )
    parser.add_argument("-e", "--env", action="store_true", help="log the versions in use, then carry on")

    def add(group: Any, flag: Flag, text: str) -> None:
        kind: dict[str, Any] = {"action": "store_true"}
        if flag.parse:
            kind = {"action": "extend" if flag.repeats else "store", "type": flag.parse, "metavar": "VALUE"}
        group.add_argument(*filter(None, (flag.short, flag.name)), default=None, help=text, **kind)

    defaults = Flags()
    for title, section in SECTIONS.items():
        group = parser.add_argument_group(title)
        for flag in section:
            default = getattr(defaults, flag.key)
            shown = "true" if default is True else default
            ending = f" (default: {shown})" if default and "(default: " not in flag.help else ""
            add(group, flag, f"{flag.help}{ending} [{flag.variable}]".replace("%", "%%"))
    for flag in (*IGNORED, *REFUSED):
        add(parser, flag, argparse.SUPPRESS)
    return parser


def _from_environment(flag: Flag, environment: Mapping[str, str]) -> Any:
    text = environment.get(flag.variable)
    # Shells and containers set HOSTNAME to the machine's name, which is no wish to be reachable.
    if not text or (flag.name == "--hostname" and not _is_ip_address(text)):
        return None
    try:
        parse: Callable[[str], Any] = flag.parse or boolean
        if flag.repeats:
            return [value for line in text.splitlines() if line.strip() for value in parse(line)]
        return parse(text)
    except argparse.ArgumentTypeError as error:
        raise StartupError(f"the environment variable {flag.variable}: {error}") from None


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
