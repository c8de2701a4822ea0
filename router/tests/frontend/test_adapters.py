"""Which adapter the names in a request pick."""

import pytest

from text_generation_proto.flags import ModelFlags
from text_generation_proto.launch import StartupError
from text_generation_router.api.openai.completions import CompletionBody
from text_generation_router.errors import InvalidRequest, ModelNotFound
from text_generation_router.frontend.adapters import Adapters

FLAGS = ModelFlags(model_id="o/m", served_model_name=["served", "alias"])
BASE_NAMES = [None, "", "o/m", "served", "alias", "tgi", "dummy", "__base_model__"]


@pytest.mark.parametrize(("loaded", "default"), [(["a", "b"], 0), (["a", "b", "o/m"], 3)])
@pytest.mark.parametrize("base", BASE_NAMES)
def test_either_field_picks(loaded, default, base):
    adapters = Adapters(loaded, FLAGS)
    assert adapters.names == ["a", "b"]
    assert adapters.pick(base, base) == default
    assert [adapters.pick("a", base), adapters.pick(base, "b"), adapters.pick("b", "b")] == [1, 2, 2]


@pytest.mark.parametrize("name", ["A", "a ", "served:a", "gpt-4o"])
def test_a_mistyped_name_never_gets_the_base(name):
    adapters = Adapters(["a", "b"], FLAGS)
    with pytest.raises(ModelNotFound, match=r"'served'.*'a', 'b'$"):
        adapters.pick(None, name)
    with pytest.raises(InvalidRequest, match=r"'served'.*'a', 'b'$"):
        adapters.pick(name, "tgi")


def test_two_adapters_are_refused():
    with pytest.raises(InvalidRequest, match="'a' and 'b'"):
        Adapters(["a", "b"], FLAGS).pick("a", "b")


@pytest.mark.parametrize("loaded", [[], ["o/m"]])
def test_with_none_to_pick_any_model_will_do(loaded):
    adapters = Adapters(loaded, FLAGS)
    assert adapters.pick(None, "gpt-4o") == len(loaded)
    with pytest.raises(InvalidRequest, match="--lora-adapters"):
        adapters.pick("a")


def test_a_router_refuses_a_name_that_its_shards_gave_an_adapter():
    with pytest.raises(StartupError, match="--served-model-name alias"):
        Adapters(["alias"], FLAGS)


@pytest.mark.parametrize(
    "fields",
    [
        {"merged_adapters": {"ids": ["a", "b"]}},
        {"adapter_source": "s3"},
        {"lora_request": {"lora_name": "a"}},
        {"lora_path": "a"},
        {"adapter": "a"},
        {"adapterId": "a"},
    ],
)
def test_other_servers_ways_are_refused(fields):
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        CompletionBody.model_validate({"prompt": "Hi"} | fields)
