"""Clusters of several hosts, which network.py makes on one machine."""

import contextlib
import json
import os
from pathlib import Path

import psutil
import pytest
from faults import LONG, bits, make_requests
from harness import (
    GRAMLINE,
    ROOT,
    TINY,
    Process,
    Server,
    as_batch,
    grid,
    is_alive,
    run_batch,
    start,
    wait_until,
)
from network import HANGS, REFUSES, SUBNET, Network


@pytest.fixture
def network():
    with contextlib.closing(Network()) as made:
        for number in (1, 2, 3):
            made.add(number)
        yield made


def test_tensor_parallelism_outlasts_a_lost_host_for_as_long_as_it_can(network, tmp_path):
    requests = make_requests(2, 30, 6)
    expected = bits(run_batch(TINY, requests, *grid(1, 1), "--threads", 1))
    (tmp_path / "hosts").write_text(f"host1 slots=1\n{SUBNET}.2 slots=1\n{SUBNET}.3 slots=2\n")
    flags = [*grid(2, 1, 2), "--hostfile", tmp_path / "hosts", "--heartbeat-timeout", 1]
    head, env = network.enter(1), network.write_ssh(tmp_path, REFUSES)

    with Server(TINY, *flags, "--threads", 1, launcher=head, env=env) as server:

        def workers():
            status = start("status", "--server", server.address, "--json", launcher=head)
            return json.loads(status.succeed().stdout)["workers"]

        stranded = []
        client = {"launcher": head, "stdin": as_batch(requests)}
        for host, tp_ranks in ((3, [0, 1]), (2, [0])):
            stranded += [psutil.Process(worker["pid"]) for worker in workers()]
            network.run(1, f"ip link set port{host} nomaster")
            done = start("submit", "--server", server.address, "--input", "-", **client).succeed()
            assert bits(done.results) == expected
            assert [worker["tp_rank"] for worker in workers()] == tp_ranks
        wait_until(lambda: not any(map(is_alive, stranded)), "the stranded workers to end", 30)


@pytest.mark.parametrize("ssh", [REFUSES, HANGS] if LONG else [REFUSES])
def test_a_batch_has_the_bits_of_one_worker_even_if_a_host_is_cut_off(network, tmp_path, ssh):
    requests = make_requests(4, 60, 10)
    longer = requests + make_requests(4, 60, 250)
    expected = bits(run_batch(TINY, longer, *grid(1, 1), "--threads", 1))
    (tmp_path / "hosts").write_text(f"host1 slots=1\n{SUBNET}.2 slots=1\n{SUBNET}.3 slots=2\n")
    flags = [*grid(2, 2), "--hostfile", tmp_path / "hosts", "--heartbeat-timeout", 1]
    head, env = network.enter(1), network.write_ssh(tmp_path, ssh)

    with Server(TINY, *flags, "--threads", 1, launcher=head, env=env) as server:

        def ask(command, *flags, **options):
            return start(command, "--server", server.address, *flags, launcher=head, **options)

        def submit(batch):
            return ask("submit", "--input", "-", "--reconnect", 0, stdin=as_batch(batch))

        def workers():
            return json.loads(ask("status", "--json").succeed().stdout)["workers"]

        first = workers()
        assert [worker["host"] for worker in first] == ["host1", "host2", "host3", "host3"]
        assert bits(submit(requests).succeed().results) == expected[:4]
        stranded = [psutil.Process(worker["pid"]) for worker in first[2:]]
        secret = stranded[0].environ()["GRAMLINE_TICKET"].split()[1]
        assert secret not in Path(tmp_path, "logins").read_text()

        os.mkfifo(tmp_path / "pipe")  # so that the batch cannot end before the cut
        client = ask("submit", "--input", tmp_path / "pipe", "--reconnect", 0)
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            pipe.write(as_batch(longer[:-1]).encode())
            wait_until(lambda: client.stdout, "the first result")
            network.run(1, "ip link set port3 nomaster")  # its packets vanish, and nothing closes
            assert client.returncode is None
            pipe.write(as_batch(longer[-1:]).encode())
        assert bits(client.succeed().results) == expected
        assert [worker["host"] for worker in workers()] == ["host1", "host2"]
        assert f"leaving out host {SUBNET}.3" in server.stderr
        wait_until(lambda: not any(map(is_alive, stranded)), "the stranded workers to end", 30)

        if LONG:
            network.run(1, "ip link set port3 master eth0")
            psutil.Process(workers()[0]["pid"]).kill()
            assert bits(submit(requests).succeed().results) == expected[:4]
            assert len(workers()) == 4
    assert server.returncode == 0


def test_the_slurm_script_gives_the_allocation_to_gramline(tmp_path):
    """scontrol is a script here, and the allocation is this host."""
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$3" = "node[1]" ] && echo localhost\n')
    (tmp_path / "scontrol").chmod(0o755)
    script, requests = ROOT / "launch/slurm.sh", make_requests(1, 9, 2)
    assert "usage: sbatch" in Process([script, "run", TINY]).wait().stderr
    command = [script, "run", TINY, "--device", "cpu", "--stages", 2]
    env = {"SLURM_JOB_NODELIST": "node[1]", "SLURM_NTASKS_PER_NODE": "2", "GRAMLINE": str(GRAMLINE)}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    done = Process([*command, "--input", "-"], as_batch(requests), env).succeed()
    assert "grid of 2 x 1" in done.stderr
    assert len(bits(done.results)) == 1
