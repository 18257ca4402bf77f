"""Lines of OpenAI's Batch API, held to the results of the same requests in Gramline's format."""

import json
import shutil
import time

import pytest
from harness import DEMO, FIXTURES, Server, as_batch, gramline, json_lines, run_batch, start
from tokenizers import Tokenizer

CHATML = (
    "{% for message in messages %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] "
    "+ '<|im_end|>' + '\n'}}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\n' }}{% endif %}"
)
FLAGS = ["--no-prefix-cache", "--threads", 1, "--max-context", 320]
MESSAGES = [{"role": "user", "content": "Who is there?"}]
NO_DETAILS = {
    "prompt_tokens_details": {"cached_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 0},
}
TOKENIZER = Tokenizer.from_file(str(DEMO / "tokenizer.json"))


def line(url, name, body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def completion(name="c", **body):
    return line("/v1/completions", name, body)


def chat(name="c", **body):
    return line("/v1/chat/completions", name, {"messages": MESSAGES, **body})


def body_of(result):
    assert result["error"] is None and result["response"]["status_code"] == 200
    return result["response"]["body"]


def timeless(results):
    for result in results:
        result["response"]["body"].pop("created", None)
    return results


def names(ids):
    return [TOKENIZER.decode([token]) for token in ids]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(DEMO, tmp_path_factory.mktemp("openai") / "model")
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *FLAGS) as running:
        yield running


def test_a_completion(server):
    asked = {"prompt": "It was a", "seed": 1, "ignore_eos": True}
    idle = {"user": "me", "stream": False, "n": 1.0, "logit_bias": {}, "stop": None, "best_of": 1}
    result, native = server.generate([completion(**asked, **idle), {**asked, "max_tokens": 16}])
    assert abs(body_of(result).pop("created") - time.time()) < 600
    choice = {"index": 0, "text": native["text"], "logprobs": None, "finish_reason": "length"}
    prompt_tokens = native["usage"]["prompt_tokens"]
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 16, **NO_DETAILS}
    body = {
        "id": "cmpl-1",
        "object": "text_completion",
        "model": "any",
        "system_fingerprint": server.status()["system_fingerprint"],
        "choices": [{**choice, "token_ids": native["token_ids"]}],
        "usage": {**usage, "total_tokens": prompt_tokens + 16},
    }
    response = {"status_code": 200, "request_id": "req_1", "body": body}
    assert result == {"id": "batch_req_1", "custom_id": "c", "response": response, "error": None}


def test_a_chat_completion(server):
    asked = {"messages": MESSAGES, "temperature": 0, "ignore_eos": True}
    result, unlimited, native = server.generate(
        [
            chat(**asked, max_completion_tokens=4, logprobs=True, top_logprobs=2),
            chat(**asked, logprobs=False),
            {**asked, "max_tokens": 4, "logprobs": 2},
        ]
    )
    assert body_of(result)["object"] == "chat.completion"
    (choice,) = body_of(result)["choices"]
    assert choice["message"] == {"role": "assistant", "content": native["text"], "refusal": None}
    scored = choice["logprobs"]["content"]
    assert [entry["logprob"] for entry in scored] == native["logprobs"]
    assert [entry["token"] for entry in scored] == names(native["token_ids"])
    assert bytes(byte for entry in scored for byte in entry["bytes"]).decode() == native["text"]
    assert [[(e["token"], e["logprob"]) for e in entry["top_logprobs"]] for entry in scored] == [
        [(*names([e["token_id"]]), e["logprob"]) for e in row] for row in native["top_logprobs"]
    ]
    assert body_of(unlimited)["usage"]["total_tokens"] == 320
    assert body_of(unlimited)["choices"][0]["logprobs"] is None


def test_several_prompts_and_choices(server):
    prompts, asked = [[5, 9], [7]], {"max_tokens": 3, "ignore_eos": True}
    result, *native = server.generate(
        [completion(prompt=prompts, n=2, seed=4, **asked)]
        + [{"prompt_ids": ids, "seed": seed, **asked} for ids in prompts for seed in (4, 5)]
    )
    body = body_of(result)
    assert [(c["index"], c["text"]) for c in body["choices"]] == [
        (index, answer["text"]) for index, answer in enumerate(native)
    ]
    assert (
        body["usage"]
        == {"prompt_tokens": 3, "completion_tokens": 12, "total_tokens": 15} | NO_DETAILS
    )


