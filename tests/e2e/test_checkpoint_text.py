"""A checkpoint's tokenizer files and generation config, against what transformers makes of them."""

import json

import pytest
from chat_models import ask, demo_with
from harness import BUILD, DEMO, FIXTURES, Process, as_batch, json_lines, run_batch

TOKENIZERS = json_lines((FIXTURES / "text/tokenizers.jsonl").read_text())
GENERATIONS = json_lines((FIXTURES / "text/generation.jsonl").read_text())
SPEC = json.loads((DEMO / "tokenizer.json").read_text())
STORY = {"prompt": "It was a dark", "temperature": 0, "max_tokens": 12}


def write_tokenizer(folder, case, start="", line_end="\n"):
    files = {name: json.dumps(content, indent=1) for name, content in case["files"].items()}
    if case["changes"] is None:
        files["vocab.json"] = json.dumps(SPEC["model"]["vocab"])
        files["merges.txt"] = "\n".join(["#version: 0.2", *map(" ".join, SPEC["model"]["merges"])])
    else:
        files["tokenizer.json"] = json.dumps(SPEC | case["changes"])
    for name, text in files.items():
        (folder / name).write_text(start + text + "\n", newline=line_end)
    return folder


@pytest.mark.parametrize("saved", [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "on Windows"])
@pytest.mark.parametrize("case", TOKENIZERS, ids=lambda case: case["name"])
def test_the_tokenizer_is_autotokenizers(case, saved, tmp_path):
    folder = write_tokenizer(tmp_path, case, *saved)
    assert ask(folder, [{"prompt": case["text"]}]) == [{"ids": case["ids"]}]
    questions = as_batch([{"ids": case["ids"]}, {"describe": True}])
    streamed, described = Process([BUILD / "tests/tokenize", folder], questions).succeed().results
    assert "".join(streamed["pieces"]) == case["decoded"]
    assert described["eos"] == (-1 if case["eos"] is None else case["eos"])


def test_the_digest_follows_ids_and_text_but_not_spelling(tmp_path):
    def digest(changes, files=()):
        write_tokenizer(
            tmp_path, {"files": {"tokenizer_config.json": dict(files)}, "changes": changes}
        )
        asked = Process([BUILD / "tests/tokenize", tmp_path], as_batch([{"describe": True}]))
        return asked.succeed().results[0]["digest"]

    model, added = SPEC["model"], SPEC["added_tokens"]
    respelt = {"vocab": dict(reversed(model["vocab"].items()))}
    respelt["merges"] = [" ".join(pair) for pair in model["merges"]]
    assert digest({"model": model | respelt}, {"model_max_length": 9}) == digest({})
    others = [
        digest({}),
        digest({}, {"eos_token": "<longcat_pad>"}),
        digest({"normalizer": None}),
        digest({"post_processor": None}),
        digest({"pre_tokenizer": {"type": "ByteLevel"}}),
        digest({"model": model | {"merges": model["merges"][::-1]}}),
        digest({"added_tokens": [added[0] | {"special": False}, *added[1:]]}),
        digest({"added_tokens": [added[0] | {"lstrip": True}, *added[1:]]}),
    ]
    assert len(set(others)) == len(others)


def replace_file(folder, name, keys):
    path = folder / name
    content = (json.loads(path.read_text()) if path.exists() else {}) | keys
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("case", GENERATIONS, ids=lambda case: " ".join(case["keys"]))
def test_generation_keys_give_the_tokens_of_transformers(case, tmp_path):
    for path in (FIXTURES / "llama-tiny").iterdir():
        (tmp_path / path.name).symlink_to(path)
    folder = replace_file(tmp_path, case["file"], case["keys"])
    [result] = run_batch(folder, [{"prompt_ids": case["prompt_ids"]}], "--dtype", "f32")
    assert result["token_ids"] == case["token_ids"]


def test_the_models_stop_strings_are_the_default_of_stop(tmp_path):
    [free] = run_batch(DEMO, [STORY])
    word = free["text"].split()[2]
    folder = replace_file(demo_with(tmp_path, {}), "generation_config.json", {"stop_strings": word})
    stopped, other = run_batch(folder, [STORY, STORY | {"stop": "§"}])
    assert (stopped["text"], stopped["finish_reason"]) == (free["text"].split(word)[0], "stop")
    assert other["text"] == free["text"]


def test_the_tokenizers_eos_ends_the_text_too(tmp_path):
    [free] = run_batch(DEMO, [STORY])
    last = free["token_ids"][3]
    name = next(name for name, token in SPEC["model"]["vocab"].items() if token == last)
    folder = demo_with(tmp_path, {"tokenizer_config.json": {"eos_token": name}})
    stopped, going_on = run_batch(folder, [STORY, STORY | {"ignore_eos": True}])
    assert stopped["token_ids"] == free["token_ids"][: free["token_ids"].index(last) + 1]
    assert stopped["finish_reason"] == "stop"
    assert going_on["token_ids"] == free["token_ids"]  # the n-gram hash does not restart there


@pytest.mark.parametrize(
    ("file", "keys", "cause"),
    [
        *(
            ("generation_config.json", {"do_sample": True, key: value}, key)
            for key, value in {
                "num_beams": 4,
                "no_repeat_ngram_size": 3,
                "typical_p": 0.9,
                "forced_bos_token_id": 0,
                "exponential_decay_length_penalty": [5, 1.1],
                "watermarking_config": {},
                "token_healing": True,
                "bad_words_ids": [[1, 2]],
                "sequence_bias": [[[1, 2], 1.0]],
                "cache_implementation": "quantized",
                "min_new_tokens": -1,
                "stop_strings": [""],
            }.items()
        ),
        ("config.json", {"penalty_alpha": 0.6}, "penalty_alpha"),
        ("tokenizer_config.json", [], "does not hold a JSON object"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(file, keys, cause, tmp_path):
    (tmp_path / file).write_text(json.dumps(keys))
    done = Process([BUILD / "tests/prompts", tmp_path]).wait()
    assert done.returncode == 2
    assert file in done.stderr and cause in done.stderr
