"""The commands of deploy/, on two hosts. Making the namespaces takes root and iproute2."""

import json
import re
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest
import yaml
from namespaces import Client, Network, is_alive, wait_for
from serving import token_ids
from tiny_server_model import save_server_model
from traffic import mixed_requests, wait_for_health

DEPLOY = Path(__file__).parents[1] / "deploy"
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
SINGLE = next(yaml.safe_load_all((DEPLOY / "deployment.yaml").read_text()))["spec"]["template"]["spec"]
GROUP = next(yaml.safe_load_all((DEPLOY / "leaderworkerset.yaml").read_text()))["spec"][
    "leaderWorkerTemplate"
]
ROUTER, LEADER = GROUP["leaderTemplate"]["spec"]["containers"]
(WORKER,) = GROUP["workerTemplate"]["spec"]["containers"]
SECRET = {"shard-secret": secrets.token_hex(16), "api-key": secrets.token_hex(16)}
PATIENCE = 8  # --step-timeout, and so the silence after which either end gives up


class Cluster:
    """Starts containers as the kubelet and the LeaderWorkerSet's webhook would."""

    def __init__(self, network, model):
        self.network, self.model = network, str(model)

    def start(self, host, container, **changes):
        variables = {
            "LWS_LEADER_ADDRESS": Network.addresses[0],
            "LWS_GROUP_SIZE": str(GROUP["size"]),
            "LWS_WORKER_INDEX": str(host),
        }
        for entry in container["env"]:
            variables[entry["name"]] = entry.get("value") or SECRET[entry["valueFrom"]["secretKeyRef"]["key"]]
        variables |= {"MODEL_ID": self.model, "STEP_TIMEOUT": str(PATIENCE), "SHARD_THREADS": "1"} | changes
        init, dashes, *command = container.get("command", ENTRYPOINT) + container.get("args", [])
        assert (init, dashes) == ("tini", "--")
        command = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in command]
        return self.network.run(host, command, **variables)

    def start_group(self, **router_changes):
        self.torchruns = [self.start(0, LEADER), self.start(1, WORKER)]
        self.router = self.start(0, ROUTER, **router_changes)
        self.client = client_of(self.router, ROUTER)


def client_of(program, container):
    program.wait_for_log("Ready: ")
    url = f"http://{Network.addresses[0]}:{container['ports'][0]['containerPort']}"
    client = Client(program, url, SECRET["api-key"])
    for probe in ("startupProbe", "readinessProbe"):
        assert client.http.get(container[probe]["httpGet"]["path"], headers={"Authorization": ""}).is_success
    return client


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_server_model(tmp_path_factory.mktemp("tiny"), positions=4096)


@pytest.fixture
def cluster(model):
    with Network() as network:
        yield Cluster(network, model)


@contextmanager
def open_streams(client):
    """What happens within must make no difference to them."""
    requests = mixed_requests(4, 150)
    with ThreadPoolExecutor(len(requests)) as pool:
        undisturbed = list(pool.map(lambda request: list(client.stream(**request)), requests))
        streams = [client.stream(**request) for request in requests]
        starts = list(pool.map(lambda stream: list(islice(stream, 3)), streams))
    yield
    assert [start + list(stream) for start, stream in zip(starts, streams, strict=True)] == undisturbed
    assert all(events[-1]["details"] for events in undisturbed)


