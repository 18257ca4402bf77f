"""Random requests on servers with random flags must have the bits of one worker without drafts.

GRAMLINE_DRAFT_SWEEP=N runs N seeds, and FIRST:END runs those. With GRAMLINE_EMULATED_SWEEP=1 they
run on the emulated GPU.
"""

import functools
import json
import os
import random

import grpc
import pytest
from faults import workers_of
from grpc_client import Client, connect, join
from harness import DEMO, FIXTURES, ROOT, gramline, grid, wait_until
from tensor_files import edited_copy, read_raw
from test_drafts import MOST, OFF, VOCAB, draft_counts

LONGCAT, QWEN = FIXTURES / "longcat-draft", FIXTURES / "qwen4-exp-draft"
LLAMA = FIXTURES / "llama-tiny"
MODELS = [QWEN, DEMO, LONGCAT, QWEN, LLAMA]
SEEDS = range(*map(int, os.environ.get("GRAMLINE_DRAFT_SWEEP", "2").split(":")))
EMULATED = bool(os.environ.get("GRAMLINE_EMULATED_SWEEP"))
PAGE, REQUESTS = 32, 10
OPTIONS = {
    "top_k": [1, 5],
    "top_p": [0.5, 0.9],
    "min_p": [0.2],
    "repetition_penalty": [0.7, 1.3],
    "presence_penalty": [-1.5, 0.5],
    "frequency_penalty": [-0.3, 0.4],
    "logit_bias": [{5: 9, 6: 9, 7: 8}, {5: -100}],
    "prompt_logprobs": [0, 2],
    "begin_suppress_tokens": [[5, 6]],
    "cache_salt": ["other"],
}


def draw_request(rng, prompt, context, seed):
    room = context - len(prompt)
    request = {"prompt_ids": prompt, "seed": seed, "logprobs": rng.choice([0, 3])}
    request["max_tokens"] = min(rng.choice([0, 1, 2, 3, 9, 20, 40, room, room]), room)
    request["temperature"] = rng.choice([0, 0, 0.5, 1])
    request["ignore_eos"] = rng.random() < 0.8
    if rng.random() < 0.3:
        request["min_tokens"] = rng.randint(0, request["max_tokens"])
    return request | {name: rng.choice(of) for name, of in OPTIONS.items() if rng.random() < 0.15}


def add_stop(rng, request, whole):
    """Half of the requests stop at something that they would generate."""
    if rng.random() < 0.5 or not whole.token_ids:
        return request
    if len(whole.text) > 9:
        at = rng.randrange(len(whole.text) - 9)
        return request | {"stop": [whole.text[at : at + rng.randint(2, 9)]]}
    return request | {"stop_token_ids": [rng.choice(whole.token_ids)]}


def cut_near_a_page(rng, tokens, context):
    edges = [end + by for end in range(PAGE, context, PAGE) for by in (-1, 0, 1, 2)]
    return tokens[: rng.choice([context - 1, *(edge for edge in edges if edge < context)])]


