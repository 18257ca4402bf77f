"""`messages` on the server, against the ids of transformers' apply_chat_template."""

import pytest
from chat_models import CHATML, HELLO, LAYOUTS, TEMPLATES, ask, cases_of, demo_with, folder_of
from harness import as_batch, gramline


@pytest.mark.parametrize("template", TEMPLATES)
def test_ids_are_those_of_transformers(template, tmp_path):
    cases = cases_of(template)
    answers = ask(folder_of(template, tmp_path), [case["request"] for case in cases])
    assert len(cases) >= 12
    for case, answer in zip(cases, answers, strict=True):
        if "tools" in case["request"] and template == CHATML:
            assert "the chat template in tokenizer_config.json drops tools" in answer["error"]
        elif "error" in case:
            assert answer["error"].endswith(f"refuses this conversation: {case['error']}")
        else:
            assert answer == {"ids": case["ids"]}, case["request"]


def test_a_conversation_runs_as_its_ids_do(tmp_path):
    case = cases_of("longcat")[3]
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 1, "prompt_logprobs": 0, "id": 1}
    long = {"messages": [{"role": "user", "content": "word " * 600}]}
    batch = as_batch([case["request"] | options, long, {"prompt_ids": case["ids"], **options}])
    run = gramline("run", folder_of("longcat", tmp_path), "--input", "-", stdin=batch)
    by_messages, refused, by_ids = run.results
    assert by_messages == by_ids
    assert by_ids["usage"]["prompt_tokens"] == len(case["ids"])
    assert "messages has" in refused["error"]["message"]
    assert "the context (--max-context) holds 512" in refused["error"]["message"]


def test_the_leading_token_can_be_asked_for_or_left_out(tmp_path):
    folder = demo_with(tmp_path, {"chat_template.jinja": "{{ messages[0].content }}"})
    requests = [
        request | {"add_special_tokens": choice}
        for request in ({"prompt": "Hello"}, {"messages": HELLO})
        for choice in (None, True, False)
    ]
    ids = [answer["ids"] for answer in ask(folder, requests)]
    bare = ids[2]
    assert 1 not in bare
    assert ids == [[1, *bare], [1, *bare], bare, bare, [1, *bare], bare]


def test_messages_as_other_tools_save_them(tmp_path):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    saved = {"content": parts, "role": "user", "refusal": None, "tool_calls": []}
    plain = {"role": "user", "content": "Hel\nlo"}
    first, second = ask(folder_of("qwen", tmp_path), [{"messages": [saved]}, {"messages": [plain]}])
    assert first["ids"] == second["ids"]


@pytest.mark.parametrize(("files", "text"), LAYOUTS)
def test_the_template_is_found_where_transformers_looks(files, text, tmp_path):
    requests = [{"messages": HELLO}, {"prompt": text, "add_special_tokens": False}]
    found, expected = ask(demo_with(tmp_path, files), requests)
    assert found["ids"] == expected["ids"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "this model has no chat template"),
        (
            {"chat_template.jinja": "\n{{ messages | pprint }}"},
            "line 2 of the chat template has the",
        ),
        ({"chat_template.jinja": "{% include 'other' %}"}, '"include" in that place'),
        ({"chat_template.jinja": "{% if x %}"}, "its end in that place"),
        (
            {"chat_template.jinja": "{{ bos_token }}"},
            "has bos_token, which the server does not know",
        ),
        ({"chat_template.jinja": "{# nothing #}"}, "the prompt is empty"),
        ({"chat_template.jinja": b"caf\xe9"}, "chat_template.jinja as UTF-8 text"),
    ],
)
def test_a_template_that_is_not_known_is_refused_and_prompts_still_work(files, cause, tmp_path):
    refused, served = ask(demo_with(tmp_path, files), [{"messages": HELLO}, {"prompt": "Hello"}])
    assert cause in refused["error"]
    assert served["ids"]


def test_bad_conversations_are_refused_by_name(tmp_path):
    image = [{"type": "image_url", "image_url": {"url": "a.png"}}]
    bad = [
        ({"messages": []}, "the prompt is empty or missing"),
        ({"messages": HELLO[0]}, "messages is an object, but must be a list"),
        ({"messages": [*HELLO, "Hi"]}, 'messages[1] is "Hi", but'),
        ({"messages": [{"role": "User", "content": "Hi"}]}, "messages[0].role must be"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role must be"),
        ({"messages": [{"role": "user"}]}, "messages[0] has no content"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content is 5, but"),
        ({"messages": [{"role": "user", "content": image}]}, "messages[0].content[0] must be"),
        ({"messages": HELLO, "prompt": "Hi"}, "give messages or prompt, but not both"),
        ({"messages": HELLO, "prompt_ids": [1]}, "give messages or prompt_ids, but not both"),
        ({"messages": HELLO, "chat_template_kwargs": "a"}, "but must be an object"),
        ({"messages": HELLO, "chat_template_kwargs": {"tools": [1]}}, "kwargs has tools"),
        ({"messages": HELLO, "chat_template_kwargs": {"messages": []}}, "kwargs has messages"),
        ({"prompt": "Hi", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs needs messages"),
    ]
    answers = ask(folder_of("longcat", tmp_path), [request for request, _ in bad])
    for (request, cause), answer in zip(bad, answers, strict=True):
        assert cause in answer["error"], request
