"""HTTP clients that send too much, stall, flood or leave, and a server that drains or fails."""

import contextlib
import json
import select
import signal
import socket
import time
from pathlib import Path

import pytest
from faults import workers_of
from grpc_client import SHORT, Client, connect
from harness import TINY, Server, wait_until
from http_util import (
    HTTP,
    api_address,
    ask,
    connection_to,
    events,
    post_head,
    reply_on,
    send,
    whole,
)
from test_connections import PATIENT, dial  # noqa: F401
from test_limits import MIB, peak_memory

COMPLETE = "/v1/completions"
BRIEF = {"prompt": [3], "max_tokens": 2, "ignore_eos": True}
# The model has no tokenizer, so only its ids make events.
LONG = {**BRIEF, "max_tokens": 4000, "temperature": 0, "return_token_ids": True}
# Each event has the model's name and each unread update has the id, so few tokens fill the buffers.
WORDY = {"model": "m" * 4096, "id": "x" * 1024}


@pytest.fixture(scope="module")
def server():
    limits = ["--max-message", "4M", "--queue-memory", "8M", "--max-queue", 40]
    names = ["--served-model-name", "m", "--served-model-name", WORDY["model"]]
    with Server(TINY, *HTTP, *PATIENT, *limits, *names, "--kv-tokens", 65536) as running:
        yield running


@pytest.fixture
def client(server):
    with connect(server.address) as channel:
        yield Client(channel)
        wait_until(Client(channel).is_idle, "every pool to be full")


@contextlib.contextmanager
def frozen(worker):
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def places(client):
    return client.call("GetStatus").places.used


def is_closed(sock):
    return bool(select.select([sock], [], [], 0)[0]) and sock.recv(1, socket.MSG_PEEK) == b""


def test_huge_bodies_are_refused_and_not_held(server, client, dial):  # noqa: F811
    before = peak_memory(server.popen.pid)
    unsent = dial(api_address(server), post_head(COMPLETE, 1 << 40, "Expect: 100-continue"))
    assert "--max-message" in reply_on(unsent).error(413)
    assert "--max-message" in ask(server, COMPLETE, b" " * 48 * MIB).error(413)
    assert "--queue-memory" in ask(server, COMPLETE, (b" " * MIB for _ in range(48))).error(413)
    many_values = b'{"prompt": [' + b"{}," * MIB + b"{}]}"
    assert "--queue-memory is 8.0 MiB" in ask(server, COMPLETE, many_values).error(413)
    assert ask(server, "/health", None, {"Cookie": "x" * 100_000}).status == 431
    keeps_freed_memory = "libasan" in Path(f"/proc/{server.popen.pid}/maps").read_text()
    assert keeps_freed_memory or peak_memory(server.popen.pid) - before < 32 * MIB

    holder = dial(api_address(server), post_head(COMPLETE, 3 * MIB))
    wait_until(lambda: client.call("GetStatus").memory.used > 5 * MIB, "the body's memory")
    busy = ask(server, COMPLETE, b" " * 2 * MIB)
    assert "the server is busy" in busy.error(429) and busy.headers["Retry-After"] == "1"
    assert ask(server, COMPLETE, BRIEF).status == 200
    holder.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work_even_in_the_queue(server, client, stream):
    """No step can end, so only the closing of its connection can end the waiting request."""
    with frozen(workers_of(server)[0]):
        first = send(connection_to(server), COMPLETE, {**LONG, "n": 16, "stream": stream})
        wait_until(lambda: places(client) == 16, "the first to enter")
        fillers = [send(connection_to(server), COMPLETE, {**LONG, "n": 11}) for _ in range(2)]
        wait_until(lambda: places(client) == 38, "the others to enter")
        waiting = send(connection_to(server), COMPLETE, {**LONG, "n": 2, "stream": stream})
        wait_until(lambda: places(client) == 40, "the queue to fill")
        assert "--max-queue" in ask(server, COMPLETE, {**BRIEF, "stream": stream}).error(429)
        waiting.close()
        wait_until(lambda: places(client) == 38, "the waiting requests to leave")
        before = client.call("GetStatus").counters.completion_tokens
        for filler in fillers:
            filler.close()
    if stream:
        with first.getresponse() as response:
            assert next(events(response))["choices"][0]["finish_reason"] is None
    first.close()
    wait_until(client.is_idle, "the running requests to end")
    assert client.call("GetStatus").counters.completion_tokens - before < 16 * 4000