def draw_flags(rng, model, context):
    flags = [*grid(*rng.choice([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (1, 1, 2)]))]
    flags += ["--draft", rng.choice(["auto", "lookup", *["mtp"] * 3 * (model != LLAMA)])]
    for flag, values in {
        "--draft-tokens": [None, 1, 2, 3, 5, MOST, MOST],
        "--kv-tokens": [-(-context // PAGE) * PAGE, 160, 320, None, None],
        "--max-batch-tokens": [2, 5, 16, 64, None, None],
        "--state-slots": [1, 2, 5, None, None] if model == QWEN else [None],
        "--tables": ["disk", None, None] if model != LLAMA else [None],
    }.items():
        flags += [flag, value] if (value := rng.choice(values)) else []
    return flags


def generate(client, requests):
    """Only the use of the prefix cache may differ between two servers."""
    results = client.generate(requests)
    for result in results:
        assert not result.HasField("error"), result
        result.usage.cached_tokens = 0
    return results


@pytest.mark.parametrize("seed", SEEDS)
def test_random_requests_and_flags(serve, tmp_path, seed):
    rng, model = random.Random(seed), MODELS[seed % len(MODELS)]
    context = rng.choice([64, 65, 90, 96, 128])
    common = ["--max-context", context]
    common += ["--device", "cuda", "--deterministic"] if EMULATED else ["--threads", 1]
    common += [f"--lora=broad={FIXTURES / 'lora/llama-tiny/broad'}"] if model == LLAMA else []
    serve = functools.partial(serve, launcher=[ROOT / "tests/emulated-gpu"] * EMULATED)
    plain = Client(connect(serve(model, *grid(1, 1), *common, *OFF, "--no-prefix-cache").address))
    shared = [rng.randrange(VOCAB) for _ in range(6)] * 10
    prompts = [[*shared[: rng.choice([0, 7, 30, 31, 32, 60])], i % 3] for i in range(REQUESTS)]
    first = [draw_request(rng, prompt, context, i) for i, prompt in enumerate(prompts)]
    for request in first[::2] if model == LLAMA else []:
        request["adapter"] = "broad"
    first = [add_stop(rng, *pair) for pair in zip(first, generate(plain, first), strict=True)]
    expected = generate(plain, first)
    turns = [
        draw_request(rng, cut_near_a_page(rng, [*prompt, *result.token_ids], context), context, i)
        for i, (prompt, result) in enumerate(zip(prompts, expected, strict=True), REQUESTS)
    ]
    expected += generate(plain, turns)

    flags, env = draw_flags(rng, model, context), {"GRAMLINE_OVERLAP": rng.choice("011")}
    if "lookup" in flags:
        scripts = {
            i: {"tokens": [t if rng.random() < 0.85 else 8 for t in r.token_ids], "most": MOST}
            for i, r in enumerate(expected)
        }
        (tmp_path / "scripts.json").write_text(json.dumps(scripts))
        env["GRAMLINE_DRAFT_SCRIPTS"] = str(tmp_path / "scripts.json")
    print(model.name, *common, *flags, env)
    server = serve(model, *flags, *common, env=env)
    client = Client(connect(server.address))
    assert generate(client, first) == expected[:REQUESTS]
    assert generate(client, turns) == expected[REQUESTS:]
    generated = sum(result.usage.completion_tokens for result in expected)
    assert server.status()["counters"]["completion_tokens"] == generated

    # Calls that end with steps in flight must leave the caches whole. Sometimes a worker dies too.
    victims = rng.sample(workers_of(server), kills := int(seed % 3 == 2))
    survivor = client.call("Generate", requests=turns)
    cancelled = client.call("Generate", requests=first * 3)
    next(cancelled)
    for victim in victims:
        victim.kill()
    cancelled.cancel()
    try:
        list(client.call("Generate", requests=first * 9, timeout=rng.uniform(0.002, 0.05)))
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert [r.logprobs for r in join(survivor)] == [r.logprobs for r in expected[REQUESTS:]]
    assert generate(client, first) + generate(client, turns) == expected
    wait_until(client.is_idle, "the pages and slots to be given back")
    assert server.status()["counters"]["restarts"] == kills


def with_nan(tensor, row):
    dtype, shape, raw = tensor
    assert dtype == "BF16"
    size = len(raw) // shape[0]
    return dtype, shape, raw[: row * size] + b"\xc0\x7f" * (size // 2) + raw[(row + 1) * size :]


@pytest.mark.parametrize("damage", ["layer", "token"])
@pytest.mark.parametrize("model", [LONGCAT, QWEN], ids=lambda model: model.name)
def test_a_nan_in_the_draft_layer_or_a_rejected_row_fails_nothing(serve, tmp_path, model, damage):
    """Every third guess is a token whose embedding is NaN, or else the layer makes only NaN."""
    requests = [
        {"prompt_ids": [9] * (20 + i), "max_tokens": 20, "logit_bias": {8: -100}, "seed": i}
        | {"logprobs": 0, "ignore_eos": True}
        for i in range(3)
    ]
    ends = ("eh_proj.weight", "fc_hidden.weight") if damage == "layer" else ("embed_tokens.weight",)
    damaged = {name: with_nan(t, 8) for name, t in read_raw(model).items() if name.endswith(ends)}
    copy = edited_copy(model, tmp_path / "model", damaged)
    plain = Client(connect(serve(copy, *grid(1, 1), *OFF).address))
    expected = generate(plain, requests)
    turns = [
        request | {"prompt_ids": [*request["prompt_ids"], *result.token_ids]}
        for request, result in zip(requests, expected, strict=True)
    ]
    scripts = {
        i: {"tokens": [8 if at % 3 == 2 else t for at, t in enumerate(r.token_ids)], "most": MOST}
        for i, r in enumerate(expected)
    }
    (tmp_path / "scripts.json").write_text(json.dumps(scripts))
    env = {"GRAMLINE_DRAFT_SCRIPTS": str(tmp_path / "scripts.json")} if damage == "token" else {}
    server = serve(copy, *grid(1, 1), "--draft", "mtp", "--draft-tokens", 5, env=env)
    client = Client(connect(server.address))
    assert generate(client, requests) == expected
    assert generate(client, turns) == generate(plain, turns)
    drafted, accepted = draft_counts(server)
    assert accepted < 0.5 * drafted


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_nan_in_the_values_alone_still_fails_a_request(tmp_path, dtype):
    name, tensor = next(item for item in read_raw(LLAMA).items() if "v_proj.weight" in item[0])
    run = ["run", edited_copy(LLAMA, tmp_path, {name: with_nan(tensor, 0)}), "--input", "-"]
    done = gramline(*run, *grid(1, 1), "--dtype", dtype, stdin='{"prompt_ids": [5, 6]}')
    assert "output is NaN" in done.results[0]["error"]["message"]
