"""The fused decoder's recurrent layers."""

import comparing
import pytest
from comparing import assert_identical, assert_within_bfloat16_rounding
from decoding import load, logits_of, run_sharded
from playing import played_logits
from tiny_models import HYBRID_FAMILIES, save_tiny_model

from text_generation_server.kernels import available_isas

SEQUENCES = comparing.SEQUENCES
BEST = available_isas()[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_tiny_model(tmp_path_factory.mktemp(family), family) for family in HYBRID_FAMILIES}


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_logits_agree_with_transformers_however_they_were_chunked_drafted_or_restored(models, family, isa):
    decoder = load(models[family], isa)
    logits = logits_of(decoder, SEQUENCES, seed=0)
    assert_within_bfloat16_rounding(logits, models[family], SEQUENCES)
    for seed in range(2):
        assert_identical(logits, played_logits(decoder, SEQUENCES, seed))


def test_shards_agree_with_transformers_and_ignore_chunking(models):
    jobs = [(folder, BEST, SEQUENCES, (0, 1)) for folder in models.values()]
    for folder, (first, second) in zip(models.values(), run_sharded(2, jobs), strict=True):
        assert_within_bfloat16_rounding(first, folder, SEQUENCES)
        assert_identical(first, second)
