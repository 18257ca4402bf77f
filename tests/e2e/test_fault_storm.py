"""Processes are killed and frozen at random under load, and no request is lost or changed.

GRAMLINE_FAULTS=100 runs the long version, and GRAMLINE_FAULT_SEED chooses other faults.
"""

import contextlib
import os
import random
import signal
import statistics
import time
from collections import Counter

import psutil
import pytest
from faults import LONG, SEED, bits, make_requests, shared_memory_of, worker_processes, workers_of
from harness import (
    BUILD,
    DEMO,
    FIXTURES,
    ROOT,
    TIME_LIMIT,
    TINY,
    as_batch,
    grid,
    json_lines,
    run_batch,
    start,
)

pytestmark = pytest.mark.timeout(180 + 30 * LONG)
QWEN4, PARAKEET = FIXTURES / "qwen4-exp-tiny", FIXTURES / "parakeet-tdt-tiny"
HASTY = ["--heartbeat-timeout", 1, "--max-restarts", 10**6, "--max-batch-tokens", 16]


class Storm:
    """Keeps batches open on a server, and strikes its workers at chosen moments."""

    def __init__(self, server, requests, expected):
        self.server, self.requests, self.expected = server, requests, expected
        self.rng = random.Random(SEED)
        self.clients, self.batches, self.segments = [], 0, set()
        self.log_seen = 0  # the log up to here is about workers that have been struck

    def keep_busy(self):
        for client in [client for client in self.clients if client.returncode is not None]:
            self.check(client)
        while len(self.clients) < 2:
            self.clients.append(self.server.submit(self.requests))

    def check(self, client):
        assert bits(client.succeed().results) == self.expected, self.server.stderr
        self.clients.remove(client)
        self.batches += 1

    def until(self, condition):
        deadline = time.monotonic() + TIME_LIMIT
        while not (value := condition()):
            assert time.monotonic() < deadline and self.server.returncode is None, self.log()
            self.keep_busy()
            time.sleep(0.002)
        return value

    def log(self):
        return self.server.stderr[self.log_seen :]

    def logs(self, words):
        self.until(lambda: words in self.log())

    def tokens(self):
        return self.server.status()["counters"]["completion_tokens"]

    def await_moment(self, moment):
        if moment == "start":
            time.sleep(self.rng.uniform(0, 0.2))
        elif moment == "load":
            self.logs("loading on a grid")
        elif moment == "prefill":  # new workers begin by computing all that the old ones held
            self.logs("loaded in")
            time.sleep(self.rng.uniform(0, 0.02))
        else:
            self.logs("loaded in")
            before = self.tokens()
            self.until(lambda: self.tokens() > before + len(self.requests))
            time.sleep(self.rng.uniform(0, 0.1))

    def strike(self, moment, number):
        self.keep_busy()
        self.await_moment(moment)
        workers = self.until(lambda: worker_processes(self.server))
        self.segments |= shared_memory_of(workers)
        self.log_seen = len(self.server.stderr)
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rng.choice(workers).send_signal(number)
        self.await_restart()

    def await_restart(self):
        self.logs("restarting the workers")
        self.log_seen += self.log().index("restarting the workers") + 1

    def blow(self, faults):
        for moment, number in faults:
            self.strike(moment, number)
        self.await_moment("decode")
        for client in list(self.clients):
            self.check(client)
        status = self.server.status()
        assert status["counters"]["restarts"] >= len(faults)
        assert status["pages"]["used"] == status["states"]["used"] == 0
        assert not any(map(os.path.exists, self.segments))
        kinds = Counter(f"{number.name} in {moment}" for moment, number in faults)
        print(f"{len(faults)} faults, {status['counters']['restarts']} restarts,", end=" ")
        print(f"{self.batches * len(self.requests)} requests with the same bits: {dict(kinds)}")


class FileStorm(Storm):
    """One client resumes a batch file, and it and mpirun are struck as well as the workers."""

    def __init__(self, server, requests, expected, folder):
        super().__init__(server, requests, expected)
        self.input, self.output = folder / "batch.jsonl", folder / "results.jsonl"
        self.input.write_text(as_batch(requests))

    def keep_busy(self):
        if self.clients and self.clients[0].returncode is not None:
            self.check(self.clients[0])
        if not self.clients:
            files = ["--input", self.input, "--output", self.output, "--resume"]
            self.clients.append(start("submit", "--server", self.server.address, *files))

    def check(self, client):
        self.clients.remove(client)
        if client.wait().returncode == -KILL:
            return
        assert client.returncode == 0, client.stderr + self.log()
        assert bits(json_lines(self.output.read_text())) == self.expected
        self.output.unlink()
        self.batches += 1

    def strike_client(self, number):
        time.sleep(self.rng.uniform(0, 0.3))
        self.keep_busy()
        client = self.clients[0]
        client.popen.send_signal(number)
        if number == STOP:
            time.sleep(self.rng.uniform(0, 1))
            client.popen.send_signal(signal.SIGCONT)
        else:
            self.check(client)

    def strike_mpirun(self, moment, number):
        """Running workers do not need it, so after a freeze one is killed to bring a restart."""
        self.keep_busy()
        self.await_moment(moment)
        workers = self.until(lambda: worker_processes(self.server))
        (mpirun,) = psutil.Process(self.server.popen.pid).children()
        self.segments |= shared_memory_of(workers)
        self.log_seen = len(self.server.stderr)
        mpirun.send_signal(number)
        if number == STOP:
            patience = time.monotonic() + (1.5 if moment == "start" else 0.1)
            self.until(lambda: "restarting" in self.log() or time.monotonic() > patience)
            with contextlib.suppress(psutil.NoSuchProcess):
                self.rng.choice(workers).kill()
        self.await_restart()

    def rage(self, faults):
        for victim, moment, number in faults:
            if victim == "client":
                self.strike_client(number)
            else:
                (self.strike if victim == "worker" else self.strike_mpirun)(moment, number)
        finished = self.batches
        self.until(lambda: self.batches > finished)
        self.clients[0].popen.kill()
        self.check(self.clients[0])
        assert not any(map(os.path.exists, self.segments))
        kinds = Counter(f"{number.name} to {victim}" for victim, _, number in faults)
        print(
            f"{len(faults)} faults, {self.server.stderr.count('restarting the')} restarts,", end=" "
        )
        print(f"{self.batches * len(self.requests)} requests with the same bits: {dict(kinds)}")


