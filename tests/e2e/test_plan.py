"""`plan` on the real configs, and against what workers really hold."""

import json

import pytest
from harness import BUILD, FIXTURES, ROOT, TINY, config_of, gramline, grid

LITE = ROOT / "model/longcat/configs/longcat-flash-lite.json"
LITE_FP8 = ROOT / "model/longcat/configs/longcat-flash-lite-fp8.json"
CHAT = ROOT / "model/longcat/configs/longcat-flash-chat.json"
QWEN = ROOT / "model/qwen4/configs/qwen3.8-flash-next.json"
ADAPTER = FIXTURES / "lora/llama-tiny/broad"
LITE_ROWS = sum(10223617 + 2 * i for i in range(12))
GIB = 2**30
FP8_RELEASE = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
HELD = ["rank", "stage", "lane", "tp_rank", "layers", "experts", "table_rows", "bytes"]


def plan(model, *flags, **options):
    return json.loads(gramline("plan", model, *flags, "--json", **options).succeed().stdout)


def column(planned, key):
    return [worker[key] for worker in planned["workers"]]


def on_device(worker):
    return worker["bytes"] + worker["working_bytes"] + worker["kv_bytes"] + worker["state_bytes"]


def changed(config, folder, changes):
    (folder / "config.json").write_text(json.dumps({**json.loads(config.read_text()), **changes}))
    return folder


