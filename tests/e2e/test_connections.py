"""Clients that flood or stall, a server that drains or freezes, and SIGHUP."""

import contextlib
import os
import queue
import resource
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import tritonclient.grpc as triton
from balancer import Balancer, endpoint
from faults import worker_processes, workers_of
from grpc_client import ENDLESS, SERVICE, SHORT, Client, connect, join
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import DEMO, TIME_LIMIT, TINY, as_batch, gramline, start, wait_until
from test_monitoring import METRICS, fetch, http_address
from test_python_client import gl, site  # noqa: F401
from test_triton import is_final, open_stream, tensors

DATA, HEADERS, RST_STREAM, SETTINGS, PING = 0, 1, 3, 4, 6
PATIENT = ["--heartbeat-timeout", TIME_LIMIT, "--grace", TIME_LIMIT]
SERVING, NOT_SERVING = 1, 2


def frame(kind, flags, stream, payload):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def call_headers(stream, path):
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": path,
        ":authority": "test",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in fields.items())
    return frame(HEADERS, 4, stream, block.encode())


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, b"")


@pytest.fixture
def dial():
    """dial(address, first_bytes) gives a socket, and dial.close() closes them all."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with contextlib.ExitStack() as stack:

        def open_one(address, first_bytes=b""):
            opened = stack.enter_context(socket.create_connection(endpoint(address), TIME_LIMIT))
            opened.sendall(first_bytes)
            return opened

        open_one.close = stack.close
        yield open_one


def frames_from(connection):
    with connection.makefile("rb") as source:
        while header := source.read(9):
            kind, _, stream = struct.unpack(">BBI", header[3:])
            yield kind, stream, source.read(int.from_bytes(header[:3]))


def await_ends(connection, count):
    """Returns what the server said on each stream, once it has ended so many."""
    said, ended = {}, set()
    for kind, stream, payload in frames_from(connection):
        said[stream] = said.get(stream, b"") + payload
        ended |= {stream} if kind == RST_STREAM else set()
        if len(ended) == count:
            return said
    raise AssertionError("the connection closed")


def test_a_flood_of_connections_leaves_files_for_a_recovery_and_for_clients(serve, dial):
    server = serve(TINY, *PATIENT, launcher=["prlimit", "--nofile=1024"])
    (worker,) = workers_of(server)
    with connect(server.address) as channel:
        client = Client(channel)
        worker.suspend()
        open_call = client.call("Generate", requests=[SHORT])
        open_call.initial_metadata()
        for i in range(1500):
            dial(server.address, PREFACE if i % 3 == 0 else b"")
        wait_until(lambda: "too many connections" in server.stderr, "a line in the log", 20)
        worker.kill()
        assert len(join(open_call)[0].token_ids) == 2
    assert server.status()["counters"]["restarts"] == 1
    dial.close()
    assert len(server.generate([SHORT])[0]["token_ids"]) == 2
    assert server.stderr.count("too many connections") <= 2 and "ulimit -n" in server.stderr


def test_a_low_limit_on_files_is_enough_or_is_named(serve):
    refused = gramline(
        "serve", TINY, "--listen", "127.0.0.1:0", launcher=["prlimit", "--nofile=64"]
    )
    assert refused.returncode == 2 and "open files (ulimit -n) is 64" in refused.stderr
    server = serve(TINY, launcher=["prlimit", "--nofile=64:256"])
    assert len(server.generate([SHORT])[0]["token_ids"]) == 2


@pytest.mark.parametrize("path", [f"/{SERVICE}/Generate", "/grpc.health.v1.Health/Check"])
def test_calls_that_send_nothing_lock_nobody_out(serve, dial, path):
    """With this memory the server has 64 places for each kind of call."""
    server = serve(TINY, "--queue-memory", "24M")
    silent = dial(
        server.address, PREFACE + b"".join(call_headers(2 * i + 1, path) for i in range(4200))
    )
    assert any(b"this one was idle" in said for said in await_ends(silent, 4200 - 64).values())
    with connect(server.address) as channel:
        health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()

        def get_in():
            with contextlib.suppress(grpc.RpcError):
                return health.Check(ask).status == SERVING and Client(channel).generate([SHORT])

        # The threads of the calls that made way may still be ending.
        assert len(wait_until(get_in, "a call to get in")[0].token_ids) == 2


def flood_without_reading(server, path):
    """Opens calls until the server, whose answers have nowhere to go, takes no more."""
    flood = socket.socket()
    flood.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    flood.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    flood.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # so the server buffers less
    flood.connect(endpoint(server.address))
    flood.settimeout(1)
    flood.sendall(PREFACE)
    with contextlib.suppress(TimeoutError, ConnectionError):
        for stream in range(1, 200_000, 2):
            flood.sendall(call_headers(stream, path))
    return flood


def test_a_client_with_no_token_that_never_reads_locks_nobody_out(serve, tmp_path):
    """With this memory the server has 64 places for each kind of call."""
    (tmp_path / "token").write_text("secret")
    headers = [("authorization", "Bearer secret")]
    server = serve(TINY, "--queue-memory", "24M", "--token-file", tmp_path / "token")
    with connect(server.address) as channel:
        waiting = queue.SimpleQueue()
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        idle = stream(iter(waiting.get, None), metadata=headers)
        client = Client(channel, headers=headers)
        client.call("GetStatus")
        with flood_without_reading(server, f"/{SERVICE}/Generate"):
            assert len(client.generate([SHORT])[0].token_ids) == 2
            assert idle.is_active()
        waiting.put(None)

        def is_healthy():
            with contextlib.suppress(grpc.RpcError):
                return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

        # Health needs no token, so these calls do take places, until their connection is dropped.
        with flood_without_reading(server, "/grpc.health.v1.Health/Check"):
            wait_until(is_healthy, "a health check", 20)


@pytest.mark.slow
def test_silent_clients_time_out_but_slow_and_idle_ones_do_not(serve, dial):
    server = serve(DEMO)
    generate = f"/{SERVICE}/Generate"
    with (
        Balancer(server, rate=40_000) as slow_link,
        connect(slow_link.address) as slow,
        connect(server.address) as channel,
        triton.InferenceServerClient(server.address) as streamer,
    ):
        heard = open_stream(streamer)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == SERVING
        upload = Client(slow).call("Generate", requests=[{"id": "x" * 500_000}, SHORT])
        mute = [dial(server.address, PREFACE[:size]) for size in (0, 10, 24)]
        half_a_message = frame(DATA, 0, 3, struct.pack(">BI", 0, 1 << 20) + bytes(100))
        calls = PREFACE + call_headers(1, generate) + call_headers(3, generate) + half_a_message
        stalled = dial(server.address, calls)
        stalled.settimeout(40)
        said = await_ends(stalled, 2)
        assert b"no message" in said[1] and b"too little" in said[3]
        for connection in mute:
            assert {kind for kind, *_ in frames_from(connection)}.isdisjoint({DATA, HEADERS})

        assert len(join(upload)[1].token_ids) == 2
        streamer.async_stream_infer("any", tensors())
        assert is_final(heard.get(timeout=TIME_LIMIT))
        assert watch.is_active()
        wait_until(Client(channel).is_idle, "the memory")


def test_stalled_clients_do_not_hold_up_a_probe(serve, dial):
    """They time out after 10 s, so a probe that had to wait for that would fail."""
    server = serve(TINY, *METRICS)
    for i in range(1000):
        dial(http_address(server), b"GET /live HTTP/1.1\r\n" if i % 2 else b"")
    probe = dial(http_address(server), b"GET /live HTTP/1.0\r\n\r\n")
    probe.settimeout(8)
    assert b" 200 " in probe.recv(100)


def test_a_drain_moves_clients_behind_a_balancer_and_fails_no_call(serve, gl):  # noqa: F811
    old, new = serve(TINY, *PATIENT, *METRICS), serve(TINY)
    with (
        Balancer(old, new) as balancer,
        gl.Client(balancer.address, retries=0) as client,
        connect(balancer.address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == SERVING
        stock = Client(channel)
        expected = client.generate(**SHORT, seed=1).token_ids
        (worker,) = workers_of(old)
        worker.suspend()  # so that the call is open for as long as the test needs
        long_call = pool.submit(client.generate, **SHORT, seed=1)
        try:
            wait_until(lambda: old.status()["queue"]["running"], "the long call")
            old.popen.terminate()
            assert next(watch).status == NOT_SERVING
            wait_until(lambda: old.status()["state"] == "draining", "the drain")
            for _ in range(3):
                assert client.generate(**SHORT, seed=1).token_ids == expected
                assert stock.generate([{**SHORT, "seed": 1}])[0].token_ids == expected
            assert fetch(old, "/health") == (503, "the server is shutting down\n")
        finally:
            worker.resume()
        assert long_call.result(TIME_LIMIT).token_ids == expected
    assert old.wait().returncode == 0
    assert new.status()["counters"]["completion_tokens"] == 6 * len(expected)


def test_the_python_client_does_not_finish_a_batch_on_another_model(serve, gl):  # noqa: F811
    old, new = serve(TINY), serve(TINY, "--quantize", "int8")
    with Balancer(old, new) as balancer, gl.Client(balancer.address) as client:
        pieces = client.stream_batch(ENDLESS[:100])
        assert next(pieces).system_fingerprint == old.status()["system_fingerprint"]
        old.popen.kill()
        errors = [piece.error.code for piece in pieces if piece.error]
    assert errors and set(errors) == {"FAILED_PRECONDITION"}
    assert new.status()["counters"]["prompt_tokens"] == 0


@pytest.mark.slow
def test_commands_give_up_on_a_frozen_server_but_not_on_a_slow_link(serve):
    """Both take long, and so they run at once. The upload takes 40 s."""
    server, healthy = serve(TINY, *PATIENT), serve(TINY)
    submit = server.submit(ENDLESS)
    wait_until(lambda: server.status()["queue"]["running"], "the batch")
    frozen = psutil.Process(server.popen.pid)
    frozen.suspend()
    try:
        status = start("status", "--server", server.address)
        with Balancer(healthy, rate=10_000) as slow_link:
            batch = as_batch([{"prompt_ids": [200] * 200_000}, SHORT])
            options = ("--server", slow_link.address, "--input", "-", "--reconnect", 0)
            too_long, short = start("submit", *options, stdin=batch).wait(120).results
        assert too_long["error"]["code"] == "INVALID_ARGUMENT"
        assert len(short["token_ids"]) == 2
        assert submit.wait(120).returncode != 0
        assert "stopped answering" in submit.stderr + submit.stdout
        assert status.wait(60).returncode == 2
    finally:
        frozen.resume()


@pytest.mark.parametrize("launcher", [["env", "--default-signal=HUP"], ["nohup"]], ids=str)
def test_a_hangup_drains_a_run_unless_it_is_ignored(launcher, tmp_path):
    """The input is a pipe, so that the run cannot end before the first hangup."""
    os.mkfifo(tmp_path / "pipe")
    run = start("run", TINY, "--input", tmp_path / "pipe", *PATIENT, launcher=launcher)
    with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
        pipe.write(as_batch([{**SHORT, "max_tokens": 500}] * 4).encode())
        wait_until(lambda: worker_processes(run), "the worker")
        run.popen.send_signal(signal.SIGHUP)
    deadline = time.monotonic() + TIME_LIMIT
    while run.returncode is None and time.monotonic() < deadline:
        run.popen.send_signal(signal.SIGHUP)
        time.sleep(0.01)
    if launcher == ["nohup"]:
        assert [len(result["token_ids"]) for result in run.succeed().results] == [500] * 4
    else:
        assert run.wait().returncode >= 0, "the signal killed it"