def test_a_client_that_never_reads_loses_only_its_own_stream(server, client):
    unread = connection_to(server)
    unread.connect()
    unread.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    send(unread, COMPLETE, {**LONG, **WORDY, "n": 16, "stream": True})
    with contextlib.closing(unread), unread.getresponse() as response:
        assert ask(server, COMPLETE, BRIEF).status == 200
        wait_until(lambda: places(client) == 0, "its results to outgrow the memory")
        last_events = list(events(response.read().splitlines()[-6:]))
    assert any("no room in --queue-memory" in str(event) for event in last_events), last_events


@pytest.mark.slow
def test_slow_clients_time_out_but_steady_and_idle_ones_do_not(server, client, dial):  # noqa: F811
    address, body = api_address(server), json.dumps(BRIEF).encode()
    idle = connection_to(server)
    assert ask(idle, COMPLETE, BRIEF).status == 200
    trickling = [
        dial(address, b"GET /health HTTP/1.1\r\nX: "),
        dial(address, post_head(COMPLETE, 999)),
    ]
    steady = dial(address, post_head(COMPLETE, MIB))
    slow, sent = [dial(address), *trickling], 0
    while slow:
        assert sent < MIB // 2, "the slow clients are still there"
        steady.sendall(b" " * 4096)
        sent += 4096
        for sock in list(slow):
            with contextlib.suppress(ConnectionError):
                if not is_closed(sock):
                    sock.sendall(b" " * (sock in trickling))
                    continue
            slow.remove(sock)
        time.sleep(0.25)
    steady.sendall(body.rjust(MIB - sent))
    assert reply_on(steady).status == ask(idle, COMPLETE, BRIEF).status == 200
    idle.close()


def test_a_flood_of_connections_displaces_no_work_and_locks_nobody_out(server, client, dial):  # noqa: F811
    """This server keeps 256 connections, of both kinds together."""
    with frozen(workers_of(server)[0]):
        working = send(connection_to(server), COMPLETE, BRIEF)
        wait_until(lambda: places(client) == 1, "the request to enter")
        for first_bytes in [b"", b"POST /v1/compl", post_head(COMPLETE, 9)] * 150:
            dial(api_address(server), first_bytes)
        wait_until(lambda: "too many connections: 256" in server.stderr, "the limit")
    with contextlib.closing(working), connect(server.address) as channel:
        assert whole(working.getresponse()).status == 200
        assert len(Client(channel).generate([SHORT])[0].token_ids) == 2
    assert ask(server, COMPLETE, BRIEF).status == 200
    dial.close()


def test_a_stream_outlives_a_killed_worker_and_a_drain(serve):
    server = serve(TINY, *HTTP, *PATIENT, "--kv-tokens", 131072)
    body = {**LONG, "max_tokens": 100}
    expected = ask(server, COMPLETE, body).json["choices"][0]["token_ids"]
    with connect(server.address) as channel, contextlib.ExitStack() as stack:
        (worker,), client = workers_of(server), Client(channel)
        worker.suspend()
        streamed, unstreamed, keeps_it_draining = [
            stack.enter_context(contextlib.closing(send(connection_to(server), COMPLETE, b)))
            for b in ({**body, "stream": True}, body, {**LONG, "n": 16})
        ]
        wait_until(lambda: places(client) == 18, "the requests to enter")
        worker.resume()
        stream = events(streamed.getresponse())
        chunks = [next(stream)]
        worker.suspend()

        server.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: ask(server, "/health").status == 503, "the drain")
        refused = ask(server, COMPLETE, BRIEF)
        assert "shutting down" in refused.error(503) and refused.headers["Retry-After"]
        assert ask(server, "/v1/models").headers["Connection"].lower() == "close"
        worker.kill()
        keeps_it_draining.close()
        *rest, last = stream
        assert [i for c in chunks + rest for i in c["choices"][0]["token_ids"]] == expected
        assert last == "[DONE]"
        assert whole(unstreamed.getresponse()).json["choices"][0]["token_ids"] == expected
    server.succeed()


def test_a_stream_that_fails_midway_ends_with_an_error_event(serve):
    server = serve(TINY, *HTTP, "--max-restarts", 0)
    (worker,) = workers_of(server)
    with connect(server.address) as channel, contextlib.ExitStack() as stack:
        streamed, unstreamed = [
            stack.enter_context(contextlib.closing(send(connection_to(server), COMPLETE, b)))
            for b in ({**LONG, "n": 16, "stream": True}, {**LONG, "n": 16})
        ]
        stream = events(streamed.getresponse())
        next(stream)
        wait_until(lambda: places(Client(channel)) == 32, "the requests to enter")
        worker.kill()
        (error,) = [event["error"] for event in stream if "error" in event]
        assert "worker" in error["message"] and error["type"] == "server_error"
        assert "worker" in whole(unstreamed.getresponse()).error(503)
    assert server.wait().returncode == 1
