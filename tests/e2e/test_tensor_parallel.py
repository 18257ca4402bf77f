"""A lane's workers split its dense weights, and give the bits of one worker.

GRAMLINE_TP_SWEEP=1 adds every fixture at each size from 2 to 4, with each kind of weights.
"""

import itertools
import json
import os
import random
import struct

import pytest
import test_emulated_gpu as emulated
from faults import bits, make_requests, workers_of
from harness import FIXTURES, config_of, grid, run_batch, wait_until
from tensor_files import edited_copy, read_raw

INT8, FP8 = ["--quantize", "int8"], ["--quantize", "fp8"]
ROUNDED = ["--activations", "fp8"]
F32, RANDOM = ["--dtype", "f32"], ["--random-weights"]
DRAFTS = ["--draft", "lookup", "--draft-tokens", 3]
ADAPTERS = ["broad", "", "narrow"]
ADAPTED = ["llama-tiny", "longcat-aligned", "qwen4-exp-tiny"]
ODD = ["llama-odd", "longcat-odd", "qwen4-exp-odd"]
OTHERS = ["longcat-tiny", "longcat-fp8", "qwen4-exp-aligned", "qwen4-exp-fp8"]


def sweep(models):
    kinds = [[], F32, INT8, [*FP8, *ROUNDED], [*RANDOM, *INT8]]
    cases = itertools.product(models, [(1, 1, 2), (1, 1, 3), (1, 1, 4)], kinds)
    return list(cases) if os.environ.get("GRAMLINE_TP_SWEEP") else []


def name_of(value):
    return value if isinstance(value, str) else " ".join(map(str, value))


def workload(model, *sizes):
    """Returns sampled and greedy requests, and the flags of their adapters if the model has any."""
    requests = make_requests(*sizes)
    for request, adapter in zip(requests, itertools.cycle(ADAPTERS)):
        request["prompt_ids"] = [token % 128 for token in request["prompt_ids"]]
        request |= {"adapter": adapter} if model in ADAPTED and adapter else {}
    names = filter(None, ADAPTERS) if model in ADAPTED else []
    return requests, [f"--lora={name}={FIXTURES / 'lora' / model / name}" for name in names]


def assert_same_bits(run, requests, layout, *flags):
    """`run` takes the requests and flags. The split grid also cuts its prompts into chunks."""
    alone = bits(run(requests, *grid(1, 1)[2:], *flags))
    assert [len(r["logprobs"]) for r in alone] == [r["max_tokens"] for r in requests]
    assert len(alone[0]["prompt_logprobs"]) >= len(requests[0]["prompt_ids"]) - 1
    assert bits(run(requests, *grid(*layout)[2:], "--max-batch-tokens", 70, *flags)) == alone


def on_cpu(model):
    return lambda requests, *flags: run_batch(model, requests, "--device", "cpu", *flags)


def on_gpu(model, order):
    common = ["--device", "cuda", "--deterministic"]
    return lambda requests, *flags: (
        emulated.run(model, requests, *common, *flags, **order).succeed().results
    )


@pytest.mark.parametrize(
    ("model", "layout", "flags"),
    [
        ("llama-tiny", (2, 1, 2), INT8),  # a tied head
        ("llama-odd", (1, 1, 3), []),  # two workers share one of the two key-value heads
        ("llama-odd", (1, 1, 4), [*RANDOM, *FP8]),
        ("longcat-tiny", (2, 2, 2), RANDOM),
        ("longcat-odd", (1, 1, 4), F32),  # a worker has no heads, and no part of a network
        ("longcat-aligned", (1, 1, 2), []),  # an adapter is merged into each worker's heads
        ("longcat-fp8", (1, 1, 3), ROUNDED),  # the cuts fall inside blocks of scales
        ("qwen4-exp-tiny", (1, 2, 2), []),
        ("qwen4-exp-tiny", (1, 1, 3), INT8),
        ("qwen4-exp-odd", (1, 1, 4), DRAFTS),  # a worker has no heads, and no columns of x
        *sweep(ADAPTED + ODD + OTHERS),
    ],
    ids=name_of,
)
def test_the_same_bits_on_cpu(model, layout, flags):
    requests, adapters = workload(model, 6, 150, 8)
    assert_same_bits(on_cpu(FIXTURES / model), requests, layout, *adapters, *flags)


@emulated.pytestmark
@pytest.mark.parametrize(
    ("model", "layout", "flags"),
    [
        ("llama-tiny", (1, 1, 3), []),
        ("longcat-aligned", (1, 1, 2), [*FP8, *ROUNDED]),
        ("qwen4-exp-odd", (1, 1, 4), [*RANDOM, *INT8]),
        *sweep(ADAPTED + ODD + OTHERS),
    ],
    ids=name_of,
)
def test_the_same_bits_on_emulated_gpus(model, layout, flags):
    requests, adapters = workload(model, 2, 12, 3)
    order = emulated.LAZY if layout[2] % 2 else emulated.EAGER
    assert_same_bits(on_gpu(FIXTURES / model, order), requests, layout, *adapters, *flags)


@emulated.pytestmark
def test_a_part_may_take_another_kernel_than_the_whole(tmp_path):
    """A prompt takes the tiled kernel through 640 outputs, and the few-row one through 320."""
    sizes = {"hidden_size": 256, "intermediate_size": 640, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config_of(FIXTURES / "llama-tiny") | sizes))
    request = make_requests(1, 3, 2)[0] | {"prompt_ids": list(range(40))}
    assert_same_bits(on_gpu(tmp_path / "config.json", emulated.LAZY), [request], (1, 1, 2), *RANDOM)


def biased_copy(folder):
    """Returns llama-tiny with a bias for every projection."""
    source, rng = FIXTURES / "llama-tiny", random.Random(1)
    biases = {
        name.replace(".weight", ".bias"): (
            "F32",
            shape[:1],
            b"".join(struct.pack("<f", rng.uniform(-0.3, 0.3)) for _ in range(shape[0])),
        )
        for name, (_, shape, _) in read_raw(source).items()
        if "_proj" in name
    }
    return edited_copy(source, folder, biases, attention_bias=True, mlp_bias=True)


def test_biases(tmp_path):
    requests, adapters = workload("llama-tiny", 3, 40, 4)
    assert_same_bits(on_cpu(biased_copy(tmp_path)), requests, (1, 1, 3), *adapters)


def test_a_recovery_keeps_the_bits(serve):
    model, requests = FIXTURES / "qwen4-exp-odd", make_requests(4, 40, 12)
    server = serve(model, *grid(1, 1, 2))
    victim = workers_of(server)[1]
    victim.suspend()  # so that the requests cannot end before the fault, however fast the host
    client = server.submit(requests)
    wait_until(lambda: server.status()["queue"]["running"], "the requests to start")
    victim.kill()
    assert bits(client.succeed().results) == bits(run_batch(model, requests, *grid(1, 1)))
    assert server.status()["counters"]["restarts"] == 1


def test_a_worker_holds_its_part_of_the_weights(serve):
    """Only the norms are repeated, and with four workers the two key-value heads."""

    def held(tp):
        with serve(FIXTURES / "llama-tiny", *grid(1, 1, tp)) as server:
            return [worker["bytes"] for worker in server.status()["workers"]]

    (whole,) = held(1)
    assert all(0.5 * whole < part < 0.51 * whole for part in held(2))
    assert all(0.25 * whole < part < 0.31 * whole for part in held(4))
