"""Qwen4-Exp's results depend on nothing but the request, though it carries recurrent state.

The indexer's budget is 16 tokens, so every request here runs past it.
"""

import random

import pytest
from harness import FIXTURES, grid, run_batch, wait_until

TINY = FIXTURES / "qwen4-exp-tiny"
ODD = FIXTURES / "qwen4-exp-odd"  # its first and last layers each read a table
VOCAB, EOS = 211, 500  # ids that both models have, and the tiny one's EOS
SAMPLING = [
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3},
    {"temperature": 1.2, "prompt_logprobs": 1},
    {"temperature": 0},
]


def make_requests(eos):
    """The prompts share a beginning with an EOS just before a page's end, and end all over."""
    rng = random.Random(1)
    shared = [rng.randrange(VOCAB) for _ in range(130)]
    shared[62] = eos
    prompts = [shared[:length] for length in (1, 2, 31, 32, 33, 65, 130)]
    prompts += [shared[:70] + [rng.randrange(VOCAB) for _ in range(9 * i)] for i in range(1, 4)]
    common = {"ignore_eos": True, "logprobs": 2}
    return [
        {"id": str(i), "prompt_ids": prompt, "max_tokens": 40 - i, "seed": i, **common}
        | SAMPLING[i % len(SAMPLING)]
        for i, prompt in enumerate(prompts)
    ]


REQUESTS = make_requests(EOS)


def bits(results):
    return {result["id"]: {**result, "usage": None} for result in results}


def alone(model, requests, *flags):
    """One state slot, so that no two sequences ever share a step."""
    solo = [*grid(1, 1), "--threads", 1, "--no-prefix-cache", "--state-slots", 1]
    results = run_batch(model, requests, *solo, *flags)
    assert [len(r["logprobs"]) for r in results] == [r["max_tokens"] for r in requests]
    return bits(results)


@pytest.fixture(scope="module")
def expected():
    return {dtype: alone(TINY, REQUESTS, "--dtype", dtype) for dtype in ("f32", "bf16")}


def wait_until_all_is_returned(server):
    def idle():
        status = server.status()
        return status["pages"]["used"] == status["states"]["used"] == 0

    wait_until(idle, "pages and states to come back", 20)


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        ("f32", [*grid(1, 1), "--threads", 3]),
        ("bf16", [*grid(1, 1), "--threads", 2]),
        ("bf16", grid(6, 1)),  # a stage has only pages or only state
        ("f32", grid(1, 3)),
        ("f32", [*grid(1, 1), "--max-batch-tokens", 1]),  # a chunk ends at every position
        ("bf16", [*grid(1, 1), "--max-batch-tokens", 1]),
        ("bf16", [*grid(1, 1), "--max-batch-tokens", 7]),  # and within each kind of history
        ("f32", [*grid(2, 2), "--max-batch-tokens", 33, "--tables", "host"]),
        ("bf16", [*grid(2, 2), "--tables", "device"]),
        ("bf16", [*grid(4, 1), "--tables", "disk"]),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(map(str, value[2:])),
)
def test_batches_layouts_threads_chunks_and_tables(expected, dtype, flags):
    assert bits(run_batch(TINY, REQUESTS, *flags, "--dtype", dtype)) == expected[dtype]


def test_tables_that_the_first_and_the_last_stage_read():
    requests = make_requests(eos=7)
    flags = [*grid(3, 1), "--tables", "disk", "--max-batch-tokens", 19]
    assert bits(run_batch(ODD, requests, *flags)) == alone(ODD, requests)


@pytest.mark.parametrize(("dtype", "layout"), [("f32", (1, 1)), ("bf16", (2, 2))], ids=str)
def test_prefix_cache_hits(expected, serve, dtype, layout):
    """A hit restores the DeltaNet states and both kinds of convolution history together."""
    server = serve(TINY, *grid(*layout), "--dtype", dtype)
    assert bits(server.generate(REQUESTS)) == expected[dtype]
    again = server.generate(random.Random(2).sample(REQUESTS, len(REQUESTS)))
    assert bits(again) == expected[dtype]
    assert sum(result["usage"]["cached_tokens"] >= 64 for result in again) >= 3

    first = REQUESTS[4]
    second = [{**first, "prompt_ids": first["prompt_ids"] + expected[dtype]["4"]["token_ids"]}]
    warm = server.generate(second)
    assert warm[0]["usage"]["cached_tokens"] > len(first["prompt_ids"])
    assert bits(warm) == alone(TINY, second, "--dtype", dtype)
    wait_until_all_is_returned(server)


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        ("f32", [*grid(1, 1), "--no-prefix-cache"]),
        ("bf16", [*grid(1, 1), "--state-slots", 4]),
        ("bf16", grid(2, 2)),
    ],
    ids=["no-cache", "few-slots", "2x2"],
)
def test_forced_preemption(expected, serve, dtype, flags):
    server = serve(TINY, *flags, "--dtype", dtype, "--kv-tokens", 192)
    assert bits(server.generate(REQUESTS)) == expected[dtype]
    assert server.status()["counters"]["preemptions"] > 0
    wait_until_all_is_returned(server)


def test_adapters_on_a_quantised_grid_that_preempts(serve):
    """Snapshots of the same tokens differ by adapter, and are taken and evicted among the rest."""
    names = ["broad", "narrow"]
    weights = [f"--lora={name}={FIXTURES / 'lora' / TINY.name / name}" for name in names]
    weights += ["--quantize", "fp8"]
    requests = [
        {**request, "id": f"{request['id']} {name}", "adapter": name}
        for request in REQUESTS[4:8]
        for name in ["", *names]
    ]
    server = serve(TINY, *weights, *grid(2, 2), "--kv-tokens", 192, "--state-slots", 6)
    results = server.generate(requests)
    assert bits(results) == alone(TINY, requests, *weights)
    assert len({tuple(result["logprobs"]) for result in results}) == len(requests)
    assert server.status()["counters"]["preemptions"] > 0
    _, warm = (server.generate(requests[-1:]) for _ in range(2))
    assert warm[0]["usage"]["cached_tokens"] > 0
    assert bits(warm) == bits(results[-1:])


def test_a_prefill_that_is_abandoned_leaves_a_sound_cache(serve):
    rng = random.Random(3)
    prompt = [rng.randrange(VOCAB) for _ in range(4000)]
    server = serve(TINY, *grid(2, 1), "--max-batch-tokens", 3)
    client = server.submit([{"prompt_ids": prompt, "max_tokens": 90, "ignore_eos": True}] * 8)
    wait_until(lambda: server.status()["states"]["cached"], "the prefill to leave a snapshot")
    client.popen.kill()
    client.wait()
    wait_until_all_is_returned(server)
    requests = [{**REQUESTS[0], "prompt_ids": prompt[:150]}]
    warm = server.generate(requests)
    assert warm[0]["usage"]["cached_tokens"] > 0
    assert bits(warm) == alone(TINY, requests)


@pytest.mark.parametrize("weights", [["--random-weights"], ["--quantize", "fp8"]], ids=str)
def test_other_weights_on_another_layout(expected, weights):
    wanted = alone(TINY, REQUESTS, *weights)
    assert wanted != expected["bf16"]
    assert bits(run_batch(TINY, REQUESTS, *weights, *grid(2, 2))) == wanted
