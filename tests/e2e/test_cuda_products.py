"""Which kernels take the CUDA back end's products, and its self-test, on the emulated GPU."""

import json
import os
import subprocess

import pytest
import test_emulated_gpu
from harness import BUILD, ROOT, config_of
from launch_log import LaunchLog
from test_emulated_gpu import ALIGNED, cuda, refusal, run

pytestmark = test_emulated_gpu.pytestmark

ROUNDED_EXPERTS = "experts rows=60*fp8_inputs=1 bf16 fast"


def run_case(folder, pattern, **variables):
    """Runs the rows of the kernel table that match. Returns their log and stderr."""
    log = LaunchLog(folder)
    done = subprocess.run(
        [ROOT / "tests/emulated-gpu", BUILD / "tests/kernel_table", "--device", "cuda", pattern],
        env={**os.environ, "GRAMLINE_BUILD": str(BUILD), **log.env, **variables},
        capture_output=True,
        text=True,
        timeout=150,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return log, done.stderr


def last_products(log, count):
    names = [x.name.split("<")[0] for x in log.kernels() if x.name.startswith(("gemm", "round"))]
    return names[-count:]


@pytest.mark.parametrize("case", ["cols=1088", "cols=576,weights=GL_FP8"])
def test_a_deterministic_row_is_spread_as_in_the_default_mode(tmp_path, case):
    """Every 16 outputs have a block, and every leaf a warp."""
    shapes = []
    for mode in ("fast", "deterministic"):
        log, _ = run_case(tmp_path, f"matmul rows=1,outs=144,{case} bf16 {mode}")
        shapes.append({(x.name, x.blocks, x.threads) for x in log.kernels("gemm")})
    assert shapes[0] == shapes[1]
    assert [shape[1:] for shape in shapes[1]] == [(144 // 16, 5 * 32)]


@pytest.mark.parametrize("flags", [[], ["--quantize", "fp8", "--activations", "fp8"]], ids=str)
def test_bits_depend_on_neither_kernel_nor_multiprocessors(tmp_path, flags):
    config = {**config_of(ALIGNED), "hidden_size": 320, "num_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    request = {"prompt_ids": list(range(60)), "max_tokens": 1, "temperature": 0, "logprobs": 5}
    flags = [*flags, *cuda(1, 1), "--random-weights", "--dtype", "bf16", "--deterministic"]
    results = []
    for tokens, multiprocessors in [(64, 9), (20, 2)]:
        log = LaunchLog(tmp_path)
        done = run(
            *(tmp_path / "config.json", [request], *flags, "--max-batch-tokens", tokens),
            env=log.env,
            SMS=multiprocessors,
        )
        results.append(done.succeed().results)
        assert bool(log.kernels("gemm_tiled")) == (tokens == 64)
        assert not log.kernels("gemm_hopper")
    assert results[0] == results[1]


def test_wgmma_rounds_the_hidden_values_itself(tmp_path):
    log, stderr = run_case(tmp_path, ROUNDED_EXPERTS, GRAMLINE_CUDA_WGMMA="auto")
    assert stderr == ""
    assert last_products(log, 3) == ["round_rows", "gemm_hopper", "gemm_hopper"]


def test_the_switch_gives_the_kernels_of_other_gpus(tmp_path):
    log, _ = run_case(tmp_path, ROUNDED_EXPERTS, GRAMLINE_CUDA_WGMMA="0")
    assert last_products(log, 4) == ["round_rows", "gemm_tiled"] * 2
    assert not log.kernels("gemm_hopper")
    said = refusal(*cuda(1, 1), env={"GRAMLINE_CUDA_WGMMA": "off"})
    assert 'GRAMLINE_CUDA_WGMMA is "off", but must be auto, 0 or 1' in said


def test_the_self_test_finds_a_faulty_wgmma_and_results_stay_right(tmp_path):
    log, stderr = run_case(
        tmp_path, ROUNDED_EXPERTS, GRAMLINE_CUDA_WGMMA="auto", GRAMLINE_EMU_FAULT="wgmma"
    )
    for operands in ["BF16 weights", "INT8 weights", "FP8 weights", "FP8 weights and inputs"]:
        assert f"fails the self-test of products with {operands}," in stderr
    assert last_products(log, 4) == ["round_rows", "gemm_tiled"] * 2


def test_a_deterministic_gpu_without_wgmma_has_another_name():
    """The coordinator compares the names of deterministic workers' devices."""
    request = {"prompt_ids": [5], "max_tokens": 1}
    flags = [*cuda(1, 1), "--dtype", "bf16", "--deterministic"]
    done = run(ALIGNED, [request], *flags, env={"GRAMLINE_CUDA_WGMMA": "0"}).succeed()
    assert "(sm_90) without wgmma" in done.stderr