def choose_faults(short):
    """The long version takes the four moments in turn, in a new order each time."""
    if not LONG:
        return short
    rng, moments = random.Random(SEED), []
    while len(moments) < LONG:
        moments += rng.sample(["start", "load", "prefill", "decode"], 4)
    return [(moment, rng.choice([signal.SIGKILL, signal.SIGSTOP])) for moment in moments[:LONG]]


KILL, STOP = signal.SIGKILL, signal.SIGSTOP


@pytest.mark.parametrize(
    ("model", "short"),
    [
        pytest.param(TINY, [("decode", KILL), ("start", KILL), ("prefill", KILL)], id="longcat"),
        pytest.param(QWEN4, [("prefill", KILL), ("load", KILL), ("decode", STOP)], id="qwen4"),
    ],
)
def test_no_request_is_lost_or_changed(serve, model, short):
    requests = make_requests(8, 150, 40)
    expected = bits(run_batch(model, requests, *grid(1, 1), "--threads", 1))
    Storm(serve(model, *grid(2, 2), *HASTY), requests, expected).blow(choose_faults(short))


def test_workers_mpirun_and_the_client_may_all_be_struck(serve, tmp_path):
    faults = [
        *[("client", "decode", KILL), ("worker", "decode", KILL), ("mpirun", "start", STOP)],
        *[("client", "prefill", STOP), ("mpirun", "prefill", KILL), ("client", "load", KILL)],
    ]
    if LONG:
        rng = random.Random(SEED)
        faults = [(rng.choice(["worker", "mpirun", "client"]), *each) for each in choose_faults([])]
    requests = make_requests(24, 150, 40)
    expected = bits(run_batch(TINY, requests, *grid(1, 1), "--threads", 1))
    (tmp_path / "tmp").mkdir()
    server = serve(TINY, *grid(2, 2), *HASTY, env={"TMPDIR": str(tmp_path / "tmp")})
    FileStorm(server, requests, expected, tmp_path).rage(faults)
    assert server.stop().returncode == 0 and not list((tmp_path / "tmp").iterdir())


def test_no_clip_is_lost_or_changed(serve):
    """The steps are so small that a clip is in pieces, and partly heard, when the workers fail."""
    clips = sorted(PARAKEET.glob("clip*.wav")) * 4
    requests = [{"audio": str(clip), "attention": "local:5,2", "logprobs": 0} for clip in clips]
    expected = bits(run_batch(PARAKEET, requests, *grid(1, 1), "--threads", 1))
    server = serve(PARAKEET, *grid(2, 1), *HASTY)
    Storm(server, requests, expected).blow(choose_faults([("decode", KILL)]))


@pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)
def test_on_emulated_gpus(serve):
    requests, launcher = make_requests(2, 12, 6), [ROOT / "tests/emulated-gpu"]
    cuda = ["--device", "cuda", "--deterministic", "--kv-tokens", 256]
    expected = bits(run_batch(TINY, requests, *cuda, "--workers", 1, launcher=launcher))
    server = serve(TINY, *cuda, "--workers", 2, "--stages", 1, *HASTY, launcher=launcher)
    Storm(server, requests, expected).blow(choose_faults([("decode", KILL)]))


@pytest.mark.skipif(not LONG, reason="a measurement, for the long version")
@pytest.mark.parametrize("layout", [(1, 1), (2, 2)], ids=["1x1", "2x2"])
def test_time_from_a_kill_to_the_next_token(serve, layout):
    """The token is one that a call, open at the time of the kill, streams to its client."""
    server = serve(DEMO, *grid(*layout), "--max-restarts", 10**6)
    prompt = ["submit", "--server", server.address, "--prompt", "In the beginning"]
    silences = []
    while len(silences) < 10:
        victim = random.Random(len(silences)).choice(workers_of(server))
        victim.suspend()  # the call is then open before the kill, and has no token yet
        client = start(*prompt)
        while not server.status()["queue"]["running"]:
            assert client.returncode is None
        victim.kill()
        killed = time.monotonic()
        while not client.stdout and client.returncode is None:
            time.sleep(0.002)
        silences.append(time.monotonic() - killed)
        assert client.succeed().stdout.strip()
    print(f"kill to token: median {statistics.median(silences):.2f} s, most {max(silences):.2f} s")
