"""Sets up the drafter for a served model, with the model that --draft-model names."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from text_generation_proto.launch import ShardSettings, StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.drafting.contexts import Contexts
from text_generation_server.drafting.costs import EXPERTS_OVERLAP, PassCosts
from text_generation_server.drafting.drafter import Drafter
from text_generation_server.drafting.model import PASS_ROWS, ModelProposer
from text_generation_server.grammar import Vocabulary
from text_generation_server.models.backends import Backend, choose_backend, load_decoder, weight_type
from text_generation_server.models.config import ModelConfig, read_config
from text_generation_server.models.decoder import BLOCK_TOKENS, Decoder
from text_generation_server.models.footprint import check_memory
from text_generation_server.models.plan import Plan
from text_generation_server.models.tokenizer import load_tokenizer
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

if TYPE_CHECKING:
    from text_generation_server.kernels import Runtime

logger = logging.getLogger(__name__)

# The rows that take as long to compute as the weights to read, until or unless that is measured.
_KNEE, _QUANTIZED_KNEE = 8, 3
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_HOPEFUL_SCALE = 0.04  # of a draft model's pass: so short that the model is tried, and so measured
_QUANTIZE = "int4"  # it guesses worse than int8, but saves more time than that loses
_CACHE_TOKENS = 32_768
_CACHE_SHARE = 8  # it gets this fraction of what the served model's cache would
_KEPT_CONTEXTS = 4
_LEAST_SLOTS = 4


def load_drafter(
    settings: ShardSettings,
    config: ModelConfig,
    backend: Backend,
    runtime: "Runtime | None",
    vocabulary: Vocabulary,
    chooser: HeterogeneousNextTokenChooser,
) -> Drafter:
    measured = backend.name == "fused"
    knee = _KNEE if weight_type(backend, config, settings) == backend.dtype else _QUANTIZED_KNEE
    has_experts = any(getattr(config.text, key, None) for key in _EXPERT_COUNTS)
    costs = PassCosts(knee, overlap=EXPERTS_OVERLAP if has_experts else 2 if measured else 1)
    if not settings.draft_folder:
        return Drafter(settings.speculate, costs, measured, executor=chooser.executor)
    with about_draft(settings):
        own, decoder = _load_model(plan_draft(settings, runtime, vocabulary))
    tokens = min(_CACHE_TOKENS, settings.max_batch_total_tokens or _CACHE_TOKENS)
    counts = decoder.capacity.counts  # windowed layers keep the whole of a context here
    blocks = max(min(-(-tokens // BLOCK_TOKENS), (counts.window_blocks or counts.blocks) // _CACHE_SHARE), 1)
    slots = min(counts.slots, max(counts.slots // _CACHE_SHARE, _LEAST_SLOTS))
    kept = _KEPT_CONTEXTS if measured and settings.prefix_caching else 0
    share = _size(own) / _size(config)
    proposer = ModelProposer(
        decoder,
        Contexts(blocks, decoder.max_positions, kept, slots),
        chooser,
        PassCosts(_KNEE, scale=_HOPEFUL_SCALE) if measured else PassCosts(knee, scale=share),
        (lambda: time.perf_counter() / costs.scale) if measured else None,
        widths=(own.text.vocab_size, vocabulary.size),
        jump_forward=not settings.disable_jump_forward,
    )
    return Drafter(settings.speculate, costs, measured, [proposer], chooser.executor)


@contextmanager
def about_draft(settings: ShardSettings) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--draft-model {settings.draft_model}: {error}") from error


def plan_draft(settings: ShardSettings, runtime: "Runtime | None", vocabulary: Vocabulary) -> Plan:
    assert settings.draft_folder
    folder = Path(settings.draft_folder)
    config = read_config(
        folder, trust_remote_code=settings.trust_remote_code, max_total_tokens=settings.max_total_tokens
    )
    _, own, _ = load_tokenizer(folder, config.text.vocab_size, settings.trust_remote_code)
    _check_vocabulary(own, vocabulary)
    alone = replace(
        settings,
        num_shard=1,
        local_shards=1,
        backend=None,
        dtype=None,
        quantize=None,
        adapter_folders={},
        max_batch_prefill_tokens=PASS_ROWS,
        max_batch_total_tokens=None,
    )
    backend = choose_backend(config, alone, runtime)
    if runtime and weight_type(backend, config, alone) == backend.dtype:
        alone = replace(alone, quantize=_QUANTIZE)
    return Plan(config, backend, alone)


def _load_model(plan: Plan) -> tuple[ModelConfig, Decoder]:
    config, backend, alone = plan
    check_memory(plan)
    decoder = load_decoder(backend, config, alone, RankGroup(0, 1, config.folder))
    logger.info(
        "The draft model is loaded: %s backend, %s", backend.name, weight_type(backend, config, alone)
    )
    return config, decoder


def _check_vocabulary(own: Vocabulary, served: Vocabulary) -> None:
    """Models of one family may name their special tokens differently, and pad or extend the list."""
    special = own.special_token_ids | served.special_token_ids
    for token, (text, expected) in enumerate(zip(own.token_bytes, served.token_bytes, strict=False)):
        if text and expected and text != expected and token not in special:
            found, wanted = (each.decode(errors="replace") for each in (text, expected))
            raise StartupError(
                f"its vocabulary is not the served model's (token {token} is {found!r}, not {wanted!r}); "
                "choose a smaller model of the same family"
            )


def _size(config: ModelConfig) -> int:
    """About the weights that a token is multiplied by."""
    text = config.text
    return int(text.hidden_size * (12 * text.hidden_size * text.num_hidden_layers + text.vocab_size))
