"""Every flag, with its help and default. Its variable is its name in capitals."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from text_generation_launcher.flags import values


class Flag(NamedTuple):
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

_SECONDS = values.number_between(0, 10**6)

GROUPS = {
    "model": [
        Flag("--model-id", "a model on the Hugging Face Hub, or a folder (required)"),
        Flag("--revision", "its branch, tag or commit (default: main)"),
        Flag(
            "--backend",
            "fused or transformers (default: fused, where it applies)",
            values.one_of("fused", "transformers"),
        ),
        Flag(
            "--dtype",
            "bfloat16, float16 or float32 (default: by model and device)",
            values.one_of("bfloat16", "float16", "float32"),
        ),
        Flag("--quantize", "int8: round the weights to 8 bits as they load", values.one_of("int8")),
        Flag("--trust-remote-code", "let the model and its tokenizer run their own code", None),
        Flag("--tokenizer-config-path", "a tokenizer_config.json or .jinja file with another chat template"),
        Flag(
            "--rope-scaling",
            "linear or dynamic: how --rope-factor stretches the context",
            values.one_of("linear", "dynamic"),
        ),
        Flag("--rope-factor", "how many times longer the context becomes", values.rope_factor),
        Flag("--huggingface-hub-cache", "where downloads are kept"),
    ],
    "sharding": [
        Flag(
            "--num-shard",
            "processes that the model is split over (default: the GPUs in CUDA_VISIBLE_DEVICES, or 1)",
            _POSITIVE,
        ),
        Flag("--sharded", "true or false; must agree with --num-shard", values.boolean),
        Flag(
            "--shard-threads",
            "threads in each shard (default: the cores, shared out)",
            values.whole_number(1, 1024),
        ),
        Flag("--cpu-kernels", "avx512_bf16, avx512, avx2 or portable (default: the best that runs)"),
        Flag(
            "--shard-uds-path",
            "how the name of the sockets' private folder starts",
            default=str(Path(tempfile.gettempdir()) / "text-generation-server"),
        ),
    ],
    "several machines": [
        Flag(
            "--shard-host", "run only the router, for shards whose torchrun has this master", values.host_name
        ),
        Flag(
            "--shard-port",
            "under torchrun, a shard listens on this port plus its rank",
            values.whole_number(1, 65535),
            29600,
        ),
    ],
    "GPUs": [
        Flag(
            "--cuda-memory-fraction",
            "of each GPU's memory that its shard may use (default: 1)",
            values.fraction,
        ),
        Flag(
            "--cuda-graphs",
            "the rows of steps to capture; 0 for none (default: 1,2,4,8,16,32)",
            values.graph_sizes,
        ),
    ],
    "address": [
        Flag(
            "--hostname",
            "where to listen; the variable counts only if it is an IP address",
            default="127.0.0.1",
        ),
        Flag("--port", "0 takes any free port", values.whole_number(0, 65535), 3000, "-p"),
    ],
    "access": [
        Flag(
            "--api-key",
            "the bearer token for all but health, metrics and the playground's files",
            values.api_key,
        ),
        Flag(
            "--cors-allow-origin", "an origin that browsers may call from, or *", values.origins, repeats=True
        ),
    ],
    "token budgets": [
        Flag("--max-input-tokens", "in a prompt (default: the total, less one)", _POSITIVE),
        Flag("--max-input-length", "the old name of --max-input-tokens", _POSITIVE),
        Flag("--max-total-tokens", "in a prompt and its output (default: the model's limit)", _POSITIVE),
        Flag(
            "--max-batch-prefill-tokens",
            "computed in one step (default: 512, or 2048 on a GPU)",
            values.whole_number(1, 2**20),
        ),
        Flag(
            "--max-batch-total-tokens",
            "in the KV cache (default: half of the free memory, or what is left on a GPU)",
            _POSITIVE,
        ),
        Flag("--max-batch-size", "requests in one step (default: as many as fit)", _POSITIVE),
    ],
    "shortcuts": [
        Flag("--speculate", "tokens to guess ahead; 0 for none", values.whole_number(0, 64), 8),
        Flag("--disable-jump-forward", "choose even the tokens that a grammar forces one by one", None),
        Flag("--prefix-caching", "true or false: share common starts of prompts", values.boolean, True),
        Flag(
            "--prefix-cache-tokens",
            "kept after their requests end (default: as much memory as the weights take; all on a GPU)",
            _POSITIVE,
        ),
    ],
    "requests": [
        Flag("--max-concurrent-requests", "queued and running; the next gets a 429", _POSITIVE, 1024),
        Flag("--queue-timeout", "seconds that a request may wait for its first step", _SECONDS, 600),
        Flag("--max-stop-sequences", "in one request", _NATURAL, 64),
        Flag("--max-stop-length", "characters in a stop string", _POSITIVE, 1024),
        Flag("--max-stop-token-ids", "in one request", _NATURAL, 256),
        Flag("--max-messages", "in one chat request", _POSITIVE, 16_384),
        Flag("--max-tools", "in one request", _NATURAL, 1024),
        Flag("--max-tool-name-length", "in characters", _POSITIVE, 256),
        Flag("--template-timeout", "seconds for the chat template to write a prompt", _SECONDS, 10),
        Flag("--max-template-characters", "that the chat template may write", _POSITIVE, 32 << 20),
        Flag("--max-best-of", "candidates of one request", _POSITIVE, 128),
        Flag("--max-top-n-tokens", "alternatives reported for each token", _NATURAL, 64),
        Flag("--max-client-batch-size", "prompts in one request", _POSITIVE, 1024),
        Flag("--payload-limit", "bytes in a request's body", _POSITIVE, 32 << 20),
        Flag("--validation-workers", "threads that tokenize long prompts", _POSITIVE, 2),
    ],
    "connections": [
        Flag("--max-connections", "open at once; the next gets a 429", _POSITIVE, 4096),
        Flag("--max-headers", "in one request", _POSITIVE, 256),
        Flag("--max-header-bytes", "in a request's URL and headers", _POSITIVE, 64 << 10),
        Flag("--max-body-values", "JSON values in a request's body", _POSITIVE, 1 << 19),
        Flag(
            "--max-buffered-bytes",
            "in the bodies of all open requests (default: 256 MiB, or --payload-limit if that is more)",
            values.whole_number(1, 2**50),
        ),
        Flag("--max-unsent-bytes", "that a client may fall behind its stream", _POSITIVE, 8 << 20),
        Flag("--header-timeout", "seconds for a request's headers to arrive", _SECONDS, 30),
        Flag("--body-timeout", "seconds that a request's body may stall", _SECONDS, 60),
        Flag("--write-timeout", "seconds that a client may read nothing of its answer", _SECONDS, 60),
        # Longer than load balancers keep an idle connection.
        Flag("--keep-alive-timeout", "seconds that a connection may idle between requests", _SECONDS, 75),
    ],
    "images": [
        Flag("--max-images", "in one request; 0 refuses all", _NATURAL, 16),
        Flag("--max-image-bytes", "in one image's file", _POSITIVE, 32 << 20),
        Flag("--max-image-pixels", "in the images of one request", _POSITIVE, 64_000_000),
        Flag("--image-timeout", "seconds to fetch one image", _SECONDS, 10),
        Flag("--image-hosts", "HOST,HOST that image URLs may name (default: none)", values.names),
    ],
    "grammars": [
        Flag("--disable-grammar-support", "refuse requests that have a grammar", None),
        Flag("--max-schema-bytes", "in a JSON Schema, or in all of a request's tools", _POSITIVE, 4 << 20),
        Flag("--max-schema-depth", "subschemas inside each other", _POSITIVE, 128),
        Flag("--max-schema-properties", "of one object", _POSITIVE, 50_000),
        Flag("--max-enum-values", "in one enum", _POSITIVE, 100_000),
        Flag("--max-regex-bytes", "in a regex", _POSITIVE, 256 << 10),
        Flag("--max-ebnf-bytes", "in an EBNF grammar", _POSITIVE, 1 << 20),
        Flag("--max-choice-bytes", "in a list of choices", _POSITIVE, 8 << 20),
        Flag("--grammar-compile-timeout", "seconds for one compile", values.number_between(0, 86400), 20),
        Flag("--grammar-compile-memory", "bytes for one compile", _BYTES, 2 << 30),
        Flag("--grammar-workers", "processes that may compile at once", values.whole_number(1, 64), 4),
        Flag("--grammar-cache-size", "bytes of compiled grammars to keep", _BYTES, 512 << 20),
        Flag("--grammar-refusal-seconds", "how long a refused grammar is remembered", _NATURAL, 60),
    ],
    "warpers": [
        Flag("--warper", "NAME=module:Class adds one without a package", values.named_import, repeats=True),
        Flag("--enable-warpers", "NAME,NAME or none: installed ones to load (default: all)", values.names),
        Flag(
            "--default-warper", "NAME or NAME={JSON}: one for every request", values.named_json, repeats=True
        ),
        Flag("--max-warpers", "in one request", _NATURAL, 16),
        Flag("--max-warper-bytes", "of JSON in one warper's parameters", _POSITIVE, 64 << 10),
        Flag("--watermark-gamma", "the green share of the vocabulary", values.number_between(0, 1), 0.5),
        Flag("--watermark-delta", "what green tokens gain", values.number_between(-1000, 1000), 2.0),
    ],
    "running": [
        Flag(
            "--graceful-termination-timeout",
            "seconds that open requests get after SIGTERM",
            _NATURAL,
            90,
            "-g",
        ),
        Flag("--max-restarts", "of the shards, until they stay up for 10 minutes", _NATURAL, 10),
        Flag("--step-timeout", "seconds until a step counts as hung (default: 600; 120 on a GPU)", _SECONDS),
        Flag("--start-timeout", "seconds that the shards get to load", _SECONDS, 1800),
        Flag("--json-output", "write logs as JSON", None),
        Flag("--otlp-endpoint", "an OTLP/gRPC collector to send traces to", values.otlp_endpoint),
        Flag("--otlp-service-name", "their service", default="text-generation-inference.router"),
    ],
}

# TGI's flags that change nothing here. They are accepted, and the reason is logged.
IGNORED = [
    Flag("--master-addr", "shards on one host meet through a private file"),
    Flag("--master-port", "shards on one host meet through a private file"),
    Flag("--prometheus-port", "/metrics is on the main port, as in TGI"),
    Flag("--waiting-served-ratio", "prompts are chunked, so running requests never wait for them"),
    Flag("--max-waiting-tokens", "prompts are chunked, so running requests never wait for them"),
    Flag("--enable-prefill-logprobs", "`decoder_input_details` always works", None),
    Flag("--disable-custom-kernels", "it would change speed only; see --cpu-kernels", None),
    Flag("--usage-stats", "no telemetry is sent"),
]

# TGI's flags whose effect the operator relies on, and which this server doesn't have.
REFUSED = [
    Flag("--kv-cache-dtype", "the KV cache is kept in 16 bits"),
    Flag("--lora-adapters", "merge the adapter into the model"),
    Flag("--weights-cache-override", "point --model-id at the folder"),
    Flag("--ngrok", "run the tunnel beside the server", None),
    Flag("--ngrok-authtoken", "run the tunnel beside the server"),
    Flag("--ngrok-edge", "run the tunnel beside the server"),
]

# TGI's variables that have no flag, and change nothing here.
IGNORED_VARIABLES = {
    "PREFILL_CHUNKING": "prompts are always chunked",
    "ATTENTION": "there is one attention kernel",
    "TGI_WIGGLE_ROOM": "--max-batch-total-tokens sets the size of the KV cache",
    "ZE_AFFINITY_MASK": "Intel's GPUs are not supported",
}