class TestOneGroup:
    """In this order, as the last test stops it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def group(model):
        with Network() as network:
            cluster = Cluster(network, model)
            cluster.start_group()
            yield cluster

    @contextmanager
    def outage(self, group, name):
        replays = group.router.log.count("Replaying")
        with open_streams(group.client):
            yield lambda: wait_for_health(group.client, 503)
            back = wait_for_health(group.client, 200, 300)
        assert re.findall(r"Replaying (\d+)", group.router.log)[replays:] not in ([], ["0"])
        print(f"\n{name}: serving again after {back:.1f} s, with every stream unchanged.")

    def test_it_answers_as_the_deployment_does(self, group):
        assert "the shards are on several hosts" in group.torchruns[0].log
        (container,) = SINGLE["containers"]
        alone = group.start(0, container, PORT="3001", BACKEND="transformers", NUM_SHARD="2")
        client = client_of(alone, container | {"ports": [{"containerPort": 3001}]})
        for request in mixed_requests(5, 12):
            assert token_ids(group.client.generate(**request)) == token_ids(client.generate(**request))
        alone.process.terminate()
        assert alone.process.wait(30) == 0

    def test_shards_listen_on_one_address_and_keep_the_secret(self, group):
        first, second = map(group.network.listening, (0, 1))
        assert {each for each in first if not each.startswith("10.0.0.1:")} == {"0.0.0.0:3000", "*:29500"}
        assert "10.0.0.1:29600" in first and "10.0.0.2:29601" in second
        # The others are gloo's, one for each of the process groups that transformers makes.
        assert all(each.startswith("10.0.0.2:") for each in second)
        assert set(second.values()) == {group.torchruns[1].shards[0].pid}
        secret = SECRET["shard-secret"]
        for program in (group.router, *group.torchruns):
            assert secret not in program.log
            assert not [each for each in program.family if secret in " ".join(each.cmdline())]
            children = [each for each in program.family if "-P" in each.cmdline()]  # those of the launchers
            assert children and not [each for each in children if secret in str(each.environ())]

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"SHARD_SECRET": "not the same as the shards'"}, "has another SHARD_SECRET"),
            ({"MAX_BATCH_PREFILL_TOKENS": "64"}, "--max-batch-prefill-tokens is 64 for the router, but 512"),
            ({"CPU_KERNELS": "portable"}, "--cpu-kernels (CPU_KERNELS) is set only for the router"),
        ],
    )
    def test_a_router_that_does_not_fit_is_refused_and_does_no_harm(self, group, changes, message):
        stranger = group.start(1, ROUTER, **changes)
        assert stranger.process.wait(60) == 1 and message in stranger.log
        assert group.client.generate("a", max_new_tokens=2) and "Pausing" not in group.router.log

    def test_a_second_router_waits_and_does_no_harm(self, group):
        with open_streams(group.client):
            second = group.start(1, ROUTER)
            second.wait_for_log("they have a router already")
        second.kill()
        assert group.client.generate("a", max_new_tokens=2) and "Pausing" not in group.router.log

    def test_a_killed_shard(self, group):
        with self.outage(group, "A killed shard") as notice:
            group.torchruns[1].shards[0].kill()
            print(f"\n/health showed the kill after {notice():.2f} s.")

    def test_a_cut_link(self, group):
        with self.outage(group, "A cut link") as notice:
            shards = [torchrun.shards[0] for torchrun in group.torchruns]
            group.network.cut(1)
            noticed = notice()
            ended = wait_for(lambda: not any(map(is_alive, shards)), 20, lambda: group.torchruns[1].log)
            print(f"\n/health showed the cut after {noticed:.1f} s; the shards ended {ended:.1f} s later.")
            group.network.plug(1)

    def test_a_frozen_shard(self, group):
        with self.outage(group, "A frozen shard") as notice:
            group.torchruns[1].shards[0].suspend()
            notice()
        assert f"shard 1 has not answered for {PATIENCE} s" in group.torchruns[1].log

    def test_a_replaced_worker(self, group):
        """Its torchrun counts restarts from 0, and the leader's does not."""
        with self.outage(group, "A replaced worker") as notice:
            family = group.torchruns[1].family
            assert len(family) >= 3  # torchrun, the launcher and the shard
            group.torchruns[1].process.kill()
            notice()
            wait_for(lambda: not any(map(is_alive, family)), 15, lambda: "orphans are left")
            group.torchruns[1] = group.start(1, WORKER)

    def test_a_replaced_router(self, group):
        expected = group.client.generate("a", max_new_tokens=8)
        group.router.kill()
        group.router = group.start(0, ROUTER)
        group.client = client_of(group.router, ROUTER)
        assert group.client.generate("a", max_new_tokens=8) == expected

    def test_sigterm_to_all_at_once_drains(self, group):
        programs = [*group.torchruns, group.router]
        everyone = [process for program in programs for process in program.family]
        assert len(everyone) >= 3 + 3 + 2
        with open_streams(group.client):
            for program in programs:
                program.process.send_signal(signal.SIGTERM)
        assert group.router.process.wait(30) == 0
        wait_for(lambda: not any(map(is_alive, everyone)), 20, lambda: group.torchruns[0].log)
        assert all("Stopping when the router has left" in torchrun.log for torchrun in group.torchruns)


