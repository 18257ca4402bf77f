"""OpenAI's own SDK against two stages, unchanged but for the base URL. Every body that it gets must
be valid by its types, with no conversion and no key that it does not know."""

import json
import re
import typing

import openai
import pydantic
import pytest
from chat_models import HELLO, TOOL_TEMPLATE, demo_with
from harness import ROOT, Server
from http_util import HTTP, api_address
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

# The SDK calls completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SAMPLED = {"temperature": 1, "seed": 3}
ENDLESS = {"extra_body": {"ignore_eos": True}}
OUR_KEYS = {"token_ids", "reasoning_content", "reasoning"}
TYPES = {
    "text_completion": Completion,
    "chat.completion": ChatCompletion,
    "chat.completion.chunk": ChatCompletionChunk,
    "response": Response,
}
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent, config={"defer_build": True})


class Order(pydantic.BaseModel):
    colour: typing.Literal["red", "blue"]
    urgent: bool


TOOL = openai.pydantic_function_tool(Order, name="save")


def unknown_keys(value):
    if isinstance(value, list):
        return {key for item in value for key in unknown_keys(item)}
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return set(value.model_extra) | unknown_keys(list(vars(value).values()))


def validate(body):
    """The SDK's types forget the nulls that OpenAI sends in a completion: of `finish_reason` before
    a stream's end, and of the scores of an echo's first token."""
    for choice in body["choices"] if body.get("object") == "text_completion" else ():
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        for name in ("token_logprobs", "top_logprobs") if choice["logprobs"] else ():
            if choice["logprobs"][name][:1] == [None]:
                del choice["logprobs"][name][0]
    kind = TYPES.get(body.get("object"))
    check = kind.model_validate_json if kind else EVENTS.validate_json
    assert unknown_keys(check(json.dumps(body), strict=True)) <= OUR_KEYS


def validate_all(response):
    response.read()
    if response.status_code != 200:
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    elif response.headers["content-type"].startswith("text/event-stream"):
        events = re.findall(r"(?:event: (.+)\n)?data: (.+)\n\n", response.text)
        for number, (name, data) in enumerate(events if events[0][0] else events[:-1]):
            body = json.loads(data)
            assert not name or (name, number) == (body["type"], body["sequence_number"])
            validate(body)
        assert events[0][0] or events[-1] == ("", "[DONE]")
    else:
        validate(response.json())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = demo_with(tmp_path_factory.mktemp("sdk"), {"chat_template.jinja": TOOL_TEMPLATE})
    flags = ["--stages", 2, "--threads", 1, *HTTP, "--served-model-name", "m"]
    with Server(model, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def sdk(server):
    http = openai.DefaultHttpxClient(event_hooks={"response": [validate_all]}, trust_env=False)
    options = {"api_key": "none", "max_retries": 0, "http_client": http}
    with openai.OpenAI(base_url=f"http://{api_address(server)}/v1", **options) as client:
        yield client


def test_a_chat_is_the_same_whole_streamed_and_over_grpc(sdk, server):
    asked = {"messages": HELLO, "max_tokens": 12, "stop": ["the end"], **SAMPLED}
    native = server.generate(
        {**asked, "seed": s, "logprobs": 0, "ignore_eos": True} for s in (3, 4)
    )
    asked |= {"model": "m", "n": 2, "logprobs": True, "top_logprobs": 2, **ENDLESS}
    whole = sdk.chat.completions.create(**asked)
    chunks = list(
        sdk.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    )
    for choice, expected in zip(whole.choices, native, strict=True):
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert (
            "".join(c.delta.content for c in pieces) == choice.message.content == expected["text"]
        )
        assert [c.delta.role for c in pieces] == ["assistant"] + [None] * 12
        assert [c.finish_reason for c in pieces] == [None] * 12 + ["length"]
        assert [entry for c in pieces for entry in c.logprobs.content] == choice.logprobs.content
        assert [entry.logprob for entry in choice.logprobs.content] == expected["logprobs"]
    assert [chunk.usage for chunk in chunks[:-1]] == [None] * 26 and chunks[-1].choices == []
    totals = {(u.prompt_tokens, u.completion_tokens) for u in (whole.usage, chunks[-1].usage)}
    assert totals == {(native[0]["usage"]["prompt_tokens"], 24)}
    assert len({chunk.id for chunk in chunks} | {whole.id}) == 2
    names = {(each.model, each.system_fingerprint) for each in (whole, *chunks)}
    assert names == {("m", server.status()["system_fingerprint"])}


def test_cached_tokens_are_counted(sdk):
    asked = {"model": "m", "prompt": list(range(100, 200)), "max_tokens": 1}
    first, second = (sdk.completions.create(**asked).usage.prompt_tokens_details for _ in "ab")
    assert first.cached_tokens == 0 < second.cached_tokens < 100


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_is_the_same_whole_and_streamed(sdk, server, max_tokens):
    prompts, asked = [[5, 9, 300], list(range(40, 400))], {"max_tokens": max_tokens, **SAMPLED}
    scored = {"prompt_logprobs": 0, "logprobs": 0, "ignore_eos": True, **asked}
    native = server.generate({"prompt_ids": ids, **scored} for ids in prompts)
    asked |= {"model": "m", "prompt": prompts, "echo": True, "logprobs": 1, **ENDLESS}
    whole = sdk.completions.create(**asked)
    chunks = list(sdk.completions.create(**asked, stream=True))
    for choice, expected in zip(whole.choices, native, strict=True):
        assert choice.logprobs.token_logprobs == expected["prompt_logprobs"] + expected["logprobs"]
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in pieces) == choice.text
        for name, column in choice.logprobs:
            assert [value for c in pieces for value in getattr(c.logprobs, name)] == column


