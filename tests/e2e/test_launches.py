"""What the CUDA back end queues, and in which order, read from the emulated GPU's log."""

import json
import random

import pytest
import test_emulated_gpu
from harness import FIXTURES, config_of
from launch_log import LaunchLog
from tensor_files import write_raw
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


def test_nothing_that_an_adapter_changes_is_fused(tmp_path):
    targets = {
        "0.attn_hyper_connection.input_mix_weight_down": (32, 256),
        "1.mlp_hyper_connection.input_mix_weight_up": (256, 32),
        "0.linear_attn.in_proj_z": (384, 64),
        "0.mlp.shared_expert.down_proj": (64, 64),
        "1.mlp.shared_expert.up_proj": (64, 64),
        "2.mlp.shared_expert_gate": (1, 64),
    }
    tensors = {}
    for name, (rows, cols) in targets.items():
        stem = f"base_model.model.model.layers.{name}.lora_"
        tensors[f"{stem}A.weight"] = ("F32", [1, cols], bytes(4 * cols))
        tensors[f"{stem}B.weight"] = ("F32", [rows, 1], bytes(4 * rows))
    write_raw(tmp_path / "adapter_model.safetensors", tensors)
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": list(targets)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    log = LaunchLog(tmp_path)
    request = {**ONE_REQUEST[0], "adapter": "some"}
    run(QWEN, [request], *cuda(1, 1), "--lora", f"some={tmp_path}", env=log.env).succeed()
    names = [node.name for node in log.graphs()[0]]
    fused = [
        names.count(name) for name in ("residual_lower", "convolved_product", "mixture_output")
    ]
    assert fused == [8 - 2, 3 - 1, 4 - 3]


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
