"""Replicas on Ray Serve. Only `build_app` and the names of its two deployments are public."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from text_generation_launcher.flags.parser import parse_flags
from text_generation_proto.bodies import BodyBudget
from text_generation_proto.flags import AccessFlags
from text_generation_proto.launch import StartupError

try:
    from ray import serve
    from ray.serve.config import RequestRouterConfig
except ImportError as error:
    raise ImportError("Ray Serve is missing; install text-generation-server[ray]") from error

from text_generation_launcher.ray_serve._ingress import Ingress
from text_generation_launcher.ray_serve._replica import LOOPBACK, Model

__all__ = ["build_app"]

_MOST_WAITING = 4096  # requests that one ingress holds while no replica takes them
_MOST_RELAYED = 65536  # by one ingress; the replicas' own limits come first
_SPARE_SLOTS = 64  # in a full replica, for its health and its 429s, which Ray would otherwise queue
_MOST_IMBALANCE = 8  # open requests that a replica may be ahead by, and still be chosen for its cache
_STOP_SECONDS = 10  # for the launcher, after the last request
_PROXYS_OWN = {"header_timeout", "keep_alive_timeout", "max_unsent_bytes", "write_timeout"}


def build_app(args: Mapping[str, Any]) -> Any:
    """`args` has one key, `flags`: the launcher's flags, as a list or as a shell would split them."""
    arguments = _arguments(args)
    # The machine that builds the application need not have the replicas' GPUs.
    flags = parse_flags(arguments, {**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": ""})
    if (flags.hostname, str(flags.port)) != (LOOPBACK["HOSTNAME"], LOOPBACK["PORT"]):
        raise StartupError("Ray Serve has the port; replace --hostname and --port with its `http_options`")
    if any(argument.partition("=")[0] == "--api-key" for argument in arguments):
        raise StartupError(
            "Ray logs an application's arguments; in place of --api-key, set API_KEY on each node"
        )
    if unused := sorted(flags.given & _PROXYS_OWN):
        raise StartupError(f"Ray's proxy has the clients' connections; drop --{unused[0].replace('_', '-')}")
    drain_seconds = flags.graceful_termination_timeout + _STOP_SECONDS
    model = serve.deployment(
        Model,
        # The router passes its limit by up to an eighth for callers below their share.
        max_ongoing_requests=flags.max_concurrent_requests * 9 // 8 + _SPARE_SLOTS,
        max_queued_requests=_MOST_WAITING,
        graceful_shutdown_timeout_s=drain_seconds,
        logging_config={"enable_access_log": False},  # the launcher's line says more
        request_router_config=RequestRouterConfig(
            request_router_class="text_generation_launcher.ray_serve._routing.PrefixRouter",
            request_router_kwargs={
                "imbalanced_threshold": min(_MOST_IMBALANCE, flags.max_concurrent_requests // 4)
            },
        )
        if flags.prefix_caching
        else RequestRouterConfig(),
    )
    ingress = serve.deployment(
        Ingress,
        max_ongoing_requests=_MOST_RELAYED,
        graceful_shutdown_timeout_s=drain_seconds + _STOP_SECONDS,  # it outlasts the replicas, to say so
        ray_actor_options={"num_cpus": 0},
    )
    has_key = flags.api_key is not None
    replicas = model.bind(arguments, has_key)
    bodies = BodyBudget(flags.payload_limit, flags.max_buffered_bytes)
    access = AccessFlags(  # without the key, which Ray would store
        cors_allow_origin=flags.cors_allow_origin, allow_host=flags.allow_host, share_cache=flags.share_cache
    )
    return ingress.bind(replicas, bodies, flags.body_timeout, flags.queue_timeout, access, has_key)


def _arguments(args: Mapping[str, Any]) -> list[str]:
    flags = args.get("flags", "")
    if args.keys() - {"flags"} or not isinstance(flags, str | list):
        raise StartupError('the only argument is `flags`, as in flags="--model-id MODEL --num-shard 2"')
    return shlex.split(flags) if isinstance(flags, str) else list(map(str, flags))