def test_thoughts_come_apart_from_the_text(sdk):
    asked = {"model": "m", "messages": HELLO, "max_tokens": 6, "reasoning_effort": "low", **SAMPLED}
    whole = sdk.chat.completions.create(**asked, **ENDLESS)
    message, count = (
        whole.choices[0].message,
        whole.usage.completion_tokens_details.reasoning_tokens,
    )
    assert message.content == "" and message.reasoning == message.reasoning_content != ""
    deltas = [
        c.choices[0].delta for c in sdk.chat.completions.create(**asked, **ENDLESS, stream=True)
    ]
    assert "".join(getattr(d, "reasoning_content", "") for d in deltas) == message.reasoning
    hidden = sdk.chat.completions.create(**asked, extra_body={"include_reasoning": False})
    assert hidden.choices[0].message.model_extra == {}

    asked = {"model": "m", "input": "Hello", "max_output_tokens": 6, "reasoning": {"effort": "low"}}
    *_, last = sdk.responses.create(
        **asked, stream=True, extra_body={"ignore_eos": True, **SAMPLED}
    )
    assert [item.content[0].text for item in last.response.output] == [message.reasoning]
    assert last.response.output[0].type == "reasoning"
    assert last.response.usage.output_tokens_details.reasoning_tokens == count == 6


def test_parse_gives_a_pydantic_model(sdk):
    chat = sdk.chat.completions.parse(model="m", messages=HELLO, response_format=Order, **SAMPLED)
    with sdk.responses.stream(
        model="m", input="Hello", text_format=Order, extra_body=SAMPLED
    ) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Order)
    assert response.output_parsed == chat.choices[0].message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(model="m", messages=HELLO, response_format=Order, max_tokens=2)


def test_a_tool_loop_is_the_same_in_chat_and_in_responses(sdk):
    asked = {"model": "m", "parallel_tool_calls": False, "extra_body": SAMPLED}
    chat = {"tools": [TOOL], **asked}
    choice = {"type": "function", "function": {"name": "save"}}
    (whole,) = sdk.chat.completions.parse(messages=HELLO, tool_choice=choice, **chat).choices
    with sdk.chat.completions.stream(messages=HELLO, tool_choice=choice, **chat) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,), (streamed_call,) = whole.message.tool_calls, streamed.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Order)
    assert streamed_call.function.model_dump() == call.function.model_dump()
    assert (whole.finish_reason, streamed.finish_reason) == ("stop", "stop")
    assert whole.message.content is None
    result = {"role": "tool", "tool_call_id": call.id, "content": "Saved."}
    answer, again = (
        sdk.chat.completions.create(messages=[*HELLO, c.message, result], max_tokens=8, **chat)
        for c in (whole, streamed)
    )
    assert answer.choices == again.choices

    flat = {"tools": [{"type": "function", **TOOL["function"]}], **asked}
    choice = {"type": "function", "name": "save"}
    with sdk.responses.stream(input=HELLO, tool_choice=choice, **flat) as stream:
        (item,) = stream.get_final_response().output
    assert (item.name, item.arguments) == ("save", call.function.arguments)
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Saved."}
    response = sdk.responses.create(input=[*HELLO, item, result], max_output_tokens=8, **flat)
    assert response.output_text == answer.choices[0].message.content
    assert response.usage.input_tokens == answer.usage.prompt_tokens


