"""Rows go only to the workers that hold their experts, and give the bits of one worker.

Traffic is counted from outside: by mpi_traffic.c on CPUs, and by the emulated GPU's NCCL.
"""

import contextlib
import json
import os
import random
import struct
from pathlib import Path

import pytest
import test_emulated_gpu as emulated
from faults import bits, make_requests, workers_of
from harness import (
    BUILD,
    FIXTURES,
    ROOT,
    TINY,
    Server,
    as_batch,
    config_of,
    grid,
    json_lines,
    run_batch,
    start,
    wait_until,
)
from launch_log import LaunchLog
from network import Network, spread_over_hosts
from tensor_files import edited_copy, read_raw

needs_emulator = emulated.pytestmark
REQUESTS = make_requests(5, 12, 3)
SMALL_PASSES = {"GRAMLINE_EXCHANGE_ROWS": "3"}
# These say which peers a GPU's kernels may store into.
STORES = {
    "nowhere": {"GRAMLINE_NCCL_DEVICE": "0"},
    "in-host": {"NCCL_GIN_ENABLE": "0"},
    "anywhere": {},
}


def routed_copy(folder, top_k, favourites=()):
    """Every row of this model chooses the favourites. Ids from 8 on are identity experts."""
    bias = struct.pack("<12f", *(10 * (option in favourites) for option in range(12)))
    names = [name for name in read_raw(TINY) if name.endswith("e_score_correction_bias")]
    assert names
    return edited_copy(TINY, folder, dict.fromkeys(names, ("F32", [12], bias)), moe_topk=top_k)


@pytest.fixture(scope="module")
def many_choices(tmp_path_factory):
    """Its rows so often have several holders on one host that they are relayed."""
    return routed_copy(tmp_path_factory.mktemp("many"), 6, [5])


class Cluster:
    """A server whose exchange is counted. `hosts` has the workers of each."""

    def __init__(self, stack, folder, model, hosts, *flags, gpu=False, env=None):
        self.file, self.hosts = folder / "traffic.jsonl", hosts
        self.file.write_text("")
        self.launcher, env = [], dict(env or {})
        if len(hosts) > 1:
            more, options = stack.enter_context(spread_over_hosts(folder, *hosts))
            flags, self.launcher, env = [*flags, *more], options["launcher"], env | options["env"]
        if gpu:
            env |= {"GRAMLINE_EMU_TRAFFIC": str(self.file)}
        else:
            env["ASAN_OPTIONS"] = os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0"
            env["OMPI_MCA_orte_fork_agent"] = (
                f"env LD_PRELOAD={BUILD}/tests/libmpi_traffic.so MPI_TRAFFIC_FILE={self.file} "
                f"ASAN_OPTIONS={env['ASAN_OPTIONS']}"
            )
        flags = [
            *flags,
            "--device",
            "cuda" if gpu else "cpu",
            "--workers",
            sum(hosts),
            "--stages",
            1,
        ]
        launcher = [*self.launcher, *([ROOT / "tests/emulated-gpu"] if gpu else [])]
        self.server = stack.enter_context(Server(model, *flags, launcher=launcher, env=env))

    def generate(self, requests):
        """Returns the results, and the messages that they took."""
        before = len(self.file.read_text())
        words = ["submit", "--server", self.server.address, "--input", "-"]
        done = start(*words, stdin=as_batch(requests), launcher=self.launcher).succeed()
        assert "emulated GPU:" not in self.server.stderr, self.server.stderr
        return done.results, json_lines(self.file.read_text()[before:])

    def place(self, worker):
        """Returns a worker's host, and its number there."""
        return [(host, i) for host, size in enumerate(self.hosts) for i in range(size)][worker]

    def crosses(self, message):
        return self.place(message["from"])[0] != self.place(message["to"])[0]

    def is_relayed(self, message):
        """Whether it joins a worker and its relay on another host, in either direction."""
        ends = self.place(message["from"]), self.place(message["to"])
        return any(i % self.hosts[host] == j for (_, i), (host, j) in (ends, ends[::-1]))

    def wire_bytes(self, messages):
        between = sum(message["bytes"] for message in messages if self.crosses(message))
        return {"within_hosts": total(messages) - between, "between_hosts": between}


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:

        def open_cluster(*args, **options):
            stack.close()
            return Cluster(stack, tmp_path, *args, **options)

        yield open_cluster


def total(messages):
    return sum(message["bytes"] for message in messages)


def test_sixteen_lanes_of_which_some_are_idle_and_some_hold_no_expert(cluster):
    requests = make_requests(12, 20, 3)
    results, messages = cluster(TINY, [16]).generate(requests)
    assert bits(results) == bits(run_batch(TINY, requests, *grid(1, 1)))
    assert {message["to"] for message in messages if message["bytes"] > 4} > set(range(8))


