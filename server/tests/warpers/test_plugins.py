"""How users' warpers are found, checked, called and contained."""

import functools
import json
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

import jsonschema
import pydantic
import pytest
import torch
import transformers
from choosing import chooser_for, vocabulary_of

from text_generation_proto.generate_pb2 import Sampling
from text_generation_proto.launch import StartupError
from text_generation_server.grammar import compile_grammar
from text_generation_server.sampling.guides.guide import GrammarGuide
from text_generation_server.sampling.state import SamplingState
from text_generation_server.warpers.plugin import Plugin, WarperError
from text_generation_server.warpers.registry import GROUP, Registry

if TYPE_CHECKING:
    from decimal import Decimal

SIZE = 50


class Span(pydantic.BaseModel):
    start: int
    end: int


@dataclass
class Picky:
    """Takes all sorts."""

    tokenizer: object
    token_ids: "list[int]"
    by: Annotated[float, pydantic.Field(gt=0)] = 2.0
    mode: Literal["soft", "hard"] = "soft"
    span: Span | None = None
    pair: tuple[int, float] = (1, 1.0)
    schema: str = None
    floor: float = -torch.inf
    either: int | torch.Tensor = 0
    checked_only: "Decimal" = 1
    made: list[int] = field(default_factory=list)

    def __post_init__(self):
        if not self.token_ids:
            raise ValueError("name a token")

    def __call__(self, input_ids, scores):
        return scores


def build(factory, **params):
    return Plugin("mine", factory).build(json.dumps(params), "the tokenizer")


def warper(function):
    return build(lambda: function)


def run(*warper_lists, matcher=None, scores=None):
    """One step in which the last token is the best. Gives each row's token or error."""
    states = [
        SamplingState([1, 2], Sampling(), matcher and GrammarGuide(matcher), warpers)
        for warpers in warper_lists
    ]
    scores = torch.arange(float(SIZE)).repeat(len(states), 1) if scores is None else scores
    chosen = chooser_for("portable", SIZE)(scores, states)
    return [pick.token if pick else state.error for pick, state in zip(chosen, states, strict=True)]


def test_parameters_are_converted_and_described():
    params = {"token_ids": [1], "by": 3, "span": {"start": 1, "end": 2}, "pair": [1, 2], "schema": None}
    made = build(Picky, **params, either=4, checked_only="x").instance
    assert made == Picky(
        "the tokenizer", [1], 3.0, "soft", Span(start=1, end=2), (1, 2.0), either=4, checked_only="x"
    )
    assert isinstance(made.by, float)

    plugin = Plugin("mine", Picky)
    schema = json.loads(json.dumps(plugin.parameters.schema, allow_nan=False))
    jsonschema.validate(params, schema)
    assert (plugin.description, schema["required"]) == ("Takes all sorts.", ["token_ids"])
    assert schema["properties"]["by"]["default"] == 2.0
    assert not jsonschema.Draft202012Validator(schema).is_valid({**params, "tokenizer": 1})


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({}, "`token_ids`: Field required"),
        ({"token_ids": ["1"]}, "token_ids.0"),
        ({"token_ids": [True]}, "token_ids.0"),
        ({"token_ids": [1], "by": 0}, "`by`"),
        ({"token_ids": [1], "mode": "firm"}, "'soft' or 'hard'"),
        ({"token_ids": [1], "either": [1.5]}, "either"),
        ({"token_ids": [1], "bye": 1}, "'bye'"),
        ({"token_ids": [1], "tokenizer": "mine"}, "'tokenizer'"),
        ({"token_ids": []}, "ValueError: name a token"),
    ],
)
def test_wrong_parameters_are_named_beside_the_right_ones(params, named):
    with pytest.raises(WarperError, match=r"'mine'.*its parameters: token_ids, by, mode") as refusal:
        build(Picky, **params)
    assert named in str(refusal.value)


def test_factories():
    assert build(lambda **options: lambda: options, a=[1]).instance() == {"a": [1]}
    with pytest.raises(WarperError, match="can't be called"):
        build(lambda: 7)


