"""Makes those of a shard's checks that need no weights, for a launcher that has yet to download them.

The files of weights have their true names and sizes here. They hold nothing else, bar a GGUF file's header.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from text_generation_proto.launch import ShardSettings, StartupError
from text_generation_server.drafting.loading import about_draft, plan_draft
from text_generation_server.models.backends import start_runtime
from text_generation_server.models.footprint import check_memory
from text_generation_server.models.gguf.file import is_gguf
from text_generation_server.models.lora.adapter import check_adapters
from text_generation_server.models.lora.matching import Layers
from text_generation_server.models.plan import Plan, plan_model
from text_generation_server.models.tokenizer import load_tokenizer
from text_generation_server.models.weights.checkpoint import open_checkpoint, weight_files

logger = logging.getLogger(__name__)


def check_without_weights(settings: ShardSettings) -> None:
    with _refusals_only():
        _check(settings)


def _check(settings: ShardSettings) -> None:
    runtime = start_runtime(settings)
    config, _, settings = plan = plan_model(settings, runtime)
    layers = _check_model(plan)
    check_memory(plan)
    tokenizer, vocabulary, _ = load_tokenizer(
        config.folder, config.text.vocab_size, settings.trust_remote_code, config.takes_images, settings
    )
    if config.takes_images:
        from text_generation_server.models.vision.loading import load_processor

        load_processor(config, tokenizer)
    check_adapters(settings.adapter_folders, layers, config)
    if settings.draft_folder:
        with about_draft(settings):
            _check_model(draft := plan_draft(settings, runtime, vocabulary))
        check_memory(plan, draft)


def _check_model(plan: Plan) -> Layers | None:
    """Returns the layers that an adapter may target, if they are known."""
    layers = _check_fused(plan) if plan.backend.name == "fused" else _check_stock(plan)
    # transformers also takes a file that the config names.
    if not (is_gguf(folder := plan.config.folder) or hasattr(plan.config.whole, "transformers_weights")):
        for path in weight_files(folder):
            if not path.exists():
                raise StartupError(f"{folder} lacks {path.name}, which its index lists")
    return layers


def _check_fused(plan: Plan) -> Layers:
    from text_generation_server.models.fused.blocks.attention import Attention
    from text_generation_server.models.fused.families import read_architecture
    from text_generation_server.models.fused.sharding import Shard

    model = read_architecture(plan.config)
    for sublayer in model.sublayers:
        if isinstance(block := sublayer.block, Attention):
            Shard(0, plan.settings.num_shard).heads(block.query_heads, block.kv_heads)
    if is_gguf(plan.config.folder):
        open_checkpoint(plan.config.folder, model.shapes, model.optional)
    return model.layers


def _check_stock(plan: Plan) -> Layers | None:
    from text_generation_server.distributed.tensor_parallel import check_plan
    from text_generation_server.models.hf.decoder import no_int8_cache
    from text_generation_server.models.hf.loading import build_skeleton
    from text_generation_server.models.hf.lora import adaptable_layers
    from text_generation_server.models.hf.weightless import probe_skeleton

    (config, _, settings), layers = plan, None
    with _refusals_only(f"cannot serve this {config.whole.model_type} model: "):
        layers = adaptable_layers(skeleton := build_skeleton(config))
        if settings.num_shard > 1:
            check_plan(skeleton, config.text, settings.num_shard)
        probe = probe_skeleton(skeleton, config.longest)
        if settings.kv_cache_dtype == "int8":
            from text_generation_server.models.hf.native import can_attend

            if not all(map(can_attend, probe.layers)):
                raise no_int8_cache(probe.layers)
    return layers


@contextmanager
def _refusals_only(opening: str = "") -> Iterator[None]:
    """Any other failure may come of the missing weights, and is left for the shard to find."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{opening}{error}") from error
    except Exception:
        logger.debug("The model can't be tried without its weights", exc_info=True)
