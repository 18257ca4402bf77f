"""Without --deterministic, a lane's GPUs split second matrices by inputs, and add up the parts.

A step of over 16 rows is reduced in slices, unless two workers have partial sums in BF16.
"""

import contextlib
import json
from collections import Counter

import pytest
import test_emulated_gpu as emulated
from harness import FIXTURES, config_of, grid, wait_until
from launch_log import LaunchLog
from test_exchange import Cluster
from test_predictions import simulate
from test_tensor_parallel import FP8, INT8, RANDOM, ROUNDED, biased_copy, name_of, workload

pytestmark = emulated.pytestmark
WAYS = {"sends": {"GRAMLINE_NCCL_DEVICE": "0"}, "stores": {"GRAMLINE_NCCL_DEVICE": "1"}}
LLAMA = FIXTURES / "llama-tiny"


def split(tp):
    return ["--device", "cuda", *grid(1, 1, tp)[2:]]


def exchanges(launches):
    """Counts the kernels that end an all-reduce's first exchange, and those that end a gather."""
    names = Counter(launch.name for launch in launches)
    assert names["push_part"] == names["add_parts"] + names["spread_parts"]
    return names["add_parts"], names["spread_parts"]


@pytest.mark.parametrize(
    ("model", "dtype", "tp", "way"),
    [
        ("llama-tiny", "bf16", 2, "stores"),  # its long prompts reach cuBLAS
        ("llama-tiny", "bf16", 4, "sends"),  # the network is too narrow, and is cut by outputs
        ("longcat-odd", "f32", 3, "stores"),
        ("longcat-fp8", "f32", 2, "sends"),  # a worker has the second block of each row's scales
        ("longcat-tiny", "f32", 4, "stores"),
        ("qwen4-exp-odd", "f32", 3, "sends"),
    ],
)
def test_goldens(tmp_path, model, dtype, tp, way):
    log = LaunchLog(tmp_path)
    options = {"env": log.env | WAYS[way], **(emulated.LAZY if tp % 2 else emulated.EAGER)}
    longest = 70 if model == "llama-tiny" else 20
    emulated.check_goldens(FIXTURES / model, dtype, *split(tp), longest_prompt=longest, **options)
    assert all(exchanges(graph)[0] > 0 for graph in log.graphs())


def assert_near_one_worker(tmp_path, model, requests, tp, *flags):
    log = LaunchLog(tmp_path)
    alone, shared = (
        emulated.run(model, requests, *split(size), "--dtype", "f32", *flags, env=log.env)
        .succeed()
        .results
        for size in (1, tp)
    )
    assert exchanges(log.launches())[0] > 0
    for one, other in zip(alone, shared, strict=True):
        assert other["token_ids"] == one["token_ids"]
        assert other["logprobs"] == pytest.approx(one["logprobs"], abs=1e-4)
    return shared


@pytest.mark.parametrize(("tp", "flags"), [(3, []), (2, INT8)], ids=str)
def test_biases_and_adapters(tmp_path, tp, flags):
    requests, adapters = workload("llama-tiny", 3, 12, 3)
    assert_near_one_worker(tmp_path, biased_copy(tmp_path), requests, tp, *adapters, *flags)


@pytest.mark.parametrize(
    ("model", "tp", "flags"),
    [
        ("llama-tiny", 2, [*RANDOM, *FP8, *ROUNDED]),
        ("longcat-draft", 2, ["--draft", "mtp", "--draft-tokens", 2]),
        ("llama-odd", 6, RANDOM),  # a worker would have no part of the network
    ],
    ids=lambda value: name_of(value) if isinstance(value, list) else None,
)
def test_other_weights(tmp_path, model, tp, flags):
    requests = workload("", 2, 12, 4)[0]
    assert_near_one_worker(tmp_path, FIXTURES / model, requests, tp, *flags)


@pytest.fixture(scope="module")
def longcat(tmp_path_factory):
    """Each of three workers has a head and a part of the networks, as tensor cores like them."""
    path = tmp_path_factory.mktemp("wider") / "config.json"
    sizes = {"num_attention_heads": 3, "ffn_hidden_size": 192, "num_layers": 2}
    path.write_text(json.dumps(config_of(FIXTURES / "longcat-aligned") | sizes))
    return path


@pytest.mark.parametrize(
    ("way", "rows", "flags", "in_a_layer"),
    [
        ("stores", 1, [], (4, 1)),
        ("sends", 24, [], (4, 5)),
        ("sends", 1, ["--deterministic"], (0, 9)),
    ],
    ids=["few", "many", "deterministic"],
)
def test_the_simulator_counts_a_graphs_exchanges(tmp_path, longcat, way, rows, flags, in_a_layer):
    """A layer's experts take one gather, and the embedding and the head take one each."""
    log = LaunchLog(tmp_path)
    requests = [{"prompt_ids": [i], "max_tokens": 2, "ignore_eos": True} for i in range(rows)]
    flags = [*flags, "--dtype", "bf16"]

    def decodes_all_at_once():
        env = log.env | WAYS[way]
        emulated.run(longcat, requests, *split(3), *RANDOM, *flags, env=env).succeed()
        return any(x.graph and x.blocks == rows for x in log.kernels("sample"))

    # On a busy host the requests may come too slowly to share a step.
    wait_until(decodes_all_at_once, f"a step of {rows} rows")
    counts = exchanges(max(log.graphs(), key=len))
    assert counts == (2 * in_a_layer[0], 2 * in_a_layer[1] + 2)

    load = ["--layouts", "1x1x3", "--context", 8, "--concurrency", rows, "--output-tokens", 2]
    report = simulate(longcat, *load, *flags)
    latency = report["constants"]["PEER_STORE_SECONDS"]["value"]
    seconds = report["cases"][0]["design"]["step_seconds"]["gathers"]
    assert round(seconds / latency) == sum(counts) - 2  # the experts' are in another part


@pytest.mark.parametrize("way", WAYS)
def test_the_simulator_counts_the_bytes(tmp_path, way):
    """The prompt is reduced in slices and the next token at once, and the network is gathered."""
    with contextlib.ExitStack() as stack:
        on = Cluster(stack, tmp_path, LLAMA, [4], "--tensor-parallel", 4, gpu=True, env=WAYS[way])
        request = {"prompt_ids": [7] * 40, "max_tokens": 2, "ignore_eos": True}
        sent = sum(message["bytes"] for message in on.generate([request])[1])
    load = ["--layouts", "1x1x4", "--prompt-tokens", 40, "--output-tokens", 2, "--concurrency", 1]
    predicted = simulate(LLAMA, *load)["cases"][0]["warm"]["wire_bytes"]["gathers"]
    assert sent == predicted["within_hosts"]