def test_shards_refuse_each_other_until_they_agree_and_a_lasting_cut_ends_the_router(cluster):
    leader, misfit = cluster.start(0, LEADER), cluster.start(1, WORKER, MAX_BATCH_PREFILL_TOKENS="64")
    misfit.wait_for_log("--max-batch-prefill-tokens is 64 for shard 1, but 512 for shard 0")
    misfit.kill()
    worker = cluster.start(1, WORKER)
    for torchrun in (leader, worker):
        torchrun.wait_for_log("Ready: ")

    router = cluster.start(0, ROUTER, START_TIMEOUT="10")
    stream = client_of(router, ROUTER).stream("a", ignore_eos=True)
    next(stream)
    cluster.network.cut(1)
    assert "the shards are down" in list(stream)[-1]["error"]
    assert router.process.wait(30) == 1 and "--start-timeout" in router.log


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"GLOO_SOCKET_IFNAME": "eth0,ib0"}, "GLOO_SOCKET_IFNAME names 'ib0', which does not exist"),
        ({"GLOO_SOCKET_IFNAME": "idle"}, "'idle', which is down"),
        ({"GLOO_SOCKET_IFNAME": "bare0"}, "'bare0', which has no address"),
        ({"GLOO_SOCKET_IFNAME": "lo"}, "'lo', which can't be reached from other hosts"),
        ({"MAX_RESTARTS": "many"}, "MAX_RESTARTS"),
        ({"CPU_KERNELS": "mmx"}, "mmx"),
    ],
)
def test_a_fault_that_no_restart_mends_ends_torchrun(cluster, changes, message):
    add_interfaces(cluster, 1)
    cluster.start(0, LEADER)
    worker = cluster.start(1, WORKER, **changes)
    assert worker.process.wait(120) == 1 and worker.log.count(message) == 1, worker.log


def test_an_interface_that_leads_elsewhere_ends_torchrun(cluster):
    for host in (0, 1):
        add_interfaces(cluster, host)
    both = [
        cluster.start(host, each, GLOO_SOCKET_IFNAME="bare1") for host, each in enumerate((LEADER, WORKER))
    ]
    wait_for(lambda: not all(is_alive(each.process) for each in both))
    ended = next(each for each in both if not is_alive(each.process))
    assert "GLOO_SOCKET_IFNAME on every host" in ended.log and "Stopping torchrun" in ended.log


def add_interfaces(cluster, host):
    for line in (
        "link add name idle type bridge",
        "link add name bare0 up type veth peer name bare1",
        "link set bare1 up",
        f"address add 10.0.1.{host + 1}/24 dev bare1",
    ):
        assert cluster.network.run(host, ["ip", *line.split()]).process.wait(30) == 0


def test_torchrun_on_one_host_keeps_the_fused_decoder_and_the_router_counts_restarts(cluster):
    command = [
        "torchrun",
        "--nproc-per-node=2",
        f"--master-addr={Network.addresses[1]}",
        "--master-port=29500",
    ]
    command += ["--no-python", "text-generation-launcher", "--model-id", cluster.model]
    command += ["--max-batch-prefill-tokens", 8, "--shard-threads", 1]
    torchrun = cluster.network.run(1, command, SHARD_SECRET=SECRET["shard-secret"])
    command = ["text-generation-launcher", "--model-id", cluster.model, "--shard-host", Network.addresses[1]]
    command += ["--hostname", Network.addresses[0], "--max-restarts", 0]
    router = cluster.network.run(0, command, SHARD_SECRET=SECRET["shard-secret"])
    stream = client_of(router, ROUTER).stream("longer than the shards' step " * 9, ignore_eos=True)
    assert "token" in next(stream) and torchrun.log.count("fused backend") == 2
    torchrun.shards[0].kill()
    assert "the shards are down" in list(stream)[-1]["error"]
    assert router.process.wait(30) == 1 and "--max-restarts" in router.log
    assert torchrun.process.wait(30) == 1
