"""The CUDA back end's own source, run on the emulated GPUs of tests/emulator/README.md."""

import json
import math
import random
import re
import sys

import pytest
from harness import BUILD, FIXTURES, ROOT, TINY, Process, as_batch, gramline, mpirun

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

pytestmark = pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)

ALIGNED = FIXTURES / "longcat-aligned"  # the real head sizes, which reach the tensor cores
ODD = FIXTURES / "longcat-odd"
ONE_REQUEST = [{"prompt_ids": [5, 9, 2], "max_tokens": 3, "temperature": 0}]
# A missing wait or barrier may show in only one of two opposite orders.
LAZY = {"THREADS": "forward", "STREAMS": "lazy"}
EAGER = {"THREADS": "reversed", "STREAMS": "eager"}


def cuda(stages, lanes):
    return ["--device", "cuda", "--workers", stages * lanes, "--stages", stages]


def run(model, requests, *flags, launcher=(), env=None, **machine):
    """Each of `machine` sets a GRAMLINE_EMU_ variable."""
    variables = {f"GRAMLINE_EMU_{name}": str(value) for name, value in machine.items()}
    done = gramline(
        *("run", model, "--input", "-", *flags),
        launcher=[ROOT / "tests/emulated-gpu", *launcher],
        stdin=as_batch(requests),
        env={**variables, **(env or {})},
    )
    # A worker may be caught as it exits, after every result is out.
    assert "emulated GPU:" not in done.stderr, done.stderr
    return done


def check_goldens(model, dtype, *flags, longest_prompt=math.inf, **options):
    cases = [c for c in check_fixture.load_cases(model) if len(c["prompt_ids"]) <= longest_prompt]
    requests = [check_fixture.to_request(case, model) for case in cases]
    done = run(model, requests, "--dtype", dtype, *flags, **options).succeed()
    assert "using device cuda (Emulated GPU" in done.stderr
    compare = check_fixture.compare_f32 if dtype == "f32" else check_fixture.compare_bf16
    compare(cases, done.results)
    return done


def refusal(*flags, **options):
    done = run(TINY, ONE_REQUEST, *flags, **options)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


# f32 is judged most strictly, so it has each order both with graphs and without.
@pytest.mark.parametrize("graphs", [[], ["--no-graphs"]], ids=["graphs", "no-graphs"])
@pytest.mark.parametrize(
    ("dtype", "layout", "tables", "order"),
    [
        pytest.param("f32", (1, 1), "host", LAZY, id="f32-1x1"),
        pytest.param("bf16", (1, 1), "device", EAGER, id="bf16-1x1"),
        pytest.param("f32", (2, 2), "device", LAZY, id="f32-2x2-lazy"),
        pytest.param("f32", (2, 2), "host", EAGER, id="f32-2x2-eager"),
        pytest.param("bf16", (2, 2), "host", LAZY, id="bf16-2x2"),
    ],
)
def test_goldens(dtype, layout, tables, order, graphs):
    check_goldens(TINY, dtype, *cuda(*layout), "--tables", tables, *graphs, **order)


@pytest.mark.parametrize(
    ("model", "dtype", "layout", "machine"),
    [
        pytest.param(ALIGNED, "bf16", (1, 1), EAGER, id="aligned-1x1"),
        pytest.param(ALIGNED, "bf16", (1, 2), {"CAPABILITY": "8.0"}, id="aligned-1x2-sm80"),
        pytest.param(ALIGNED, "bf16", (1, 1), {"CAPABILITY": "8.9"}, id="aligned-1x1-sm89"),
        pytest.param(ODD, "f32", (1, 3), EAGER, id="odd-1x3"),
    ],
)
def test_goldens_of_other_sizes(model, dtype, layout, machine):
    check_goldens(model, dtype, *cuda(*layout), "--tables", "device", **machine)


@pytest.mark.parametrize(("model", "lanes"), [(ALIGNED, 1), (TINY, 2)], ids=["2x1", "2x2"])
def test_table_rows_are_served_while_kernels_load(model, lanes):
    """A worker whose rows are awaited reaches a transfer first: a later stage, or an idle lane."""
    # Without single copies, MPI too moves rows only while their sender calls it.
    env = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
    flags = [*cuda(2, lanes), "--tables", "device", "--max-restarts", 0]
    request = {"prompt_ids": list(range(70)), "max_tokens": 3, "ignore_eos": True}
    (result,) = run(model, [request], *flags, env=env).succeed().results
    assert len(result["token_ids"]) == 3


def one_gpu_a_task(*gpus):
    """A launcher that shows each rank one GPU, as srun --gpus-per-task=1 does."""
    choose = 'gpus=($0); CUDA_VISIBLE_DEVICES=${gpus[OMPI_COMM_WORLD_RANK]} exec "$@"'
    return [*mpirun(len(gpus)), "bash", "-c", choose, " ".join(gpus)]


def test_each_task_may_see_only_its_own_gpu():
    check_goldens(TINY, "f32", "--stages", 2, launcher=one_gpu_a_task(*"012"), longest_prompt=20)


def test_two_tasks_that_see_the_same_gpu_are_refused():
    said = refusal("--stages", 1, launcher=one_gpu_a_task(*"0343"))
    assert re.search("worker 2.*the same GPU as worker 0", said)


