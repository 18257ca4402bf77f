"""The gRPC API, as clients that we did not write see it."""

import json
import shutil
import signal
import socket
import struct
import time

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_client import ENDLESS, SERVICE, SHORT, Client, code_of, connect, join
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import (
    DEMO,
    FIXTURES,
    ROOT,
    TIME_LIMIT,
    TINY,
    Process,
    Server,
    gramline,
    start,
    wait_until,
)

HEALTH = health_pb2.HealthCheckResponse
GRPCURL = shutil.which("grpcurl") or shutil.which(ROOT / ".venv/grpcurl/bin/grpcurl")
BATCH = [
    {"id": "greedy", "prompt_ids": [5, 9, 2], "max_tokens": 6, "temperature": 0, "logprobs": 2},
    {"id": "bad", "prompt_ids": [5, 900]},
    {"id": "sampled", "prompt_ids": [7], "max_tokens": 4, "seed": 3, "top_k": 5, "logprobs": 0},
    {"id": "scored", "prompt_ids": [1, 4, 8], "max_tokens": 0, "prompt_logprobs": 1},
]


def float32(values):
    return [struct.unpack("f", struct.pack("f", value))[0] for value in values]


@pytest.fixture(scope="module")
def server():
    with Server(TINY, "--kv-tokens", "16384") as running:
        yield running


@pytest.fixture
def client(server):
    with connect(server.address) as channel:
        yield Client(channel)


@pytest.mark.parametrize("source", ["proto", "reflection"])
def test_python_client_runs_a_batch(server, client, source):
    if source == "reflection":
        database = ProtoReflectionDescriptorDatabase(client.channel)
        assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
        client.pool = descriptor_pool.DescriptorPool(database)
        with pytest.raises(KeyError):
            database.FindFileContainingSymbol("gramline.v1.InferenceX")
    greedy, bad, sampled, scored = client.generate(BATCH)
    lines = server.submit(BATCH).wait().results

    for result, line in [(greedy, lines[0]), (sampled, lines[2])]:
        assert (result.id, result.finish_reason) == (line["id"], line["finish_reason"])
        assert result.token_ids == line["token_ids"] != []
        assert result.logprobs == float32(line["logprobs"])
        assert result.usage.completion_tokens == len(result.token_ids)
    assert [top.token_ids[0] for top in greedy.top_logprobs] == greedy.token_ids
    assert not sampled.top_logprobs
    assert (bad.error.code, bad.error.message) == tuple(lines[1]["error"].values())
    assert scored.prompt_logprobs == float32(lines[3]["prompt_logprobs"][1:])
    assert len(scored.prompt_top_logprobs) == 2 and not scored.token_ids


@pytest.mark.skipif(not GRPCURL, reason="grpcurl is not installed")
@pytest.mark.parametrize(
    "source", [[], ["-import-path", ROOT / "proto", "-proto", "inference.proto"]]
)
def test_grpcurl_runs_a_batch(server, source):
    def grpcurl(*words, flags=()):
        return Process([GRPCURL, "-plaintext", *source, *flags, server.address, *words]).succeed()

    assert SERVICE in grpcurl("list").stdout.split()
    assert (
        "stream .gramline.v1.GenerateResponse" in grpcurl("describe", f"{SERVICE}.Generate").stdout
    )
    text = grpcurl(f"{SERVICE}/Generate", flags=["-d", json.dumps({"requests": BATCH})]).stdout
    responses = json.loads("[" + text.replace("}\n{", "},{") + "]")
    updates = [update for response in responses for update in response["updates"]]
    for line in server.submit(BATCH).wait().results:
        own = [update for update in updates if update["id"] == line["id"]]
        assert [i for update in own for i in update.get("tokenIds", [])] == line.get(
            "token_ids", []
        )
        assert own[-1].get("error") == line.get("error")
        assert own[-1].get("finishReason") == line.get("finish_reason")


def test_model_info_and_status(server, client):
    info = client.call("GetModelInfo")
    assert (info.vocab_size, info.max_context, info.eos_token_ids) == (384, 4096, [2])
    assert info.path == str(TINY) and not info.has_tokenizer and info.defaults.temperature == 1

    before = server.status()["counters"]
    request = {**SHORT, "prompt_ids": list(range(100, 170))}
    assert [client.generate([request])[0].usage.cached_tokens for _ in range(2)] == [0, 64]
    status = server.status()
    added = {name: count - before[name] for name, count in status["counters"].items()}
    assert added == {
        "prompt_tokens": 140,
        "completion_tokens": 4,
        "cached_tokens": 64,
        "preemptions": 0,
        "restarts": 0,
        "drafted_tokens": 0,
        "accepted_tokens": 0,
    }
    (worker,) = status["workers"]
    assert (worker["rank"], worker["stage"], worker["lane"], worker["layers"]) == (0, 0, 0, [0, 4])
    assert worker["host"] == socket.gethostname() and worker["pid"] > 0 and worker["bytes"] > 0
    assert status["pages"]["total"] * status["pages"]["tokens_per_page"] == 16384
    assert "0 running, 0 waiting" in gramline("status", "--server", server.address).stdout


