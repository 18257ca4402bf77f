"""What the tests of failures and recovery share."""

import contextlib
import os
import random
import shutil

import psutil
from harness import is_alive

LONG = int(os.environ.get("GRAMLINE_FAULTS", "0"))  # the faults of each long case
SEED = int(os.environ.get("GRAMLINE_FAULT_SEED", "1"))
SAMPLING = [
    {"temperature": 1.0, "prompt_logprobs": 1},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3},
    {"temperature": 1.5, "top_k": 20, "frequency_penalty": 0.4},
    {"temperature": 0},
]


def make_requests(count, longest_prompt, max_tokens):
    """The prompts share a beginning, and suit any model with 200 ids."""
    rng = random.Random(SEED)
    shared = [rng.randrange(200) for _ in range(longest_prompt // 3)]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    requests = []
    for i in range(count):
        own = [rng.randrange(200) for _ in range(rng.randint(1, longest_prompt - len(shared)))]
        requests.append({"prompt_ids": shared + own, "seed": i, **common, **SAMPLING[i % 4]})
    return requests


def bits(results):
    """Only the use of the prefix cache may differ between two runs."""
    assert all("error" not in result for result in results), results
    return [{**result, "usage": {**result["usage"], "cached_tokens": 0}} for result in results]


def workers_of(server):
    return [psutil.Process(worker["pid"]) for worker in server.status()["workers"]]


def worker_processes(coordinator):
    """The workers that are running, even those that the coordinator has yet to hear from."""
    found = []
    for process in psutil.Process(coordinator.popen.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:2] == ["worker"] and is_alive(process):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def shared_memory_of(processes):
    paths = set()
    for process in processes:
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps") as maps:
            paths |= {
                line[line.index("/dev/shm/") :].strip() for line in maps if "/dev/shm/" in line
            }
    return paths


def wrap_mpirun(folder, script):
    """Returns an environment in which `script` runs before each mpirun."""
    (folder / "mpirun").write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("mpirun")} "$@"\n')
    (folder / "mpirun").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}