def test_echo_scores_the_prompt(server):
    ids = TOKENIZER.encode("It was 😀", add_special_tokens=False).ids
    asked = {"max_tokens": 1, "temperature": 0, "logprobs": 1}
    scored, echoed, native = server.generate(
        [
            completion(prompt=ids, echo=True, **asked),
            completion(prompt="It was", echo=True, max_tokens=0),
            {"prompt_ids": ids, "prompt_logprobs": 1, **asked},
        ]
    )
    assert body_of(echoed)["choices"][0]["text"] == "It was"
    (choice,) = body_of(scored)["choices"]
    assert choice["text"] == "It was 😀" + native["text"]
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"] == native["prompt_logprobs"] + native["logprobs"]
    assert logprobs["tokens"][:2] == ["It", " was"] and "bytes:\\xf0" in logprobs["tokens"]
    assert logprobs["text_offset"][:3] == [0, 2, 6] and logprobs["text_offset"][-1] == 8
    first, *rest = logprobs["top_logprobs"]
    own = [row[token] for row, token in zip(rest, logprobs["tokens"][1:], strict=True)]
    assert [first, *own] == logprobs["token_logprobs"]
    assert max(rest[0].values()) == native["prompt_top_logprobs"][1][0]["logprob"]


def test_a_text_is_scored_as_its_ids_are(server):
    text, asked = "It was a dark and", {"max_tokens": 0, "echo": True, "logprobs": 1}
    listed = {"max_tokens": 1, "prompt_logprobs": 2}
    of_text, of_ids, of_chat, native = server.generate(
        [
            completion(prompt=text, **asked),
            completion(prompt=TOKENIZER.encode(text).ids, **asked),
            chat(return_token_ids=True, **listed),
            {"messages": MESSAGES, "return_prompt_token_ids": True, **listed},
        ]
    )
    assert body_of(of_text)["choices"] == body_of(of_ids)["choices"]
    ids = native["prompt_token_ids"]
    assert body_of(of_chat)["prompt_token_ids"] == ids and "Who is there?" in TOKENIZER.decode(ids)
    first, *rows = body_of(of_chat)["prompt_logprobs"]
    own = [row[str(token)]["logprob"] for row, token in zip(rows, ids[1:], strict=True)]
    assert [first, *own] == native["prompt_logprobs"]
    assert [
        {entry["rank"]: int(key) for key, entry in row.items() if entry["rank"]} for row in rows
    ] == [
        {1: best["token_id"], 2: second["token_id"]}
        for best, second in native["prompt_top_logprobs"][1:]
    ]