def test_adapters_are_listed_and_an_unknown_one_fails_alone(serve):
    lora = FIXTURES / "lora/qwen4-exp-tiny"
    flags = [f"--lora={name}={lora / name}" for name in ("broad", "narrow")]
    server = serve(FIXTURES / "qwen4-exp-tiny", *flags, "--state-slots", 8)
    with connect(server.address) as channel:
        client = Client(channel)
        assert client.call("GetModelInfo").adapters == ["broad", "narrow"]
        request = {**SHORT, "prompt_ids": list(range(3, 43))}
        names = ["broad", "broad\0", "", "narrow"]
        first = client.generate([{**request, "adapter": name} for name in names])
        assert [result.error.code for result in first] == ["", "INVALID_ARGUMENT", "", ""]
        assert 'adapter is "broad\\u0000"' in first[1].error.message
        assert [result.usage.cached_tokens for result in first] == [0, 0, 0, 0]
        assert client.generate([{**request, "adapter": "narrow"}])[0].usage.cached_tokens == 32
    assert server.status()["states"] == {"total": 8, "used": 0, "cached": 3, "free": 5}
    assert "0 used, 3 cached, 5 free of 8" in gramline("status", "--server", server.address).stdout


def test_cancel_returns_every_page(client):
    stream = client.call("Generate", requests=ENDLESS)
    next(stream)
    assert not client.is_idle()
    stream.cancel()
    wait_until(client.is_idle, "the pages", seconds=20)
    assert len(client.generate([SHORT])[0].token_ids) == 2


def test_deadline_returns_every_page(client):
    before = client.call("GetStatus").counters.completion_tokens

    def runs_before_its_deadline(seconds):
        code = code_of(lambda: client.call("Generate", timeout=seconds, requests=ENDLESS))
        assert code == grpc.StatusCode.DEADLINE_EXCEEDED
        wait_until(client.is_idle, "the pages", seconds=20)
        return client.call("GetStatus").counters.completion_tokens > before

    assert any(map(runs_before_its_deadline, (1.5, 10)))  # a loaded host may need the second


def test_killed_client_returns_every_page(server, client):
    submit = server.submit(ENDLESS)
    wait_until(lambda: not client.is_idle(), "the batch to start")
    submit.popen.kill()
    submit.wait()
    wait_until(client.is_idle, "the pages", seconds=20)


def test_bad_values_on_the_wire_fail_alone(client):
    generate = client.channel.unary_stream(f"/{SERVICE}/Generate")
    response = client.pool.FindMessageTypeByName("gramline.v1.GenerateResponse")
    cases = {
        b"\x0a\x01\xff\x18\x01": "id is not valid UTF-8",
        b"\x12\x02a\xc3": "prompt is not valid UTF-8 at byte 1",
        b"\x18\x01\x45" + struct.pack("<f", float("nan")): "temperature is nan",
        b"\x18\x01\x4d" + struct.pack("<f", float("inf")): "top_p is inf",
        b"\x18\x01\x98\x06\x01": "field number 99 is unknown",
        b"": "prompt is empty or missing",
    }
    good = b"\x18\x01\x20\x01"
    batch = b"".join(b"\x0a" + bytes([len(request)]) + request for request in [*cases, good])
    parse = message_factory.GetMessageClass(response).FromString
    *failed, served = join(map(parse, generate(batch, timeout=TIME_LIMIT)))
    for place, (result, message) in enumerate(zip(failed, cases.values(), strict=True), 1):
        assert result.id == str(place) and message in result.error.message
    assert len(served.token_ids) == 1

    assert code_of(lambda: generate(b"\x0a\xff")) == grpc.StatusCode.INVALID_ARGUMENT
    unknown = client.channel.unary_stream(f"/{SERVICE}/Other")
    assert code_of(lambda: unknown(b"")) == grpc.StatusCode.UNIMPLEMENTED


def test_silent_call_survives_keepalive_pings(server):
    pings = {
        "grpc.keepalive_time_ms": 100,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
    }
    with connect(server.address, pings) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == HEALTH.SERVING
        time.sleep(4)
        assert watch.is_active()


def test_health_and_open_calls_follow_a_shutdown(serve):
    server = serve(TINY, "--grace", 1)
    with connect(server.address) as channel:
        health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        for service in ["", SERVICE]:
            assert health.Check(ask(service=service)).status == HEALTH.SERVING
        assert code_of(lambda: health.Check(ask(service="other"))) == grpc.StatusCode.NOT_FOUND
        assert next(health.Watch(ask(service="other"))).status == HEALTH.SERVICE_UNKNOWN
        watch = health.Watch(ask(), timeout=TIME_LIMIT)
        assert next(watch).status == HEALTH.SERVING
        stream = Client(channel).call("Generate", requests=ENDLESS)
        next(stream)

        server.popen.send_signal(signal.SIGTERM)
        assert code_of(lambda: stream) == grpc.StatusCode.UNAVAILABLE
        assert next(watch).status == HEALTH.NOT_SERVING
    assert server.wait().returncode == 0


def test_streamed_text_joins_to_the_batch_result(serve):
    server = serve(DEMO)
    request = {
        "id": "a\0é",
        "prompt": "It was\0 a",
        "max_tokens": 40,
        "seed": 1,
        "ignore_eos": True,
    }
    with connect(server.address) as channel:
        whole, cut = Client(channel).generate([request, {**request, "prompt": "It was"}])
    (line,) = server.generate([request])
    assert (whole.id, whole.text) == (request["id"], line["text"]) and whole.text
    assert whole.usage.prompt_tokens > cut.usage.prompt_tokens

    answer = start("submit", "--server", server.address, "--prompt", "It was a").succeed()
    assert answer.stdout.endswith("\n") and "1 request, 0 failed" in answer.stderr
    refused = gramline("submit", "--server", server.address, "--prompt", "")
    assert (refused.returncode, refused.stdout) == (1, "") and "prompt is empty" in refused.stderr


def test_taken_port_is_refused(server):
    second = gramline("serve", TINY, "--listen", server.address)
    assert second.returncode == 2
    assert f"cannot listen on {server.address}: Address already in use" in second.stderr
