"""What the coordinator does when workers fail. test_fault_storm.py has the random cases."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import grpc
import psutil
import pytest
import tritonclient.grpc as triton
from faults import bits, make_requests, shared_memory_of, worker_processes, workers_of, wrap_mpirun
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import (
    BUILD,
    GRAMLINE,
    TIME_LIMIT,
    TINY,
    Process,
    as_batch,
    gramline,
    grid,
    mpirun,
    run_batch,
    start,
    wait_until,
)

REQUESTS = make_requests(4, 40, 12)
ALONE = [*grid(1, 1), "--threads", 1]
HEALTH = health_pb2.HealthCheckResponse
SHARD = "model-00002-of-00002.safetensors"
# See tests/e2e/tripwire.c.
KILLS, HANGS, DAWDLES = ({"prompt_ids": [13] * 4 + [n], "max_tokens": 2} for n in (1, 2, 3))


@pytest.fixture(scope="module")
def expected():
    return bits(run_batch(TINY, REQUESTS, *ALONE))


@pytest.fixture
def tripwire():
    return {
        "LD_PRELOAD": str(BUILD / "tests/libtripwire.so"),
        "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0",
    }


def restarts(server):
    return server.status()["counters"]["restarts"]


def test_health_is_down_and_requests_wait_until_the_workers_are_back(serve, expected, tmp_path):
    gate = tmp_path / "gate"
    env = wrap_mpirun(tmp_path, f"while [ -e {gate} ]; do sleep 0.02; done")
    server = serve(TINY, *grid(2, 1), env=env)
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        ask = health_pb2.HealthCheckRequest()
        watch = health_pb2_grpc.HealthStub(channel).Watch(ask, timeout=TIME_LIMIT)
        assert next(watch).status == HEALTH.SERVING
        old = workers_of(server)
        gate.touch()
        old[1].kill()
        assert next(watch).status == HEALTH.NOT_SERVING
        client, impatient = server.submit(REQUESTS), server.submit(REQUESTS)
        wait_until(lambda: server.status()["queue"]["waiting"] == 8, "the requests to queue")
        impatient.popen.kill()
        wait_until(lambda: server.status()["queue"]["waiting"] == 4, "the cancellation")
        assert server.status()["state"] == "recovering"
        with triton.InferenceServerClient(server.address) as probe:
            assert probe.is_server_live()
            assert not probe.is_server_ready() and not probe.is_model_ready("any")
        gate.unlink()
        assert next(watch).status == HEALTH.SERVING
    assert bits(client.succeed().results) == expected
    assert (restarts(server), server.status()["state"]) == (1, "serving")
    assert not set(old) & set(workers_of(server))
    assert f"worker 1 (pid {old[1].pid} " in server.stderr


def test_a_death_before_any_worker_has_joined_is_retried(expected, tmp_path):
    env = wrap_mpirun(tmp_path, f"mkdir {tmp_path}/once 2>/dev/null && kill -KILL $$")
    assert bits(run_batch(TINY, REQUESTS, *grid(2, 1), env=env)) == expected
    assert (tmp_path / "once").exists()


def test_a_killed_mpirun_is_replaced_and_its_shared_memory_removed(serve, expected):
    server = serve(TINY, *grid(2, 1))
    old = workers_of(server)
    segments = shared_memory_of(old)
    old[0].parent().kill()
    with contextlib.suppress(psutil.NoSuchProcess):  # the restart may have ended it already
        old[0].kill()
    assert bits(server.generate(REQUESTS)) == expected
    assert segments and not any(map(os.path.exists, segments))
    assert not any(worker.is_running() for worker in old)


def test_a_drain_goes_on_through_a_restart(serve, expected):
    server = serve(TINY, *ALONE, "--heartbeat-timeout", 90, "--grace", 90)
    (worker,) = workers_of(server)
    worker.suspend()
    client = server.submit(REQUESTS)
    wait_until(lambda: sum(server.status()["queue"].values()) == 4, "the requests to arrive")
    server.popen.terminate()
    wait_until(lambda: "draining" in server.stderr, "the drain to begin")
    worker.kill()
    assert bits(client.succeed().results) == expected
    assert server.wait().returncode == 0


def test_the_coordinator_gives_up_past_the_most_restarts(serve):
    server = serve(TINY, *ALONE, "--max-restarts", 2)
    for count in (1, 2):
        workers_of(server)[0].kill()
        wait_until(lambda count=count: restarts(server) == count, "a restart")
    (worker,) = workers_of(server)
    worker.suspend()
    client = server.submit(REQUESTS)
    wait_until(lambda: server.status()["queue"]["running"], "the requests to arrive")
    worker.kill()
    assert server.wait().returncode == 1
    assert "giving up after 2 restarts (--max-restarts): worker 0" in server.stderr
    assert [result["error"]["code"] for result in client.wait().results] == ["UNAVAILABLE"] * 4


def test_requests_that_keep_killing_workers_fail_alone(serve, expected, tripwire):
    """Together they take more restarts than are allowed."""
    server = serve(TINY, *ALONE, "--max-restarts", 8, env=tripwire)
    for _ in range(3):
        *results, poison = server.submit([*REQUESTS, KILLS]).wait().results
        assert bits(results) == expected
        assert poison["error"]["code"] == "INTERNAL"
        assert "kept failing while they ran this request" in poison["error"]["message"]
    assert server.generate(REQUESTS[:1]) and restarts(server) >= 12


@pytest.mark.parametrize("victim", ["a frozen worker", "a killed mpirun"])
def test_no_request_is_blamed_for(serve, tripwire, victim):
    """The request is slow, so each of the failures finds it at the same token."""
    server = serve(TINY, *grid(2, 1), "--heartbeat-timeout", 1, env=tripwire)
    client = server.submit([DAWDLES])
    for failures in range(1, 5):
        wait_until(lambda: server.status()["queue"]["running"] or client.stdout, "a step")
        worker = worker_processes(server)[0]
        worker.suspend() if victim == "a frozen worker" else worker.parent().kill()
        wait_until(lambda n=failures: restarts(server) >= n, "a recovery")
    assert len(client.succeed().results[0]["token_ids"]) == 2


def test_a_stuck_step_is_noticed(tripwire):
    flags = [*ALONE, "--step-timeout", 1, "--heartbeat-timeout", 5, "--max-restarts", 0]
    done = gramline("run", TINY, "--input", "-", *flags, stdin=as_batch([HANGS]), env=tripwire)
    assert done.returncode == 1
    assert "a step is stuck: none has ended for 1 s (--step-timeout)" in done.stderr


def test_neither_a_slow_step_nor_a_suspended_job_is_a_failure(serve, tripwire):
    server = serve(TINY, *ALONE, "--heartbeat-timeout", 1, env=tripwire)
    began = time.monotonic()
    server.generate([DAWDLES])
    assert time.monotonic() - began > 1.5
    job = [psutil.Process(server.popen.pid), *workers_of(server)]
    for process in job:
        process.suspend()
    time.sleep(1.2)
    for process in job:
        process.resume()
        time.sleep(0.1)
    server.generate(REQUESTS[:1])
    assert restarts(server) == 0


def test_a_worker_of_another_build_is_refused(tmp_path):
    notes = subprocess.run(["readelf", "-n", GRAMLINE], capture_output=True, text=True, check=True)
    own = bytes.fromhex(notes.stdout.split("Build ID: ")[1].split()[0])
    other = tmp_path / "gramline"
    other.write_bytes(GRAMLINE.read_bytes().replace(own, own[::-1]))
    other.chmod(0o755)
    serve = ["serve", TINY, "--device", "cpu", "--listen", "127.0.0.1:0"]
    job = Process([*mpirun(2), GRAMLINE, *serve, ":", "-n", 1, other, *serve]).wait()
    assert job.returncode == 2
    assert all(word in job.stderr for word in ["worker 1 ", own.hex(), own[::-1].hex()])


@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_a_worker_with_another_checkpoint_is_refused(tmp_path, name):
    """The file changes after the coordinator has read it, and before the workers do."""
    model = shutil.copytree(TINY, tmp_path / "model")
    data = (model / name).read_bytes()
    changed = data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]
    if name == "config.json":
        changed = data.replace(b"{", b'{"comment": "tuned",', 1)
    (tmp_path / name).write_bytes(changed)
    env = wrap_mpirun(tmp_path, f"mv {tmp_path / name} {model}")
    done = gramline("run", model, "--input", "-", *grid(2, 1), stdin=as_batch(REQUESTS), env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"its {model / name} differs" in done.stderr


def test_bench_measures_nothing_across_a_restart(serve):
    """It has so many runs that it cannot end before the kill."""
    server = serve(TINY, *ALONE)
    load = ["--output-tokens", 2, "--rate", 2, "--requests", 3, "--runs", 100, "--no-warm-up"]
    bench = start("bench", "--server", server.address, *load, "--no-limits", "--json")
    (worker,) = worker_processes(server)
    wait_until(lambda: server.status()["counters"]["prompt_tokens"], "the benchmark to begin")
    worker.send_signal(signal.SIGKILL)
    assert (bench.wait().returncode, bench.stdout) == (1, "")
    assert "restart" in bench.stderr
