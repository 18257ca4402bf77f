"""Whole models on the AMX path, with its instructions done in software."""

import random
import sys

import pytest
from harness import BUILD, FIXTURES, ROOT, Process, as_batch, grid

TWIN = BUILD / "gramline-amx-twin"
AMX = {"GRAMLINE_CPU": "amx"}

pytestmark = pytest.mark.skipif(not TWIN.exists(), reason="the AMX path is built only on x86-64")


@pytest.mark.parametrize(
    "name", ["llama-odd", "longcat-aligned", "longcat-fp8", "qwen4-exp-aligned", "qwen4-exp-odd"]
)
def test_goldens(name):
    script = [sys.executable, ROOT / "tests/check_fixture.py", FIXTURES / name, "--command", TWIN]
    Process([*script, "--dtype", "bf16", "--", *grid(1, 1)], env=AMX).succeed()


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("longcat-tiny", []),
        ("qwen4-exp-tiny", ["--quantize", "fp8", "--activations", "fp8"]),
        ("llama-tiny", ["--quantize", "int8"]),
    ],
)
def test_same_bits_alone_and_in_chunks_on_a_grid(name, weights):
    rng = random.Random(5)
    common = {"max_tokens": 6, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1}
    requests = [
        {"id": str(i), "prompt_ids": [rng.randrange(200) for _ in range(size)], "seed": i, **common}
        for i, size in enumerate([1, 17, 33, 140])
    ]

    def bits(*flags):
        command = [TWIN, "run", FIXTURES / name, "--input", "-", *weights, *flags]
        run = Process(command, as_batch(requests), AMX).succeed()
        assert "(amx)" in run.stderr
        assert [len(result["logprobs"]) for result in run.results] == [6] * len(requests)
        return {result["id"]: {**result, "usage": None} for result in run.results}

    whole = bits(*grid(1, 1), "--threads", 2)
    assert bits(*grid(1, 1), "--threads", 1, "--max-batch-tokens", 1) == whole
    assert bits(*grid(1, 2, 2), "--max-batch-tokens", 23) == whole
