"""A GGUF file against the folder that it was written from."""

import functools
import random
import shutil

import gguf
import numpy as np
import pytest
import torch
from decoding import load, logits_of, make_runtime, run_sharded
from safetensors.torch import load_file
from tiny_gguf import TYPES, save_gguf, write_gguf
from tiny_models import FAMILIES, save_tiny_model
from transformers import AutoModelForCausalLM

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.fused.families import read_architecture
from text_generation_server.models.generation_config import sampling_defaults, suppressed_tokens
from text_generation_server.models.hf.loading import load_model
from text_generation_server.models.hf.native import native_product
from text_generation_server.models.weights.checkpoint import open_checkpoint
from text_generation_server.models.weights.matrices import Matrices

TOKENS = random.Random(0).choices(range(100), k=90)
# GGUF has no way to give only some of Qwen's layers a window, or gpt-oss another limit.
CHANGES = {"qwen2": {"max_window_layers": 0}, "gpt-oss": {"swiglu_limit": 7.0}}
# Those that tiny_gguf.py can write. host-tests/test_converted.py has all, from llama.cpp's converter.
WRITTEN = [*FAMILIES, "gemma2", "gemma3", "gpt-oss", "granite", "mixtral", "olmo2", "phi3", "phi3-long"]
WRITTEN += ["qwen3.5", "qwen3moe", "smollm3"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **CHANGES.get(family, {}))

    return save


@pytest.fixture(scope="module")
def in_blocks(tmp_path_factory):
    """A model whose rows are whole blocks of 32."""
    return save_tiny_model(tmp_path_factory.mktemp("blocks"), "llama2", intermediate_size=64)


def fused_logits(model):
    return logits_of(load(model, available_isas()[0], threads=1), [TOKENS], seed=0)[0]


def checkpoint_of(path):
    return open_checkpoint(path, read_architecture(read_config(path)).shapes, set())


def assert_transformers_agrees(path, folder):
    loaded = load_model(read_config(path), RankGroup(0, 1, path), torch.device("cpu"), torch.float32)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    got, expected = (model(torch.tensor([TOKENS])).logits for model in (loaded, original))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", WRITTEN)
def test_both_backends_give_the_logits_of_the_original(folder_of, family, tmp_path):
    path = save_gguf(folder_of(family), tmp_path / "model.gguf")
    assert_transformers_agrees(path, folder_of(family))
    # The file has Llama 3's frequencies as divisors and Qwen3.5's decays as powers, which round the last bit.
    tolerance = 0.03 if family in ("llama3", "qwen3.5") else 0
    np.testing.assert_allclose(fused_logits(path), fused_logits(folder_of(family)), atol=tolerance, rtol=0)


def test_granite_4_without_mamba_states_its_kv_heads_for_each_layer(folder_of, tmp_path):
    stated = {"granite.attention.head_count_kv": [2] * 3, "granite.expert_count": 0}
    path = save_gguf(folder_of("granite"), tmp_path / "model.gguf", metadata=stated)
    np.testing.assert_array_equal(fused_logits(path), fused_logits(folder_of("granite")))


def test_merged_tensors_are_taken_apart_and_a_layer_that_drafts_is_passed_over(folder_of, tmp_path):
    apart = save_gguf(folder_of("qwen3.5"), tmp_path / "apart.gguf", "F32")
    stored = {each.name: np.array(each.data) for each in gguf.GGUFReader(apart).tensors}
    tensors = {"blk.3.nextn.enorm.weight": np.ones(96, np.float32)}
    for whole, parts in {
        "0.attn_qkv_gate": ("0.attn_qkv", "0.attn_gate"),
        "0.ssm_beta_alpha": ("0.ssm_beta", "0.ssm_alpha"),
        "1.attn_qkv": ("1.attn_q", "1.attn_k", "1.attn_v"),
    }.items():
        names = [f"blk.{part}.weight" for part in parts]
        tensors |= dict.fromkeys(names) | {f"blk.{whole}.weight": np.concatenate([stored[n] for n in names])}
    drafting = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    merged = save_gguf(folder_of("qwen3.5"), tmp_path / "merged.gguf", "F32", drafting, tensors)
    np.testing.assert_array_equal(fused_logits(merged), fused_logits(apart))


