"""Quantized safetensors against the weights that their codes and scales mean."""

import functools
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from decoding import load, logits_of, make_runtime, run_sharded
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny_model
from tiny_quantized import Fp8, Integers, change_config, save_quantized, stock_logits

from text_generation_proto.launch import StartupError
from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import Span
from text_generation_server.models.fused.families import read_architecture
from text_generation_server.models.fused.loader import Loader
from text_generation_server.models.fused.sharding import Shard
from text_generation_server.models.kv_cache import CacheLayout
from text_generation_server.models.quantization import read_scheme, rounding_for
from text_generation_server.models.weights.checkpoint import Checkpoint
from text_generation_server.models.weights.matrices import Matrices
from text_generation_server.models.weights.packed import activation_type

BEST = available_isas()[0]
TOKENS = random.Random(0).choices(range(100), k=50)
AWQ, ACT_ORDER = Integers("awq"), Integers("gptq", symmetric=True, act_order=True)
W4A16 = Integers("pack-quantized", symmetric=True, scale_type=torch.bfloat16)
W8A8 = Integers("int-quantized", 8, -1, symmetric=True, scale_type=torch.bfloat16)
# With the format that each is kept in. All of these are exact.
EXACT = [
    (AWQ, "INT4_G128"),
    (Integers("awq", group=64), "INT4_G32"),
    (ACT_ORDER, "INT4_G128"),
    (Integers("gptq", group=32, act_order=True), "INT4_G32"),
    (Integers("gptq", group=32, symmetric=True), "Q4_0"),
    (Integers("gptq_v2", group=-1), "INT4_G128"),
    (Integers("gptq", 2), "INT4_G128"),
    (Integers("gptq", 3, group=16), "INT4_G32"),
    (Integers("gptq", 8, symmetric=True, act_order=True), "Q8_0"),
    (W4A16, "INT4_G128"),
    (replace(W4A16, symmetric=False, act_order=True, group=256), "INT4_G128"),
    (replace(W4A16, bits=6, symmetric=False), "Q8_0"),
    (W8A8, "Q8_0"),
]
ROUNDED = [Fp8("tensor"), Fp8("row"), Fp8("block"), replace(W8A8, symmetric=False), Integers("gptq", 8)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Heads of 40 put the edges of two and three shards inside a group, and inside a span."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 40, "num_attention_heads": 8}
    return save_tiny_model(
        tmp_path_factory.mktemp("plain"), "llama-biases", num_hidden_layers=2, vocab_size=128, **sizes
    )


def one_matrix(folder, quantizer, size=1.0):
    """A checkpoint of only "x.weight", and what that means."""
    stored, weight = quantizer(torch.randn(72, 768, generator=torch.Generator().manual_seed(0)) * size)
    save_file(
        {f"x.{part}": value.contiguous() for part, value in stored.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantizer.config}))
    return Checkpoint(folder, {"x.weight": (72, 768)}, set()), weight


def as_the_kernels_see(runtime, packed, outputs):
    """Rounding to 8 bits leaves an input of 127 as it is."""
    inputs = torch.eye(packed.inputs) * 127
    inputs = inputs if activation_type(runtime) is np.float32 else inputs.bfloat16().view(torch.uint16)
    products = np.zeros((len(inputs), len(packed.panels) * runtime.panel_columns), np.float32)
    runtime.linear(inputs.numpy(), packed, None, products)
    return torch.from_numpy(products[:, :outputs].T / 127)


@pytest.mark.parametrize("quantizer", [each for each, _ in EXACT] + ROUNDED, ids=str)
def test_any_slice_is_dequantized_exactly(tmp_path, quantizer):
    checkpoint, weight = one_matrix(tmp_path, quantizer)
    for rows, columns in [(range(72), range(768)), (range(13, 59), range(100, 650)), (range(8, 8), range(9))]:
        expected = weight[rows.start : rows.stop, columns.start : columns.stop]
        assert torch.equal(checkpoint.tensor("x.weight", torch.float32, rows, columns), expected)