def factory(mode: "Literal['a']", _by: int = 0, by: float = pydantic.Field(2.0, ge=0)):
    """Makes one."""
    return lambda: (mode, _by, by)


def test_partials_and_field_defaults():
    partial = functools.partial(factory, _by=1)
    assert Plugin("mine", partial).description == "Makes one."
    assert build(partial, mode="a").instance() == ("a", 1, 2.0)
    for params in ({"mode": "z"}, {"mode": "a", "by": -1}):
        with pytest.raises(WarperError):
            build(partial, **params)
    with pytest.raises(TypeError, match="a warper itself"):
        Plugin("mine", lambda input_ids, scores: scores)


def test_the_nearest_of_the_two_forms_counts():
    class Batched:
        call_batch = staticmethod(lambda warpers, input_ids, scores: -scores)

    class Single(Batched):
        def __call__(self, input_ids, scores):
            return scores

    assert run([build(Batched)], [build(Single)]) == [0, SIZE - 1]


def test_a_warper_that_changes_torchs_default_type_harms_nobody():
    torch.set_default_dtype(torch.float64)
    try:
        sampling = Sampling(repetition_penalty=2, presence_penalty=1, logit_bias={3: 99}, watermark=True)
        state = SamplingState([1], sampling, None, [warper(lambda input_ids, scores: scores)])
        assert chooser_for("portable", SIZE)(torch.zeros(1, SIZE).float(), [state])[0].token == 3
    finally:
        torch.set_default_dtype(torch.float32)


def test_every_stock_processor_can_be_described():
    module = transformers.generation.logits_process
    kinds = [
        c for c in vars(module).values() if isinstance(c, type) and issubclass(c, module.LogitsProcessor)
    ]
    assert len(kinds) > 30
    for kind in kinds:
        schema = json.loads(json.dumps(Plugin("stock", kind).parameters.schema, allow_nan=False))
        jsonschema.Draft202012Validator.check_schema(schema)


def fill(value):
    return lambda input_ids, scores: scores.fill_(value)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda input_ids, scores: 1 / 0, "raised ZeroDivisionError"),
        (lambda input_ids, scores: sys.exit("\ud800"), "raised SystemExit: ?"),
        (lambda input_ids, scores: None, "returned NoneType"),
        (lambda input_ids, scores: scores[0], "of shape [50]"),
        (lambda input_ids, scores: scores.resize_(1, 3), "of shape [1, 3]"),
        (lambda input_ids, scores: scores.long(), "torch.int64"),
        (lambda input_ids, scores: scores.to("meta"), "raised"),
        (lambda input_ids, scores: scores.index_fill(1, torch.tensor(3), torch.nan), "returned NaN"),
        (fill(-torch.inf), "left no token"),
    ],
)
def test_a_faulty_warper_ends_its_own_request_only(function, complaint):
    before, fault, after = run([], [warper(function), warper(pytest.fail)], [warper(lambda i, s: -s.half())])
    assert (before, after) == (SIZE - 1, 0)
    assert "'mine'" in fault
    assert complaint in fault


def test_no_warper_sees_or_revives_a_forbidden_token():
    seen = []

    def look(input_ids, scores):
        seen.append(scores.isfinite().nonzero()[:, 1].tolist())
        return scores

    grammar = compile_grammar({"type": "regex", "value": "[37]"}, vocabulary_of(SIZE))
    revive = warper(lambda input_ids, scores: -torch.arange(float(SIZE))[None])
    assert run([warper(look), revive, warper(look)], matcher=grammar.matcher()) == [3]
    assert seen == [[3, 7], [3, 7]]
    ban = warper(lambda input_ids, scores: torch.where(scores.isfinite(), -torch.inf, 0.0))
    assert run([ban], matcher=grammar.matcher()) == [
        "the warper 'mine' left no token that the grammar allows"
    ]