def test_qwen3_nexts_projections_are_sorted_out_of_its_key_heads(tmp_path):
    """Each of two key heads has a query, a key, two values and two gates, and then two of b and of a."""
    rows = {"ssm_in": "qkvvzzQKVVZZ", "ssm_ba": "bbaaBBAA"}
    tensors = {f"blk.0.{key}.weight": np.float32([[ord(c)] * 4 for c in text]) for key, text in rows.items()}
    metadata = {"qwen3next.block_count": 1, "qwen3next.ssm.group_count": 2, "qwen3next.ssm.state_size": 1}
    wanted = {"qkv": "qQkKvvVV", "z": "zzZZ", "b": "bbBB", "a": "aaAA"}
    wanted = {f"model.layers.0.linear_attn.in_proj_{part}.weight": text for part, text in wanted.items()}
    path = write_gguf(tmp_path / "model.gguf", "qwen3next", metadata, tensors)
    checkpoint = open_checkpoint(path, {name: (len(text), 4) for name, text in wanted.items()}, set())
    for name, text in wanted.items():
        assert bytes(checkpoint.tensor(name, torch.uint8)[:, 0]).decode() == text


@pytest.mark.parametrize(("up", "joined"), [("Q4_0", "Q4_0"), ("Q8_0", "F32")])
def test_granites_shared_expert_is_joined_from_halves_of_any_types(tmp_path, up, joined):
    kinds, rng = (
        {"blk.0.ffn_gate_shexp.weight": "Q4_0", "blk.0.ffn_up_shexp.weight": up},
        np.random.default_rng(0),
    )
    halves = {key: rng.standard_normal((5, 32), np.float32) for key in kinds}
    path = write_gguf(tmp_path / "model.gguf", "granitemoe", {"granitemoe.block_count": 1}, halves, kinds.get)
    name = "model.layers.0.shared_mlp.input_linear.weight"
    checkpoint = open_checkpoint(path, {name: (10, 32)}, set())
    rounded = [gguf.dequantize(gguf.quantize(halves[key], TYPES[k]), TYPES[k]) for key, k in kinds.items()]
    for rows in (range(10), range(1, 4), range(3, 8), range(6, 9)):
        assert checkpoint.blocks(name, rows)[0] == joined
        np.testing.assert_array_equal(checkpoint.tensor(name, torch.float32, rows), np.vstack(rounded)[rows])


@pytest.mark.parametrize("heads", [range(6), range(2), range(2, 6)])
def test_reordered_value_heads_keep_their_blocks(tmp_path, heads):
    """Heads of 48 end inside blocks, and a shard's heads are not neighbours in the file."""
    folder = save_tiny_model(tmp_path, "qwen3.5", linear_value_head_dim=48, intermediate_size=64)
    checkpoint = checkpoint_of(save_gguf(folder, tmp_path / "model.gguf", "Q4_0"))
    name, runtime = "model.layers.0.linear_attn.out_proj.weight", make_runtime(available_isas()[0], 1)
    columns = range(48 * heads.start, 48 * heads.stop)
    packed = Matrices(checkpoint, runtime, None).pack([(name, None)], columns=columns)
    assert packed.format == "Q4_0"
    got = native_product(runtime, packed, 96, None)(torch.eye(len(columns), dtype=torch.bfloat16)).T.float()
    torch.testing.assert_close(got, checkpoint.tensor(name, torch.float32, None, columns), atol=0, rtol=0.01)
    original = load_file(folder / "model.safetensors")[name][:, columns].float()
    assert (got - original).std() < 0.1 * original.std()


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemma_scales_its_queries_by_the_hidden_size(folder_of, tmp_path, family, layers):
    padding = {f"blk.{index}.attn_norm.weight": np.ones(96, np.float32) for index in range(layers)}
    depth = {f"{family}.block_count": layers}
    path = save_gguf(folder_of(family), tmp_path / "model.gguf", metadata=depth, tensors=padding)
    assert read_config(path).text.query_pre_attn_scalar == 96 // 6


