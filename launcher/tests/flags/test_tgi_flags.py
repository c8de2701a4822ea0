"""Each of TGI's flags and variables works, is ignored with a logged reason, or is refused by name."""

import pytest
from huggingface_hub import get_token

from text_generation_launcher.flags.parser import log_ignored, parse_flags
from text_generation_launcher.model import download
from text_generation_proto.launch import StartupError

SWITCH = None
WORKING = [
    ("--lora-adapters", "a/b,c/d@main", [("a/b", "a/b"), ("c/d", "c/d@main")]),
    ("--model-id", "a/b", "a/b"),
    ("--revision", "refs/pr/2", "refs/pr/2"),
    ("--trust-remote-code", SWITCH, True),
    ("--tokenizer-config-path", "a.json", "a.json"),
    ("--dtype", "float16", "float16"),
    ("--kv-cache-dtype", "int8", "int8"),
    ("--sharded", "false", False),
    ("--otlp-endpoint", "http://127.0.0.1:4317", "http://127.0.0.1:4317"),
    ("--otlp-service-name", "tgi", "tgi"),
    ("--num-shard", "4", 4),
    ("--shard-uds-path", "/run/tgi", "/run/tgi"),
    ("--hostname", "0.0.0.0", "0.0.0.0"),
    ("--port", "80", 80),
    ("--api-key", "hunter2", "hunter2"),
    ("--cors-allow-origin", "https://a.example", ["https://a.example"]),
    ("--payload-limit", "2000000", 2_000_000),
    ("--max-concurrent-requests", "128", 128),
    ("--max-best-of", "2", 2),
    ("--max-stop-sequences", "4", 4),
    ("--max-top-n-tokens", "5", 5),
    ("--max-client-batch-size", "4", 4),
    ("--max-input-tokens", "1024", 1024),
    ("--max-input-length", "1024", 1024),
    ("--max-total-tokens", "2048", 2048),
    ("--max-batch-prefill-tokens", "4096", 4096),
    ("--max-batch-total-tokens", "16000", 16000),
    ("--max-batch-size", "8", 8),
    ("--validation-workers", "3", 3),
    ("--rope-scaling", "linear", "linear"),
    ("--rope-factor", "2.5", 2.5),
    ("--watermark-gamma", "0.25", 0.25),
    ("--watermark-delta", "1", 1.0),
    ("--disable-grammar-support", SWITCH, True),
    ("--huggingface-hub-cache", "/data", "/data"),
    ("--json-output", SWITCH, True),
    ("--graceful-termination-timeout", "5", 5),
]
IGNORED = [
    ("--master-addr", "localhost"),
    ("--master-port", "29500"),
    ("--prometheus-port", "9000"),
    ("--waiting-served-ratio", "0.3"),
    ("--max-waiting-tokens", "20"),
    ("--cuda-memory-fraction", "0.9"),
    ("--cuda-graphs", "0"),
    ("--cuda-graphs", "1,2,4"),
    ("--disable-custom-kernels", SWITCH),
    ("--enable-prefill-logprobs", SWITCH),
    ("--usage-stats", "off"),
]
REFUSED = [
    ("--dtype", "int8"),
    ("--sharded", "true"),
    ("--quantize", "bitsandbytes-nf4"),
    ("--kv-cache-dtype", "fp8_e5m2"),
    ("--rope-scaling", "yarn"),
    ("--rope-factor", "0.5"),
    ("--weights-cache-override", "/data"),
    ("--ngrok", SWITCH),
    ("--ngrok-authtoken", "token"),
    ("--ngrok-edge", "edge"),
]


def key_of(flag):
    return flag.removeprefix("--").replace("-", "_")


def start(arguments, environment):
    flags = parse_flags(arguments, {"MODEL_ID": "some/model"} | environment)
    log_ignored(flags, environment)
    return flags


@pytest.fixture(params=["flag", "variable"])
def start_with(request):
    if request.param == "flag":
        return lambda flag, text: start([flag] if text is SWITCH else [flag, text], {})
    return lambda flag, text: start([], {key_of(flag).upper(): text or "true"})


@pytest.mark.parametrize(("flag", "text", "value"), WORKING)
def test_working(start_with, caplog, flag, text, value):
    assert getattr(start_with(flag, text), key_of(flag)) == value
    assert not caplog.messages


@pytest.mark.parametrize(("flag", "text"), IGNORED)
def test_ignored(start_with, caplog, flag, text):
    start_with(flag, text)
    (line,) = caplog.messages
    assert line.startswith(f"{flag} is ignored: ")


@pytest.mark.parametrize(("flag", "text"), REFUSED)
def test_refused(start_with, flag, text):
    with pytest.raises(StartupError, match=f"{flag}|{key_of(flag).upper()}"):
        start_with(flag, text)


@pytest.mark.parametrize("text", ["fp8_e4m3fn", "fp8_e5m2"])
def test_a_cache_of_8_bit_floats_is_refused_naming_the_one_of_integers(start_with, text):
    with pytest.raises(StartupError, match=f"{text}.*int8"):
        start_with("--kv-cache-dtype", text)


def test_short_flags():
    flags = start(["-e", "-p", "80", "-g", "5"], {})
    assert (flags.env, flags.port, flags.graceful_termination_timeout) == (True, 80, 5)
    assert start(["--env"], {}).env


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("PREFILL_CHUNKING", "0"),
        ("ATTENTION", "paged"),
        ("TGI_WIGGLE_ROOM", "0.9"),
        ("NVIDIA_VISIBLE_DEVICES", "all"),
        ("ZE_AFFINITY_MASK", "0"),
        ("LOG_LEVEL", "info,text_generation_router=debug"),
        ("API_KEY", ""),
    ],
)
def test_variables_without_effect_are_logged(caplog, name, text):
    assert start([], {name: text}).num_shard == 1
    (line,) = caplog.messages
    assert name in line


@pytest.mark.parametrize(
    ("text", "level"), [("", "INFO"), ("TRACE", "DEBUG"), ("warn,hyper=off", "WARNING"), ("off", "ERROR")]
)
def test_log_level(text, level):
    assert start([], {"LOG_LEVEL": text}).log_level == level


def test_the_environment_of_a_container(caplog):
    environment = {
        "HOSTNAME": "3f9c2a7be1d0",
        "PORT": "80",
        "NGROK": "false",
        "QUANTIZE": "",
        "NVIDIA_VISIBLE_DEVICES": "void",
        "COMPUTE_TYPE": "2-cpu",
    }
    flags = start(["--sharded", "true", "--num-shard", "2", "--hostname", "0.0.0.0"], environment)
    assert (flags.hostname, flags.port, flags.num_shard, flags.compute_type) == ("0.0.0.0", 80, 2, "2-cpu")
    assert not caplog.messages


@pytest.mark.parametrize("name", ["HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_each_name_of_the_hub_token(monkeypatch, tmp_path, name):
    def fetch(*_, token, **__):
        assert (token or get_token()) == "hf_example"
        return tmp_path

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("os.environ", {name: "hf_example"})
    monkeypatch.setattr(download, "snapshot_download", fetch)
    assert download.ModelSource("a/b", None, None, False).download()[0] == tmp_path
