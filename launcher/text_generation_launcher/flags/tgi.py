"""TGI's flags and variables that this server does not act on. The help of each is the reason."""

from text_generation_proto.flags import Flag

# These change nothing here. They are accepted, and the reason is logged.
IGNORED = [
    Flag("master_addr", "shards on one host meet through a private file"),
    Flag("master_port", "shards on one host meet through a private file"),
    Flag("prometheus_port", "/metrics is on the main port, as in TGI"),
    Flag("waiting_served_ratio", "prompts are chunked, so running requests never wait for them"),
    Flag("max_waiting_tokens", "prompts are chunked, so running requests never wait for them"),
    Flag("enable_prefill_logprobs", "`decoder_input_details` always works", parse=None),
    Flag("disable_custom_kernels", "it would change speed only; see --cpu-kernels", parse=None),
    Flag("usage_stats", "no telemetry is sent"),
]

# The operator relies on the effect of these, and this server doesn't have it.
REFUSED = [
    Flag("weights_cache_override", "point --model-id at the folder"),
    Flag("ngrok", "run the tunnel beside the server", parse=None),
    Flag("ngrok_authtoken", "run the tunnel beside the server"),
    Flag("ngrok_edge", "run the tunnel beside the server"),
]

# These have no flag, and change nothing here.
IGNORED_VARIABLES = {
    "PREFILL_CHUNKING": "prompts are always chunked",
    "ATTENTION": "there is one attention kernel",
    "TGI_WIGGLE_ROOM": "--max-batch-total-tokens sets the size of the KV cache",
    "ZE_AFFINITY_MASK": "Intel's GPUs are not supported",
}
