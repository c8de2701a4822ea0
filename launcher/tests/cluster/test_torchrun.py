"""The flags and variables of a server on several machines."""

import socket

import pytest

from text_generation_launcher.cluster import network
from text_generation_launcher.cluster.interfaces import choose_interface
from text_generation_launcher.cluster.settings import under_torchrun, with_remote_shards
from text_generation_launcher.flags.parser import log_ignored, parse_flags
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_launcher.processes.settings import router_settings, shard_settings
from text_generation_proto.launch import StartupError
from text_generation_proto.remote import disagreement, misplaced

SECRET = {"SHARD_SECRET": "sixteen or more characters\n"}
RANKS = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN = (
    SECRET | RANKS | {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
)


def start(line, environment):
    environment = {"MODEL_ID": "some/model", "CUDA_VISIBLE_DEVICES": ""} | environment
    flags = parse_flags(line.split(), environment)
    log_ignored(flags, environment)
    return flags


def shard(line="", **variables):
    flags = start(line, TORCHRUN | variables)
    settings = shard_settings(flags, "private", flags.torchrun.rank, "", "folder", None, ChatTemplates())
    interface = choose_interface(flags.torchrun, "127.0.0.1", flags.device == "cuda")
    return under_torchrun(settings, flags, flags.torchrun, "127.0.0.1", interface, None, {})


def test_a_shard_takes_its_rank_from_the_variables(caplog):
    settings = shard(CUDA_VISIBLE_DEVICES="0,1")
    assert (settings.rank, settings.num_shard, settings.local_rank, settings.local_shards) == (3, 4, 1, 2)
    assert (settings.address, settings.interface, settings.device) == ("127.0.0.1:29603", "lo", "cuda")
    assert settings.secret == SECRET["SHARD_SECRET"].strip() and not caplog.messages
    assert settings.secret not in repr(settings) + repr(start("", TORCHRUN))
    assert shard(GLOO_SOCKET_IFNAME="lo,lo").interface == "lo,lo"
    assert network.address_towards("localhost", 29500) == "127.0.0.1"


@pytest.mark.parametrize("value", ["nope0", "lo,nope0", "lo, lo", ",", "=lo", "l\udcff", "lo" * 50])
def test_a_wrong_gloo_interface_is_refused_with_those_there_are(value):
    with pytest.raises(StartupError, match=r"GLOO_SOCKET_IFNAME .*not exist.* lo \(127.0.0.1\)") as refusal:
        shard(GLOO_SOCKET_IFNAME=value)
    assert not refusal.value.transient


def test_nccls_interface_is_read_as_nccl_does():
    for value in ("lo", "l", "=lo", "nope,lo:7", "^nope", "^=l"):
        assert shard(NCCL_SOCKET_IFNAME=value, CUDA_VISIBLE_DEVICES="0,1").interface == "lo"
    for value in ("nope", "=l", "^" + ",".join(name for _, name in socket.if_nameindex())):
        with pytest.raises(StartupError, match=r"NCCL_SOCKET_IFNAME .* lo \("):
            shard(NCCL_SOCKET_IFNAME=value, CUDA_VISIBLE_DEVICES="0,1")
        assert shard(NCCL_SOCKET_IFNAME=value).interface == "lo"  # without GPUs


def test_one_host_needs_no_interface_and_says_so(caplog):
    assert shard(GLOO_SOCKET_IFNAME="nope0", LOCAL_WORLD_SIZE="4").interface == "lo"
    start("--num-shard 2", {"NCCL_SOCKET_IFNAME": "nope0"})
    assert [message.split()[0] for message in caplog.messages] == ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]


def test_one_host_ignores_them(caplog):
    flags = start("--shard-port 5", RANKS | SECRET)
    assert (flags.torchrun, flags.num_shard, flags.shard_secret) == (None, 1, None)
    assert [message.split()[0] for message in caplog.messages] == ["--shard-port", "SHARD_SECRET"]


@pytest.mark.parametrize(
    ("line", "environment", "named"),
    [
        ("--shard-host a", {}, "SHARD_SECRET"),
        ("", TORCHRUN | {"SHARD_SECRET": "hunter2"}, "SHARD_SECRET"),
        ("", TORCHRUN | {"SHARD_SECRET": "hunter2é" * 3}, "SHARD_SECRET"),
        ("--shard-secret hunter2", TORCHRUN, "no flag --shard-secret"),
        ("--shard-host a:29600", SECRET, "without a port"),
        ("--shard-host a,b", SECRET, "one host"),
        ("--shard-host a", TORCHRUN, "outside torchrun"),
        ("--num-shard 2", TORCHRUN, "contradicts"),
        ("--backend fused", TORCHRUN, "one host"),
        ("--shard-port 65533", TORCHRUN, "no room"),
        ("", TORCHRUN | {"CUDA_VISIBLE_DEVICES": "0"}, "--nproc-per-node"),
        ("", TORCHRUN | {"RANK": ""}, "not RANK"),
        ("", TORCHRUN | {"WORLD_SIZE": "0"}, "WORLD_SIZE"),
    ],
)
def test_refusals(line, environment, named):
    with pytest.raises(StartupError, match=named) as refusal:
        start(line, environment)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("router", "shards", "named"),
    [
        ("", "--max-batch-prefill-tokens 64 --num-shard 4", None),
        ("--step-timeout 600 --num-shard 4 --grammar-compile-timeout 20", "", None),
        ("--max-batch-prefill-tokens 512", "--max-batch-prefill-tokens 64", "512 for the router, but 64"),
        ("--warper a=b:C", "", "but not set for the shards"),
        ("--max-schema-bytes 900", "", "900 for the router"),
        ("--model-id other/model", "", "--model-id"),
    ],
)
def test_the_router_insists_on_what_it_was_given(router, shards, named):
    flags = start(f"--shard-host [::1] {router}", SECRET)
    settings = router_settings(flags, "private", 3, None, ChatTemplates())
    ours = with_remote_shards(settings, flags, flags.shard_host).shared_settings
    reason = disagreement(ours, shard(shards).shared_settings, "the router", "the shards")
    assert "the version" in ours and (named in reason if named else reason is None)


@pytest.mark.parametrize(
    ("router", "shards", "named"),
    [
        ("", "--api-key hunter2", "--api-key (API_KEY) is set only for the shards"),
        ("--max-tools 5", "--max-tools 5 --on-length close", "give it to the router"),
        ("--cpu-kernels avx2", "", "give it to the shards"),
        ("--api-key hunter2 --shard-threads 1", "--api-key hunter2 --shard-threads 1", None),
        ("--max-tools 5 --port 1", "--shard-threads 1 --speculate 2 --json-output", None),
    ],
)
def test_a_flag_that_only_the_other_side_acts_on_is_refused(router, shards, named):
    flags = start(f"--shard-host a {router}", SECRET)
    settings = with_remote_shards(router_settings(flags, "private", 3, None, ChatTemplates()), flags, "a")
    theirs = shard(shards).given_flags
    reason = misplaced(settings.given_flags, theirs)
    assert "hunter2" not in str(theirs) and (named in reason if named else reason is None)
