"""Stops, special tokens, biases and field names, on the demo model."""

import json
import random
from pathlib import Path

import pytest
from chat_models import ask, demo_with
from harness import BUILD, DEMO, Process, Server, as_batch, run_batch
from tokenizers import Tokenizer

STORY = {"prompt": "It was a dark", "temperature": 0, "max_tokens": 12}
EOS, PAD = 2, 3
THEIRS = Tokenizer.from_file(str(DEMO / "tokenizer.json"))


@pytest.fixture(scope="module")
def server():
    with Server(DEMO) as started:
        yield started


@pytest.fixture(scope="module")
def free(server):
    return server.generate([STORY | {"logprobs": 2}])[0]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory, free):
    """The demo model, with the story's third token renamed to a special one."""
    folder, tag = tmp_path_factory.mktemp("tagged"), free["token_ids"][2]
    spec = json.loads((DEMO / "tokenizer.json").read_text())
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": tag, "content": "<think>"})
    (demo_with(folder, {}) / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    texts = [THEIRS.decode([token]) for token in free["token_ids"]]
    return folder, [
        "<think>" if t == tag else s for t, s in zip(free["token_ids"], texts, strict=True)
    ]


def test_a_stop_string_matches_a_special_token(tagged):
    folder, texts = tagged
    stops = ["<think>", texts[1] + "<think>" + texts[3], texts[1] + texts[3], "think"]
    results = run_batch(folder, [STORY | {"stop": stop, "ignore_eos": True} for stop in stops])
    whole = "".join(texts).replace("<think>", "")
    assert [(r["text"], len(r["token_ids"])) for r in results] == [
        (texts[0] + texts[1], 3),
        (texts[0], 4),
        (texts[0], 4),
        (whole, 12),
    ]


def test_special_tokens_can_be_kept(tagged):
    folder, texts = tagged
    kept = STORY | {"skip_special_tokens": False}
    line = {"custom_id": "a", "url": "/v1/completions", "body": kept | {"cache_salt": "s"}}
    native, stopped, openai = run_batch(folder, [kept, kept | {"stop": "ink>"}, line])
    assert native["text"] == openai["response"]["body"]["choices"][0]["text"] == "".join(texts)
    assert stopped["text"] == texts[0] + texts[1] + "<th"


def test_stop_strings_among_hidden_tokens_follow_the_rule():
    """Each stop string sees the text, and the special tokens that it holds whole."""
    rng, pad = random.Random(4), "<longcat_pad>"
    cases = [
        (
            rng.choices(["a", "b", pad], k=12),
            ["".join(rng.choices(["a", "b", pad], k=rng.randint(2, 5))) for _ in "12"],
        )
        for _ in range(500)
    ]
    questions = [
        {"ids": list(map(THEIRS.token_to_id, tokens)), "stop": stop} for tokens, stop in cases
    ]
    answers = Process([BUILD / "tests/tokenize", DEMO], as_batch(questions)).succeed().results
    for (tokens, stops), answer in zip(cases, answers, strict=True):
        matches = [
            (end, start)
            for stop in stops
            for end in range(13)
            for start in range(end)
            if "".join(t for t in tokens[start:end] if t in stop or t != pad) == stop
        ]
        shown = tokens[: min(matches)[1]] if matches else tokens
        assert "".join(answer["pieces"]) == "".join(shown).replace(pad, ""), (tokens, stops)
        assert answer["stopped"] == bool(matches)


def test_min_tokens_holds_back_every_stop(server, free):
    third, eager = free["token_ids"][2], {"logit_bias": {str(EOS): 100}}
    word = THEIRS.decode([third])
    requests = [eager, eager | {"min_tokens": 4}]
    requests += [{"stop_token_ids": [third], "min_tokens": least} for least in (2, 3)]
    requests += [{"stop": word, "min_tokens": least} for least in (2, 3)]
    ids = [result["token_ids"] for result in server.generate([STORY | r for r in requests])]
    assert ids[:3] == [[EOS], [*free["token_ids"][:4], EOS], free["token_ids"][:3]]
    assert ids[3][:3] == [*free["token_ids"][:2], free["top_logprobs"][2][1]["token_id"]]
    assert ids[4] == free["token_ids"][:3]
    assert ids[5][:4] == free["token_ids"][:4]


def test_biases_change_no_logprob_and_no_neighbour(server, free):
    best, second = free["top_logprobs"][0]
    many = {"logit_bias": {str(token): -0.5 for token in range(1024)}, "repetition_penalty": 1.2}
    many |= {"suppress_tokens": list(range(1100, 2048)), "temperature": 1, "seed": 3}
    requests = [{"logit_bias": {str(best["token_id"]): -100}}, many, {}, many]
    biased, crowded, plain, again = server.generate(
        [STORY | {"logprobs": 2, "id": "1"} | r for r in requests]
    )
    assert (biased["token_ids"][0], biased["logprobs"][0]) == (
        second["token_id"],
        second["logprob"],
    )
    assert biased["top_logprobs"][0] == free["top_logprobs"][0]
    assert plain == free
    assert max(crowded["token_ids"]) < 1100
    # Its biases alone are more than the seen tokens that such a step has room for.
    limits = ["--max-batch-tokens", 8, "--max-context", 32]
    assert run_batch(DEMO, [STORY | {"logprobs": 2} | many], *limits) == [crowded] == [again]


def test_bad_values_are_refused_by_name(server):
    bad = {
        "min_tokens is 13, but max_tokens is 12": {"min_tokens": 13},
        "logit_bias[5] is 101, but": {"logit_bias": {"5": 101}},
        'logit_bias has the key "the"': {"logit_bias": {"the": 1}},
        "logit_bias has the key 2048, but": {"logit_bias": {"2048": 1}},
        "leave no token": {"suppress_tokens": list(range(2048))},
        "but max_length is 2": {"max_length": 2, "max_tokens": None},
        "user_spans is of odd length": {"user_spans": [1]},
        "user_spans[1] is 99": {"user_spans": [1, 99]},
        "assistant_spans[1] is 1": {"assistant_spans": [2, 1]},
        "user_spans[0] is 1": {"prompt": "é", "user_spans": [1, 2]},
    }
    results = server.submit([STORY | fields for fields in bad.values()]).wait().results
    for cause, result in zip(bad, results, strict=True):
        assert cause in result["error"]["message"]


def test_a_hint_never_changes_the_meaning():
    hints = dict.fromkeys(["priority", "top_a", "max_p", "speed", "prompt_id", "length_penalty"])
    hints |= {"min_new_tokens": "min_tokens", "maxTokens": "max_tokens", "stops": "stop"}
    hints |= {"tempreture": "temperature", "min_token": "min_tokens"}
    for (name, hint), answer in zip(hints.items(), ask(DEMO, [{n: 1} for n in hints]), strict=True):
        ending = f'; did you mean "{hint}"?' if hint else ""
        assert answer["error"] == f'unknown field "{name}"{ending}'


@pytest.mark.parametrize("way", ["rstrip", "Removed", "no such byte"])
def test_a_long_text_that_has_few_tokens_is_not_refused(way, tmp_path):
    spec = json.loads((DEMO / "tokenizer.json").read_text())
    if way == "rstrip":
        spec["added_tokens"][PAD]["rstrip"] = True
    elif way == "Removed":
        split = {"type": "Split", "pattern": {"String": "\f"}, "behavior": way}
        spec["pre_tokenizer"]["pretokenizers"].insert(0, split)
    else:
        del spec["model"]["vocab"]["Č"]  # the name of a form feed
    (demo_with(tmp_path, {}) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    [result] = run_batch(
        tmp_path, [{"prompt": "<longcat_pad>" + "\f" * 1_000_000, "max_tokens": 0}]
    )
    assert result["usage"]["prompt_tokens"] == 2


def peak_bytes(server):
    status = Path(f"/proc/{server.popen.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


def test_a_huge_prompt_is_refused_without_being_tokenised(serve, tmp_path):
    """Sanitizers keep what is freed, so the bound allows several copies of a message."""
    server = serve(demo_with(tmp_path, {"chat_template.jinja": "{{ 'a' + messages[0].content }}"}))
    word, before = "e" * ((16 << 20) - 1), peak_bytes(server)
    requests = [{"prompt": word}, {"messages": [{"role": "user", "content": word}]}]
    prompt, chat = (server.submit([request]).wait().results[0] for request in requests)
    assert "prompt has over 4608 tokens, but the context" in prompt["error"]["message"]
    assert "too much time or memory" in chat["error"]["message"]
    assert peak_bytes(server) - before < 250 << 20
