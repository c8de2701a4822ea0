import pytest

from text_generation_launcher.flags.parser import parse_flags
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
        ("--max-buffered-bytes 1000", {}, "--payload-limit"),
        ("", {"NUM_SHARD": "two"}, "NUM_SHARD"),
        ("--sharded true", {}, "--num-shard"),
        ("--sharded false --num-shard 2", {}, "--sharded"),
        ("--port 70000", {}, "--port"),
        ("--dtype float64", {}, "bfloat16"),
        ("--max-input-length 5 --max-input-tokens 5", {}, "--max-input-length"),
        ("--max-input-tokens 9 --max-total-tokens 9", {}, "--max-total-tokens"),
        ("--max-total-tokens 99 --max-batch-total-tokens 32", {}, "--max-batch-total-tokens"),
        ("--weights-cache-override a", {}, "--weights-cache-override"),
        ("--warper my_module.Class", {}, "NAME=module:Class"),
        ("--default-warper dry=[1]", {}, "JSON object"),
        ("--watermark-gamma nan", {}, "--watermark-gamma"),
        ("--cors-allow-origin a.example", {}, "https://"),
        ("--cors-allow-origin https://a.example/chat", {}, "--cors-allow-origin"),
        ("", {"CORS_ALLOW_ORIGIN": "https://*.example"}, "CORS_ALLOW_ORIGIN"),
        ("--api-key=", {}, "--api-key"),
        ("--trust-remote-code true", {}, "a switch takes no value"),
        ("--no-such-flag", {}, "--no-such-flag"),
    ],
)
def test_mistakes_are_named(line, environment, named):
    with pytest.raises(StartupError, match=named):
        parse(line, **environment)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api_key", "hunter2"],
        ["--apikey=hunter2"],
        ["--api-key hunter2"],
        ["--api-key", "my", "hunter2"],
        ["--api-key", "hunter2é"],
    ],
)
def test_a_mistake_does_not_repeat_the_key(arguments):
    with pytest.raises(StartupError) as refusal:
        parse_flags(arguments, {"MODEL_ID": "some/model"})
    assert "hunter2" not in str(refusal.value)


def test_the_key_is_trimmed_and_has_no_repr():
    flags = parse(API_KEY="hunter2\n")
    assert flags.api_key == "hunter2"
    assert "hunter2" not in repr(flags)


def test_origins_are_spelled_as_browsers_send_them():
    assert parse().cors_allow_origin == []
    flags = parse(
        "--cors-allow-origin HTTPS://A.example:443/ --cors-allow-origin *", CORS_ALLOW_ORIGIN="file://"
    )
    assert flags.cors_allow_origin == ["https://a.example", "*"]
    flags = parse(CORS_ALLOW_ORIGIN="http://localhost:5173, http://[::1]:81\nFile://")
    assert flags.cors_allow_origin == ["http://localhost:5173", "http://[::1]:81", "file://"]
    with pytest.raises(StartupError, match="any site can send the origin null"):
        parse("--cors-allow-origin null")


def test_either_rope_flag_implies_the_other():
    factors = [parse(line).rope_factor for line in ("", "--rope-scaling linear", "--rope-factor 2")]
    assert factors == [None, 1, 2]


def test_warper_flags():
    flags = parse('--warper a=m:A --warper b=m.n:B.make --default-warper a --default-warper b={"x":"="}')
    assert flags.warper == [("a", "m:A"), ("b", "m.n:B.make")]
    assert flags.default_warper == [("a", "{}"), ("b", '{"x":"="}')]
    assert flags.enable_warpers is None
    assert parse("--enable-warpers none", ENABLE_WARPERS="a").enable_warpers == []
    flags = parse(WARPER="a=m:A\nb=m:B\n", ENABLE_WARPERS="dry, a")
    assert (flags.warper, flags.enable_warpers) == ([("a", "m:A"), ("b", "m:B")], ["dry", "a"])


def test_help_spells_a_default_as_the_flag_takes_it(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    assert "(default: true) [PREFIX_CACHING]" in " ".join(capsys.readouterr().out.split())
