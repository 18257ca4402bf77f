"""Failures end every process promptly and name their cause. conftest.py checks for leftovers."""

import json
import os
import re
import shutil
import signal
import socket

import pytest
from faults import shared_memory_of, workers_of
from harness import (
    GRAMLINE,
    TINY,
    Process,
    as_batch,
    config_of,
    grid,
    is_alive,
    mpirun,
    start,
    wait_until,
)

PROMPTLY = 20  # seconds, on a loaded machine under the sanitizers
SHORT = {"prompt_ids": [5, 9, 2], "max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 0}
ENDLESS = [{**SHORT, "prompt_ids": [i + 4] * 40, "max_tokens": 4000} for i in range(100)]
SHARD = "model-00002-of-00002.safetensors"
WAYS = {
    "alone": (grid(1, 1), ()),
    "by-hand": ([*grid(2, 2), "--max-restarts", 0], ()),
    "mpirun": (["--device", "cpu", "--stages", 2], mpirun(5)),
}


def assert_refused(process, *causes):
    assert process.wait(PROMPTLY).returncode == 2, process.stderr
    assert all(cause in process.stderr for cause in causes), process.stderr
    assert process.stdout == ""


def run(model, *flags, launcher=()):
    return start("run", model, "--input", "-", *flags, launcher=launcher, stdin=as_batch([SHORT]))


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def edit_config(model, **changes):
    (model / "config.json").write_text(json.dumps({**config_of(model), **changes}))


def truncate_shard(model):
    os.truncate(model / SHARD, (model / SHARD).stat().st_size - 1)


DAMAGE = {
    "missing shard": (lambda model: (model / SHARD).unlink(), SHARD),
    "truncated shard": (truncate_shard, SHARD),
    "garbled shard": (lambda model: (model / SHARD).write_bytes(b"\xff" * 99), SHARD),
    "missing config": (lambda model: (model / "config.json").unlink(), "config.json"),
    "garbled config": (lambda model: (model / "config.json").write_text("{"), "config.json"),
    "garbled tokenizer": (lambda m: (m / "tokenizer.json").write_text("["), "tokenizer.json"),
    "bad default": (lambda m: (m / "generation_config.json").write_text('{"top_p": 0}'), "top_p"),
    "missing tensor": (lambda model: edit_config(model, num_layers=5), "model.layers.4"),
    "unknown tensor": (lambda model: edit_config(model, num_layers=3), "model.layers.3"),
    "misshapen tensor": (lambda model: edit_config(model, ffn_hidden_size=96), ".mlps."),
    "sparse": (lambda model: edit_config(model, architectures=["LongcatCausalLM"]), "Sparse"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint(model, damage):
    spoil, cause = DAMAGE[damage]
    spoil(model)
    process = run(model, *grid(1, 1))
    assert_refused(process, cause)
    assert "loading" not in process.stderr


@pytest.mark.parametrize("way", ["by-hand", "mpirun"])
@pytest.mark.parametrize("damage", ["truncated shard", "garbled config", "missing tensor"])
def test_a_damaged_checkpoint_on_a_grid(model, damage, way):
    (spoil, cause), (flags, launcher) = DAMAGE[damage], WAYS[way]
    spoil(model)
    assert_refused(run(model, *flags, launcher=launcher), cause)


@pytest.mark.parametrize(
    ("prefix", "flags", "causes"),
    [
        (["env", "GRAMLINE_CPU=z80"], [], ["worker 3", "z80"]),
        ([], ["--threads", "many"], ["--threads"]),
    ],
    ids=["after joining", "before joining"],
)
def test_the_last_rank_alone_fails_to_start(prefix, flags, causes):
    command = [GRAMLINE, "serve", TINY, "--device", "cpu", "--listen", "127.0.0.1:0"]
    job = [*mpirun(4), *command, ":", "-n", 1, *prefix, *command, *flags]
    assert_refused(Process(job), *causes)


@pytest.mark.parametrize(
    ("flags", "ranks", "cause"),
    [
        (["--workers", 4, "--stages", 3], None, "--stages"),
        (["--stages", 3], 5, "--stages"),
        (["--workers", 5, "--stages", 5], None, "4 layers"),
        (["--stages", 5], 6, "4 layers"),
        (["--workers", 2], 5, "--workers"),
        (["--stages", 2], 1, "give it -n 3"),
        (["--workers", 0], None, "--workers"),
        (["--max-restarts", "-1"], None, "--max-restarts"),
        (["--grace", "soon"], None, "--grace"),
        (["--kv-tokens", 2_000_000_000], None, "--kv-tokens"),
    ],
)
def test_an_impossible_layout(flags, ranks, cause):
    launcher = mpirun(ranks) if ranks else ()
    assert_refused(run(TINY, "--device", "cpu", *flags, launcher=launcher), cause)


def test_a_model_too_large_for_the_host(model):
    edit_config(model, expert_ffn_hidden_size=65536, hidden_size=49152, n_routed_experts=256)
    assert_refused(run(model, "--random-weights", *grid(2, 1)), "does not fit", "GiB")


@pytest.mark.parametrize("way", WAYS)
def test_a_taken_port(way):
    flags, launcher = WAYS[way]
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        process = start("serve", TINY, "--listen", address, *flags, launcher=launcher)
        assert_refused(process, address)


def make_busy(server):
    client = server.submit(ENDLESS)
    wait_until(lambda: server.status()["counters"]["completion_tokens"], "tokens to flow")
    return client


def assert_all_failed(client):
    assert client.wait(PROMPTLY).returncode == 1
    assert [result["error"]["code"] for result in client.results] == ["UNAVAILABLE"] * len(ENDLESS)


@pytest.mark.parametrize(
    ("way", "victim", "busy"), [("by-hand", 3, True), ("mpirun", 0, False), ("mpirun", 2, True)]
)
def test_a_killed_worker_ends_a_job_that_has_no_restarts(serve, way, victim, busy):
    flags, launcher = WAYS[way]
    server = serve(TINY, *flags, launcher=launcher)
    workers = workers_of(server)
    client = busy and make_busy(server)
    workers[victim].kill()
    assert server.wait(PROMPTLY).returncode != 0
    if client:
        assert_all_failed(client)
    host = socket.gethostname()
    ours = f"worker {victim} (pid {workers[victim].pid} on {host})"
    mpiruns = rf"rank {victim + 1} with PID \d+ on node {host.split('.')[0]}"
    assert ours in server.stderr or re.search(mpiruns, server.stderr)


def test_a_frozen_worker_ends_a_job_under_mpirun(serve):
    server = serve(TINY, "--device", "cpu", "--heartbeat-timeout", 1, launcher=mpirun(3))
    worker = workers_of(server)[1]
    worker.suspend()
    assert server.wait(PROMPTLY).returncode != 0
    assert f"worker 1 (pid {worker.pid} on {socket.gethostname()}): it is frozen" in server.stderr


def test_the_first_death_is_named_even_if_mpirun_has_killed_the_rest(serve):
    server = serve(TINY, *WAYS["by-hand"][0])
    workers = workers_of(server)
    server.popen.send_signal(signal.SIGSTOP)
    try:
        workers[2].kill()
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to end", PROMPTLY)
    finally:
        server.popen.send_signal(signal.SIGCONT)
    assert server.wait(PROMPTLY).returncode != 0
    assert "worker 2 " in server.stderr


@pytest.mark.parametrize("way", ["alone", "by-hand"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_nothing_outlives_the_coordinator_even_if_frozen(serve, way, number):
    server = serve(TINY, *WAYS[way][0])
    workers, client = workers_of(server), make_busy(server)
    segments = shared_memory_of(workers)
    assert segments or way == "alone"
    workers[0].suspend()
    server.popen.send_signal(number)
    assert server.wait(PROMPTLY).returncode == (0 if number == signal.SIGINT else -number)
    assert_all_failed(client)
    wait_until(lambda: not any(map(is_alive, workers)), "the workers to end", PROMPTLY)
    wait_until(lambda: not any(map(os.path.exists, segments)), "shared memory to go", PROMPTLY)


@pytest.mark.parametrize(
    ("way", "number"), [("by-hand", signal.SIGTERM), ("mpirun", signal.SIGUSR1)]
)
def test_a_drain_finishes_open_requests_and_takes_no_more(serve, way, number):
    flags, launcher = WAYS[way]
    server = serve(TINY, *flags, "--heartbeat-timeout", 90, "--grace", 90, launcher=launcher)
    expected, worker = server.generate([SHORT] * 3), workers_of(server)[1]
    worker.suspend()  # so that the requests are open for as long as the test needs
    client = server.submit([SHORT] * 3)
    wait_until(lambda: sum(server.status()["queue"].values()) == 3, "the requests to arrive")
    server.popen.send_signal(number)
    wait_until(lambda: server.status()["state"] == "draining", "the drain to begin")
    late = server.submit([SHORT]).wait()
    assert late.returncode != 0
    worker.resume()
    assert client.succeed().results == expected
    assert server.wait(PROMPTLY).returncode == 0


def test_a_drain_ends_with_its_grace_time(serve):
    server = serve(TINY, *grid(1, 1), "--grace", 0)
    client = make_busy(server)
    server.popen.terminate()
    assert server.wait(PROMPTLY).returncode == 0
    assert "--grace" in server.stderr
    assert_all_failed(client)


def test_cancelled_requests_return_their_pages_and_harm_no_others(serve):
    """The pool is small, so the requests that vanish are running, preempted and waiting."""
    server = serve(TINY, *grid(2, 2), "--kv-tokens", 512, "--max-batch-tokens", 64)

    def preemptions():
        return server.status()["counters"]["preemptions"]

    bystander = [{**SHORT, "max_tokens": 30}]
    expected = server.generate(bystander)
    for _ in range(3):
        before = preemptions()
        client = server.submit([{**request, "max_tokens": 450} for request in ENDLESS])
        wait_until(lambda before=before: preemptions() > before, "the pool to run out")
        neighbour = server.submit(bystander)
        client.popen.kill()
        client.wait()
        assert neighbour.succeed().results == expected
        wait_until(lambda: not any(server.status()["queue"].values()), "the queue to empty", 10)
    wait_until(lambda: server.status()["pages"]["used"] == 0, "the pages to come back", 10)
    pages = server.status()["pages"]
    assert pages["free"] + pages["cached"] == pages["total"] > 0


def test_uneven_shares_cover_the_model_once(serve):
    config = config_of(TINY)
    tables = config["emb_split_num"] * (config["emb_neighbor_num"] - 1)
    rows = tables * (config["ngram_vocab_size_ratio"] * config["vocab_size"] + tables)
    lanes = serve(TINY, *grid(1, 3)).status()["workers"]
    assert sorted(worker["experts"] for worker in lanes) == [2 * 4, 3 * 4, 3 * 4]
    assert sum(worker["table_rows"] for worker in lanes) == rows
    stages = serve(TINY, *grid(3, 1)).status()["workers"]
    assert [layer for worker in stages for layer in range(*worker["layers"])] == [0, 1, 2, 3]
    assert sum(worker["table_rows"] for worker in stages) == rows
    assert all(worker["table_rows"] for worker in lanes + stages)
