"""--activations fp8: its goldens, its bits, its identity, and what bench and plan make of it."""

import json
import sys

import pytest
from faults import bits, make_requests, workers_of
from harness import BUILD, FIXTURES, ROOT, as_batch, gramline, grid, run_batch, start, wait_until
from launch_log import LaunchLog

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

LONGCAT, QWEN, LLAMA = (FIXTURES / name for name in ("longcat-fp8", "qwen4-exp-fp8", "llama-tiny"))
LITE = ROOT / "model/longcat/configs/longcat-flash-lite.json"
CPU = ["--device", "cpu", "--threads", 1]
WEIGHTS, FP8 = ["--quantize", "fp8"], check_fixture.FP8_FLAGS
MODELS = pytest.mark.parametrize("model", [LONGCAT, QWEN, LLAMA], ids=lambda path: path.name)
EMULATED = [ROOT / "tests/emulated-gpu"]
NEEDS_CUDA = pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)
REQUESTS = [
    {**request, "prompt_ids": [token % 100 for token in request["prompt_ids"]]}
    for request in make_requests(4, 80, 4)
]


def check_goldens(model, dtype, *flags, **options):
    cases = check_fixture.load_cases(model, "fp8")
    requests = [check_fixture.to_request(case, model) for case in cases]
    results = run_batch(model, requests, "--dtype", dtype, *flags, **options)
    check_fixture.compare_fp8(cases, results, dtype)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@MODELS
def test_the_goldens_hold(model, dtype):
    check_goldens(model, dtype, *CPU, *FP8)


@MODELS
def test_the_goldens_fail_without_the_rounding(model):
    with pytest.raises(check_fixture.Mismatch, match=r" -?0\.0\d of the effect"):
        check_goldens(model, "bf16", *CPU, *WEIGHTS)


@pytest.mark.parametrize("model", [LONGCAT, QWEN], ids=lambda path: path.name)
def test_batches_chunks_and_layouts_change_no_bit(model):
    flags = ["--activations", "fp8"]
    together = bits(run_batch(model, REQUESTS, "--device", "cpu", "--threads", 2, *flags))
    spread = [*grid(2, 2), "--max-batch-tokens", 7]
    assert bits(run_batch(model, REQUESTS, *spread, *flags)) == together
    assert bits(run_batch(model, REQUESTS[:1], *CPU, *flags)) == together[:1]


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("model", "capability", "dtype", "on_wgmma"),
    [
        (LLAMA, "9.0", "bf16", True),
        (LLAMA, "8.0", "bf16", False),
        (LONGCAT, "9.0", "f32", False),
        (LONGCAT, "8.0", "bf16", False),
        (QWEN, "9.0", "bf16", False),
    ],
)
def test_the_goldens_hold_on_the_emulated_gpu(tmp_path, model, capability, dtype, on_wgmma):
    log = LaunchLog(tmp_path)
    env = {"GRAMLINE_EMU_CAPABILITY": capability, **log.env}
    flags = ["--device", "cuda", "--workers", 1, *FP8]

    def reaches_the_kernel():
        check_goldens(model, dtype, *flags, launcher=EMULATED, env=env)
        return not on_wgmma or log.kernels("gemm_hopper")

    # The prompts are short, and on a busy host they may come too slowly to share a step.
    wait_until(reaches_the_kernel, "a step with enough rows for wgmma")


@NEEDS_CUDA
def test_a_deterministic_gpu_keeps_its_bits():
    flags = ["--device", "cuda", "--deterministic", "--activations", "fp8"]
    together, spread = (
        bits(run_batch(LONGCAT, REQUESTS[:2], *flags, *layout, launcher=EMULATED))
        for layout in (["--workers", 1], ["--workers", 4, "--stages", 2, "--max-batch-tokens", 19])
    )
    assert spread == together


def test_a_restarted_worker_rounds_as_before(serve):
    server = serve(LLAMA, *CPU, *FP8, f"--lora=broad={FIXTURES / 'lora/llama-tiny/broad'}")
    requests = [REQUESTS[0], {**REQUESTS[0], "adapter": "broad"}]
    plain, adapted = before = bits(server.generate(requests))
    assert plain["logprobs"] != adapted["logprobs"]
    assert plain["logprobs"] != run_batch(LLAMA, requests[:1], *CPU, *WEIGHTS)[0]["logprobs"]
    workers_of(server)[0].kill()
    wait_until(lambda: server.status()["counters"]["restarts"] == 1, "the restart")
    assert bits(server.generate(requests)) == before


@pytest.mark.parametrize(("first", "then"), [("auto", "fp8"), ("fp8", "auto")])
def test_resume_refuses_to_mix(tmp_path, first, then):
    batch, output = tmp_path / "batch.jsonl", tmp_path / "results.jsonl"
    batch.write_text(as_batch(REQUESTS[:2]))
    command = ["run", LONGCAT, *CPU, "--input", batch, "--output", output, "--resume"]
    gramline(*command, "--activations", first).succeed()
    half = output.read_text().splitlines(keepends=True)[0]
    output.write_text(half)
    refused = gramline(*command, "--activations", then)
    assert refused.returncode == 2 and f"--activations ({first}, now {then})" in refused.stderr
    assert output.read_text() == half


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["plan", LLAMA], "has none; add --quantize fp8"),
        (["bench", LLAMA], "has none; add --quantize fp8"),
        (["serve", LLAMA, "--listen", "127.0.0.1:0"], "has none; add --quantize fp8"),
        (["run", LONGCAT, "--input", "-", "--quantize", "int8"], "--quantize int8 leaves none"),
        (["plan", FIXTURES / "parakeet-ctc-tiny", *WEIGHTS], "does not apply to a speech model"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(words, cause):
    done = gramline(*words, "--activations", "fp8")
    assert done.returncode == 2 and cause in done.stderr, done.stderr


def test_bench_reports_it():
    load = ["--prompt-tokens", 4, "--output-tokens", 2, "--runs", 1, "--no-warm-up", "--no-limits"]
    assert "with fp8, fp8 activations" in gramline("bench", LLAMA, *CPU, *FP8, *load).stdout


def simulate_prefill(gpu, *flags):
    """Returns the report, and the seconds that its arithmetic would take at the peaks."""
    load = ["--prompt-tokens", 4096, "--output-tokens", 1, "--concurrency", 1, "--tables", "host"]
    done = start("bench", LITE, "--simulate", "--gpu", gpu, "--json", *load, *flags).succeed()
    report = json.loads(done.stdout)
    prefill = report["cases"][0]["warm"]["prefill"]
    return report, prefill["arithmetic_share"] * prefill["seconds"]


def test_products_in_fp8_are_held_to_the_fp8_peak():
    (plain, at_bf16), (report, at_fp8) = (simulate_prefill("h100", *f) for f in (WEIGHTS, FP8))
    assert (plain["activations"], report["activations"]) == ("auto", "fp8")
    assert (report["limits"]["flops"], report["limits"]["fp8_flops"]) == (989e12, 1979e12)
    # Attention stays in BF16, so the time falls by less than half.
    assert 0.52 < at_fp8 / at_bf16 < 0.7
    slow, fast = (r["cases"][0]["design"]["prefill"] for r in (plain, report))
    assert fast["seconds"] < 0.9 * slow["seconds"] and fast["limit_share"] < 1


def test_a_gpu_without_fp8_keeps_its_limit():
    (_, at_bf16), (report, at_fp8) = (simulate_prefill("a100", *f) for f in (WEIGHTS, FP8))
    assert report["limits"]["fp8_flops"] is None
    assert at_fp8 == pytest.approx(at_bf16, rel=1e-4)