def test_workers_may_be_told_to_share_a_gpu():
    flags = [*cuda(2, 1), "--kv-tokens", 4096]
    run(TINY, ONE_REQUEST, *flags, env={"GRAMLINE_SHARE_GPU": "1"}, DEVICES=1).succeed()


@pytest.mark.parametrize("built_for", [90, 80])
def test_an_h100_runs_kernels_built_for_less(built_for):
    """The first has no wgmma, and the second cannot start early either."""
    table = [BUILD / "tests/kernel_table", "--device", "cuda", "experts rows=160*bf16 fast"]
    env = {"GRAMLINE_EMU_BUILT_FOR": str(built_for)}
    done = Process([ROOT / "tests/emulated-gpu", *table], env=env).succeed()
    assert re.search(r"\b[1-9]\d* passed", done.stdout), done.stdout


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"DRIVER": 11080}, r"driver is for CUDA 11\.8, but this build uses CUDA 1"),
        ({"CAPABILITY": "8.9", "BUILT_FOR": 90}, "no kernel image.*CMAKE_CUDA_ARCHITECTURES=89"),
    ],
    ids=["old-driver", "no-kernel-image"],
)
def test_auto_does_not_pass_over_a_gpu_that_cannot_be_used(machine, cause):
    assert re.search(f"{cause}.*--device cpu", refusal(DEVICES=1, **machine))


def test_five_ranks_on_four_gpus():
    flags = ["--device", "cuda", "--stages", 2]
    assert "2 x 2" in check_goldens(TINY, "f32", *flags, launcher=mpirun(5), DEVICES=4).stderr


def sampled_requests():
    rng = random.Random(1)
    common = {"max_tokens": 5, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 0}
    return [
        {"prompt_ids": [rng.randrange(100) for _ in range(length)], "seed": length, **common, **how}
        for length, how in [
            (1, {"temperature": 1.0}),
            (30, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3}),
            (70, {"temperature": 1.5, "top_k": 20}),
        ]
    ]


@pytest.mark.parametrize(
    ("model", "dtype"), [(ALIGNED, "bf16"), (TINY, "f32")], ids=["aligned-bf16", "tiny-f32"]
)
def test_deterministic_gives_the_same_bits(model, dtype):
    first, *others = (
        run(model, sampled_requests(), "--deterministic", "--dtype", dtype, *flags, **machine)
        .succeed()
        .results
        for flags, machine in [
            (cuda(1, 1), LAZY),
            ([*cuda(2, 2), "--tables", "device"], EAGER),
            ([*cuda(1, 3), "--max-batch-tokens", 17, "--no-graphs"], LAZY),
        ]
    )
    assert [len(result["logprobs"]) for result in first] == [5, 5, 5]
    assert others == [first, first]


def test_auto_takes_every_visible_gpu_and_says_so():
    done = run(TINY, ONE_REQUEST, "--stages", 1, env={"CUDA_VISIBLE_DEVICES": "5,2"}).succeed()
    assert "using device cuda" in done.stderr
    assert "1 x 2" in done.stderr


@pytest.mark.parametrize("machine", [{"NO_DRIVER": 1}, {"DEVICES": 0}], ids=str)
def test_auto_falls_back_to_the_cpu_and_says_so(machine):
    assert "using device cpu" in run(TINY, ONE_REQUEST, **machine).succeed().stderr


@pytest.mark.parametrize("workers", [[], ["--workers", 2]], ids=["default", "two"])
def test_no_driver(workers):
    said = refusal("--device", "cuda", *workers, NO_DRIVER=1)
    assert "no NVIDIA driver" in said
    assert "--device cpu" in said


def test_no_visible_gpu():
    said = refusal("--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA_VISIBLE_DEVICES" in said


@pytest.mark.parametrize(
    ("flags", "launcher"), [(["--workers", 4], []), ([], mpirun(5))], ids=["by-hand", "mpirun"]
)
def test_too_few_gpus(flags, launcher):
    said = refusal("--device", "cuda", *flags, launcher=launcher, DEVICES=3)
    assert re.search("4 workers .* shows 3.*--workers 3", said)


@pytest.mark.parametrize(
    ("flags", "memory"), [([], "1M"), ([], "48M"), (["--kv-tokens", 10**6], "256M")], ids=str
)
def test_too_little_memory(flags, memory):
    said = refusal(*cuda(1, 1), *flags, MEMORY=memory)
    assert re.search(r"[\d.]+ [GM]iB.*(workers|--kv-tokens|--max-batch-tokens)", said)


def test_the_launcher_needs_the_module(tmp_path):
    done = Process([ROOT / "tests/emulated-gpu", "true"], env={"GRAMLINE_BUILD": str(tmp_path)})
    assert done.wait().returncode == 2
    assert str(tmp_path) in done.stderr


def test_bench_times_the_waits_inside_graphs(tmp_path):
    trace = tmp_path / "trace.json"
    load = ["--prompt-tokens", 4, "--output-tokens", 4, "--runs", 1, "--no-warm-up", "--no-limits"]
    done = gramline(
        *("bench", TINY, *cuda(2, 2), *load, "--trace", trace),
        launcher=[ROOT / "tests/emulated-gpu"],
    ).succeed()
    assert "emulated GPU:" not in done.stderr, done.stderr
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    # The first stage receives nothing, so this is its exchange; the last three steps are replays.
    first_stage = [e for e in events if e["tid"] == events[0]["tid"]]
    assert {e["args"]["step"] for e in first_stage if e["name"] == "communication"} == {0, 1, 2, 3}