def test_infinity_insists_on_a_token():
    assert run([warper(lambda i, scores: scores.index_fill(1, torch.tensor(4), torch.inf))]) == [4]


def test_a_warper_owns_the_tensors_that_it_is_given():
    kept = []

    def meddle(input_ids, scores):
        kept.append((input_ids.tolist(), scores))
        input_ids.zero_()
        return scores

    chooser, state = (
        chooser_for("portable", SIZE),
        SamplingState([1, 2], Sampling(top_k=1), None, [warper(meddle)]),
    )
    for _ in range(2):
        chooser(torch.arange(float(SIZE))[None], [state])
    assert [ids for ids, _ in kept] == [[[1, 2]], [[1, 2, 49]]]
    assert kept[0][1].isfinite().all()


def test_the_batched_form_gets_all_its_rows_and_a_bad_row_fails_alone():
    sizes = []

    @dataclass
    class Prefer:
        token: int

        def __call__(self, input_ids, scores):
            pytest.fail("the batched form is preferred")

        @staticmethod
        def call_batch(warpers, input_ids, scores):
            sizes.append(len(input_ids))
            scores += 1
            scores[range(len(warpers)), [each.token for each in warpers]] += 100
            return scores

    plugin = Plugin("prefer", Prefer)

    def prefer(token):
        return [plugin.build(json.dumps({"token": token}), None)]

    assert run(prefer(5), [], prefer(6), prefer(7)) == [5, SIZE - 1, 6, 7]
    assert (sizes, plugin.calls) == ([3], 3)
    assert plugin.seconds > 0

    scores = torch.zeros(3, SIZE)
    first, fault, last = run(prefer(5), prefer(10**6), prefer(7), scores=scores)
    assert (first, last, scores[0, 5].item()) == (5, 7, 101)
    assert "'prefer' raised IndexError" in fault


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{tmp_path.name}.py").write_text(
        "closed = []\n"
        "class Good:\n"
        "    def __call__(self, input_ids, scores): return scores\n"
        "    def close(self): closed.append(self); raise OSError\n"
    )

    def add(package, name, target=f"{tmp_path.name}:Good"):
        (folder := tmp_path / f"{package}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[{GROUP}]\n{name} = {target}\n")

    return add


def names(registry):
    return {warper.name for warper in registry.describe().warpers}


def test_flags_choose_among_the_installed(install):
    install("one", "good")
    assert names(Registry(None)) >= {"banned_phrases", "dry", "good"}
    assert names(Registry(None, enabled=["good"])) == {"good"}
    registry = Registry(None, [("norm", "transformers:LogitNormalization")], [], [("good", "{}")])
    assert [warper.name for warper in registry.build([("norm", "{}")])] == ["good", "norm"]
    with pytest.raises(WarperError, match=r"no warper 'dry'; available: good, norm"):
        registry.build([("dry", "{}")])


def test_a_refused_request_closes_what_was_built(install, tmp_path):
    install("one", "good")
    with pytest.raises(WarperError):
        Registry(None).build([("good", "{}"), ("good", "{}"), ("os:system", "{}")])
    assert len(sys.modules[tmp_path.name].closed) == 2


def test_start_up_names_what_is_wrong(install):
    install("one", "twin")
    install("two", "twin")
    install("three", "broken", "no_such_module:Thing")
    install("four", "good")
    for options, message in [
        ({"enabled": ["twin"]}, r"'twin' is taken by .* from (one|two) and by .* from (one|two)"),
        ({"enabled": ["broken"]}, r"'broken' \(no_such_module:Thing from three\): ModuleNotFoundError"),
        ({"enabled": ["god"]}, r"'god'.*good"),
        ({"enabled": [], "extra": [("dry", "a:B")]}, "a:B from --warper"),
        ({"enabled": [], "defaults": [("good", '{"x": 1}')]}, r"--default-warper.*'x'"),
    ]:
        with pytest.raises(StartupError, match=message):
            Registry(None, **options)
    assert names(Registry(None, enabled=["good"])) == {"good"}