def test_every_row_goes_to_one_expert_in_several_passes(cluster, tmp_path):
    model = routed_copy(tmp_path / "model", 1, [5])
    results, messages = cluster(model, [4], env=SMALL_PASSES).generate(REQUESTS)
    assert bits(results) == bits(run_batch(model, REQUESTS, *grid(1, 1)))
    rows = [message for message in messages if message["bytes"] > 4]
    assert all(2 in (message["from"], message["to"]) for message in rows)
    assert max(message["bytes"] for message in rows) == 3 * 8 * config_of(TINY)["hidden_size"]


def test_identity_experts_and_a_workers_own_copies_cost_only_the_counts(cluster, tmp_path):
    model = routed_copy(tmp_path / "model", 3, [5, 8, 11])
    results, messages = cluster(model, [2], "--redundant-experts", 8).generate(REQUESTS)
    assert bits(results) == bits(run_batch(model, REQUESTS, *grid(1, 1)))
    assert {message["bytes"] for message in messages} == {4}


def test_a_copy_on_the_same_host_is_preferred(cluster):
    """Each worker holds half of the experts, and so each host holds them all."""
    on = cluster(TINY, [2, 2], "--redundant-experts", 8)
    messages = on.generate(REQUESTS)[1]
    assert {message["bytes"] for message in messages if on.crosses(message)} == {4}
    assert {message["from"] for message in messages if message["bytes"] > 4} == set(range(4))


@pytest.mark.parametrize(("hosts", "tp"), [([3, 1, 2], 1), ([4, 2], 2)], ids=str)
def test_unequal_hosts_relay_rows(cluster, many_choices, hosts, tp):
    flags = ["--tensor-parallel", tp, "--redundant-experts", 3]
    on = cluster(many_choices, hosts, *flags, env=SMALL_PASSES)
    results, messages = on.generate(REQUESTS)
    assert bits(results) == bits(run_batch(many_choices, REQUESTS, *grid(1, 1)))
    assert {on.is_relayed(message) for message in messages if on.crosses(message)} == {True}


def test_a_recovery_keeps_the_bits(serve):
    """Qwen's mixture also has a shared expert, which each worker runs on its slice of the rows."""
    model, requests = FIXTURES / "qwen4-exp-tiny", make_requests(4, 30, 20)
    server = serve(model, *grid(1, 2, 2), env=SMALL_PASSES)
    victim = workers_of(server)[3]
    victim.suspend()  # so that the requests cannot end before the fault, however fast the host
    client = server.submit(requests)
    wait_until(lambda: server.status()["queue"]["running"], "the requests to start")
    victim.kill()
    assert bits(client.succeed().results) == bits(run_batch(model, requests, *grid(1, 1)))
    assert server.status()["counters"]["restarts"] == 1


@pytest.fixture(scope="module")
def on_one_gpu(many_choices):
    flags = [*emulated.cuda(1, 1), "--deterministic"]
    return bits(emulated.run(many_choices, REQUESTS, *flags).succeed().results)


@needs_emulator
@pytest.mark.parametrize(
    ("stores", "tp", "streams", "ways"),
    [
        ("nowhere", 1, "lazy", {"send"}),
        ("in-host", 1, "eager", {"send", "store"}),
        ("anywhere", 2, "lazy", {"send", "store", "put"}),
    ],
)
def test_every_way_gives_the_same_bits_on_gpus(
    cluster, many_choices, on_one_gpu, stores, tp, streams, ways
):
    """Prompts are counted on the host, and decode steps are graphs of two passes."""
    env = STORES[stores] | {"GRAMLINE_EMU_STREAMS": streams, "GRAMLINE_EXCHANGE_ROWS": "1"}
    flags = ["--deterministic", "--tensor-parallel", tp]
    on = cluster(many_choices, [3, 1] if tp == 1 else [2, 2], *flags, gpu=True, env=env)
    results, messages = on.generate(REQUESTS)
    assert bits(results) == on_one_gpu
    assert {message["way"] for message in messages} == ways


@needs_emulator
@pytest.mark.parametrize("lanes", [1, 2])
def test_the_experts_go_first_only_where_peers_wait_for_them(tmp_path, lanes):
    log = LaunchLog(tmp_path)
    emulated.run(TINY, REQUESTS[:1], *emulated.cuda(1, lanes), env=log.env).succeed()
    assert {launch.priority < 0 for launch in log.kernels("route")} == {lanes > 1}
    assert {launch.priority for launch in log.kernels("sample")} == {0}


@needs_emulator
@pytest.mark.parametrize(("stores", "dtype"), [("nowhere", "bf16"), ("in-host", "f32")])
def test_relayed_sums_that_are_not_exact_meet_the_goldens(tmp_path, stores, dtype):
    with spread_over_hosts(tmp_path, 2, 1) as (flags, options):
        options["env"] |= STORES[stores]
        emulated.check_goldens(
            TINY, dtype, *emulated.cuda(1, 3), *flags, longest_prompt=20, **options
        )


