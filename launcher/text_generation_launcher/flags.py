"""TGI's flags and environment variables. A flag beats its variable."""

import argparse
import ipaddress
import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from text_generation_launcher import values
from text_generation_launcher.devices import Gpus, find_gpus
from text_generation_launcher.torchrun import find_place
from text_generation_proto.launch import StartupError

logger = logging.getLogger(__name__)


class _Flag(NamedTuple):
    name: str
    help: str
    parse: Callable[[str], Any] | None = str  # None for a switch
    default: Any = None
    short: str | None = None
    repeats: bool = False  # its variable then holds one value a line

    @property
    def key(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")


_POSITIVE, _NATURAL = values.whole_number(1), values.whole_number(0)
_BYTES = values.whole_number(2**20, 2**50)  # at least 1 MiB, to catch a value meant in other units
_GRAPH_SIZES = (1, 2, 4, 8, 16, 32)
# A step of this many tokens keeps the device busy, and holds up the running requests only briefly.
_STEP_TOKENS = {"cpu": 512, "cuda": 2048}

_SECONDS = values.number_between(0, 10**6)
_LEAST_SECRET = 16  # characters; a shard does not slow down those who guess

_GROUPS = {
    "model": [
        _Flag("--model-id", "a model on the Hugging Face Hub, or a folder"),
        _Flag("--revision", "its branch, tag or commit"),
        _Flag(
            "--backend",
            "fused or transformers (default: fused, where it applies)",
            values.one_of("fused", "transformers"),
        ),
        _Flag(
            "--dtype",
            "bfloat16, float16 or float32 (default: by model and device)",
            values.one_of("bfloat16", "float16", "float32"),
        ),
        _Flag("--quantize", "int8: round the weights to 8 bits as they load", values.one_of("int8")),
        _Flag("--trust-remote-code", "let the model and its tokenizer run their own code", None),
        _Flag("--tokenizer-config-path", "a tokenizer_config.json or .jinja file with another chat template"),
        _Flag(
            "--rope-scaling",
            "linear or dynamic: how --rope-factor stretches the context",
            values.one_of("linear", "dynamic"),
        ),
        _Flag("--rope-factor", "how many times longer the context becomes", values.rope_factor),
        _Flag("--huggingface-hub-cache", "where downloads are kept"),
    ],
    "sharding": [
        _Flag(
            "--num-shard",
            "processes that the model is split over (default: the GPUs in CUDA_VISIBLE_DEVICES, or 1)",
            _POSITIVE,
        ),
        _Flag("--sharded", "true or false; must agree with --num-shard", values.boolean),
        _Flag(
            "--shard-threads",
            "threads in each shard (default: the cores, shared out)",
            values.whole_number(1, 1024),
        ),
        _Flag("--cpu-kernels", "avx512_bf16, avx512, avx2 or portable (default: the best that runs)"),
        _Flag(
            "--shard-uds-path",
            "how the name of the sockets' private folder starts",
            default=str(Path(tempfile.gettempdir()) / "text-generation-server"),
        ),
    ],
    "several machines": [
        _Flag(
            "--shard-host", "run only the router, for shards whose torchrun has this master", values.host_name
        ),
        _Flag(
            "--shard-port",
            "under torchrun, a shard listens on this port plus its rank",
            values.whole_number(1, 65535),
            29600,
        ),
    ],
    "GPUs": [
        _Flag(
            "--cuda-memory-fraction",
            "of each GPU's memory that its shard may use (default: 1)",
            values.fraction,
        ),
        _Flag(
            "--cuda-graphs",
            "the rows of steps to capture; 0 for none (default: 1,2,4,8,16,32)",
            values.graph_sizes,
        ),
    ],
    "address": [
        _Flag(
            "--hostname",
            "where to listen; the variable counts only if it is an IP address",
            default="127.0.0.1",
        ),
        _Flag("--port", "0 takes any free port", values.whole_number(0, 65535), 3000, "-p"),
    ],
    "access": [
        _Flag("--api-key", "the bearer token that all but health and metrics need", values.api_key),
        _Flag(
            "--cors-allow-origin", "an origin that browsers may call from, or *", values.origins, repeats=True
        ),
    ],
    "token budgets": [
        _Flag("--max-input-tokens", "in a prompt (default: the total, less one)", _POSITIVE),
        _Flag("--max-input-length", "the old name of --max-input-tokens", _POSITIVE),
        _Flag("--max-total-tokens", "in a prompt and its output (default: the model's limit)", _POSITIVE),
        _Flag(
            "--max-batch-prefill-tokens",
            "computed in one step (default: 512, or 2048 on a GPU)",
            values.whole_number(1, 2**20),
        ),
        _Flag(
            "--max-batch-total-tokens",
            "in the KV cache (default: half of the free memory, or what is left on a GPU)",
            _POSITIVE,
        ),
        _Flag("--max-batch-size", "requests in one step", _POSITIVE),
    ],
    "shortcuts": [
        _Flag("--speculate", "tokens to guess ahead; 0 for none", values.whole_number(0, 64), 8),
        _Flag("--disable-jump-forward", "choose even the tokens that a grammar forces one by one", None),
        _Flag("--prefix-caching", "true or false: share common starts of prompts", values.boolean, True),
        _Flag(
            "--prefix-cache-tokens",
            "kept after their requests end (default: as much memory as the weights take; all on a GPU)",
            _POSITIVE,
        ),
    ],
    "requests": [
        _Flag("--max-concurrent-requests", "queued and running; the next gets a 429", _POSITIVE, 1024),
        _Flag("--queue-timeout", "seconds that a request may wait for its first step", _SECONDS, 600),
        _Flag("--max-stop-sequences", "in one request", _NATURAL, 64),
        _Flag("--max-stop-length", "characters in a stop string", _POSITIVE, 1024),
        _Flag("--max-stop-token-ids", "in one request", _NATURAL, 256),
        _Flag("--max-messages", "in one chat request", _POSITIVE, 16_384),
        _Flag("--max-tools", "in one request", _NATURAL, 1024),
        _Flag("--max-tool-name-length", "in characters", _POSITIVE, 256),
        _Flag("--template-timeout", "seconds for the chat template to write a prompt", _SECONDS, 10),
        _Flag("--max-template-characters", "that the chat template may write", _POSITIVE, 32 << 20),
        _Flag("--max-best-of", "candidates of one request", _POSITIVE, 128),
        _Flag("--max-top-n-tokens", "alternatives reported for each token", _NATURAL, 64),
        _Flag("--max-client-batch-size", "prompts in one request", _POSITIVE, 1024),
        _Flag("--payload-limit", "bytes in a request's body", _POSITIVE, 32 << 20),
        _Flag("--validation-workers", "threads that tokenize long prompts", _POSITIVE, 2),
    ],
    "connections": [
        _Flag("--max-connections", "open at once; the next gets a 429", _POSITIVE, 4096),
        _Flag("--max-headers", "in one request", _POSITIVE, 256),
        _Flag("--max-header-bytes", "in a request's URL and headers", _POSITIVE, 64 << 10),
        _Flag("--max-body-values", "JSON values in a request's body", _POSITIVE, 1 << 19),
        _Flag(
            "--max-buffered-bytes",
            "in the bodies of all open requests (default: 256 MiB, or --payload-limit if that is more)",
            values.whole_number(1, 2**50),
        ),
        _Flag("--max-unsent-bytes", "that a client may fall behind its stream", _POSITIVE, 8 << 20),
        _Flag("--header-timeout", "seconds for a request's headers to arrive", _SECONDS, 30),
        _Flag("--body-timeout", "seconds that a request's body may stall", _SECONDS, 60),
        _Flag("--write-timeout", "seconds that a client may read nothing of its answer", _SECONDS, 60),
        # Longer than load balancers keep an idle connection.
        _Flag("--keep-alive-timeout", "seconds that a connection may idle between requests", _SECONDS, 75),
    ],
    "images": [
        _Flag("--max-images", "in one request; 0 refuses all", _NATURAL, 16),
        _Flag("--max-image-bytes", "in one image's file", _POSITIVE, 32 << 20),
        _Flag("--max-image-pixels", "in the images of one request", _POSITIVE, 64_000_000),
        _Flag("--image-timeout", "seconds to fetch one image", _SECONDS, 10),
        _Flag("--image-hosts", "HOST,HOST that image URLs may name (default: none)", values.names),
    ],
    "grammars": [
        _Flag("--disable-grammar-support", "refuse requests that have a grammar", None),
        _Flag("--max-schema-bytes", "in a JSON Schema, or in all of a request's tools", _POSITIVE, 4 << 20),
        _Flag("--max-schema-depth", "subschemas inside each other", _POSITIVE, 128),
        _Flag("--max-schema-properties", "of one object", _POSITIVE, 50_000),
        _Flag("--max-enum-values", "in one enum", _POSITIVE, 100_000),
        _Flag("--max-regex-bytes", "in a regex", _POSITIVE, 256 << 10),
        _Flag("--max-ebnf-bytes", "in an EBNF grammar", _POSITIVE, 1 << 20),
        _Flag("--max-choice-bytes", "in a list of choices", _POSITIVE, 8 << 20),
        _Flag("--grammar-compile-timeout", "seconds for one compile", values.number_between(0, 86400), 20),
        _Flag("--grammar-compile-memory", "bytes for one compile", _BYTES, 2 << 30),
        _Flag("--grammar-workers", "processes that may compile at once", values.whole_number(1, 64), 4),
        _Flag("--grammar-cache-size", "bytes of compiled grammars to keep", _BYTES, 512 << 20),
        _Flag("--grammar-refusal-seconds", "how long a refused grammar is remembered", _NATURAL, 60),
    ],
    "warpers": [
        _Flag("--warper", "NAME=module:Class adds one without a package", values.named_import, repeats=True),
        _Flag("--enable-warpers", "NAME,NAME or none: installed ones to load (default: all)", values.names),
        _Flag(
            "--default-warper", "NAME or NAME={JSON}: one for every request", values.named_json, repeats=True
        ),
        _Flag("--max-warpers", "in one request", _NATURAL, 16),
        _Flag("--max-warper-bytes", "of JSON in one warper's parameters", _POSITIVE, 64 << 10),
        _Flag("--watermark-gamma", "the green share of the vocabulary", values.number_between(0, 1), 0.5),
        _Flag("--watermark-delta", "what green tokens gain", values.number_between(-1000, 1000), 2.0),
    ],
    "running": [
        _Flag(
            "--graceful-termination-timeout",
            "seconds that open requests get after SIGTERM",
            _NATURAL,
            90,
            "-g",
        ),
        _Flag("--max-restarts", "of the shards, until they stay up for 10 minutes", _NATURAL, 10),
        _Flag("--step-timeout", "seconds after which the shards hang (default: 600; 120 on a GPU)", _SECONDS),
        _Flag("--start-timeout", "seconds that the shards get to load", _SECONDS, 1800),
        _Flag("--json-output", "write logs as JSON", None),
        _Flag("--otlp-endpoint", "an OTLP/gRPC collector to send traces to", values.otlp_endpoint),
        _Flag("--otlp-service-name", "their service", default="text-generation-inference.router"),
    ],
}

# TGI's flags that change nothing here. They are accepted, and the reason is logged.
_IGNORED = [
    _Flag("--master-addr", "shards on one host meet through a private file"),
    _Flag("--master-port", "shards on one host meet through a private file"),
    _Flag("--prometheus-port", "/metrics is on the main port, as in TGI"),
    _Flag("--waiting-served-ratio", "prompts are chunked, so running requests never wait for them"),
    _Flag("--max-waiting-tokens", "prompts are chunked, so running requests never wait for them"),
    _Flag("--enable-prefill-logprobs", "`decoder_input_details` always works", None),
    _Flag("--disable-custom-kernels", "it would change speed only; see --cpu-kernels", None),
    _Flag("--usage-stats", "no telemetry is sent"),
]

# TGI's flags whose effect the operator relies on, and which this server doesn't have.
_REFUSED = [
    _Flag("--kv-cache-dtype", "the KV cache is kept in 16 bits"),
    _Flag("--lora-adapters", "merge the adapter into the model"),
    _Flag("--weights-cache-override", "point --model-id at the folder"),
    _Flag("--ngrok", "run the tunnel beside the server", None),
    _Flag("--ngrok-authtoken", "run the tunnel beside the server"),
    _Flag("--ngrok-edge", "run the tunnel beside the server"),
]

# TGI's variables that have no flag, and change nothing here.
_IGNORED_VARIABLES = {
    "PREFILL_CHUNKING": "prompts are always chunked",
    "ATTENTION": "there is one attention kernel",
    "TGI_WIGGLE_ROOM": "--max-batch-total-tokens sets the size of the KV cache",
    "ZE_AFFINITY_MASK": "Intel's GPUs are not supported",
}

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


def parse_flags(arguments: Sequence[str], environment: Mapping[str, str]) -> argparse.Namespace:
    flags, strays = _parser().parse_known_args(arguments)
    if strays:
        _refuse_strays(strays)
    flags.given = {
        key for key, value in vars(flags).items() if value is not None or environment.get(key.upper())
    }
    for flag in (*(flag for group in _GROUPS.values() for flag in group), *_IGNORED, *_REFUSED):
        if getattr(flags, flag.key) is None:
            setattr(flags, flag.key, _from_environment(flag, environment))
    for flag in _REFUSED:
        if getattr(flags, flag.key):
            raise StartupError(f"{flag.name} ({flag.key.upper()}) is not supported; {flag.help}")
    levels = [_LOG_LEVELS[part] for part in _log_directives(environment) if part in _LOG_LEVELS]
    flags.log_level = levels[-1] if levels else "INFO"
    flags.cors_allow_origin = [origin for origins in flags.cors_allow_origin or [] for origin in origins]
    if flags.rope_scaling or flags.rope_factor:
        flags.rope_scaling, flags.rope_factor = flags.rope_scaling or "linear", flags.rope_factor or 1.0
    flags.compute_type = environment.get("COMPUTE_TYPE") or None
    if not flags.model_id:
        raise StartupError("name a model, as in --model-id HuggingFaceTB/SmolLM2-360M-Instruct")
    flags.gpus = Gpus() if flags.shard_host else find_gpus(environment)
    _settle_device(flags)
    _settle_hosts(flags, environment)
    _settle_shards(flags)
    _settle_budgets(flags)
    return flags


def log_ignored(flags: argparse.Namespace, environment: Mapping[str, str]) -> None:
    for flag in _IGNORED:
        if getattr(flags, flag.key):
            logger.warning("%s is ignored: %s", flag.name, flag.help)
    for name, reason in _IGNORED_VARIABLES.items():
        if environment.get(name):
            logger.warning("%s is ignored: %s", name, reason)
    if not (flags.place or flags.shard_host):
        unused = {
            "--shard-port": "shard_port" in flags.given,
            "SHARD_SECRET": environment.get("SHARD_SECRET"),
        }
        for name in filter(unused.get, unused):
            logger.warning("%s is ignored: without torchrun or --shard-host, shards use Unix sockets", name)
    if flags.shard_host:
        for key in sorted(flags.given & {"cpu_kernels", "cuda_memory_fraction", "shard_threads"}):
            logger.warning("--%s is ignored: give it to the shards", key.replace("_", "-"))
    elif flags.device == "cpu":
        for name in ("cuda_graphs", "cuda_memory_fraction"):
            if getattr(flags, name) is not None:
                logger.warning("--%s is ignored: the model runs on the CPU", name.replace("_", "-"))
        if reason := "--backend fused does not use GPUs" if flags.gpus.count else flags.gpus.trouble:
            logger.warning("The model runs on the CPU: %s", reason)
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

    def add(group: Any, flag: _Flag, text: str) -> None:
        kind: dict[str, Any] = {"action": "store_true"}
        if flag.parse:
            kind = {"action": "append" if flag.repeats else "store", "type": flag.parse, "metavar": "VALUE"}
        group.add_argument(*filter(None, (flag.short, flag.name)), default=None, help=text, **kind)

    for title, group in _GROUPS.items():
        section = parser.add_argument_group(title)
        for flag in group:
            default = "" if flag.default is None else f" (default: {flag.default})"
            add(section, flag, f"{flag.help}{default} [{flag.key.upper()}]".replace("%", "%%"))
    for flag in (*_IGNORED, *_REFUSED):
        add(parser, flag, argparse.SUPPRESS)
    return parser


def _from_environment(flag: _Flag, environment: Mapping[str, str]) -> Any:
    text = environment.get(flag.key.upper())
    # Shells and containers set HOSTNAME to the machine's name, which is no wish to be reachable.
    if not text or (flag.name == "--hostname" and not _is_ip_address(text)):
        return flag.default
    try:
        parse = flag.parse or values.boolean
        return [parse(line) for line in text.splitlines() if line.strip()] if flag.repeats else parse(text)
    except argparse.ArgumentTypeError as error:
        raise StartupError(f"the environment variable {flag.key.upper()}: {error}") from None


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _settle_device(flags: argparse.Namespace) -> None:
    flags.device = "cuda" if flags.gpus.count and flags.backend != "fused" else "cpu"
    if flags.device == "cpu":
        return
    for name, value in (("--quantize", flags.quantize), ("--cpu-kernels", flags.cpu_kernels)):
        if value:
            raise StartupError(
                f"{name} works only on the CPU, and a GPU is visible; "
                "drop it, or set CUDA_VISIBLE_DEVICES to the empty string"
            )
    if flags.cuda_graphs is None:
        flags.cuda_graphs = list(_GRAPH_SIZES)


def _settle_hosts(flags: argparse.Namespace, environment: Mapping[str, str]) -> None:
    place = flags.place = find_place(environment)
    flags.shard_secret = None
    if not (place or flags.shard_host):
        return
    secret = environment.get("SHARD_SECRET", "").strip()
    if len(secret) < _LEAST_SECRET or not (secret.isascii() and secret.isprintable()):
        raise StartupError(
            f"shards on TCP need a secret: set SHARD_SECRET to the same {_LEAST_SECRET} or more printable "
            "ASCII characters for the router and for torchrun, such as those of `openssl rand -hex 32`"
        )
    flags.shard_secret = values.Secret(secret)
    if not place:
        return
    if flags.shard_host:
        raise StartupError("--shard-host is for the router; drop it, or start the router outside torchrun")
    if flags.num_shard not in (None, place.shards):
        raise StartupError(f"--num-shard {flags.num_shard} contradicts torchrun's {place.shards}; drop it")
    if flags.backend == "fused" and place.local_shards < place.shards:
        raise StartupError("--backend fused needs all the shards on one host; drop it")
    if flags.shard_port + place.shards > 65536:
        raise StartupError(
            f"--shard-port {flags.shard_port} leaves no room for {place.shards} shards; lower it"
        )
    flags.num_shard = place.shards
    flags.master_addr = flags.master_port = None  # they are torchrun's variables, which are not ignored


def _settle_shards(flags: argparse.Namespace) -> None:
    gpus = flags.gpus.count if flags.device == "cuda" else 0
    takes_all = flags.gpus.declared if flags.sharded is None else flags.sharded
    flags.num_shard = flags.num_shard or (gpus if takes_all else 1) or 1
    if flags.sharded is True and flags.num_shard == 1 and not flags.shard_host:
        raise StartupError("--sharded true needs two or more GPUs, or --num-shard 2 or more")
    if flags.place and 0 < gpus <= flags.place.local_rank:
        raise StartupError(
            f"each shard needs a GPU, but this host has {gpus}; lower torchrun's --nproc-per-node"
        )
    if not flags.place and 0 < gpus < flags.num_shard:
        raise StartupError(
            f"--num-shard {flags.num_shard} needs a GPU for each shard, but there are {gpus}; "
            "lower it, or change CUDA_VISIBLE_DEVICES"
        )
    if gpus and flags.gpus.name:
        flags.compute_type = flags.compute_type or f"{flags.num_shard}-{flags.gpus.name}"
    if flags.sharded is False and flags.num_shard > 1:
        raise StartupError(f"--sharded false contradicts --num-shard {flags.num_shard}; drop one of them")


def _settle_budgets(flags: argparse.Namespace) -> None:
    flags.max_buffered_bytes = flags.max_buffered_bytes or max(256 << 20, flags.payload_limit)
    if flags.max_buffered_bytes < flags.payload_limit:
        raise StartupError(
            f"--max-buffered-bytes {flags.max_buffered_bytes} is below --payload-limit {flags.payload_limit}"
        )
    flags.max_batch_prefill_tokens = flags.max_batch_prefill_tokens or _STEP_TOKENS[flags.device]
    if flags.max_input_length and flags.max_input_tokens:
        raise StartupError("--max-input-length is the old name of --max-input-tokens; give only one")
    flags.max_input_tokens = flags.max_input_tokens or flags.max_input_length
    prompt, total, cache = flags.max_input_tokens, flags.max_total_tokens, flags.max_batch_total_tokens
    if prompt and total and prompt >= total:
        raise StartupError(f"--max-input-tokens {prompt} must be below --max-total-tokens {total}")
    if total and cache and total > cache:
        raise StartupError(f"--max-total-tokens {total} must not exceed --max-batch-total-tokens {cache}")
