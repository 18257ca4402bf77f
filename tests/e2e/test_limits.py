"""What a server does past its limits, and how it shares itself among calls."""

import re
from pathlib import Path

import grpc
import pytest
from grpc_client import ENDLESS, SHORT, Client, connect, join
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import DEMO, TIME_LIMIT, TINY, Server, wait_until

MIB = 1 << 20
# Without this, grpcio takes in megabytes that nobody has asked it for.
SMALL_WINDOW = {"grpc.http2.bdp_probe": 0}


def wordy(max_tokens):
    """A request whose every token takes over a KiB of results, since each update has the id."""
    return {"id": "x" * 1024, "prompt_ids": [1], "max_tokens": max_tokens, "ignore_eos": True}


def refusal(call):
    with pytest.raises(grpc.RpcError) as failure:
        list(call)
    assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return failure.value.details()


def opened(client, requests):
    call = client.call("Generate", requests=requests)
    call.initial_metadata()
    return call


def peak_memory(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.fixture(scope="module")
def server():
    with Server(TINY, "--kv-tokens", "16384") as running:
        yield running


@pytest.fixture
def client(server):
    with connect(server.address) as channel:
        yield Client(channel)
        wait_until(Client(channel).is_idle, "every pool to be full")


def test_a_message_with_an_hour_of_audio_fits(client):
    """At 16 kHz in 16 bits. The prompt is refused as a request, so the message got in."""
    large, served = client.generate([{"prompt": "x" * 3600 * 32000}, SHORT])
    assert "prompt has 115200000 bytes" in large.error.message and len(served.token_ids) == 2
    assert client.generate([]) == []


def test_messages_beyond_their_limits_fail_alone(serve):
    def padded(size, requests):
        return [{"prompt": "x" * size}, *requests]

    with connect(serve(TINY, "--max-message", "4M", "--queue-memory", "6M").address) as channel:
        client = Client(channel)
        assert "larger than max" in refusal(opened(client, padded(4 * MIB, [])))
        assert refusal(opened(client, padded(3 * MIB, []))).startswith("the message takes 3.0 MiB")
        assert "--queue-memory is 6.0 MiB" in refusal(opened(client, [{}] * 20000))

        first = opened(client, padded(2 * MIB, ENDLESS[:100]))
        assert refusal(opened(client, padded(2 * MIB, []))).startswith("the server is busy")
        assert len(client.generate([SHORT])[0].token_ids) == 2
        first.cancel()
        wait_until(client.is_idle, "the memory")
        assert len(client.generate(padded(2 * MIB, [SHORT]))[1].token_ids) == 2


def test_a_message_is_refused_as_soon_as_it_outgrows_the_memory(serve):
    """A million empty requests have 2 MB on the wire, and over 200 when unpacked."""
    server = serve(TINY, "--queue-memory", "3M")
    with connect(server.address) as channel:
        before = peak_memory(server.popen.pid)
        generate = channel.unary_stream("/gramline.v1.Inference/Generate")
        assert "--queue-memory is 3.0 MiB" in refusal(generate(b"\x0a\x00" * 10**6))
        assert peak_memory(server.popen.pid) - before < 64 * MIB
        assert Client(channel).is_idle()


def test_no_unknown_field_reaches_the_workers(client):
    pid = client.call("GetStatus").workers[0].pid
    before = peak_memory(pid)
    field_15 = b"\x7a\x80\x80\x80\x10" + bytes(32 * MIB)
    step_times = client.channel.unary_stream("/gramline.v1.Profiler/GetStepTimes")
    assert len(list(step_times(field_15, timeout=TIME_LIMIT))) == 1
    assert peak_memory(pid) - before < 16 * MIB


def test_a_full_queue_refuses_new_calls_but_no_batch_fills_it(serve):
    server = serve(TINY, "--max-queue", 8, "--kv-tokens", 4096)
    with connect(server.address) as channel:
        client = Client(channel)
        batch = opened(client, ENDLESS)
        assert client.call("GetStatus").places.used == 4
        assert [len(result.token_ids) for result in client.generate([SHORT] * 3)] == [2] * 3
        others = [opened(client, ENDLESS) for _ in range(4)]
        assert refusal(opened(client, [SHORT])).startswith("the server is busy: 8 requests")
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING

        submit = server.submit([SHORT] * 20)
        for call in [batch, *others]:
            call.cancel()
        assert [len(result["token_ids"]) for result in submit.succeed().results] == [2] * 20
        wait_until(client.is_idle, "the places")


def test_a_small_call_passes_a_huge_batch(client):
    """No request of the batch ends meanwhile, so the small call must take the place of one."""
    alone = client.generate([{**SHORT, "seed": 1, "logprobs": 0}] * 3)
    before = client.call("GetStatus").counters.completion_tokens
    batch = opened(client, ENDLESS)
    next(batch)
    assert client.generate([{**SHORT, "seed": 1, "logprobs": 0}] * 3) == alone
    status = client.call("GetStatus")
    assert status.queue.waiting + status.queue.running == len(ENDLESS)
    assert status.counters.completion_tokens > before
    batch.cancel()


def test_two_batches_take_turns(client):
    first = opened(client, [{**SHORT, "max_tokens": 40}] * 4000)
    assert len(client.generate([SHORT] * 100)) == 100
    assert client.call("GetStatus").queue.waiting > 2000
    first.cancel()


def test_a_reader_that_stops_holds_back_only_its_own_batch(server, client):
    batch = [{**wordy(12), "seed": i % 7} for i in range(1500)]
    expected = [result.token_ids for result in client.generate(batch[:7])]
    before = client.call("GetStatus").counters.completion_tokens
    with connect(server.address, SMALL_WINDOW) as channel:
        stalled = opened(Client(channel), batch)
        wait_until(lambda: client.call("GetStatus").places.used == 0, "the batch to pause")
        status = client.call("GetStatus")
        assert status.counters.completion_tokens - before < 0.8 * 12 * len(batch)
        assert 8 * MIB < status.memory.used < 14 * MIB
        assert len(client.generate([SHORT])[0].token_ids) == 2
        results = join(stalled)
    assert [result.token_ids for result in results] == [expected[i % 7] for i in range(len(batch))]


def test_unread_results_cannot_outgrow_the_servers_memory(serve):
    server = serve(TINY, "--queue-memory", "9M")
    with connect(server.address) as channel, connect(server.address, SMALL_WINDOW) as slow:
        client, stalled = Client(channel), opened(Client(slow), [wordy(4000)] * 64)
        wait_until(lambda: client.call("GetStatus").places.used == 0, "the call to be given up")
        assert client.call("GetStatus").memory.used < MIB
        assert "unread results" in refusal(stalled)
        wait_until(client.is_idle, "the memory")


def test_a_megabyte_without_spaces_is_refused_for_its_length(serve):
    with connect(serve(DEMO).address) as channel:
        units = ["a", "the", "1", "世"]
        batch = [{"prompt": unit * (MIB // len(unit.encode()))} for unit in units]
        for result in Client(channel).generate(batch):
            assert "tokens, but the context (--max-context) holds" in result.error.message