def test_the_kernels_keep_each_weight_of_any_share(tmp_path, isa):
    runtime = make_runtime(isa, 1)
    for quantizer, format in EXACT:
        checkpoint, weight = one_matrix(tmp_path, quantizer)
        pack = functools.partial(Matrices(checkpoint, runtime, None).pack, [("x.weight", range(3, 62))])
        assert pack().format == format
        for columns in (range(100, 500), range(384, 768)):
            seen = as_the_kernels_see(runtime, pack(columns=columns), 59)
            torch.testing.assert_close(seen, weight[3:62, columns], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("quantizer", [AWQ, ACT_ORDER, W4A16, replace(AWQ, group=32)], ids=str)
def test_four_bits_stay_at_their_size_and_can_be_looked_up(tmp_path, quantizer):
    (checkpoint, weight), runtime = one_matrix(tmp_path, quantizer), make_runtime(BEST, 1)
    packed = Matrices(checkpoint, runtime, None).pack([("x.weight", range(64))])
    assert packed.panels.nbytes / 64 < 1.03 * (tmp_path / "model.safetensors").stat().st_size / 72
    table, program = np.zeros((64, 768), np.float32), runtime.program()
    program.embed(packed, 0, 64, 768, table)
    program.run([Span(0, range(64), [0] * 4)], [])
    np.testing.assert_array_equal(table, weight[:64])


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_scales_beyond_float16_are_kept(tmp_path, size):
    runtime = make_runtime(BEST, 1)
    for quantizer, error in ((replace(W4A16, group=32), 1e-6), (replace(W8A8, group=128), 1e-2)):
        checkpoint, weight = one_matrix(tmp_path, quantizer, size * 10)
        seen = as_the_kernels_see(runtime, Matrices(checkpoint, runtime, None).pack([("x.weight", None)]), 72)
        assert (seen - weight).std() < error * weight.std()


@pytest.mark.parametrize("quantizer", ROUNDED, ids=str)
def test_what_is_rounded_to_8_bits_errs_little_and_is_logged(tmp_path, quantizer, caplog):
    """FP8 itself errs by 2.6%."""
    (checkpoint, weight), runtime = one_matrix(tmp_path, quantizer), make_runtime(BEST, 1)
    with caplog.at_level("INFO"):
        packed = Matrices(checkpoint, runtime, None).pack([("x.weight", None)])
    assert "are rounded to Q8_0" in caplog.text
    assert (as_the_kernels_see(runtime, packed, 72) - weight).std() < 0.006 * weight.std()


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_gptqs_first_format(tmp_path):
    _, weight = one_matrix(tmp_path, Integers("gptq_v2", symmetric=True))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["x.qzeros"][:] = np.uint32(0x88888880 - 0x11111111).view(np.int32).item()
    save_file(tensors, tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config=ACT_ORDER.config)
    weight[::8] += 8 * tensors["x.scales"].float().T[::8].repeat_interleave(128, 1)
    read = Checkpoint(tmp_path, {"x.weight": (72, 768)}, set()).tensor("x.weight", torch.float32)
    assert torch.equal(read, weight)


def test_models_give_their_weights_logits_on_any_shards_and_in_any_company(plain, tmp_path):
    mixed = {
        "0.self_attn.k_proj": None,
        "1.self_attn.v_proj": replace(ACT_ORDER, act_order=False),
        "0.mlp.up_proj": None,
        "1.mlp.up_proj": replace(ACT_ORDER, bits=8),
        "lm_head": ACT_ORDER,
    }
    cases = [(AWQ, {}), (ACT_ORDER, {}), (ACT_ORDER, mixed), (W4A16, {"embed": W4A16}), (Fp8("block"), {})]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    saved = [save_quantized(plain, folder, *case) for folder, case in zip(folders, cases, strict=True)]
    sharded = run_sharded(3, [(folder, BEST, [TOKENS, TOKENS[::-1]], (0, 1)) for folder in folders])
    for folder, weights, (first, again) in zip(folders, saved, sharded, strict=True):
        expected, (alone,) = (
            stock_logits(plain, weights, TOKENS),
            logits_of(load(folder, BEST, 1), [TOKENS], 0),
        )
        np.testing.assert_array_equal(first, again)
        assert max((alone - expected).std(), (first[0] - expected).std()) < 0.035 * expected.std()


def test_act_order_is_undone_where_one_matrix_has_gate_and_up(tmp_path):
    source = save_tiny_model(tmp_path / "source", "phi3", intermediate_size=384, num_hidden_layers=1)
    weights = save_quantized(source, folder := tmp_path / "gptq", ACT_ORDER)
    model = read_architecture(read_config(folder))
    checkpoint = Checkpoint(folder, model.shapes, set())
    mlp = model.sublayers[1].block
    mlp.load(Loader(checkpoint, make_runtime(BEST, 1), Shard(1, 3), CacheLayout(False, 0), None))
    assert set(checkpoint.quantized(f"{mlp.down}.weight", None, range(128, 256)).groups) == {1}
    expected, (logits,) = stock_logits(source, weights, TOKENS), logits_of(load(folder, BEST, 1), [TOKENS], 0)
    assert (logits - expected).std() < 0.035 * expected.std()


def test_either_of_two_tied_tensors_will_do(plain, tmp_path):
    save_quantized(plain, tmp_path, AWQ)
    change_config(tmp_path, tie_word_embeddings=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    names = "lm_head.weight", "model.embed_tokens.weight"
    table, _ = (tensors.pop(name).clone() for name in names)
    tensors = {name: value.clone() for name, value in tensors.items()}

    def logits(kept):
        save_file(tensors | kept, path)
        return logits_of(load(tmp_path, BEST, 1), [TOKENS], 0)

    np.testing.assert_array_equal(*(logits({name: table}) for name in names))
    with pytest.raises(StartupError, match=r"lacks model\.embed_tokens"):
        logits({})


@pytest.mark.parametrize(
    ("quantizer", "name", "settings"),
    [
        (ACT_ORDER, "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_old_checkpoints_have_their_settings_beside_the_config(tmp_path, quantizer, name, settings):
    _, weight = one_matrix(tmp_path, quantizer)
    change_config(tmp_path, quantization_config=None)
    with pytest.raises(StartupError, match="no quantization_config"):
        Checkpoint(tmp_path, {"x.weight": (72, 768)}, set())
    (tmp_path / name).write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").rename(tmp_path / "model-4bit-128g.safetensors")
    read = Checkpoint(tmp_path, {"x.weight": (72, 768)}, set()).tensor("x.weight", torch.float32)
    assert torch.equal(read, weight)


def test_among_files_with_other_names_the_settings_or_an_index_choose(tmp_path):
    def read():
        return Checkpoint(tmp_path, {"x.weight": (72, 768)}, set()).tensor("x.weight", torch.float32)

    _, weight = one_matrix(tmp_path, ACT_ORDER)
    (tmp_path / "model.safetensors").rename(tmp_path / "4bit.safetensors")
    (tmp_path / "3bit.safetensors").touch()
    with pytest.raises(StartupError, match=r"no model\.safetensors"):
        read()
    change_config(tmp_path, quantization_config=ACT_ORDER.config | {"model_file_base_name": "4bit"})
    assert torch.equal(read(), weight)
    change_config(tmp_path, quantization_config=ACT_ORDER.config)
    (tmp_path / "gptq.safetensors.index.json").write_text('{"weight_map": {"x.qweight": "4bit.safetensors"}}')
    assert torch.equal(read(), weight)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (AWQ.config | {"version": "GEMV"}, "gemv"),
        (AWQ.config | {"bits": 3}, "bits 3"),
        (ACT_ORDER.config | {"checkpoint_format": "marlin"}, "marlin"),
        (ACT_ORDER.config | {"is_marlin_format": True}, "marlin"),
        (ACT_ORDER.config | {"rotation": "hadamard"}, "rotation"),
        (ACT_ORDER.config | {"group_size": "many"}, "cannot read"),
        (W4A16.config | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (W4A16.config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (W4A16.config | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "hadamard"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "mlx"),
        ("awq", "cannot read"),
    ],
)
def test_other_schemes_are_refused_by_name_from_the_config(tmp_path, settings, named):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(StartupError, match=named) as refusal:
        read_config(tmp_path)
    assert "\n" not in str(refusal.value)


def spoil(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor([5]), value).view(tensor.shape)


@pytest.mark.parametrize(
    ("quantizer", "part", "damage", "named"),
    [
        (AWQ, "scales", spoil(torch.inf), "corrupt: a scale of x"),
        (AWQ, "qzeros", None, "lacks x.qzeros"),
        (AWQ, "qweight", lambda tensor: tensor[:-8], "x.qweight has the shape"),
        (ACT_ORDER, "g_idx", spoil(6), "corrupt: x's g_idx"),
        (ACT_ORDER, "g_idx", spoil(-1), "corrupt: x's g_idx"),
        (ACT_ORDER, "g_idx", None, "lacks x.g_idx"),
        (ACT_ORDER, "scales", lambda tensor: tensor[:3], "x.scales has the shape"),
        (ACT_ORDER, "qweight", torch.Tensor.short, "x.qweight has the type I16"),
        (replace(W4A16, symmetric=False), "weight_zero_point", None, "lacks x.weight_zero_point"),
        (replace(W4A16, act_order=True), "weight_g_idx", None, "lacks x.weight_g_idx"),
        (Fp8("row"), "weight_scale", None, "lacks x.weight_scale"),
        (Fp8("row"), "weight", lambda x: spoil(255)(x.view(torch.uint8)).view(x.dtype), "corrupt: x"),
    ],
)
def test_damage_is_named(tmp_path, quantizer, part, damage, named):
    one_matrix(tmp_path, quantizer)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensor = tensors.pop(f"x.{part}")
    save_file(tensors | ({f"x.{part}": damage(tensor)} if damage else {}), path)
    with pytest.raises(StartupError, match=named):
        checkpoint = Checkpoint(tmp_path, {"x.weight": (72, 768)}, set())
        Matrices(checkpoint, make_runtime(BEST, 1), None).pack([("x.weight", None)])


@pytest.mark.parametrize(
    ("name", "value"), [("model.norm.weight", torch.nan), ("lm_head.weight", -torch.inf)]
)
def test_damage_to_what_was_left_unquantized_is_named(plain, tmp_path, name, value):
    save_quantized(plain, tmp_path, AWQ)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {name: spoil(value)(tensors[name])}, path)
    with pytest.raises(StartupError, match=f"corrupt: {name}"):
        load(tmp_path, BEST, 1)


def test_quantize_must_agree_with_the_checkpoint(tmp_path):
    def check(quantize, quantizer):
        (tmp_path / "config.json").write_text(
            json.dumps({"quantization_config": quantizer and quantizer.config})
        )
        return rounding_for(quantize, read_scheme(tmp_path))

    accepted = [("awq", AWQ), ("gptq", ACT_ORDER), ("awq", W4A16), (None, AWQ), ("int4", None)]
    assert [check(*each) for each in accepted] == [None, None, None, None, "int4"]
    for *refused, named in [
        ("awq", ACT_ORDER, "is gptq, not awq"),
        ("gptq", Fp8("row"), "is fp8, not gptq"),
        ("awq", None, "--quantize int4"),
        ("int8", AWQ, "awq already"),
    ]:
        with pytest.raises(StartupError, match=named):
            check(*refused)
    with pytest.raises(StartupError, match=r"GGUF file; leave it out$"):
        rounding_for("awq", None, is_gguf=True)
