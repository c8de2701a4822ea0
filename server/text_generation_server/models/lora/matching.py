"""Finds the layer of each of an adapter's tensors. Names and shapes are enough, so no weights are needed."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from text_generation_proto.launch import StartupError
from text_generation_server.models.config import ModelConfig
from text_generation_server.models.lora.settings import MERGE, Settings, Unfit, parse_settings
from text_generation_server.models.weights.checkpoint import own_name

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_COPY = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)?\.(weight|bias)")
_EXPERT = re.compile(r"\.experts\.|experts\.\d")
_TOWER = re.compile(r"\.(vis(ion|ual)\w*|audio\w*|embed_(vision|audio)|multi_modal_projector|connector)\.")


class LayerShape(NamedTuple):
    inputs: int  # an embedding counts as a linear layer with an input for each token
    outputs: int
    is_embedding: bool = False
    is_head: bool = False
    has_bias: bool = False

    def copy_shape(self, parameter: str) -> tuple[int, ...] | None:
        """None unless peft may save this parameter of the model's own along with an adapter."""
        if parameter == "bias":
            return (self.outputs,) if self.is_head and self.has_bias else None
        if self.is_embedding:
            return self.inputs, self.outputs
        return (self.outputs, self.inputs) if self.is_head else None


Layers = Mapping[str, LayerShape]  # by `own_name`


class Target(NamedTuple):
    a: str  # the key of a tensor [rank, inputs]
    b: str  # [outputs, rank]
    scale: float


class Match(NamedTuple):
    targets: dict[str, Target]  # by layer
    # By layer and parameter, the keys of the model's own embedding and head, which peft may save too.
    copies: dict[tuple[str, str], str]


class AdapterRefused(StartupError):
    """The model itself could be served."""


def refusal(name: str, why: object) -> AdapterRefused:
    return AdapterRefused(f"cannot serve the adapter {name!r}: {why}")


def match_adapter(
    name: str, raw_settings: Any, shapes: Mapping[str, Sequence[int]], layers: Layers, config: ModelConfig
) -> Match:
    """From the contents of its adapter_config.json, and the shapes of its tensors."""
    is_idle = _idle_layers(config, layers)
    used = {key: tuple(shape) for key, shape in shapes.items() if not is_idle(key)}
    layers = {key: layer for key, layer in layers.items() if not is_idle(f".{key}.")}
    try:
        return _match(parse_settings(raw_settings), used, layers)
    except Unfit as error:
        raise refusal(name, error) from error
    except re.error as error:
        raise refusal(name, f"its pattern {error.pattern!r} is not valid: {error}") from error


def _idle_layers(config: ModelConfig, layers: Layers) -> Callable[[str], bool]:
    """A test for the names of layers that were there in training, but that no token passes through here."""
    text = config.text
    # A language half may come alone, as in a GGUF file. In a plain model, such a name means something else.
    is_plain = text is config.whole and any(_TOWER.search(f".{name}.") for name in layers)
    towers = not (config.takes_images or is_plain)
    count = getattr(text, "num_kv_shared_layers", None)
    sharing = range(text.num_hidden_layers - count, text.num_hidden_layers) if count else ()
    projections = [f".layers.{index}.self_attn.{kind}_proj." for index in sharing for kind in "kv"]
    return lambda key: bool(towers and _TOWER.search(key)) or any(each in key for each in projections)


def _match(settings: Settings, shapes: dict[str, tuple[int, ...]], layers: Layers) -> Match:
    match, modules = Match({}, {}), {}
    for key, shape in sorted(shapes.items()):
        if factor := _FACTOR.fullmatch(key):
            modules[factor[1]] = key
        copy = _COPY.fullmatch(key)
        if copy and (layer := layers.get(own_name(copy[1]))) and (expected := layer.copy_shape(copy[2])):
            _check_shape(key, shape, expected, layer)
            match.copies[own_name(copy[1]), copy[2]] = key
    for module, key in modules.items():
        match.targets[own_name(module)] = _target(settings, module, key, shapes, layers)
    used = {key for target in match.targets.values() for key in (target.a, target.b)}
    if unused := shapes.keys() - used - set(match.copies.values()):
        raise Unfit(f"it has the tensor {min(unused)}, which is no A or B of a layer; {MERGE}")
    if not modules:
        raise Unfit("it has no tensors for the language model")

    # In training, the layers may have had the prefix of a vision-language model.
    inner = (module for module in modules if own_name(module).startswith("model."))
    prefix = next((each.removesuffix(own_name(each).removeprefix("model.")) for each in inner), "model.")
    for name in sorted(layers.keys() - match.targets.keys()):
        if settings.targets(module := re.sub(r"^model\.", prefix, name)) and not _EXPERT.search(module):
            raise Unfit(f"it targets {module}, but has no tensors for it; is it for another model?")
    return match


def _target(
    settings: Settings, module: str, key: str, shapes: dict[str, tuple[int, ...]], layers: Layers
) -> Target:
    if _EXPERT.search(key):
        raise Unfit(f"it has {key}, and adapters on experts are not served; {MERGE}")
    if not (layer := layers.get(own_name(module))):
        if _TOWER.search(key):
            raise Unfit(f"it has {key}, and adapters on a vision tower are not served; {MERGE}")
        raise Unfit(f"it has {key}, but the model has no linear layer or embedding {module}")
    if settings.targets(module) is False:
        raise Unfit(f"it has {key}, but its adapter_config.json does not target {module}")
    rank, kind = settings.rank(module), "lora_embedding_{}" if layer.is_embedding else "lora_{}.weight"
    a, b = (f"base_model.model.{module}.{kind.format(letter)}" for letter in "AB")
    for each, expected in ((a, (rank, layer.inputs)), (b, (layer.outputs, rank))):
        if each not in shapes:
            raise Unfit(f"it lacks the tensor {each}")
        _check_shape(each, shapes[each], expected, layer)
    return Target(a, b, settings.scale(module))


def _check_shape(key: str, shape: tuple[int, ...], expected: tuple[int, ...], layer: LayerShape) -> None:
    if shape != expected:
        tokens = layer.inputs if layer.is_embedding else layer.outputs
        resized = (layer.is_embedding or layer.is_head) and tokens in expected and tokens not in shape
        why = f"a resized vocabulary is not served; {MERGE}" if resized else "is it for another model?"
        raise Unfit(f"{key} has the shape {shape}, but the model and its settings imply {expected}; {why}")
