"""A vision tower and either backend together give transformers' logits."""

import copy
import functools
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import pytest
import torch
from decoding import make_runtime
from safetensors.torch import load_file, save_file
from tiny_quantized import Fp8, save_quantized
from tiny_vision import byte_tokenizer, file_of, noise, save_tiny_vision_model
from transformers import AutoConfig

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.launch import StartupError
from text_generation_server import kernels
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import Embedded, Span
from text_generation_server.models.fused.decoder import FusedDecoder
from text_generation_server.models.fused.families import read_architecture
from text_generation_server.models.hf.decoder import HfDecoder
from text_generation_server.models.multimodal import why_no_images
from text_generation_server.models.vision.encoder import ImageEncoder
from text_generation_server.models.vision.image_file import ImageError

CPU = torch.device("cpu")
KINDS = ["idefics3", "smolvlm", "llava", "llava-siglip", "llava_next"]


def load_encoder(folder, threads=1):
    return ImageEncoder(read_config(folder), byte_tokenizer(), CPU, torch.float32, threads)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, *save_tiny_vision_model(folder, kind), load_encoder(folder)

    return make


def read(encoder, image, low_detail=False):
    given = pb.Image(file=file_of(image), low_detail=low_detail)
    measured = encoder.measure(pb.MeasureRequest(image=given, most_pixels=10**6), Future())
    rows = torch.frombuffer(bytearray(encoder.encode(given, Future())), dtype=torch.float32)
    return measured.text, rows.view(measured.rows, -1)


def load_decoder(folder, backend):
    config, group = read_config(folder), RankGroup(0, 1, folder)
    sizes = {"step_tokens": 512, "cache_tokens": 512}
    if backend == "transformers":
        return HfDecoder(config, None, group, device=CPU, dtype=torch.float32, **sizes)
    runtime = make_runtime(kernels.available_isas()[0], 1)
    return FusedDecoder(folder, read_architecture(config), runtime, group, **sizes)


def assert_agrees(logits, model, inputs, backend):
    """With transformers in float32. The kernels may be as far off as transformers is in bfloat16."""
    expected = model(**inputs).logits[0]
    bound = 1e-4 * expected.std()
    if backend == "fused":
        halved = {
            name: each.bfloat16() if each.is_floating_point() else each for name, each in inputs.items()
        }
        bound = (copy.deepcopy(model).bfloat16()(**halved).logits[0] - expected).abs().max()
    assert (logits - expected).abs().max() < bound


@pytest.mark.parametrize("backend", ["fused", "transformers"])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_agree_with_transformers(tiny, kind, backend):
    folder, model, processor, encoder = tiny(kind)
    images = [noise(1, 50, 30), noise(2, 20, 70)]
    inputs = processor(text="One <image> and <image>, no more", images=images, return_tensors="pt")
    (first, first_rows), (second, second_rows) = (read(encoder, image) for image in images)
    ids = processor.tokenizer.encode(f"One {first} and {second}, no more")
    assert ids == inputs["input_ids"][0].tolist()

    decoder, table = load_decoder(folder, backend), list(range(32))
    places = [place for place, token in enumerate(ids) if token == encoder.described.token_id]
    embedded = Embedded(places, torch.cat([first_rows, second_rows]))
    logits = decoder.forward([Span(0, ids, table)], range(len(ids)), embedded)
    assert_agrees(logits, model, inputs, backend)

    # Nothing of the images is left for the next step.
    text = list(range(20, 60))
    logits = decoder.forward([Span(0, text, table)], range(40))
    assert_agrees(logits, model, {"input_ids": torch.tensor([text])}, backend)


@pytest.mark.parametrize("kind", KINDS)
def test_the_size_alone_tells_an_images_tokens(tiny, kind):
    *_, encoder = tiny(kind)
    for size in [(1, 1), (3, 1), (1, 3), (3, 3), (200, 1), (2, 333), (32, 32), (97, 33), (64, 65)]:
        text, rows = read(encoder, noise(0, *size))
        assert text.count("<image>") == len(rows) > 0


def test_low_detail_is_one_tile(tiny):
    _, model, processor, encoder = tiny("idefics3")
    inputs = processor(text="<image>", images=[noise(0)], do_image_splitting=False, return_tensors="pt")
    text, rows = read(encoder, noise(0), low_detail=True)
    assert processor.tokenizer.encode(text) == inputs["input_ids"][0].tolist()
    (expected,) = model.model.get_image_features(inputs["pixel_values"]).pooler_output
    assert len(rows) == 16
    torch.testing.assert_close(rows, expected)


def test_an_image_that_nobody_waits_for_is_given_up(tiny):
    *_, encoder = tiny("idefics3")
    gone = Future()
    gone.set_result(None)
    with pytest.raises(CancelledError):
        encoder.encode(pb.Image(file=file_of(noise(0))), gone)


def test_only_the_tower_gets_more_threads(tiny):
    before = torch.get_num_threads()
    encoder = load_encoder(tiny("llava")[0], threads=before + 1)
    assert encoder._encoding.submit(torch.get_num_threads).result() == before + 1
    with ThreadPoolExecutor(1) as other:
        assert other.submit(torch.get_num_threads).result() == torch.get_num_threads() == before


def test_a_faulty_tower_gives_no_rows(tmp_path):
    save_tiny_vision_model(tmp_path, "llava")
    weights = load_file(path := tmp_path / "model.safetensors")
    name = next(name for name in weights if name.endswith("linear_2.bias"))
    save_file(weights | {name: weights[name] * torch.inf}, path)
    with pytest.raises(ImageError, match="not finite"):
        read(load_encoder(tmp_path), noise(0))
    save_file({key: value.clone() for key, value in weights.items() if key != name}, tmp_path / "rest")
    (tmp_path / "rest").replace(path)
    with pytest.raises(StartupError, match=r"no .*linear_2\.bias"):
        load_encoder(tmp_path)


def test_the_language_half_may_be_quantized_but_not_the_tower(tiny, tmp_path):
    folder, *_, encoder = tiny("llava")
    save_quantized(folder, tmp_path, Fp8("row"))
    assert torch.equal(read(load_encoder(tmp_path), noise(0))[1], read(encoder, noise(0))[1])
    for backend in ("fused", "transformers"):
        plain, got = (
            load_decoder(each, backend).forward([Span(0, [40, 50], [0])], [1]) for each in (folder, tmp_path)
        )
        assert 0 < (got - plain).std() < 0.15 * plain.std()
    save_quantized(folder, tmp_path, Fp8("row"), {"fc1": Fp8("row")})
    with pytest.raises(StartupError, match=r"fc1\.weight is quantized"):
        load_encoder(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama", {}, "only text"),
        ("gemma3", {}, "both directions"),
        ("qwen2_5_vl", {}, "positions of its own"),
        ("qwen3_vl_moe", {}, "several layers"),
        ("mllama", {}, "cross-attention"),
        ("internvl", {}, "takes images for idefics3"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "vision tower is pixtral"),
        ("llava", {"text_config": {"model_type": "granite"}}, "language model is granite"),
    ],
)
def test_other_architectures_are_told_why_not(kind, settings, reason):
    assert reason in why_no_images(AutoConfig.for_model(kind, **settings))
