"""--quantize, and FP8 checkpoints that are damaged or unusual. test_goldens.py has sound ones."""

import json
import random
import struct
import sys

import pytest
from harness import BUILD, FIXTURES, ROOT, TINY, config_of, gramline, grid, run_batch
from tensor_files import edited_copy, read_raw, write_raw

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

FP8 = FIXTURES / "longcat-fp8"
CPU = ["--device", "cpu", "--threads", 1]
REQUESTS = [
    {"prompt_ids": [i + 3, 2, 9, i] * 9, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    for i in range(3)
]
NO_CUDA = pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)


def score(model, *flags, longest=99, **options):
    """The cases with 10 to `longest` prompt tokens, and their results."""
    cases = [c for c in check_fixture.load_cases(model) if 10 <= len(c["prompt_ids"]) <= longest]
    requests = [check_fixture.to_request(case, model) for case in cases]
    return cases, run_batch(model, requests, *flags, **options)


def weight_bytes(model, *flags):
    plan = gramline("plan", model, "--json", "--tables", "host", *flags).succeed()
    return json.loads(plan.stdout)["workers"][0]["bytes"]


# Rounding to BF16 changes a value by 0.17% (root mean square). Among 128 normal values INT8 changes
# each by 0.65% of their spread, and FP8 by 2.7%. The goldens give the effect of the first.
@pytest.mark.parametrize(("kind", "times_bf16"), [("int8", 4), ("fp8", 16)])
@pytest.mark.parametrize("name", ["longcat-odd", "qwen4-exp-tiny", "llama-tiny"])
def test_quantised_weights_err_as_their_format_does(name, kind, times_bf16):
    cases, results = score(FIXTURES / name, *CPU, "--dtype", "f32", "--quantize", kind)
    error = allowed = 0
    for case, result in zip(cases, results, strict=True):
        errors = check_fixture.errors_of("prompt_logprobs", case["expected"], result)
        error += sum(errors)
        allowed += times_bf16 * case["expected"]["bf16_error"] * len(errors)
    assert allowed / 100 < error < allowed


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_the_grid_changes_no_bit_of_a_quantised_model(kind):
    flags = ["--quantize", kind]
    spread = run_batch(TINY, REQUESTS, *flags, *grid(2, 2), "--max-batch-tokens", 7)
    assert spread == run_batch(TINY, REQUESTS, *flags, "--device", "cpu", "--threads", 2)


@NO_CUDA
def test_an_fp8_release_meets_its_goldens_on_the_emulated_gpu():
    flags = ["--device", "cuda", "--dtype", "f32"]
    check_fixture.compare_f32(
        *score(FP8, *flags, longest=18, launcher=[ROOT / "tests/emulated-gpu"])
    )


def test_an_fp8_release_is_left_as_it_is_by_quantize_fp8():
    check_fixture.compare_f32(*score(FP8, *CPU, "--dtype", "f32", "--quantize", "fp8"))


def test_eight_bits_halve_the_memory(tmp_path):
    wide, release = ROOT / "model/longcat/configs/longcat-flash-lite.json", tmp_path / "config.json"
    settings = {"quantization_config": {"quant_method": "fp8"}}
    release.write_text(json.dumps(json.loads(wide.read_text()) | settings))
    assert weight_bytes(wide, "--quantize", "fp8") == weight_bytes(release)
    assert weight_bytes(wide, "--quantize", "int8") < weight_bytes(release)
    assert weight_bytes(release) < 0.53 * weight_bytes(wide)