def test_the_stop_can_stay_in_the_text(server):
    asked = {"prompt": "It was a", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    (whole,) = server.generate([asked])
    text, first = whole["text"], whole["token_ids"][0]
    stops = [{"stop": text[5:9]}, {"stop_token_ids": [first]}]
    results = server.generate(
        completion(**asked, **stop, include_stop_str_in_output=True) for stop in stops
    )
    assert [body_of(r)["choices"][0]["text"] for r in results] == [text[:9], *names([first])]


def test_truncation_keeps_a_prompts_last_tokens(server):
    text, asked = "It was a dark night. " * 900, {"max_tokens": 3, "temperature": 0, "logprobs": 0}
    ids = TOKENIZER.encode(text).ids
    for most, kept in ((5, 5), (-1, 320 - 3)):
        cut = {"truncate_prompt_tokens": most, **asked}
        lines = [{"prompt": text, **cut}, {"prompt_ids": ids, **cut}]
        *results, expected = server.generate([*lines, {"prompt_ids": ids[-kept:], **asked}])
        assert [{**result, "id": "3"} for result in results] == [expected] * 2
    short, zero = (completion(prompt=[5, 9], truncate_prompt_tokens=most) for most in (9, 0))
    whole, refused = server.submit([short, zero]).wait().results
    assert body_of(whole)["usage"]["prompt_tokens"] == 2
    assert refused["response"]["body"]["error"]["param"] == "truncate_prompt_tokens"


def test_a_response_is_a_chat_completion_in_another_shape(server):
    asked = {"temperature": 0, "ignore_eos": True}
    body = {"input": MESSAGES, "instructions": "Be brief.", "max_output_tokens": 4, **asked}
    messages = [{"role": "system", "content": "Be brief."}, *MESSAGES]
    result, native = server.generate(
        [line("/v1/responses", "r", body), {"messages": messages, "max_tokens": 4, **asked}]
    )
    (item,) = body_of(result)["output"]
    assert item["content"][0]["text"] == native["text"] and item["status"] == "incomplete"
    assert body_of(result)["usage"]["input_tokens"] == native["usage"]["prompt_tokens"]


def test_model_chooses_an_adapter_if_it_names_one(serve):
    flags = [FIXTURES / "llama-tiny", f"--lora=broad={FIXTURES}/lora/llama-tiny/broad"]
    asked = {"max_tokens": 2, "temperature": 0, "logprobs": 0}
    batch = [completion(prompt=[5, 9], model=name, **asked) for name in ("broad", "llama-tiny")]
    batch += [{"prompt_ids": [5, 9], "adapter": name, **asked} for name in ("broad", None)]
    for results in (run_batch(flags[0], batch, flags[1]), serve(*flags).generate(batch)):
        got = [body_of(r)["choices"][0]["logprobs"]["token_logprobs"] for r in results[:2]]
        assert got == [result["logprobs"] for result in results[2:]] and got[0] != got[1]


def test_beside_adapters_any_other_name_must_be_the_models(serve, tmp_path):
    folder = tmp_path / "models--org--tiny/snapshots/0a1b"
    shutil.copytree(FIXTURES / "llama-tiny", folder)
    (tmp_path / "typed").symlink_to(folder)
    flags = [f"{tmp_path}/typed/", f"--lora=sql={FIXTURES}/lora/llama-tiny/broad"]
    good = [flags[0], "typed", str(folder), "0a1b", "org/tiny", "sql", None]
    bad = ["sql-v2", "SQL", "tiny", "a1b", "", 5, "sql\0"]
    batch = [completion(prompt=[5, 9], model=name, max_tokens=1) for name in good + bad]
    here = gramline("run", *flags, "--input", "-", stdin=as_batch(batch))
    for results in (here.results, serve(*flags).submit(batch).wait().results):
        assert [r["response"]["status_code"] for r in results] == [200] * 7 + [400] * 7
        assert results[7]["response"]["body"]["error"]["message"] == (
            f'line 8: model is "sql-v2", but must be "{flags[0]}" '
            'or an adapter that --lora loaded: "sql"'
        )


def test_without_adapters_a_model_that_is_no_string_is_ignored(server, tmp_path):
    batch, output = tmp_path / "batch.jsonl", tmp_path / "results.jsonl"
    files = ["--server", server.address, "--input", batch, "--output", output, "--resume"]
    for models in ([None], [5, ["m"], "m\0"]):
        batch.write_text(as_batch([completion(prompt="It", model=m, max_tokens=1) for m in models]))
        done = start("submit", *files).succeed()
    assert "has 1 result" in done.stderr and "3 requests, 0 failed" in done.stderr


def test_bad_lines_fail_alone(server):
    bad = {
        "url is /v1/embeddings, but": line("/v1/embeddings", "c", {"input": "a"}),
        "method must be POST": {**chat(), "method": "GET"},
        "needs custom_id, url and an object as its body": {"custom_id": "c", "prompt": "a"},
        'did you mean "method"?': {**chat(), "metod": "POST"},
        'did you mean "max_completion_tokens"?': chat(max_completion_token=1),
        "functions is not supported": chat(functions=[{"name": "f"}]),
        "use_beam_search is not supported": chat(use_beam_search=True),
        "top_logprobs needs": chat(top_logprobs=1),
        "needs messages": chat(messages=None),
        "needs a prompt": completion(),
        "echo cannot go with": completion(prompt="a", echo=True, truncate_prompt_tokens=1),
        "n is 0, but": completion(prompt="a", n=0),
        "may ask for 1024 choices": completion(prompt=["a", "b"], n=1000),
        "prompt_ids[0] is 9999, but": completion(prompt=[[1], [9999]]),
    }
    text = as_batch(bad.values()) + "{oops\n" + as_batch([chat(max_tokens=1)])
    done = gramline("submit", "--server", server.address, "--input", "-", stdin=text)
    *failed, served = done.results
    assert done.returncode == 1 and body_of(served)["usage"]["completion_tokens"] == 1
    assert [result["custom_id"] for result in failed] == ["c"] * len(bad) + ["15"]
    for result, cause in zip(failed, [*bad, "line 15: not valid JSON"], strict=True):
        assert result["response"]["status_code"] == 400 and cause in result["error"]["message"]
        assert result["response"]["body"]["error"]["message"] == result["error"]["message"]


def test_a_data_frame_may_hold_both_formats(server):
    """Each of its rows has every column."""
    rows = [{"id": "a", "prompt": "It was", "seed": 1}, completion(prompt="It was", seed=1)]
    columns = dict.fromkeys(name for row in rows for name in row)
    native, openai = server.generate([{**columns, **row} for row in rows])
    clean = server.generate(rows)
    assert native == clean[0] and timeless([openai]) == timeless(clean[1:])


def test_run_resumes_what_submit_began(model, server, tmp_path):
    batch, output = tmp_path / "batch.jsonl", tmp_path / "results.jsonl"
    asked = {"max_tokens": 3, "seed": 1}
    lines = [chat("a", logprobs=True, **asked), completion("b", prompt="It", logprobs=2, **asked)]
    batch.write_text(as_batch(lines * 2))
    files = ["--input", batch, "--output", output]
    start("submit", "--server", server.address, *files).succeed()
    whole = output.read_text().splitlines(keepends=True)
    lost = {**json.loads(whole[1]), "error": {"code": "UNAVAILABLE", "message": "lost"}}
    output.write_text(whole[0] + as_batch([lost]) + whole[2][:50])
    batch.write_text(batch.read_text().replace("\n", "\n\n"))
    assert "has 1 result" in start("run", model, *FLAGS, *files, "--resume").succeed().stderr
    assert timeless(json_lines(output.read_text())) == timeless(json_lines("".join(whole)))
