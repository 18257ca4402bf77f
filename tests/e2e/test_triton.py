"""Triton's protocol, as the stock tritonclient.grpc speaks it."""

import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from faults import workers_of
from grpc_client import SHORT, Client, connect
from harness import DEMO, FIXTURES, TIME_LIMIT, Server, wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

PROMPT = "And the king said unto"
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
SWITCHES = [
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
]


@pytest.fixture(scope="module")
def server():
    with Server(DEMO) as running:
        yield running


@pytest.fixture(scope="module")
def expected(server):
    return server.generate([{"prompt": PROMPT, **GREEDY, "logprobs": 2}])[0]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def tensors(text_input=PROMPT, sampling_parameters=GREEDY, **others):
    given = {"text_input": text_input, "sampling_parameters": sampling_parameters, **others}
    inputs = []
    for name, value in given.items():
        if value is not None:
            element = json.dumps(value) if isinstance(value, dict) else value
            is_bool = isinstance(value, bool)
            inputs.append(triton.InferInput(name, [1], "BOOL" if is_bool else "BYTES"))
            inputs[-1].set_data_from_numpy(np.array([element], bool if is_bool else object))
    return inputs


def open_stream(client):
    heard = queue.Queue()
    client.start_stream(lambda result, error: heard.put(error or result))
    return heard


def is_final(result):
    flag = result.get_response().parameters["triton_final_response"]
    assert flag.HasField("bool_param")
    return flag.bool_param


def text_of(result):
    (text,) = result.as_numpy("text_output")
    return text.decode()