def as_f32(tensors, name):
    """The exact values of an FP8 matrix, and no scales."""
    _, (rows, columns), codes = tensors[name]
    _, (_, blocks), raw = tensors[name + "_scale_inv"]
    scales = struct.unpack(f"<{len(raw) // 4}f", raw)
    sizes = [c / 512 if c < 8 else (8 + c % 8) * 2.0 ** (c // 8 - 10) for c in range(128)]
    table = sizes + [-size for size in sizes]
    values = [
        table[code] * scales[i // columns // 128 * blocks + i % columns // 128]
        for i, code in enumerate(codes)
    ]
    packed = struct.pack(f"<{len(values)}f", *values)
    return {name: ("F32", [rows, columns], packed), name + "_scale_inv": None}


DENSE = "model.layers.1.mlps.0.up_proj.weight"
EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"


def test_a_release_may_leave_one_part_of_a_stacked_matrix_wide(tmp_path):
    edited_copy(FP8, tmp_path, as_f32(read_raw(FP8), DENSE))
    (tmp_path / "cases.jsonl").symlink_to(FP8 / "cases.jsonl")
    check_fixture.compare_f32(*score(tmp_path, *CPU, "--dtype", "f32"))


def test_an_adapter_adds_to_a_release_as_to_its_dequantised_weights(tmp_path):
    """kv_b_proj is merged with its LoRA while loading, and q_b_proj stays in FP8 beside its own."""
    stored, wide, loras, rng = read_raw(FP8), {}, {}, random.Random(1)
    for part in ("kv_b_proj", "q_b_proj"):
        module = f"model.layers.0.self_attn.0.{part}"
        wide |= as_f32(stored, f"{module}.weight")
        rows, columns = stored[f"{module}.weight"][1]
        for half, (m, n) in {"A": (2, columns), "B": (rows, 2)}.items():
            raw = struct.pack(f"<{m * n}f", *(rng.gauss(0, 0.1) for _ in range(m * n)))
            loras[f"base_model.model.{module}.lora_{half}.weight"] = ("F32", [m, n], raw)
    write_raw(tmp_path / "adapter_model.safetensors", loras)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    def logprobs(model):
        requests = [{**REQUESTS[0], "adapter": name} for name in ("mine", "")]
        results = run_batch(model, requests, *CPU, "--dtype", "f32", f"--lora=mine={tmp_path}")
        return [result["logprobs"] for result in results]

    adapted, plain = logprobs(FP8)
    assert adapted == pytest.approx(logprobs(edited_copy(FP8, tmp_path / "f32", wide))[0], abs=1e-3)
    assert adapted != pytest.approx(plain, abs=1e-2)


def refusal(model, *flags):
    done = gramline("run", model, "--input", "-", *CPU, *flags, stdin="")
    assert done.returncode == 2, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("scales", "words"),
    [
        (None, "is missing"),
        (("F32", [1, 2], bytes(8)), "has shape [1, 2], but the config needs [2, 2]"),
        (("F32", [], bytes(4)), "has shape []"),
        (("F8_E4M3", [2, 2], bytes(4)), "is F8_E4M3"),
        (("F32", [2, 2], struct.pack("<4f", 1, 1, 1, float("nan"))), "holds nan"),
    ],
)
def test_a_bad_scale_is_refused_by_name(tmp_path, scales, words):
    edited_copy(FP8, tmp_path, {EXPERT + "_scale_inv": scales})
    assert f"{EXPERT}_scale_inv {words}" in refusal(tmp_path)


def test_one_wide_expert_among_narrow_ones_is_refused(tmp_path):
    edited_copy(FP8, tmp_path, as_f32(read_raw(FP8), EXPERT))
    assert f"{EXPERT} must be in FP8" in refusal(tmp_path)


@pytest.mark.parametrize(
    "change", [{"weight_block_size": [64, 128]}, {"weight_block_size": None}, {"fmt": "e5m2"}]
)
def test_other_kinds_of_fp8_are_refused(tmp_path, change):
    settings = {**config_of(FP8)["quantization_config"], **change}
    assert next(iter(change)) in refusal(edited_copy(FP8, tmp_path, quantization_config=settings))


def test_a_nan_cannot_be_quantised(tmp_path):
    dtype, shape, raw = read_raw(TINY)[DENSE]
    edited_copy(TINY, tmp_path, {DENSE: (dtype, shape, raw[:-2] + b"\xc0\x7f")})
    assert f"{DENSE} holds a NaN" in refusal(tmp_path, "--quantize", "int8")


@pytest.mark.parametrize("name", ["longcat-fp8", "qwen4-exp-fp8", "qwen4-exp-tiny", "llama-odd"])
def test_synth_writes_what_a_release_has_and_it_runs(tmp_path, name):
    def layout(model):
        tensors = read_raw(model).items()
        return {n: t[:2] for n, t in tensors if "mtp." not in n and ".visual." not in n}

    gramline("synth", FIXTURES / name, tmp_path).succeed()
    assert layout(tmp_path) == layout(FIXTURES / name)
    for flags in ([], ["--random-weights"]):
        results = run_batch(tmp_path, REQUESTS, *CPU, *flags)
        assert all(-30 < value < 0 for result in results for value in result["logprobs"])
