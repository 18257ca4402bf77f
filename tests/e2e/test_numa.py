"""Workers on a host that hwloc is told has two NUMA nodes, each with one real core."""

import os
import re
import sys

import psutil
import pytest
from harness import TINY, Process, Server, grid

CORES = sorted(os.sched_getaffinity(0))[:2]
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores")
MPOL_INTERLEAVE, MPOL_F_STATIC_NODES = 3, 1 << 15
WITH_POLICY = """
import ctypes, os, sys
libnuma, node_0 = ctypes.CDLL("libnuma.so.1"), ctypes.c_ulong(1)
assert libnuma.set_mempolicy(int(sys.argv[1]), ctypes.byref(node_0), ctypes.c_ulong(2)) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


def serve(workers, *launcher, cores=CORES):
    host = f"package:2 [numa] pu:1(indexes={CORES[0]},{CORES[1]})"
    launcher = ["taskset", "--cpu-list", ",".join(map(str, cores)), *launcher]
    env = {"HWLOC_SYNTHETIC": host, "HWLOC_THISSYSTEM": "1"}
    return Server(TINY, *grid(workers, 1), launcher=launcher, env=env)


def cores_of_workers(server):
    """For each worker, the cores that any of its threads may use."""
    workers = (psutil.Process(worker["pid"]) for worker in server.status()["workers"])
    return [
        sorted(set().union(*(os.sched_getaffinity(thread.id) for thread in worker.threads())))
        for worker in workers
    ]


def nodes_logged(server):
    return sorted(re.findall(r"running on NUMA nodes? ([\d-]+)", server.stderr))


def test_each_worker_gets_a_node():
    with serve(2) as server:
        assert cores_of_workers(server) == [CORES[:1], CORES[1:]]
    assert nodes_logged(server) == ["0", "1"]


def test_a_binding_is_kept():
    with serve(2, cores=CORES[1:]) as server:
        assert cores_of_workers(server) == [CORES[1:], CORES[1:]]
    assert nodes_logged(server) == ["1", "1"]


@pytest.mark.parametrize("flags", [0, MPOL_F_STATIC_NODES], ids=["plain", "unknown-to-hwloc"])
def test_a_memory_policy_is_kept(flags):
    launcher = [sys.executable, "-c", WITH_POLICY, str(MPOL_INTERLEAVE | flags)]
    if Process([*launcher, "true"]).wait().returncode != 0:
        pytest.skip("this host forbids memory policies")
    with serve(2, *launcher) as server:
        assert cores_of_workers(server) == [CORES, CORES]
    assert server.stderr.count("keeping the NUMA policy") == 2