def test_a_response_is_the_same_whole_and_streamed(sdk, server):
    turns = [("system", "Be brief."), ("user", "a\nb"), ("assistant", "Yes."), ("user", "Go on.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    extra = {"ignore_eos": True, **SAMPLED}
    (native,) = server.generate([{"messages": messages, "max_tokens": 5, **extra}])
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Yes."}],
        },
        messages[-1],
    ]
    asked = {"model": "m", "input": items, "instructions": "Be brief.", "max_output_tokens": 5}
    asked |= {"metadata": {"team": "a"}, "store": True, "extra_body": extra}
    whole, events = sdk.responses.create(**asked), list(sdk.responses.create(**asked, stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * len(deltas),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    for response in (whole, events[-1].response):
        assert response.output_text == "".join(deltas) == native["text"]
        assert response.incomplete_details.reason == "max_output_tokens"
        assert (response.metadata, response.usage.output_tokens) == ({"team": "a"}, 5)


def test_fields_that_ask_for_nothing_change_nothing(sdk):
    asked = {"model": "m", "messages": HELLO, "max_tokens": 4, **SAMPLED}
    idle = {"priority": 3, "user": "me", "store": True, "bad_words": [], "suffix": None}
    idle |= {"use_beam_search": False, "tools": [], "tool_choice": "auto", "length_penalty": 1.0}
    idle |= {"add_generation_prompt": True, "response_format": {"type": "text"}}
    plain = sdk.chat.completions.create(**asked)
    assert sdk.chat.completions.create(**asked, extra_body=idle).choices == plain.choices
    bare = sdk.chat.completions.create(**asked, extra_body={"add_generation_prompt": False})
    assert bare.usage.prompt_tokens < plain.usage.prompt_tokens
    guided = sdk.chat.completions.create(**asked, extra_body={"guided_choice": ["a", "b"]})
    assert guided.choices[0].message.content in ("a", "b")


def test_every_field_of_the_sdk_is_known_and_in_the_manual(sdk):
    manual = (ROOT / "docs/reference/api.md").read_text()
    for create, types, usual in [
        (sdk.chat.completions.create, openai.types.chat, {"messages": HELLO, "max_tokens": 1}),
        (sdk.completions.create, openai.types, {"prompt": "a", "max_tokens": 1}),
        (sdk.responses.create, openai.types.responses, {"input": "a", "max_output_tokens": 1}),
    ]:
        kind = getattr(types, "ResponseCreateParams", None) or types.CompletionCreateParams
        names = typing.get_args(kind)[0].__annotations__.keys() - {"model"}
        assert len(names) > 15
        for name in names:
            assert re.search(rf"`{name}[`.]", manual), name
            try:
                create(model="m", **usual, extra_body={name: [[]]})
            except openai.BadRequestError as error:
                assert "unknown field" not in error.message, name


def test_errors_name_their_cause(sdk):
    chat, response = sdk.chat.completions.create, sdk.responses.create
    picture = [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]
    for create, fields, cause, param in [
        (chat, {"temperature": -1}, "temperature is -1", "temperature"),
        (chat, {"max_tokens": 10**6, "stream": True}, "max_tokens is 1000000", "max_tokens"),
        (chat, {"bad_words": ["a"]}, "bad_words is not supported", "bad_words"),
        (chat, {"reasoning_effort": "some"}, "must be one of", "reasoning_effort"),
        (chat, {"stream": "yes"}, "stream must be true or false", "stream"),
        (chat, {"temprature": 1}, 'did you mean "temperature"', None),
        (response, {"previous_response_id": "r"}, "is not supported", "previous_response_id"),
        (response, {"prompt": {"id": "p"}}, "prompt is not supported", "prompt"),
        (response, {"tools": [{"type": "web_search"}]}, '"web_search"', "tools"),
        (response, {"text": {"verbosity": "low"}}, "text.verbosity is not supported", None),
        (response, {"input": picture}, 'input[0].content[0] is of type "input_image"', None),
        (response, {"input": [{"type": "item_reference"}]}, '"item_reference"', None),
        (response, {"input": [{"type": "function_call"}]}, "needs call_id", None),
    ]:
        usual = {"messages": HELLO} if create is chat else {"input": "Hello"}
        with pytest.raises(openai.BadRequestError) as raised:
            create(model="m", **usual, extra_body=fields)
        assert cause in raised.value.body["message"]
        assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)
    with pytest.raises(openai.NotFoundError):
        chat(model="other", messages=HELLO)
