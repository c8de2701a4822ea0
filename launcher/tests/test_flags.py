import pytest

from text_generation_launcher.flags import log_ignored, parse_flags
from text_generation_proto.launch import StartupError


def parse(line="", **environment):
    return parse_flags(line.split(), {"MODEL_ID": "some/model", **environment})


def test_a_flag_beats_its_variable():
    assert parse().port == 3000
    assert parse(PORT="80").port == 80
    assert parse("-p 0", PORT="80").port == 0
    assert parse("--port=81", PORT="tcp://not-a-port").port == 81


@pytest.mark.parametrize(
    ("line", "variable", "expected"),
    [
        ("", "", "127.0.0.1"),
        ("", "3f9c2a7be1d0", "127.0.0.1"),
        ("", "0.0.0.0", "0.0.0.0"),
        ("", "::", "::"),
        ("--hostname localhost", "0.0.0.0", "localhost"),
    ],
)
def test_hostname_comes_from_the_environment_only_as_an_address(line, variable, expected):
    assert parse(line, HOSTNAME=variable).hostname == expected


def test_switches_and_old_names():
    assert parse(JSON_OUTPUT="true").json_output
    assert not parse(JSON_OUTPUT="false", NGROK="false").json_output
    assert parse(MAX_INPUT_LENGTH="100").max_input_tokens == 100
    assert parse("--sharded true", NUM_SHARD="2").num_shard == 2


@pytest.mark.parametrize(
    ("line", "environment", "named"),
    [
        ("", {"MODEL_ID": ""}, "--model-id"),
        ("--num-shard 0", {}, "--num-shard"),
        ("", {"NUM_SHARD": "two"}, "NUM_SHARD"),
        ("--sharded true", {}, "--num-shard"),
        ("--sharded false --num-shard 2", {}, "--sharded"),
        ("--port 70000", {}, "--port"),
        ("--dtype float16", {}, "bfloat16"),
        ("--max-input-length 5 --max-input-tokens 5", {}, "--max-input-length"),
        ("--max-input-tokens 9 --max-total-tokens 9", {}, "--max-total-tokens"),
        ("--max-total-tokens 99 --max-batch-total-tokens 32", {}, "--max-batch-total-tokens"),
        ("--lora-adapters a,b", {}, "--lora-adapters"),
        ("--warper my_module.Class", {}, "NAME=module:Class"),
        ("--default-warper dry=[1]", {}, "JSON object"),
        ("--watermark-gamma nan", {}, "--watermark-gamma"),
        ("--no-such-flag", {}, "--no-such-flag"),
    ],
)
def test_mistakes_are_named(line, environment, named):
    with pytest.raises(StartupError, match=named):
        parse(line, **environment)


def test_a_key_that_would_not_be_checked_is_refused_and_not_repeated():
    with pytest.raises(StartupError, match="API_KEY") as refusal:
        parse(API_KEY="hunter2")
    assert "hunter2" not in str(refusal.value)


def test_flags_without_effect_are_logged(caplog):
    log_ignored(parse("--cuda-graphs 0", USAGE_STATS="off"))
    assert [message.split()[0] for message in caplog.messages] == ["--cuda-graphs", "--usage-stats"]


def test_warper_flags():
    flags = parse('--warper a=m:A --warper b=m.n:B.make --default-warper a --default-warper b={"x":"="}')
    assert flags.warper == [("a", "m:A"), ("b", "m.n:B.make")]
    assert flags.default_warper == [("a", "{}"), ("b", '{"x":"="}')]
    assert flags.enable_warpers is None
    assert parse("--enable-warpers none", ENABLE_WARPERS="a").enable_warpers == []
    flags = parse(WARPER="a=m:A\nb=m:B\n", ENABLE_WARPERS="dry, a")
    assert (flags.warper, flags.enable_warpers) == ([("a", "m:A"), ("b", "m:B")], ["dry", "a"])