def of_64_experts(folder, top_k):
    path = folder / "config.json"
    sizes = {"n_routed_experts": 64, "zero_expert_num": 0, "moe_topk": top_k, "num_layers": 2}
    path.write_text(json.dumps(config_of(TINY) | sizes))
    return path


def random_requests(count, prompt, output):
    rng = random.Random(count)
    common = {"max_tokens": output, "ignore_eos": True, "temperature": 2.0}
    return [
        {"prompt_ids": [rng.randrange(384) for _ in range(prompt)], "seed": seed, **common}
        for seed in range(count)
    ]


def simulate(model, requests, hosts, tmp_path, *flags):
    (tmp_path / "requests.jsonl").write_text(as_batch(requests))
    load = ["--input", tmp_path / "requests.jsonl", "--concurrency", len(requests)]
    layout = ["--layouts", f"1x{sum(hosts)}", "--per-host", hosts[0]]
    done = start("bench", model, "--simulate", "--json", *load, *layout, *flags).succeed()
    return json.loads(done.stdout)["cases"][0]


def test_traffic_is_the_simulators_and_hardly_grows_with_the_lanes(cluster, tmp_path):
    top_2_of_64 = of_64_experts(tmp_path, 2)
    batch, lone, totals = random_requests(12, 150, 2), random_requests(1, 1, 60), []
    for hosts in [3], [4, 4, 4]:
        on = cluster(top_2_of_64, hosts, "--random-weights")
        messages = on.generate(batch)[1]
        predicted = simulate(top_2_of_64, batch, hosts, tmp_path, "--device", "cpu")["warm"]
        assert on.wire_bytes(messages) == pytest.approx(predicted["wire_bytes"]["exchange"], 0.05)
        # Each message is also charged more than the header that Open MPI gives it.
        totals.append([total(m) + 32 * len(m) for m in (messages, on.generate(lone)[1])])
    for three, twelve in zip(*totals, strict=True):
        assert three < twelve <= 2 * three


def test_all_bytes_on_the_loopback_are_the_simulators(tmp_path):
    """Workers use TCP in a namespace of their own, whose kernel counts every header too."""
    (tmp_path / "requests.jsonl").write_text(as_batch(random_requests(16, 250, 1)))
    load = ["--input", tmp_path / "requests.jsonl"]
    flags = [of_64_experts(tmp_path, 2), *load, *grid(2, 2, 2), "--threads", 1]
    done = start("bench", *flags, "--simulate", "--json", "--concurrency", 16).succeed()
    kinds = json.loads(done.stdout)["cases"][0]["warm"]["wire_bytes"]
    env = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_pml": "ob1"}
    with contextlib.closing(Network()) as network:
        network.add(1)
        start("run", *flags, "--random-weights", launcher=network.enter(1), env=env).succeed()
        counters = Path(f"/proc/{network.hosts[1].popen.pid}/net/dev").read_text()
    predicted = sum(sum(kind.values()) for kind in kinds.values())
    assert int(counters.split("lo:")[1].split()[0]) == pytest.approx(predicted, 0.04)


@needs_emulator
@pytest.mark.parametrize(("stores", "prediction"), [("nowhere", "warm"), ("anywhere", "design")])
def test_traffic_between_gpus_is_the_simulators(cluster, tmp_path, stores, prediction):
    """Each lane has three sequences, so a quarter of a graph's rows are padding.

    Chance moves the bytes within hosts by about 1% with 8 choices a row, but by 4% with 2.
    """
    model, requests, hosts = of_64_experts(tmp_path, 8), random_requests(12, 8, 24), [2, 2]
    flags = ["--draft", "off"]
    on = cluster(model, hosts, "--random-weights", *flags, gpu=True, env=STORES[stores])
    predicted = simulate(model, requests, hosts, tmp_path, "--gpu", "h100", *flags)[prediction]
    expected = pytest.approx(predicted["wire_bytes"]["exchange"], 0.05)
    # On a busy host some requests may come a few steps late, and each further step is padded too.
    for _ in range(3):
        if (counted := on.wire_bytes(on.generate(requests)[1])) == expected:
            break
    assert counted == expected


def test_a_bad_limit_on_a_pass_is_refused():
    flags = ["run", TINY, "--input", "-", *grid(1, 2)]
    done = start(*flags, stdin=as_batch(REQUESTS), env={"GRAMLINE_EXCHANGE_ROWS": "many"}).wait()
    assert done.returncode == 2
    assert 'GRAMLINE_EXCHANGE_ROWS must be a positive whole number, not "many"' in done.stderr
