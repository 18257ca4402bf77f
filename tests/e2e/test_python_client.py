"""The Python client as its wheel has it, against real servers."""

import asyncio
import contextlib
import dataclasses
import importlib
import inspect
import json
import socket
import sys
import time
import typing
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import test_control_tokens as control
from chat_models import (
    HELLO,
    LAYOUTS,
    TEMPLATES,
    TOOL_TEMPLATE,
    ask,
    cases_of,
    demo_with,
    folder_of,
)
from grpc_client import connect
from harness import DEMO, FIXTURES, ROOT, TIME_LIMIT, Process, Server, json_lines, start, wait_until
from test_access import SECOND_TOKEN, identity, keys  # noqa: F401

SAMPLED = {"prompt": "And the king", "max_tokens": 24, "temperature": 1.5, "ignore_eos": True}
SCORED = {**SAMPLED, "seed": 5, "logprobs": 2, "prompt_logprobs": 1}
GREEDY = {"max_tokens": 32, "temperature": 0}
LONG = {**SAMPLED, "max_tokens": 400}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    build = (
        f"import hatchling.build as b, os; os.chdir({str(ROOT)!r}); b.build_wheel({str(folder)!r})"
    )
    Process([sys.executable, "-c", build]).succeed()
    zipfile.ZipFile(*folder.glob("*.whl")).extractall(folder)
    return folder