def test_the_server_describes_itself_as_the_vllm_back_end_does(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("any")
    assert client.get_server_metadata().name == "gramline"
    metadata, config = client.get_model_metadata("any"), client.get_model_config("any").config
    assert metadata.name == config.name == "any"
    assert config.model_transaction_policy.decoupled and config.max_batch_size == 0
    assert [tensor.name for tensor in config.input if not tensor.optional] == ["text_input"]
    assert [tensor.name for tensor in config.output] == ["text_output", *SWITCHES]
    kinds = {"BYTES": 13, "BOOL": 1, "FP32": 11, "UINT32": 4}
    assert [(t.name, t.data_type, t.dims) for t in [*config.input, *config.output]] == [
        (t.name, kinds[t.datatype], t.shape) for t in [*metadata.inputs, *metadata.outputs]
    ]


def test_a_completion_streams_with_every_output(client, expected):
    heard = open_stream(client)
    switches = {f"return_{name}": True for name in SWITCHES}
    inputs = tensors(sampling_parameters={**GREEDY, "logprobs": 2}, stream=True, **switches)
    client.async_stream_infer("any", inputs, request_id="r1", enable_empty_final_response=True)
    client.stop_stream()  # waits for the server to close it
    results = list(heard.queue)

    def column(name):
        return [result.as_numpy(name).item() for result in results]

    assert len(results) > 6 and all(map(text_of, results[:-1]))
    assert "".join(map(text_of, results)) == expected["text"]
    assert {result.get_response().id for result in results} == {"r1"}
    assert [is_final(result) for result in results] == [False] * (len(results) - 1) + [True]
    assert column("finish_reason") == [b"None"] * (len(results) - 1) + [b"length"]
    assert set(column("num_input_tokens")) == {expected["usage"]["prompt_tokens"]}
    assert sum(column("num_output_tokens")) == 12
    assert column("cumulative_logprob")[-1] == pytest.approx(sum(expected["logprobs"]), rel=1e-6)
    positions = [scores for part in column("logprobs") for scores in json.loads(part)]
    assert "".join(next(iter(p.values()))["decoded_token"] for p in positions) == expected["text"]
    for scores, best in zip(positions, expected["top_logprobs"], strict=True):
        assert [(int(id), s["rank"], np.float32(s["logprob"])) for id, s in scores.items()] == [
            (token["token_id"], rank, np.float32(token["logprob"]))
            for rank, token in enumerate(best, 1)
        ]


def test_one_response_has_the_prompt_unless_it_is_excluded(client, expected):
    assert text_of(client.infer("any", tensors())) == PROMPT + expected["text"]
    assert text_of(client.infer("any", tensors(exclude_input_in_output=True))) == expected["text"]
    inputs = tensors(return_finish_reason=True, return_num_output_tokens=True)
    asked = [triton.InferRequestedOutput(name) for name in ("num_output_tokens", "logprobs")]
    outputs = client.infer("any", inputs, outputs=asked).get_response().outputs
    assert [tensor.name for tensor in outputs] == ["num_output_tokens"]
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*needs ModelStreamInfer"):
        client.infer("any", tensors(stream=True))


def test_parameters_as_tools_write_them(client, expected):
    quoted = {"max_tokens": "12", "min_tokens": "12", "temperature": "0.0", "n": 1, "seed": None}
    assert text_of(client.infer("any", tensors(PROMPT, quoted))) == PROMPT + expected["text"]
    outside = client.infer("any", tensors(PROMPT, None), parameters=GREEDY, priority=1)
    assert text_of(outside) == PROMPT + expected["text"]
    forced = {**GREEDY, "logit_bias": {str(expected["token_ids"][0]): -100}}
    assert text_of(client.infer("any", tensors(PROMPT, forced))) != PROMPT + expected["text"]
    stop = expected["text"][8:11]
    stopped = client.infer("any", tensors(PROMPT, {**GREEDY, "stop": stop, "ignore_eos": "True"}))
    assert text_of(stopped) == PROMPT + expected["text"].split(stop)[0]


def test_an_adapter_is_chosen_by_the_models_name_or_a_parameter(serve, tmp_path):
    for path in [*(FIXTURES / "longcat-aligned").iterdir(), DEMO / "tokenizer.json"]:
        (tmp_path / path.name).symlink_to(path)
    server = serve(tmp_path, f"--lora=law={FIXTURES / 'lora/longcat-aligned/broad'}")
    request = {"prompt": "!", **GREEDY, "logprobs": 0}
    plain, adapted = (
        sum(r["logprobs"]) for r in server.generate([request, request | {"adapter": "law"}])
    )
    assert abs(plain - adapted) > 0.01
    with triton.InferenceServerClient(server.address) as client:
        for name, extra, total in [
            ("x", {}, plain),
            ("law", {}, adapted),
            ("law", {"lora_name": None}, adapted),
            ("x", {"lora_name": "law"}, adapted),
        ]:
            result = client.infer(
                name, tensors("!", GREEDY | extra, return_cumulative_logprob=True)
            )
            assert result.as_numpy("cumulative_logprob").item() == pytest.approx(total, rel=1e-6)


def test_requests_share_a_stream_and_get_their_own_answers(client, server):
    requests = [{"max_tokens": 1 + i % 3, "seed": i} for i in range(1100)]  # over a stream's share
    heard = open_stream(client)
    for i, request in enumerate(requests):
        client.async_stream_infer("any", tensors("And", request), request_id=str(i))
    client.stop_stream()
    texts = sorted((int(result.get_response().id), text_of(result)) for result in heard.queue)
    alone = server.generate([{"prompt": "And", **request} for request in requests])
    assert texts == [(i, "And" + result["text"]) for i, result in enumerate(alone)]


def test_a_bad_request_fails_alone_with_its_id(server, expected):
    def request(**fields):
        text = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
        return service_pb2.ModelInferRequest(**{"inputs": [text], **fields})

    def typed(**values):
        inputs = []
        for name, value in {"text_input": PROMPT.encode(), **values}.items():
            kind = "bool" if isinstance(value, bool) else "bytes"
            contents = {f"{kind}_contents": [value]}
            inputs.append({"name": name, "datatype": kind.upper(), "contents": contents})
        return service_pb2.ModelInferRequest(inputs=inputs)

    bad = [
        (request(inputs=[]), "text_input is missing"),
        (request(), "must be one element of type BYTES"),
        (request(raw_input_contents=[b"\x09\0\0\0short"]), "must be one element"),
        (request(raw_input_contents=[b"\1\0\0\0a\1\0\0\0b"]), "must be one element"),
        (request(raw_input_contents=[b"\1"]), "must be one element"),
        (request(raw_input_contents=[b"", b""]), "raw contents for 2"),
        (request(raw_input_contents=[b"\1\0\0\0a"], outputs=[{"name": "x"}]), '"x" is unknown'),
        (typed(text_input=b""), "the prompt is empty"),
        (typed(text_input=b"caf\xe9"), "not valid UTF-8"),
        (typed(image=b"a"), 'the input "image" is unknown'),
        (typed(stream=b"true"), "stream must be one element of type BOOL"),
        (typed(stream=True, exclude_input_in_output=False), "cannot be false"),
        (typed(sampling_parameters=b"[1]"), "must be a JSON object"),
        (typed(sampling_parameters=b'{"top_p": 2}'), "top_p is 2"),
        (typed(sampling_parameters=b'{"n": 2}'), "n may only be 1"),
        (typed(sampling_parameters=b'{"min_tokens": -2}'), "min_tokens is -2"),
        (typed(sampling_parameters=b'{"prompt": "a"}'), '"prompt" is not supported'),
        (typed(sampling_parameters=b'{"lora_name": "sql"}'), "--lora loaded none"),
    ]
    messages = [*(pair[0] for pair in bad), typed(sampling_parameters=json.dumps(GREEDY).encode())]
    for i, message in enumerate(messages):
        message.id = str(i)
    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        replies = list(stub.ModelStreamInfer(iter(messages), timeout=TIME_LIMIT))
    *refusals, answer = sorted(replies, key=lambda reply: int(reply.infer_response.id))
    for (_, cause), reply in zip(bad, refusals, strict=True):
        assert cause in reply.error_message
        assert is_final(triton.InferResult(reply.infer_response))
        assert not reply.infer_response.outputs
    assert text_of(triton.InferResult(answer.infer_response)) == PROMPT + expected["text"]


def test_a_long_response_does_not_end_its_stream(client):
    """The id stands in for the alternatives of a long answer."""
    heard, ids = open_stream(client), ["x" * (65 << 20), "short"]
    for id in ids:
        client.async_stream_infer("any", tensors(), request_id=id)
    client.stop_stream()
    assert sorted(len(result.get_response().id) for result in heard.queue) == [5, 65 << 20]


def test_a_small_call_passes_a_full_stream(serve):
    server = serve(DEMO, "--heartbeat-timeout", TIME_LIMIT)
    (worker,) = workers_of(server)
    with triton.InferenceServerClient(server.address) as client, connect(server.address) as channel:
        own, long = Client(channel), tensors("And", {**GREEDY, "max_tokens": 100})
        open_stream(client)
        worker.suspend()
        for _ in range(1000):
            client.async_stream_infer("any", long)
        wait_until(lambda: own.call("GetStatus").places.used == 1000, "the stream to queue")
        worker.resume()
        assert len(own.generate([SHORT])[0].token_ids) == 2
        assert own.call("GetStatus").queue.waiting > 100
        client.stop_stream(cancel_requests=True)


def test_cancelling_a_stream_ends_its_requests(client, server):
    before = server.status()["counters"]["completion_tokens"]
    heard = open_stream(client)
    for _ in range(200):
        client.async_stream_infer("any", tensors("And", {**GREEDY, "max_tokens": 500}, stream=True))
    assert text_of(heard.get(timeout=TIME_LIMIT))
    client.stop_stream(cancel_requests=True)
    wait_until(lambda: not any(server.status()["queue"].values()), "the requests to end")
    wait_until(lambda: server.status()["pages"]["used"] == 0, "the steps in flight to end")
    assert server.status()["counters"]["completion_tokens"] - before < 200 * 500 / 2


def test_a_request_counts_once_against_the_memory_and_leaves_room_for_small_ones(serve):
    server = serve(DEMO, "--queue-memory", "16M", "--heartbeat-timeout", TIME_LIMIT)
    endless = tensors("And", {**GREEDY, "max_tokens": 500})
    with triton.InferenceServerClient(server.address) as client, connect(server.address) as channel:
        own, heard = Client(channel), open_stream(client)
        client.async_stream_infer("any", tensors(), model_version="x" * 3_000_000)
        assert is_final(heard.get(timeout=TIME_LIMIT))
        wait_until(own.is_idle, "an idle stream to hold nothing", seconds=10)

        (worker,) = workers_of(server)
        worker.suspend()
        for size in (5_000_000, 4_000_000, 4_000_000, *[5_000] * 10):
            client.async_stream_infer("any", endless, model_version="x" * size)
        for _ in range(2):
            assert "the server is busy" in str(heard.get(timeout=TIME_LIMIT))
        wait_until(lambda: own.call("GetStatus").places.used == 11, "the small requests")
        assert 5_000_000 < own.call("GetStatus").memory.used < 8_000_000
        worker.resume()
        client.stop_stream(cancel_requests=True)
        wait_until(own.is_idle, "the memory")


def test_a_server_that_stops_ends_open_requests_and_a_full_one_says_so(serve):
    server = serve(DEMO, "--max-queue", 64)
    with triton.InferenceServerClient(server.address) as client:
        heard = open_stream(client)
        for _ in range(200):
            client.async_stream_infer("any", tensors("And", {**GREEDY, "max_tokens": 500}))
        assert "the server is busy" in str(heard.get(timeout=TIME_LIMIT))
        assert server.stop().returncode == 0
        client.stop_stream()
    assert any("stop" in str(end) or "shut" in str(end) for end in heard.queue)
