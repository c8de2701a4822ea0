"""Turns the flags into the settings of each child."""

import argparse
from dataclasses import replace
from typing import Any

from text_generation_launcher.cluster import network
from text_generation_launcher.cluster.settings import router_terms, shard_terms
from text_generation_launcher.machine import host
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_proto.launch import RouterSettings, ShardSettings
from text_generation_proto.remote import PING_SECONDS


def shard_settings(
    flags: argparse.Namespace, private: str, rank: int, rendezvous: str, model_folder: str
) -> ShardSettings:
    local_shards = flags.place.local_shards if flags.place else flags.num_shard
    return ShardSettings(
        **_common(flags, private),
        rank=rank,
        local_rank=flags.place.local_rank if flags.place else rank,
        local_shards=local_shards,
        rendezvous=rendezvous,
        model_folder=model_folder,
        trust_remote_code=bool(flags.trust_remote_code),
        backend=flags.backend,
        device=flags.device,
        cuda_graphs=flags.cuda_graphs or [],
        cuda_memory_fraction=flags.cuda_memory_fraction or 1.0,
        dtype=flags.dtype,
        rope_scaling=flags.rope_scaling,
        rope_factor=flags.rope_factor or 1.0,
        threads=flags.shard_threads or max(1, host.usable_cores() // local_shards),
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
        grammar_sizes={
            "schema_bytes": flags.max_schema_bytes,
            "regex_bytes": flags.max_regex_bytes,
            "ebnf_bytes": flags.max_ebnf_bytes,
            "choice_bytes": flags.max_choice_bytes,
            "schema_depth": flags.max_schema_depth,
            "schema_properties": flags.max_schema_properties,
            "enum_values": flags.max_enum_values,
        },
    )


def rank_settings(
    flags: argparse.Namespace, private: str, address: str, model_folder: str, model_sha: str | None
) -> ShardSettings:
    """For the shard of a launcher under torchrun."""
    place, interface = flags.place, "lo"
    if place.local_shards < place.shards:
        interface = place.interface or network.interface_of(address)
    return replace(
        shard_settings(flags, private, place.rank, "", model_folder),
        address=network.join_address(address, flags.shard_port + place.rank),
        interface=interface,
        ping_seconds=min(_step_timeout(flags), PING_SECONDS),
        terms=shard_terms(flags, model_sha, _step_timeout(flags)),
    )


def router_settings(
    flags: argparse.Namespace, private: str, listener: int, model_sha: str | None, templates: ChatTemplates
) -> RouterSettings:
    return RouterSettings(
        **_common(flags, private),
        listener=listener,
        first_shard=flags.shard_host and network.join_address(flags.shard_host, flags.shard_port),
        terms=router_terms(flags) if flags.shard_host else {},
        model_id=flags.model_id,
        model_sha=model_sha,
        step_timeout=_step_timeout(flags),
        queue_timeout=flags.queue_timeout,
        max_concurrent_requests=flags.max_concurrent_requests,
        max_batch_size=flags.max_batch_size,
        prefix_cache_tokens=flags.prefix_cache_tokens if flags.prefix_caching else 0,
        max_input_tokens=flags.max_input_tokens,
        max_stop_sequences=flags.max_stop_sequences,
        max_best_of=flags.max_best_of,
        max_top_n_tokens=flags.max_top_n_tokens,
        max_client_batch_size=flags.max_client_batch_size,
        payload_limit=flags.payload_limit,
        max_stop_length=flags.max_stop_length,
        max_stop_token_ids=flags.max_stop_token_ids,
        max_messages=flags.max_messages,
        max_tools=flags.max_tools,
        max_tool_name_length=flags.max_tool_name_length,
        max_warpers=flags.max_warpers,
        max_warper_bytes=flags.max_warper_bytes,
        template_timeout=flags.template_timeout,
        max_template_characters=flags.max_template_characters,
        max_body_values=flags.max_body_values,
        max_buffered_bytes=flags.max_buffered_bytes,
        max_connections=flags.max_connections,
        max_headers=flags.max_headers,
        max_header_bytes=flags.max_header_bytes,
        max_unsent_bytes=flags.max_unsent_bytes,
        header_timeout=flags.header_timeout,
        body_timeout=flags.body_timeout,
        write_timeout=flags.write_timeout,
        keep_alive_timeout=flags.keep_alive_timeout,
        image_timeout=flags.image_timeout,
        max_images=flags.max_images,
        max_image_bytes=flags.max_image_bytes,
        max_image_pixels=flags.max_image_pixels,
        image_hosts=flags.image_hosts or [],
        validation_workers=flags.validation_workers,
        grammar_support=not flags.disable_grammar_support,
        drain_seconds=flags.graceful_termination_timeout,
        api_key=flags.api_key,
        cors_origins=flags.cors_allow_origin,
        otlp_endpoint=flags.otlp_endpoint,
        otlp_service_name=flags.otlp_service_name,
        compute_type=flags.compute_type,
        chat_templates=templates.by_name,
        template_tokens=templates.tokens,
    )


def _step_timeout(flags: argparse.Namespace) -> float:
    return float(flags.step_timeout or (120 if flags.device == "cuda" else 600))


def _common(flags: argparse.Namespace, private: str) -> dict[str, Any]:
    return {
        "private_folder": private,
        "secret": flags.shard_secret,
        "shards": flags.num_shard,
        "step_tokens": flags.max_batch_prefill_tokens,
        "cache_tokens": flags.max_batch_total_tokens,
        "max_total_tokens": flags.max_total_tokens,
        "log_level": flags.log_level,
        "json_logs": bool(flags.json_output),
    }