@pytest.mark.parametrize("stages", [[], ["--stages", 2], ["--stages", 4]], ids=str)
def test_lite_goes_evenly_on_four_48_gb_devices(stages):
    planned = plan(LITE, "--workers", 4, "--memory", "48G", "--tables", "device", *stages)
    assert (planned["fits"], planned["tables"]) == (True, "device")
    assert sum(column(planned, "table_rows")) == LITE_ROWS
    assert sum(column(planned, "experts")) == 14 * 256
    assert stages or column(planned, "table_rows") == [LITE_ROWS // 4] * 4
    assert max(column(planned, "bytes")) < 1.15 * min(column(planned, "bytes"))
    assert all(46 * GIB < on_device(worker) < 47 * GIB for worker in planned["workers"])


def test_lite_goes_on_one_80_gb_device_with_tables_on_disk():
    planned = plan(LITE, "--memory", "80G", "--host-memory", "8G")
    assert (planned["fits"], planned["tables"]) == (True, "disk")
    assert planned["workers"] == plan(LITE, "--memory", "80G", "--tables", "disk")["workers"]
    assert column(planned, "table_rows") == [LITE_ROWS]
    assert column(planned, "bytes") == [pytest.approx(74.35e9, abs=0.05e9)]
    assert planned["host_bytes"] < GIB
    assert plan(LITE, "--gpu", "H100")["host_bytes"] > 62.81e9


@pytest.mark.parametrize(
    ("config", "changes", "gigabytes", "within"),
    [
        (LITE, {}, (62.81, 67.65, 138.18 - 1.02), 0.01),
        (LITE_FP8, {}, (62.81, 33.83, 101.76 - 0.91), 0.01),
        (CHAT, {}, (0, 1082.33, 1123.99 - 2.40), 0.01),
        (QWEN, {}, (102.4, 241.6, 360.0 - 5.2 - 0.9), 0.05),
        (QWEN, FP8_RELEASE, (51.2, 120.8, 51.2 + 120.8 + 9.9), 0.05),
    ],
    ids=["lite", "lite-fp8", "chat", "qwen", "qwen-fp8"],
)
def test_byte_totals_are_those_of_the_releases(tmp_path, config, changes, gigabytes, within):
    """The totals leave out draft layers and the vision tower."""
    model = plan(changed(config, tmp_path, changes), "--gpu", "h200", "--workers", 16)["model"]
    keys = ["table_bytes", "expert_bytes", "bytes"]
    stored = [model["checkpoint"][key] for key in keys]
    assert [size / 1e9 for size in stored] == pytest.approx(gigabytes, abs=within)
    for key, size in zip(keys, stored, strict=True):  # an FP8 matrix's scales are held by row
        assert size <= model[key] + 2 <= size * (1 + 4 / 128) + 2


def test_quantizing_shrinks_what_is_held():
    wide, fp8, int8 = (
        plan(QWEN, "--gpu", "h200", "--workers", 4, "--quantize", how)["model"]
        for how in ("none", "fp8", "int8")
    )
    assert fp8["expert_bytes"] == int8["expert_bytes"] == wide["expert_bytes"] // 256 * 132
    assert fp8["table_bytes"] * 2 == int8["table_bytes"] == wide["table_bytes"]
    assert int8["other_bytes"] < 0.7 * wide["other_bytes"]


def test_recurrent_state_shares_the_room_with_the_kv_cache():
    flags = [QWEN, "--gpu", "h100", "--workers", 8, "--stages", 8, "--tables", "device"]
    planned, few = plan(*flags), plan(*flags, "--state-slots", 8)
    assert planned["fits"]
    assert planned["state_slots"] > 256
    for_drafts = 37 * 8 * 10240 + 36 * 48 * (4 + 7 * 260) + 12 * 11 * 128
    floats = 36 * (48 * 128**2 + 3 * 10240) + 9 * 10240 + for_drafts
    assert sum(column(few, "state_bytes")) == 8 * 4 * floats
    assert few["kv_tokens"] > planned["kv_tokens"] > 262144
    assert all(on_device(worker) < 79 * GIB for worker in planned["workers"])
    assert min(column(planned, "time")) > 0.8


@pytest.mark.parametrize(
    ("model", "flags", "advice"),
    [
        (LITE, ["--memory", "80G", "--tables", "device"], "--tables host"),
        (LITE, ["--memory", "80G", "--tables", "host", "--host-memory", "32G"], "--tables disk"),
        (LITE, ["--memory", "80G", "--kv-tokens", 10**6], "--kv-tokens"),
        (LITE, ["--memory", "48G", "--split", "13,1"], "no --split"),
        (LITE, ["--memory", "48G"], "on 2 such GPUs"),
        (LITE, ["--memory", "48G", "--device", "cpu"], "on 2 such hosts"),
        (CHAT, ["--gpu", "h100", "--workers", 8], "such GPUs"),
        (QWEN, ["--memory", "16G", "--workers", 251], "such GPUs"),
        (LITE, ["--memory", "12G", "--workers", 67], "on 8 such GPUs"),
    ],
)
def test_the_advice_works(model, flags, advice):
    missed = plan(model, *flags)
    assert not missed["fits"]
    assert missed["workers"]
    assert advice in missed["advice"]
    text = gramline("plan", model, *flags).succeed().stdout
    assert missed["reason"] in text
    assert missed["advice"][1:] in text
    change = missed["advice"].split("with ")[1].split()
    if "--split" in change:
        flags, change = flags[:2], ["--workers", 2, *change[:2]]
    hosts = ["--per-host", 1] if "hosts" in advice else []
    assert plan(model, *flags, *change, *hosts)["fits"]


def test_it_says_when_quantizing_would_do():
    assert plan(LITE, "--memory", "48G")["fits_quantized"]
    assert plan(LITE, "--memory", "48G", "--quantize", "int8")["fits"]
    assert not plan(LITE, "--memory", "24G")["fits_quantized"]


def test_it_chooses_no_more_lanes_than_a_worker_takes():
    planned = plan(FIXTURES / "llama-tiny", "--gpu", "h100", "--workers", 258, "--per-host", 258)
    assert (planned["fits"], planned["stages"], planned["lanes"]) == (True, 2, 129)


def test_a_split_by_hand():
    assert column(plan(LITE, "--gpu", "h100", "--split", "2,9,3"), "layers") == [
        [0, 2],
        [2, 11],
        [11, 14],
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu", "h1000"], "h100, "),
        (["--memory", "48X"], "--memory takes a size"),
        (["--memory", "-1G"], "--memory takes a size"),
        (["--memory", "1e30"], "--memory takes a size"),
        (["--memory", 48], "--memory is only 48 bytes"),
        (["--gpu", "h100", "--host-memory", 512], "--host-memory is only 512 bytes"),
        (["--workers", 257], "a stage with more than 256"),
        (["--workers", 600, "--stages", 2], "a stage with more than 256"),
        (["--device", "cuda"], "--gpu or --memory"),
        (["--device", "cpu", "--gpu", "h100"], "--device cpu"),
        (["--workers", 3, "--stages", 2], "does not divide"),
        (["--workers", 100000], "at most"),
        (["--split", "7,6"], "14 layers"),
        (["--split", "7,7", "--stages", 1], "--stages is 1"),
    ],
)
def test_bad_usage(flags, words):
    done = gramline("plan", LITE, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def compare(planned, status):
    held = [[worker[key] for key in HELD] for worker in status["workers"]]
    assert [[worker[key] for key in HELD] for worker in planned["workers"]] == held


@pytest.mark.parametrize(
    "flags",
    [
        [*grid(2, 2), "--tables", "device"],
        [*grid(1, 1), "--quantize", "int8", "--dtype", "f32"],
        [*grid(1, 1, 3), "--tables", "device"],
    ],
    ids=["2x2", "int8", "1x1x3"],
)
def test_cpu_workers_hold_what_is_planned(serve, tmp_path, flags):
    """Every matrix of this config fills whole panels, as those of the releases do."""
    whole = {"zero_expert_num": 24, "q_lora_rank": 64, "qk_rope_head_dim": 32, "v_head_dim": 32}
    model = changed(TINY / "config.json", tmp_path, {**config_of(TINY), **whole})
    planned, status = plan(model, *flags), serve(model, "--random-weights", *flags).status()
    compare(planned, status)
    assert status["pages"]["total"] * 32 == planned["kv_tokens"] * planned["lanes"]


@pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)
@pytest.mark.parametrize(
    ("model", "mebibytes", "flags"),
    [
        ("longcat-aligned", 640, ["--workers", 2, "--stages", 1, "--tables", "device"]),
        ("longcat-fp8", 512, ["--workers", 2, "--stages", 2, "--deterministic"]),
        ("qwen4-exp-aligned", 512, ["--workers", 2, "--stages", 2, "--state-slots", 8]),
        ("qwen4-exp-aligned", 512, ["--workers", 3, "--tensor-parallel", 3, "--state-slots", 8]),
        ("llama-tiny", 256, ["--workers", 1, "--quantize", "int8", "--lora", f"a={ADAPTER}"]),
    ],
)
def test_emulated_gpus_hold_what_is_planned(serve, model, mebibytes, flags):
    memory, flags = mebibytes << 20, [FIXTURES / model, "--device", "cuda", *flags]
    planned = plan(*flags, "--memory", memory)
    # The plan counts the scratch memory of an H100's multiprocessors.
    gpu = {"GRAMLINE_EMU_MEMORY": str(memory), "GRAMLINE_EMU_SMS": "132"}
    status = serve(*flags, launcher=[ROOT / "tests/emulated-gpu"], env=gpu).status()
    compare(planned, status)
    # The cache takes what is left, so it shows how good the estimate of all else was.
    fullest = min(planned["workers"], key=lambda w: w["kv_capacity"] if w["kv_bytes"] else GIB)
    more_tokens = status["pages"]["total"] * 32 / planned["lanes"] - planned["kv_tokens"]
    no_context = memory / 48  # an emulated GPU spends nothing on one
    error = more_tokens * fullest["kv_bytes"] / planned["kv_tokens"] - no_context
    assert abs(error) < 0.05 * fullest["working_bytes"]
