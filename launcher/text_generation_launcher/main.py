"""The launcher's life: check, download, start, supervise, stop."""

import argparse
import logging
import os
import platform
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any, NoReturn

from text_generation_launcher import host
from text_generation_launcher.chat_template import ChatTemplates, read_chat_templates
from text_generation_launcher.flags import log_ignored, parse_flags
from text_generation_launcher.processes import Child, wait_for_failure, wait_until_ready
from text_generation_proto.launch import RouterSettings, ShardSettings, StartupError
from text_generation_proto.logs import configure_logging

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 5  # that a process gets to send its last errors, or to die


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which lets open requests finish. Ctrl-C does not."""


def main() -> NoReturn:
    configure_logging("INFO", as_json=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background jobs with it ignored
    signal.signal(signal.SIGTERM, _terminate)
    status = 0
    try:
        flags = parse_flags(sys.argv[1:], os.environ)
        configure_logging(flags.log_level, bool(flags.json_output))
        with ExitStack() as cleanup:
            _run(flags, cleanup)
    except StartupError as error:
        logger.error("%s", error)
        status = 1
    except KeyboardInterrupt:
        pass
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for the threads of an interrupted download


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def _run(flags: argparse.Namespace, cleanup: ExitStack) -> None:
    log_ignored(flags, os.environ)
    if flags.env:
        packages = ("text-generation-server", "torch", "transformers", "llguidance", "outlines-core")
        versions = ", ".join(f"{name} {version(name)}" for name in packages)
        logger.info("Python %s on %s; %s", platform.python_version(), platform.platform(), versions)
    with host.bind(flags.hostname, flags.port) as listener:
        url = host.url_of(listener)
        shards, router = _start(flags, listener, cleanup)
    wait_until_ready([*shards, router])
    print(f"Ready: {flags.model_id} at {url}", flush=True)
    try:
        wait_for_failure([*shards, router])
    except _Terminated:
        logger.info("Stopping when the open requests have finished")
        with suppress(KeyboardInterrupt):  # a second signal ends the wait
            router.stop(signal.SIGTERM, flags.graceful_termination_timeout + _EXIT_SECONDS)
    finally:
        router.stop(signal.SIGINT, _EXIT_SECONDS)
        shards[0].stop(signal.SIGTERM, _EXIT_SECONDS)  # it closes the warpers of the last requests


def _start(
    flags: argparse.Namespace, listener: socket.socket, cleanup: ExitStack
) -> tuple[list[Child], Child]:
    path = flags.tokenizer_config_path
    templates = read_chat_templates(path) if path else ChatTemplates()
    model_folder, model_sha = _get_model(flags)
    common: dict[str, Any] = {
        "private_folder": cleanup.enter_context(host.private_folder(flags.shard_uds_path)),
        "shards": flags.num_shard,
        "step_tokens": flags.max_batch_prefill_tokens,
        "cache_tokens": flags.max_batch_total_tokens,
        "max_total_tokens": flags.max_total_tokens,
        "log_level": flags.log_level,
        "json_logs": bool(flags.json_output),
    }

    def supervised(child: Child) -> Child:
        cleanup.callback(child.stop, signal.SIGKILL, _EXIT_SECONDS)
        return child

    shards = []
    for rank in range(flags.num_shard):
        shard = ShardSettings(
            **common,
            rank=rank,
            model_folder=model_folder,
            trust_remote_code=bool(flags.trust_remote_code),
            backend=flags.backend,
            device=flags.device,
            cuda_graphs=flags.cuda_graphs or [],
            cuda_memory_fraction=flags.cuda_memory_fraction or 1.0,
            dtype=flags.dtype,
            rope_scaling=flags.rope_scaling,
            rope_factor=flags.rope_factor or 1.0,
            threads=flags.shard_threads or max(1, host.usable_cores() // flags.num_shard),
            quantized=bool(flags.quantize),
            kernels=flags.cpu_kernels,
            jump_forward=not flags.disable_jump_forward,
            speculate=flags.speculate,
            watermark_gamma=flags.watermark_gamma,
            watermark_delta=flags.watermark_delta,
            extra_warpers=flags.warper or [],
            enabled_warpers=flags.enable_warpers,
            default_warpers=flags.default_warper or [],
            grammar_workers=0 if flags.disable_grammar_support else flags.grammar_workers,
            grammar_compile_timeout=flags.grammar_compile_timeout,
            grammar_compile_memory=flags.grammar_compile_memory,
            grammar_cache_size=flags.grammar_cache_size,
            grammar_refusal_seconds=flags.grammar_refusal_seconds,
        )
        shards.append(supervised(Child(f"shard {rank}", "text_generation_server", shard)))
    router = RouterSettings(
        **common,
        listener=listener.fileno(),
        model_id=flags.model_id,
        model_sha=model_sha,
        max_concurrent_requests=flags.max_concurrent_requests,
        max_batch_size=flags.max_batch_size,
        prefix_cache_tokens=flags.prefix_cache_tokens if flags.prefix_caching else 0,
        max_input_tokens=flags.max_input_tokens,
        max_stop_sequences=flags.max_stop_sequences,
        max_best_of=flags.max_best_of,
        max_top_n_tokens=flags.max_top_n_tokens,
        max_client_batch_size=flags.max_client_batch_size,
        payload_limit=flags.payload_limit,
        max_images=flags.max_images,
        max_image_bytes=flags.max_image_bytes,
        max_image_pixels=flags.max_image_pixels,
        image_hosts=flags.image_hosts or [],
        validation_workers=flags.validation_workers,
        grammar_support=not flags.disable_grammar_support,
        drain_seconds=flags.graceful_termination_timeout,
        api_key=flags.api_key,
        cors_origins=flags.cors_allow_origin,
        compute_type=flags.compute_type,
        chat_templates=templates.by_name,
        template_tokens=templates.tokens,
    )
    return shards, supervised(Child("the router", "text_generation_router", router, [listener.fileno()]))


def _get_model(flags: argparse.Namespace) -> tuple[str, str | None]:
    # Imported late, so that --help and mistakes in the flags are answered at once.
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from text_generation_launcher.download import ModelSource

    source = ModelSource(
        flags.model_id, flags.revision, flags.huggingface_hub_cache, bool(flags.trust_remote_code)
    )
    with disable_progress_bars():
        heads = source.config().get("num_attention_heads")
    if isinstance(heads, int) and flags.num_shard > heads:
        raise StartupError(
            f"cannot split {flags.model_id} over {flags.num_shard} shards: it has {heads} attention heads; "
            f"use --num-shard {heads} or fewer"
        )
    if flags.json_output:
        disable_progress_bars()
    # The library finishes its downloads before it lets an interrupt through, so it gets a thread.
    folder, sha = ThreadPoolExecutor(1).submit(source.download).result()
    return str(folder), sha
