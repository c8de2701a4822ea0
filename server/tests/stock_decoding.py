"""Loads the transformers backend as decoding.py does the fused one, so that its drivers take either."""

import torch
from decoding import BLOCKS, MOST_DRAFTED, STEP_TOKENS, make_runtime

from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import BLOCK_TOKENS
from text_generation_server.models.hf.decoder import HfDecoder


def load_stock(folder, isa=None, threads=1, group=None, quantize=None, adapters=(), dtype=torch.float32):
    """Without an `isa`, torch computes all of it, in `dtype`."""
    return HfDecoder(
        read_config(folder, max_total_tokens=STEP_TOKENS),
        make_runtime(isa, threads) if isa else None,
        group or RankGroup(0, 1, folder),
        device=torch.device("cpu"),
        dtype=torch.bfloat16 if isa else dtype,
        step_tokens=STEP_TOKENS,
        cache_tokens=BLOCKS * BLOCK_TOKENS,
        quantize=quantize,
        most_drafted=MOST_DRAFTED,
        adapter_folders={each.name: each for each in adapters},
    )