@pytest.mark.parametrize(
    ("family", "metadata", "cause"),
    [
        ("granite", {"granite.expert_count": 8}, "lacks the tensor blk.0.ffn_down_exps"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "turns RoPE off"),
        ("smollm3", {"smollm3.attention.sliding_window": 8}, "sliding_window is not supported"),
        ("gemma3", {"gemma3.attention.sliding_window_pattern": [True]}, "for each layer"),
        ("qwen3.5", {"qwen35.ssm.group_count": 4}, "in 4 groups"),
        ("qwen3.5", {"qwen35.ssm.state_size": 2**31}, "state_size is 2147483648"),
        ("qwen3.5", {"qwen35.nextn_predict_layers": 3}, "leaves no layer"),
        ("qwen3.5", {"prism.hadamard.version": 1}, "rotated"),
        ("phi3", {"phi3.rope.dimension_count": 18}, "a head is 16 wide"),
        ("qwen3moe", {"qwen3moe.expert_used_count": 5}, "5 of its 4 experts"),
        ("qwen3moe", {"qwen3moe.expert_count": 2**31}, "ffn_down_exps.weight has the shape"),
    ],
)
def test_what_a_family_cannot_take_is_refused(folder_of, tmp_path, family, metadata, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(save_gguf(folder_of(family), tmp_path / "model.gguf", metadata=metadata))


@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0", "Q4_0", "Q5_1", "MXFP4"])
def test_slices_are_those_of_the_original_rows_quantized(in_blocks, kind, tmp_path):
    checkpoint = checkpoint_of(save_gguf(in_blocks, tmp_path / "model.gguf", kind))
    original = load_file(in_blocks / "model.safetensors")
    for part in ("q_proj", "k_proj", "v_proj"):
        name = f"model.layers.1.self_attn.{part}.weight"
        stored = gguf.quantize(original[name].float().numpy(), TYPES[kind]).view(np.uint8)
        rounded = torch.from_numpy(gguf.dequantize(stored, TYPES[kind])).bfloat16().view(torch.uint16).numpy()
        for rows in (None, range(16, 48), range(5, 43), range(7, 7)):
            chosen = slice(None) if rows is None else slice(rows.start, rows.stop)
            assert checkpoint.blocks(name, rows)[0] == kind
            np.testing.assert_array_equal(checkpoint.blocks(name, rows)[1], stored[chosen])
            np.testing.assert_array_equal(checkpoint.matrix(name, rows, range(9, 70)), rounded[chosen, 9:70])


def mixed(name):
    kinds = {"attn_v": "Q8_0", "attn_output": "MXFP4", "ffn_down": "Q5_1", "ffn_gate": "Q8_0"}
    return kinds.get(name.split(".")[-2], "Q4_0")


def test_mixed_types_give_the_logits_of_their_decoded_weights_on_any_shards(tmp_path, caplog):
    """Heads of 20 put the shards' edge inside a block, and the values' first column inside a panel."""
    folder = save_tiny_model(tmp_path, "llama-biases", intermediate_size=128, num_attention_heads=8)
    path, isa = save_gguf(folder, tmp_path / "model.gguf", mixed), available_isas()[0]
    decoded = load_model(read_config(path), RankGroup(0, 1, path), torch.device("cpu"), torch.float32)
    expected = decoded.requires_grad_(False)(torch.tensor([TOKENS])).logits[0].numpy()
    with caplog.at_level("INFO"):
        alone = fused_logits(path)
    assert caplog.text.count("Q5_1 weights that have no kernel are widened to Q8_0") == 1
    assert "Q4_0 weights that share a matrix with another type" in caplog.text
    (((sharded,), (again,)),) = run_sharded(2, [(path, isa, [TOKENS], (0, 1))])
    np.testing.assert_array_equal(sharded, again)
    quantizing = (fused_logits(folder) - expected).std()
    assert max((alone - expected).std(), (sharded - expected).std()) < quantizing / 5


def test_blocks_are_not_widened_rounded_again_or_used_if_corrupt(in_blocks, tmp_path):
    path, isa = save_gguf(in_blocks, tmp_path / "model.gguf", "Q4_0"), available_isas()[0]
    assert load(path, isa).weight_bytes < 0.3 * load(in_blocks, isa).weight_bytes
    with pytest.raises(StartupError, match="Q4_0 already"):
        load(path, isa, quantize="int4")
    damaged = gguf.GGUFReader(path, "r+")
    next(each for each in damaged.tensors if "ffn_down" in each.name).data[3, 18:20] = 0, 0x7C
    damaged.data.flush()
    with pytest.raises(StartupError, match=r"corrupt: .*down_proj"):
        load(path, isa)


def test_no_part_of_the_file_stays_mapped(in_blocks, tmp_path):
    checkpoint = checkpoint_of(path := save_gguf(in_blocks, tmp_path / "model.gguf"))
    assert checkpoint.blocks("lm_head.weight")[1].shape == (331, 96 * 2)
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


def test_a_split_file_is_read_from_any_part_and_needs_them_all(in_blocks, tmp_path):
    save_gguf(in_blocks, tmp_path / "model.gguf", split_max_tensors=11)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    np.testing.assert_array_equal(fused_logits(parts[1]), fused_logits(in_blocks))
    with pytest.raises(StartupError, match=r"part 1 of 3.*-00001-of-00003\.gguf"):
        read_config(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[2].unlink()
    with pytest.raises(StartupError, match=f"{parts[2].name}: No such file"):
        read_config(parts[0])


def test_sampling_defaults_come_from_the_file(in_blocks, tmp_path):
    stated = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    stated["tokenizer.ggml.suppress_tokens"] = [9, 7, 9, 5000]
    path = save_gguf(in_blocks, tmp_path / "model.gguf", metadata=stated)
    assert sampling_defaults(path) == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert suppressed_tokens(path, 300) == [7, 9]


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba'"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"general.architecture": "clip"}, {}, "vision tower"),
        ({"llama.rope.freq_base": -1.0}, {}, "corrupt: its llama.rope.freq_base is -1"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, {}, "corrupt: .*epsilon is nan"),
        ({"llama.expert_count": 8}, {}, "lacks the tensor blk.0.ffn_down_exps"),
        ({"llama.attention.temperature_scale": 0.1}, {}, "temperature_scale is not supported"),
        ({}, {"rope_factors_long.weight": np.ones(8, np.float32)}, "has the tensor rope_factors_long"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.block_count": None}, {}, "no llama.block_count"),
        ({"llama.block_count": 2**31}, {}, "tensors for its 2147483648 layers"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": [6, 6, 2]}, {}, "head_count_kv is of the type list"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count differs"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor is not supported"),
        ({"llama.feed_forward_length": 2**31}, {}, "differs from the width of its MLP, 64"),
        ({"llama.attention.key_length": 300}, {}, "times its heads is 1800"),
        ({}, {"output_norm.weight": np.ones(32, np.float32)}, r"output_norm.weight has the shape \(32,\)"),
        ({}, {"blk.2.ffn_up.weight": None}, "lacks the tensor blk.2.ffn_up.weight"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(16, np.float32)}, "has the tensor blk.0.attn_q_norm"),
        ({}, {"output.weight": np.ones((331, 96), np.int16)}, "output.weight has the type I16"),
        ({}, {"output.weight": np.full((331, 96), np.nan, np.float16)}, "corrupt: output.weight"),
    ],
)
def test_what_is_not_read_is_refused_by_name(in_blocks, tmp_path, metadata, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        fused_logits(save_gguf(in_blocks, tmp_path / "model.gguf", metadata=metadata, tensors=tensors))


def test_a_damaged_file_is_refused_with_the_cause(in_blocks, tmp_path):
    path = save_gguf(in_blocks, tmp_path / "model.gguf", metadata={"general.tags": ["one", "two", "three"]})
    whole = path.read_bytes()
    tags, head = whole.index(b"three"), whole.index(b"\x0d\0\0\0\0\0\0\0output.weight") + 21

    def replaced(place, data):
        return whole[:place] + data + whole[place + len(data) :]

    cases = [(whole[:size], "truncated") for size in (4, 30, *range(tags - 45, tags + 6), len(whole) - 1)]
    cases += [
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (replaced(whole.index(b"general.tags"), b"\xff"), "corrupt: .* not UTF-8"),
        *((replaced(whole.index(b"general.tags") + n, b"\xff"), "corrupt: .* type 255") for n in (12, 16)),
        (replaced(4, b"\x09"), "version 9"),
        (replaced(4, b"\0\0\0\3"), "big-endian"),
        (replaced(tags - 8, b"\xff" * 8), "truncated or corrupt"),
        (replaced(head + 20, b"\xc8"), "output.weight has the type 200"),
        (replaced(head + 24, bytes(8)), "corrupt: output.weight starts at"),
    ]
    for number, (data, cause) in enumerate(cases):
        (damaged := tmp_path / f"{number}.gguf").write_bytes(data)
        with pytest.raises(StartupError, match=f"{number}.gguf: .*{cause}"):
            read_config(damaged)
