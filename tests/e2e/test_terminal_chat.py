"""`gramline chat`, against a stand-in that can say anything, and with a model of its own."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from chat_models import demo_with
from google.protobuf import message_factory
from grpc_client import SERVICE, from_proto
from harness import TIME_LIMIT, gramline, run_batch, start, wait_until
from test_submit_prompt import packed

DONE = {"finish_reason": "stop", "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}And"
BATCH = message_factory.GetMessageClass(
    from_proto().FindMessageTypeByName("gramline.v1.GenerateRequest")
)


@contextlib.contextmanager
def stand_in(*answers):
    """Yields its address and the requests. An answer that does not end waits to be cancelled."""
    requests, answers = [], iter(answers)

    def generate(batch, context):
        requests.append(BATCH.FromString(batch).requests[0])
        over = threading.Event()
        context.add_callback(over.set)
        for update in (updates := next(answers)):
            yield packed("GenerateResponse", updates=[update])
        if not {"usage", "error"} & updates[-1].keys():
            over.wait(TIME_LIMIT)

    info = packed("ModelInfo", max_context=100)
    methods = {
        "Generate": grpc.unary_stream_rpc_method_handler(generate),
        "GetModelInfo": grpc.unary_unary_rpc_method_handler(lambda *_: info),
    }
    server = grpc.server(ThreadPoolExecutor(2))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", requests
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def at_a_keyboard(*words):
    """Yields the chat, and a function that types at its next prompt."""
    keyboard, terminal = os.openpty()
    launcher = ("sh", "-c", 'exec "$@" <"$0"', os.ttyname(terminal))
    chat, prompts = start("chat", *words, launcher=launcher), []

    def type_in(keys):
        wait_until(lambda: chat.stderr.count("> ") > len(prompts), "a prompt")
        prompts.append(os.write(keyboard, keys))

    try:
        yield chat, type_in
    finally:
        chat.popen.kill()
        chat.wait()
        os.close(keyboard)
        os.close(terminal)


def said(request):
    return [message.content for message in request.messages]


@pytest.fixture
def model(tmp_path):
    return demo_with(tmp_path, {"chat_template.jinja": TEMPLATE})


def test_history_flags_reasoning_and_escapes():
    first = [{"reasoning_content": "hm\x1b[2J"}, {"text": "a\x1b]0;b\x07\x9b\r\n"}, DONE]
    refused = [{"error": {"code": "INVALID_ARGUMENT", "message": "too \x1b long"}}]
    rest = [[{"text": text, **DONE}] for text in "cd"]
    flags = ("--system", "s", "--temperature", 0.5, "--top-k", 3, "--seed", 7, "--adapter", "12")
    with stand_in(first, refused, *rest) as (address, requests):
        typed = "one\r\n\ntwo\nthree\\\nlines\n/clear\nfour"
        chat = gramline("chat", "--server", address, *flags, stdin=typed)
    assert (chat.returncode, chat.stdout) == (1, "a ]0;b   \n\nc\nd\n")
    assert "[thinking]\nhm [2J\n[end of thinking]\n" in chat.stderr and "\x1b" not in chat.stderr
    assert "long; /clear starts a new conversation" in chat.stderr
    opening = ["s", "one", first[1]["text"]]
    assert [said(request) for request in requests] == [
        opening[:2],
        [*opening, "two"],
        [*opening, "three\nlines"],
        ["s", "four"],
    ]
    last = requests[2]
    assert [message.role for message in last.messages] == ["system", "user", "assistant", "user"]
    assert (last.temperature, last.top_k, last.seed, last.adapter) == (0.5, 3, 7, "12")
    assert last.separate_reasoning and last.fill_context


def test_ctrl_c_stops_an_answer_and_ctrl_d_ends():
    with (
        stand_in([{"text": "Once"}], [{"text": "upon", **DONE}]) as (address, requests),
        at_a_keyboard("--server", address) as (chat, type_in),
    ):
        type_in(b"one\n")
        wait_until(lambda: chat.stdout == "Once", "the answer's start")
        chat.popen.send_signal(signal.SIGINT)
        type_in(b"")
        chat.popen.send_signal(signal.SIGINT)
        type_in(b"two\n")
        type_in(b"\x04")
        assert chat.succeed().stdout == "Once\nupon\n"
    assert said(requests[1]) == ["one", "Once", "two"]


def test_a_model_of_its_own_answers_until_the_context_is_full(model):
    flags = ("--device", "cpu", "--threads", 1, "--max-context", 32)
    asked = {"messages": [{"role": "user", "content": "Thus"}], "fill_context": True}
    (result,) = run_batch(model, [asked | {"temperature": 0}], *flags)
    assert result["finish_reason"] == "length"
    with at_a_keyboard(model, *flags, "--temperature", 0) as (chat, type_in):
        for keys in (b"Thus\n", b"More\n", b"/clear\n", b"Thus\n", b""):
            type_in(keys)
        chat.popen.send_signal(signal.SIGTERM)
        assert (chat.wait().returncode, chat.stdout) == (1, (result["text"] + "\n") * 2)
        assert chat.stderr.count("the context of 32 tokens is full; /clear") == 2
        assert "the context (--max-context) holds 32" in chat.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--temperature", "hot"), "temperature is"),
        (("--top-p", "2"), "top_p is 2"),
        (("--workers", "2"), "give either MODEL"),
        (("--tls",), "give either MODEL"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(words, message):
    model = () if "--workers" in words else ("./absent",)
    chat = gramline("chat", *model, *words)
    assert chat.returncode == 2 and message in chat.stderr
