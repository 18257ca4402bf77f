"""What the CUDA back end queues, and in which order, read from the emulated GPU's log."""

import json
import random

import pytest
import test_emulated_gpu
from harness import FIXTURES, config_of
from launch_log import LaunchLog
from test_emulated_gpu import EAGER, LAZY, ONE_REQUEST, cuda, run

pytestmark = test_emulated_gpu.pytestmark

QWEN = FIXTURES / "qwen4-exp-aligned"
UNFUSED = {"GRAMLINE_CUDA_FUSIONS": "0"}


def qwen_config(folder, **changes):
    config = config_of(QWEN)
    config["text_config"].update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def decode_nodes(folder, model, *flags, env=None):
    """The names of the nodes that decode one row, on a GPU as large as an H100."""
    log = LaunchLog(folder)
    env = {**log.env, **(env or {})}
    run(model, ONE_REQUEST, *cuda(1, 1), "--dtype", "bf16", *flags, env=env, SMS=132).succeed()
    (graph,) = log.graphs()
    return [node.name for node in graph]


def layer_sizes(names, opener):
    """A layer has two reads of the residual, each of which begins with the kernel `opener`."""
    starts = [i for i, name in enumerate(names) if name.startswith(opener)]
    return [later - earlier for earlier, later in zip(starts[::2], starts[2::2], strict=False)]


@pytest.mark.parametrize("flags", [[], ["--quantize", "fp8"]], ids=["bf16", "fp8"])
def test_launches_in_a_qwen_layer(tmp_path, flags):
    """Each launch of a DeltaNet layer needs all of the one before, so it can have no fewer."""
    layers = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
    model = qwen_config(tmp_path, layer_types=layers)
    fused = decode_nodes(tmp_path, model, "--random-weights", *flags)
    assert layer_sizes(fused, "residual_lower")[:2] == [10, 14], fused
    plain = decode_nodes(tmp_path, model, "--random-weights", *flags, env=UNFUSED)
    assert layer_sizes(plain[2:], "residual_norm")[:2] == [24, 28], plain


def test_longcat_fuses_its_experts(tmp_path):
    model = FIXTURES / "longcat-aligned"
    saved = len(decode_nodes(tmp_path, model, env=UNFUSED)) - len(decode_nodes(tmp_path, model))
    assert saved == 4 * config_of(model)["num_layers"]


def prefill(model, length, *flags, **options):
    rng = random.Random(1)
    request = {"prompt_ids": rng.choices(range(100), k=length), "max_tokens": 1, "logprobs": 5}
    return run(model, [{**request, "temperature": 0}], *flags, **options).succeed().results


@pytest.mark.parametrize(("tables", "order"), [("host", LAZY), ("disk", EAGER)], ids=str)
def test_layers_are_queued_before_their_table_rows_are_fetched(tmp_path, tables, order):
    log = LaunchLog(tmp_path)
    prefill(QWEN, 9, *cuda(1, 1), "--tables", tables, env=log.env, **order)
    launches = log.launches()
    gather = [i for i, x in enumerate(launches) if "gather_rows" in x.name][1]
    layers = [x for x in launches[:gather] if x.name.startswith("residual_norm")]
    assert len(layers) > 2 * 3
    index, rows = launches[gather - 2 : gather]
    assert (index.kind, index.size, rows.kind) == ("upload", 9 * 4 * 4, "upload")
    assert index.stream == rows.stream != launches[gather].stream


def test_rows_travel_in_pieces_and_keep_their_bits(tmp_path):
    """Rows of 16 KiB make two pieces of a short prompt, and several tasks for the threads."""
    wide = {"ple_embed_dim": 32768, "hidden_size": 8, "hc_count": 2, "ple_layer_ids": [2]}
    thin = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
    model = qwen_config(tmp_path, **wide, **thin, linear_key_head_dim=8, linear_value_head_dim=8)
    log = LaunchLog(tmp_path)
    flags = ["--random-weights", "--dtype", "f32", "--max-batch-tokens", 128, "--threads", 2]
    from_host = prefill(model, 100, *flags, *cuda(1, 1), "--tables", "host", env=log.env)
    stream = log.kernels("residual_norm")[0].stream
    sizes = [x.size for x in log.launches() if x.kind == "upload" and x.stream != stream]
    assert (len(sizes), sizes[1]) == (3, 4 << 20)
    assert from_host == prefill(model, 100, *flags, *cuda(1, 1), "--tables", "device")
    (on_cpu,) = prefill(model, 100, *flags, "--device", "cpu")
    assert from_host[0]["logprobs"] == pytest.approx(on_cpu["logprobs"], abs=1e-4)