@pytest.fixture(scope="module")
def gl(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        package = importlib.import_module("gramline")
        patch.setattr(package.connection, "FIRST_PAUSE", 0.01)
        yield package


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(folder_of("longcat", tmp_path_factory.mktemp("model"))) as running:
        yield running


class Blocking:
    """An AsyncClient behind the methods of Client, so that one test covers both."""

    def __init__(self, client, runner):
        self.client, self.runner = client, runner

    def wait(self, awaitable):
        async def result():
            return await awaitable

        return self.runner.run(result())

    def pieces(self, generator):
        try:
            while piece := self.wait(anext(generator, None)):
                yield piece
        finally:
            self.wait(generator.aclose())

    def __getattr__(self, name):
        def method(*args, **options):
            called = getattr(self.client, name)(*args, **options)
            return self.pieces(called) if inspect.isasyncgen(called) else self.wait(called)

        return method


@pytest.fixture(params=["blocking", "asyncio"])
def open_client(gl, request):
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def opened(address, **options):
            if request.param == "blocking":
                return stack.enter_context(gl.Client(address, **options))
            client = Blocking(gl.AsyncClient(address, **options), runner)
            return stack.enter_context(contextlib.closing(client))

        yield opened


@contextlib.contextmanager
def stand_in(gl, answer):
    """A server whose Generate is answer(requests, context), which yields updates."""

    def generate(message, context):
        for update in answer(message.requests, context):
            yield gl.wire.message_class("GenerateResponse")(updates=[update]).SerializeToString()

    parse = gl.wire.message_class("GenerateRequest").FromString
    methods = {"Generate": grpc.unary_stream_rpc_method_handler(generate, parse)}
    handler = grpc.method_handlers_generic_handler("gramline.v1.Inference", methods)
    mock = grpc.server(ThreadPoolExecutor(2), [handler])
    address = f"127.0.0.1:{mock.add_insecure_port('127.0.0.1:0')}"
    mock.start()
    yield address
    mock.stop(0).wait()


def joined(gl, pieces):
    """The results that interleaved pieces add up to, in order."""
    results = {}
    for piece in pieces:
        before = results.get(piece.index, gl.Result())
        assert not before.finish_reason and not before.error, "it had ended"
        sums = {name: getattr(before, name) + getattr(piece, name) for name in gl.run.JOINED}
        results[piece.index] = dataclasses.replace(piece, **sums)
    return [results[index] for index in range(len(results))]


def code_of(gl, call):
    with pytest.raises(gl.Error) as failure:
        call()
    return failure.value.code


def test_results_are_those_of_submit(gl, open_client, server):
    client = open_client(server.address)
    (line,) = server.generate([SCORED])
    result = client.generate(**SCORED)
    assert (result.id, result.text, result.token_ids) == ("1", line["text"], line["token_ids"])
    usage = {"reasoning_tokens": 0} | line["usage"]
    assert (result.finish_reason, vars(result.usage)) == ("length", usage)
    assert result.logprobs == pytest.approx(line["logprobs"], rel=1e-7)
    assert result.prompt_logprobs == pytest.approx(line["prompt_logprobs"][1:], rel=1e-7)
    for name, skipped in (("top_logprobs", 0), ("prompt_top_logprobs", 1)):
        expected = [[token["token_id"] for token in best] for best in line[name][skipped:]]
        assert [best.token_ids for best in getattr(result, name)] == expected
    pieces = list(client.stream(**SCORED))
    assert len(pieces) >= 24 and joined(gl, pieces) == [result]
    assert client.generate(**SAMPLED).token_ids != client.generate(**SAMPLED).token_ids
    stop = result.text[9:12]
    assert client.generate(**SCORED, stop=stop).text == result.text.split(stop)[0]


def test_a_bad_request_fails_alone(gl, open_client, server, monkeypatch):
    monkeypatch.setattr(gl.run, "CALL_REQUESTS", 2)
    bad = [
        ({"prompt_ids": [9999]}, "prompt_ids[0] is 9999"),
        ({"promt": "a"}, 'did you mean "prompt"?'),
        ({"prompt": "a", "max_tokens": "8"}, "max_tokens: "),
        ({"prompt": "\ud83d"}, "prompt: "),
        ({"audio": "/no/such.wav"}, "No such file"),
        ({"messages": [{"role": "user"}]}, "'content' is missing"),
        ({"messages": [{**HELLO[0], "audio": {"id": "a"}}]}, 'no "audio"'),
        ("Hello", "must be a dict"),
    ]
    client = open_client(server.address)
    requests = [{**SCORED, "id": 0}, *(pair[0] for pair in bad), {**SCORED, "adapter": None}]
    first, *refused, last = results = client.batch(iter(requests))
    assert (first.id, last.id) == (0, "10") and first.token_ids == last.token_ids != []
    for (_, cause), result in zip(bad, refused, strict=True):
        assert result.error.code == "INVALID_ARGUMENT" and cause in result.error.message
    assert [r.text for r in joined(gl, client.stream_batch(requests))] == [r.text for r in results]
    assert client.batch([]) == []
    assert code_of(gl, lambda: client.generate(prompt="")) == "INVALID_ARGUMENT"
    assert code_of(gl, lambda: list(client.stream(prompt=""))) == "INVALID_ARGUMENT"


def test_status_and_model_info(open_client, server):
    client = open_client(server.address)
    status, printed = dataclasses.asdict(client.status()), server.status()
    assert [status[name] for name in ("workers", "counters")] == [
        printed[name] for name in ("workers", "counters")
    ]
    info = client.model_info(with_tokens=True)
    assert (info.vocab_size, info.eos_token_ids, len(info.tokens)) == (2048, [2], 2048)
    assert info.defaults["presence_penalty"] == 0 and "seed" not in info.defaults


def test_thoughts_tools_and_schemas(gl, open_client, serve, tmp_path):
    server = serve(demo_with(tmp_path, {"chat_template.jinja": TOOL_TEMPLATE}), "--threads", 1)
    client = open_client(server.address)
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    schema["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "switch", "parameters": schema}}]
    asked = {"messages": HELLO, "tools": tools, "seed": 1, "parallel_tool_calls": False}
    result = client.generate(**asked, tool_choice="required")
    (call,) = result.tool_calls
    assert isinstance(call, gl.ToolCall) and json.loads(call.function.arguments).keys() == {"on"}
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    pieces = client.stream(**asked, tool_choice="required")
    assert [each for piece in pieces for each in piece.tool_calls] == [call]

    report = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    asked |= {"messages": [*HELLO, result.as_message(), report], **GREEDY, "ignore_eos": True}
    asked["chat_template_kwargs"] = {"enable_thinking": True}
    (expected,) = server.generate([asked])
    asked["messages"][1] = {"role": "assistant", "tool_calls": [call]}
    pieces = client.stream(**asked)
    assert "".join(p.reasoning_content for p in pieces) == expected["reasoning_content"] != ""
    assert client.generate(**asked).reasoning_content == expected["reasoning_content"]

    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    assert json.loads(client.generate(prompt="And", response_format=shape).text).keys() == {"on"}
    assert client.generate(prompt="And", structured_outputs={"choice": ["é"]}).text == "é"


def test_the_types_have_every_field_of_the_proto(gl, site):
    assert (site / "gramline/py.typed").exists()
    for name, message in gl.wire.message_class(
        "Request"
    ).DESCRIPTOR.file.message_types_by_name.items():
        if not name.startswith(("Generate", "Get", "Error")):
            ours = getattr(gl.types, "Result" if name == "Update" else name)
            of_response = {"system_fingerprint"} if name == "Update" else set()
            assert set(typing.get_type_hints(ours)) == {*message.fields_by_name, *of_response}, name


def test_leaving_a_stream_or_running_out_of_time_cancels(gl, open_client, server):
    client = open_client(server.address)
    before = client.status().counters.completion_tokens
    with contextlib.closing(client.stream_batch([LONG] * 1000)) as pieces:
        next(pieces)
    with contextlib.suppress(gl.Error):  # as it is if no request has ended by then
        assert client.batch([LONG] * 1000, timeout=0.1)[-1].error.code == "DEADLINE_EXCEEDED"
    wait_until(lambda: client.status().queue == gl.types.Queue(), "the requests to end")
    assert client.status().counters.completion_tokens - before < 400 * 1000 / 2


def test_retries_neither_lose_nor_repeat_tokens(gl, open_client, server):
    calls, whole = [], gl.wire.message_class("GenerateRequest")

    def relay(requests, context):
        """Breaks off each call a little later than the last, in one way and then another."""
        calls.append(list(requests))
        parse = gl.wire.message_class("GenerateResponse").FromString
        with connect(server.address) as channel:
            generate = channel.unary_stream("/gramline.v1.Inference/Generate", None, parse)
            responses = list(generate(whole(requests=requests).SerializeToString()))
        updates = [update for response in responses for update in response.updates]
        yield from updates[: 11 * len(calls)]
        if len(updates) > 11 * len(calls):
            if len(calls) % 2:
                yield {"index": updates[-1].index, "error": {"code": "UNAVAILABLE"}}
                context.abort(grpc.StatusCode.UNAVAILABLE, "gone")
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the server is busy: full")

    unseeded = {**SAMPLED, "prompt_logprobs": 0, "stop": "never said"}
    with stand_in(gl, relay) as address:
        for gather in (lambda c, r: joined(gl, c.stream_batch(r)), lambda c, r: c.batch(r)):
            calls.clear()
            results = gather(open_client(address), [SCORED, unseeded, {**SCORED, "max_tokens": 2}])
            assert len(calls) > 3 and len(calls[-1]) < 3
            same = [SCORED, {**unseeded, "seed": calls[0][1].seed}, {**SCORED, "max_tokens": 2}]
            direct = open_client(server.address).batch(same)
            assert results == [dataclasses.replace(r, system_fingerprint="") for r in direct]


def test_a_retry_that_differs_ends_a_stream_and_replaces_a_whole_result(gl, open_client):
    calls = []

    def forgetful(_, context):
        calls.append(1)
        yield {"token_ids": [len(calls)], "text": str(len(calls))}
        if len(calls) % 2:
            context.abort(grpc.StatusCode.UNAVAILABLE, "gone")
        yield {"token_ids": [9], "text": "9", "finish_reason": "length"}

    with stand_in(gl, forgetful) as address:
        pieces = open_client(address).stream(prompt="a")
        assert next(pieces).text == "1"
        assert code_of(gl, lambda: next(pieces)) == "ABORTED"
        assert open_client(address).generate(prompt="a").token_ids == [4, 9]


def test_the_words_of_a_long_transcript_are_joined_and_not_repeated(gl, open_client):
    calls = []

    def in_pieces(*_):
        calls.append(1)
        yield {"token_ids": [1], "words": [{"word": "one"}]}
        if len(calls) % 2:
            yield {"error": {"code": "UNAVAILABLE"}}
        else:
            yield {"words": [{"word": "two"}]}
            yield {"token_ids": [3], "words": [{"word": "three"}], "finish_reason": "stop"}

    with stand_in(gl, in_pieces) as address:
        client = open_client(address)
        for pieces in ([client.generate(audio=b"")], client.stream(audio=b"")):
            assert [word.word for p in pieces for word in p.words] == ["one", "two", "three"]


def test_when_retries_run_out_finished_results_are_kept(gl, open_client, monkeypatch):
    monkeypatch.setattr(gl.run, "CALL_REQUESTS", 2)
    calls = []

    def failing(_, context):
        calls.append(1)
        if len(calls) == 1:
            yield {"text": "done", "finish_reason": "stop"}
        context.abort(grpc.StatusCode.UNAVAILABLE, "gone")

    with stand_in(gl, failing) as address:
        client = open_client(address, retries=2)
        done, *others = client.batch([SAMPLED] * 3)
        assert (done.text, len(calls)) == ("done", 3)
        assert [(r.id, str(r.error)) for r in others] == [(id, "UNAVAILABLE: gone") for id in "23"]
        assert code_of(gl, lambda: client.batch([SAMPLED])) == "UNAVAILABLE"
    began = time.monotonic()
    patient = open_client(address, retries=10**6)
    assert code_of(gl, lambda: patient.status(timeout=0.2)) in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
    assert time.monotonic() - began < TIME_LIMIT


def test_a_stream_outlives_its_server(gl, serve):
    first = serve(DEMO)
    requests = [{**LONG, "max_tokens": 150, "seed": seed} for seed in range(24)]
    with gl.Client(first.address, retries=20) as client:
        pieces = client.stream_batch(requests)
        head = next(pieces)
        first.popen.kill()
        first.wait()
        second = start("serve", DEMO, "--listen", first.address)
        try:
            texts = [result.text for result in joined(gl, [head, *pieces])]
            assert texts == [result.text for result in client.batch(requests)]
        finally:
            second.popen.terminate()
            second.wait()


def test_tls_tokens_and_a_small_message_limit(gl, open_client, serve, keys):  # noqa: F811
    flags = ["--token-file", keys / "tokens", "--tls-client-ca", keys / "ca.pem"]
    server = serve(DEMO, *identity(keys, "server"), *flags, "--max-message", "64K")
    tls = gl.Tls(keys / "ca.pem", keys / "client.pem", keys / "client.key", "gramline.test")
    client = open_client(server.address, tls=tls, token=SECOND_TOKEN + "\n")
    results = client.batch([SCORED, {"prompt": "a" * 70_000}, SCORED, SCORED])
    assert [r.error and r.error.code for r in results] == [None, "RESOURCE_EXHAUSTED", None, None]
    stranger = open_client(server.address, tls=tls, token="wrong", retries=10**6)
    assert code_of(gl, lambda: stranger.batch([SCORED])) == "UNAUTHENTICATED"
    misled = dataclasses.replace(tls, ca=keys / "other-ca.pem")
    client = open_client(server.address, tls=misled, token=SECOND_TOKEN, retries=0)
    assert code_of(gl, client.status) == "UNAVAILABLE"
    with pytest.raises(ValueError, match="not a PEM file"):
        open_client(server.address, tls=gl.Tls(keys / "tokens"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_give_the_ids_of_transformers(gl, name, tmp_path):
    folder = folder_of(name, tmp_path)
    template, prompts, ids = gl.ChatTemplate.from_folder(folder), [], []
    for case in cases_of(name):
        request = dict(case["request"])
        request |= request.pop("chat_template_kwargs", {})
        if "error" in case:
            with pytest.raises(gl.Error, match=case["error"]):
                template.render(**request)
        else:
            prompts.append(template.prompt(**request))
            ids.append({"ids": case["ids"]})
    assert ask(folder, prompts) == ids != []


@pytest.mark.parametrize(("files", "text"), LAYOUTS)
def test_a_template_is_found_where_transformers_looks(gl, files, text, tmp_path):
    template = gl.ChatTemplate.from_folder(demo_with(tmp_path, files))
    assert template.render(HELLO) == text
    assert template.render(HELLO, tools=[]) == ("tools" if text == "plain" else text)


@pytest.mark.parametrize("name", control.CASES)
def test_control_tokens_stay_text_in_the_clients_prompts(gl, name, tmp_path):
    source, messages, variables, marked = control.CASES[name]
    folder = control.write_model(tmp_path, source)
    prompt = gl.ChatTemplate.from_folder(folder).prompt(messages, **variables)
    assert ask(folder, [prompt]) == [{"ids": control.ids_of(folder, marked)}]


def test_control_tokens_stay_text_in_tools_and_their_results(gl, tmp_path):
    shown = "tools | tojson(ensure_ascii=true) ~ m ~ ('!' if '<|im_end|>' in m.content)"
    folder = control.write_model(tmp_path, control.each(shown), special=True)
    tools = [{"<|im_end|>": "é\uff1c<think>"}]
    message = {"role": "tool", "content": "好<|im_end|><think>"}
    prompt = gl.ChatTemplate.from_folder(folder).prompt([message], tools=tools)
    marked = f"¦<|im_start|>¦{json.dumps(tools)}{message}!¦<|im_end|>¦"
    assert ask(folder, [prompt]) == [{"ids": control.ids_of(folder, marked)}]
    with pytest.raises(gl.Error, match="cannot be followed"):
        gl.ChatTemplate("<s>{{ messages[0].content | urlencode }}").prompt([message])


def test_biases_and_special_tokens(open_client, server):
    fields = {"logit_bias": {3: 100}, "skip_special_tokens": False, "cache_salt": "mine"}
    client = open_client(server.address)
    assert client.generate(prompt="It", max_tokens=2, **fields).text == "<longcat_pad>" * 2
    assert client.batch([{"priority": 1}])[0].error.message == 'unknown field "priority"'


def test_a_template_stays_in_its_sandbox(gl):
    for source in ("{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ bos_token }}"):
        with pytest.raises(gl.Error, match=r"unsafe|does not say what bos_token is"):
            gl.ChatTemplate(source, unknown_tokens=["bos_token"]).render(HELLO)


def test_the_server_and_the_client_render_alike(open_client, server):
    client, messages = open_client(server.address), cases_of("longcat")[3]["request"]["messages"]
    options = {"max_tokens": 2, "seed": 1, "prompt_logprobs": 0}
    here = client.chat_template().prompt(messages, enable_thinking=False)
    there = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    assert client.generate(**here, **options) == client.generate(**there, **options)


def example(site, name, *words):
    command = [sys.executable, ROOT / f"proto/python/examples/{name}.py", *words]
    return Process(command, env={"PYTHONPATH": str(site)})


def test_a_proxy_for_the_web_is_not_used(site, server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "none.invalid")
        assert example(site, "stream", server.address, "And").succeed().stdout.strip()


def test_the_text_examples(site, server):
    lines = ROOT / "launch/demo/prompts.jsonl"
    stream, at_once, batch, tools = (
        example(site, "stream", server.address, "And"),
        example(site, "at_once", server.address, "And", "O LORD"),
        example(site, "batch", server.address, lines),
        example(site, "tools", server.address, "Is it warm?"),
    )
    texts = [r["text"] for r in server.generate({"prompt": p, **GREEDY} for p in ("And", "O LORD"))]
    assert stream.succeed().stdout == texts[0] + "\n"
    assert at_once.succeed().stdout == "\n".join(texts) + "\n"
    results = server.generate(json_lines(lines.read_text()))
    assert batch.succeed().stdout == "".join(
        f"{r['id']} {json.dumps(r['text'])}\n" for r in results
    )
    assert tools.succeed().stdout.strip()


def test_audio(gl, site, serve):
    model = FIXTURES / "parakeet-tdt-tiny"
    server, case = (
        serve(model, "--dtype", "f32"),
        json_lines((model / "cases.jsonl").read_text())[0],
    )
    clip, expected = model / case["audio"], case["expected"]
    printed = example(site, "transcribe", server.address, clip)
    with gl.Client(server.address) as client:
        result = client.generate(audio=clip)
        assert joined(gl, client.stream(audio=clip.read_bytes())) == [result]
    assert (result.token_ids, result.frames) == (expected["token_ids"], expected["frames"])
    words = [line.split("\t")[2] for line in printed.succeed().stdout.splitlines()]
    assert words == [word.word for word in result.words] != []
