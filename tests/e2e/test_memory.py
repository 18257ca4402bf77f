"""--queue-memory holds over all calls, by what the system says that the server has."""

import contextlib
import re
import signal
from pathlib import Path

import grpc
import pytest
import tritonclient.grpc as triton
from faults import workers_of
from grpc_client import SERVICE, SHORT, Client, connect, join
from harness import DEMO, TIME_LIMIT, TINY, wait_until
from test_connections import PING, PREFACE, RST_STREAM, call_headers, dial, frame, frames_from  # noqa: F401
from test_limits import MIB, SMALL_WINDOW, opened, peak_memory, refusal, wordy
from test_triton import GREEDY, tensors

# Connections, the first few calls and the engine's own work are not part of the limit.
SLACK = 12 * MIB


@contextlib.contextmanager
def growing_by_less_than(limit, server):
    process = Path(f"/proc/{server.popen.pid}")
    before = 1024 * int(re.search(r"VmRSS:\s+(\d+)", (process / "status").read_text())[1])
    yield
    if not re.search("lib[at]san", (process / "maps").read_text()):  # they keep what is freed
        assert peak_memory(server.popen.pid) - before < limit + SLACK


def result_of(call):
    """The first request's error, or the call's."""
    try:
        return join(call)[0].error.message
    except grpc.RpcError as failure:
        return failure.details()


@pytest.mark.parametrize("memory", [256, 64])
def test_huge_prompts_are_refused_within_the_limit(serve, memory):
    server = serve(DEMO, "--max-context", 512, "--queue-memory", f"{memory}M")
    with contextlib.ExitStack() as stack, growing_by_less_than(memory * MIB, server):
        clients = [Client(stack.enter_context(connect(server.address))) for _ in range(12)]
        calls = [
            client.call("Generate", requests=[{"prompt": "a" * 16 * MIB}]) for client in clients
        ]
        messages = [result_of(call) for call in calls]
        assert any("--max-context" in message for message in messages)
        assert all("--max-context" in m or m.startswith("the server is busy") for m in messages)
        wait_until(clients[0].is_idle, "the memory")


def test_a_message_beyond_a_limit_is_never_taken_in(serve):
    server = serve(TINY, "--queue-memory", "8M", "--max-message", "64M")
    with connect(server.address) as channel, growing_by_less_than(8 * MIB, server):
        generate = channel.unary_stream(f"/{SERVICE}/Generate")
        assert "--max-message" in refusal(generate(bytes(65 * MIB)))
        assert "--queue-memory" in refusal(generate(bytes(60 * MIB)))
        assert "--queue-memory" in refusal(
            generate(bytes(60 * MIB), compression=grpc.Compression.Gzip)
        )
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")
        assert "too long for a health check" in result_of(health(bytes(60 * MIB)))


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_message_is_read_up_to_the_limit(serve, compression):
    options = {"grpc.default_compression_algorithm": int(compression)}
    with connect(serve(TINY, "--max-message", "128K").address, options) as channel:
        request = {**SHORT, "id": "x" * 1000}
        results = Client(channel).generate([request] * 100)
        assert [(result.id, len(result.token_ids)) for result in results] == [("x" * 1000, 2)] * 100
        assert "--max-message" in refusal(
            Client(channel).call("Generate", requests=[request] * 200)
        )


def test_clients_that_do_not_read_share_one_limit(serve):
    server = serve(TINY, "--queue-memory", "32M")
    with contextlib.ExitStack() as stack, growing_by_less_than(32 * MIB, server):
        client = Client(stack.enter_context(connect(server.address)))
        channels = [stack.enter_context(connect(server.address, SMALL_WINDOW)) for _ in range(64)]
        calls = [opened(Client(channel), [wordy(16)] * 100) for channel in channels]

        def has_settled():
            assert len(client.generate([SHORT])[0].token_ids) == 2
            return client.call("GetStatus").places.used == 0

        wait_until(has_settled, "the batches to pause or end")
        assert 8 * MIB < client.call("GetStatus").memory.used <= 32 * MIB
        for call in calls:
            call.cancel()
        wait_until(client.is_idle, "the memory")


def test_calls_that_are_reset_at_once_do_not_pile_up(serve, dial):  # noqa: F811
    """They need no credentials, and gRPC makes about 12 KB of each."""
    server = serve(TINY, "--queue-memory", "64M")
    calls = (
        call_headers(stream, f"/{SERVICE}/Generate") + frame(RST_STREAM, 0, stream, bytes(4))
        for stream in range(1, 50_000, 2)
    )
    with growing_by_less_than(64 * MIB, server):
        connection = dial(
            server.address, PREFACE + b"".join(calls) + frame(PING, 0, 0, b"the last")
        )
        assert any(payload == b"the last" for *_, payload in frames_from(connection))


def test_waiting_requests_count_and_a_batch_still_finishes(serve):
    """Each has room for 4,000 tokens and their counts, but stops at its first token."""
    server = serve(TINY, "--queue-memory", "8M", "--heartbeat-timeout", TIME_LIMIT)
    greedy = {**SHORT, "temperature": 0, "presence_penalty": 1}
    with connect(server.address) as channel:
        client = Client(channel)
        first = client.generate([greedy])[0].token_ids[0]
        (worker,) = workers_of(server)
        worker.suspend()
        batch = opened(client, [{**greedy, "max_tokens": 4000, "stop_token_ids": [first]}] * 1000)
        status = client.call("GetStatus")
        worker.resume()
        assert 48_000 * status.places.used < status.memory.used <= 8 * MIB
        assert [result.token_ids for result in join(batch)] == [[first]] * 1000
        wait_until(client.is_idle, "the memory")


def test_a_triton_stream_waits_for_memory(serve):
    server = serve(DEMO, "--queue-memory", "4M", "--heartbeat-timeout", TIME_LIMIT)
    with triton.InferenceServerClient(server.address) as stock, connect(server.address) as channel:
        client, errors = Client(channel), []
        (worker,) = workers_of(server)
        worker.suspend()
        stock.start_stream(lambda result, error: errors.append(error))
        for _ in range(100):
            stock.async_stream_infer("any", tensors("And", {**GREEDY, "max_tokens": 1}))
        wait_until(lambda: client.call("GetStatus").places.used >= 10, "the first requests")
        wait_until(lambda: client.call("GetStatus").memory.used > MIB, "their memory")
        status = client.call("GetStatus")
        worker.resume()
        assert status.places.used < 20 and MIB < status.memory.used < 4 * MIB
        wait_until(lambda: len(errors) == 100, "the answers")
        assert errors == [None] * 100


def test_no_request_is_checked_once_the_server_is_stopping(serve):
    """The last few wait outside the queue, and checking them would give another error."""
    server = serve(TINY)
    with connect(server.address) as channel:
        client = Client(channel)
        call = opened(client, [{**SHORT, "max_tokens": 4000}] * 4096 + [{"prompt_ids": [-1]}] * 10)
        server.popen.send_signal(signal.SIGINT)
        codes = set()
        with pytest.raises(grpc.RpcError):
            for response in call:
                codes |= {update.error.code for update in response.updates}
        assert codes - {""} == {"UNAVAILABLE"}
