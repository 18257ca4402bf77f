"""How the planner chooses stages, lanes and T, and what it says about a grid that cannot be."""

import json
import re

import pytest
from harness import FIXTURES, ROOT, TINY, gramline, mpirun

CHAT = [ROOT / "model/longcat/configs/longcat-flash-chat.json", "--quantize", "fp8"]
LITE = ROOT / "model/longcat/configs/longcat-flash-lite.json"
LLAMA, SPEECH = FIXTURES / "llama-tiny", FIXTURES / "parakeet-ctc-tiny"
H100 = ["--gpu", "h100"]
FEW_CHANNELS = {"NCCL_MAX_P2P_NCHANNELS": "8"}
REQUEST = '{"prompt_ids": [5, 6], "max_tokens": 2}\n'


def plan(*flags, env=None):
    return json.loads(gramline("plan", *flags, "--json", env=env).succeed().stdout)


def grid_of(layout):
    return layout["stages"], layout["lanes"], layout["tensor_parallel"]


def every_grid(flags, workers):
    """The prediction for each grid that fits, when it is asked for by itself."""
    sizes = [size for size in (1, 2, 4, 8, 16) if size <= workers]
    plans = [
        plan(*flags, "--workers", workers, "--stages", stages, "--tensor-parallel", tp)
        for stages in sizes
        for tp in sizes
        if stages * tp <= workers and tp <= 8
    ]
    return {grid_of(one): one["prediction"]["layouts"][0] for one in plans if one["fits"]}


@pytest.fixture
def dense_70b(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    rest = {"vocab_size": 128256, "max_position_embeddings": 8192, "rope_scaling": None}
    config = json.loads((LLAMA / "config.json").read_text()) | sizes | heads | rest
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_stated_speed_gets_the_most_throughput_that_has_it():
    flags = [*CHAT, *H100, "--user-speed", 35, "--typical-context", 5000]
    planned, alone = plan(*flags, "--workers", 16), every_grid(flags, 16)
    chosen, *others = planned["prediction"]["layouts"]
    assert planned["prediction"]["reached"] and planned["prediction"]["context"] == 5000
    assert chosen == alone[grid_of(planned)] and chosen["user_speed"] >= 35
    assert chosen["users"] * 5000 <= planned["kv_tokens"] * planned["lanes"]
    best_first = sorted((rating["throughput"] for rating in alone.values()), reverse=True)
    assert [rating["throughput"] for rating in [chosen, *others]] == best_first[:6]
    text = gramline("plan", *flags, "--workers", 16).succeed().stdout
    assert f"because {planned['why']}." in text and f"up to {chosen['users']} users" in text
    rows = re.findall(r"^ +(\d+) +(\d+) +(\d+) +\d+ +\d+\.\d ", text, re.M)
    assert [tuple(map(int, row)) for row in rows] == [grid_of(r) for r in [chosen, *others]]


def test_a_speed_out_of_reach_gets_the_fastest_layout(dense_70b):
    flags = [dense_70b, *H100, "--user-speed", 5000]
    planned, alone = plan(*flags, "--workers", 8), every_grid(flags, 8)
    assert not planned["prediction"]["reached"]
    assert "no layout is predicted to reach 5000 tokens/s" in planned["why"]
    assert grid_of(planned) == max(alone, key=lambda grid: alone[grid]["lone_speed"])
    assert planned["tensor_parallel"] >= 4
    assert plan(*flags, "--workers", 8, "--per-host", 2)["tensor_parallel"] == 2
    assert plan(*flags, "--workers", 8, "--stages", 4)["tensor_parallel"] == 1
    assert plan(*flags, "--workers", 2, "--split", "40,40")["tensor_parallel"] == 1


def test_the_default_leaves_the_plain_layout_only_for_a_faster_one(dense_70b):
    for model, workers in (([dense_70b], 4), ([dense_70b], 8), ([LITE], 8), (CHAT, 16)):
        plain = plan(*model, "--memory", "81559M", "--workers", workers)  # an H100, but unnamed
        assert plain["prediction"] is None and plain["tensor_parallel"] == 1
        flags = [*model, *H100, "--workers", workers]
        chosen = plan(*flags)["prediction"]["layouts"][0]
        before = plan(*flags, "--stages", plain["stages"])["prediction"]["layouts"][0]
        assert chosen == before or chosen["throughput"] >= 1.1 * before["throughput"]
        loss = before["lone_speed"] / chosen["lone_speed"] - 1
        assert loss <= (chosen["throughput"] / before["throughput"] - 1) / 4


def test_twice_the_gpus_decode_more_by_default():
    """With more hosts than layers, the plain layout is one stage that is far too wide."""
    half, whole = (
        workers * plan(LITE, *H100, "--workers", workers)["prediction"]["layouts"][0]["throughput"]
        for workers in (64, 128)
    )
    assert whole > 1.5 * half


def test_tensor_parallelism_is_taken_if_nothing_else_fits(dense_70b):
    one_layer = json.loads((dense_70b / "config.json").read_text()) | {"num_hidden_layers": 1}
    (dense_70b / "config.json").write_text(json.dumps(one_layer))
    flags = [dense_70b, "--memory", "4G", "--workers", 4, "--max-batch-tokens", 256]
    assert grid_of(plan(*flags)) == (1, 2, 2)
    assert plan(*flags, "--stages", 1)["advice"].endswith("--stages 1 --tensor-parallel 2")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "2 x 1 (stages x lanes) because CPUs take many stages"),
        (["--tensor-parallel", 2], "1 x 1 x 2 (stages x lanes x tensor parallel) because no other"),
        (["--user-speed", 10**9], "because no layout is predicted to reach"),
    ],
)
def test_a_run_logs_its_choice(flags, said):
    cpus = ["--device", "cpu", "--workers", 2, "--threads", 1]
    done = gramline("run", LLAMA, "--input", "-", *cpus, *flags, stdin=REQUEST).succeed()
    assert done.stderr.count(" because ") == 1 and said in done.stderr


IMPOSSIBLE = [
    (LLAMA, "--workers 2 --tensor-parallel 0", "is 0", "--tensor-parallel 1"),
    (LLAMA, "--tensor-parallel 17", "the most is 16", "--workers 16 --tensor-parallel 16"),
    (LLAMA, "--workers 2 --tensor-parallel 2000000000", "most is 16", "--tensor-parallel 2"),
    (LLAMA, "--workers 8 --tensor-parallel 3", "not divide", "--workers 8 --tensor-parallel 4"),
    (LLAMA, "--workers 2 --stages 2 --tensor-parallel 2", "2 times", "--workers 2 --stages"),
    (LLAMA, "--workers 3 --stages 2", "not divide", "--workers 3 --stages"),
    (TINY, "--stages 5", "only 4 layers", "--workers 4 --stages 4"),
    (TINY, "--split 2,3", "adds up to 5", "--stages 2 and no --split"),
    (TINY, "--workers 257", "more than 256", "--workers 256"),
    (SPEECH, "--tensor-parallel 2", "speech model", "--workers 2 --tensor-parallel 1"),
]


def follow(flags, message):
    """Returns the flags as the message would have them; a later flag overrides an earlier one."""
    named = message.split(" with ")[-1].split()
    if "--split" not in named:
        return [*flags, *named]
    at = flags.index("--split")
    return [*flags[:at], *flags[at + 2 :], *named[:-3]]


@pytest.mark.parametrize(("model", "flags", "cause", "named"), IMPOSSIBLE)
def test_an_impossible_grid_is_refused_with_one_that_works(model, flags, cause, named):
    flags = [model, "--device", "cpu", *flags.split()]
    enough = ["--memory", "1T"]
    refusals = [
        gramline("serve", *flags, "--listen", "127.0.0.1:0"),
        gramline("plan", *flags, *enough),
    ]
    for done in refusals:
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr and named in done.stderr and "loading" not in done.stderr
        assert plan(*follow(flags, done.stderr), *enough)["fits"]


def test_a_named_grid_runs():
    flags = [LLAMA, "--input", "-", "--device", "cpu", "--workers", 2, "--tensor-parallel", 3]
    refused = gramline("run", *flags, stdin=REQUEST)
    assert refused.returncode == 2
    assert gramline("run", *follow(flags, refused.stderr), stdin=REQUEST).succeed().results


def test_under_mpirun_the_advice_counts_the_coordinator():
    flags = [LLAMA, "--input", "-", "--device", "cpu", "--stages", 2]
    refused = gramline("run", *flags, stdin=REQUEST, launcher=mpirun(2))
    assert refused.returncode == 2
    assert "--workers 1 --stages 1, in a job of one process more than --workers" in refused.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--workers", 8, "--stages", 3],  # the nearest grid fits
        ["--workers", 12, "--stages", 1, "--tensor-parallel", 5],
        ["--workers", 4, "--tensor-parallel", 3],  # no grid of these workers does
        ["--workers", 7, "--split", "27,2"],
    ],
    ids=str,
)
def test_plan_names_a_grid_that_also_fits(flags):
    done = gramline("plan", *CHAT, *H100, *flags)
    assert done.returncode == 2
    assert plan(*CHAT, *H100, *follow(flags, done.stderr))["fits"]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (SPEECH, ["--user-speed", 5], "--user-speed does not apply to a speech model"),
        (LLAMA, ["--user-speed", 0], "--user-speed takes a whole number from 1"),
        (LLAMA, ["--max-context", 64, "--typical-context", 65], "at most 64 tokens"),
    ],
)
def test_bad_speeds(model, flags, words):
    done = gramline("plan", model, *flags)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize(
    ("flags", "env", "tokens"),
    [
        (["--workers", 32, "--stages", 1], {}, 400_000),
        (["--workers", 8], {}, 100_000),
        (["--workers", 8, "--stages", 1, "--tensor-parallel", 8], FEW_CHANNELS, 100_000),
    ],
    ids=str,
)
def test_longcat_flash_fits_h100s_with_bounded_scratch(flags, env, tokens):
    flags = [*CHAT, *H100, "--max-batch-tokens", 8192, *flags]
    planned = plan(*flags, env=env)
    assert planned["fits"] and planned["kv_tokens"] >= tokens
    scratch = max(worker["working_bytes"] for worker in planned["workers"]) / 2**30
    assert scratch < 8
    text = gramline("plan", *flags, env=env).succeed().stdout
    assert f"up to {scratch:.1f} GiB of scratch" in text


@pytest.mark.parametrize(
    ("model", "gpu", "layout", "env", "channels"),
    [
        (TINY, "h100", (1, 8, 1), {}, 7 * 32),
        (TINY, "h100", (1, 8, 1), {"NCCL_MAX_P2P_NCHANNELS": "10"}, 7 * 16),
        (TINY, "h100", (2, 2, 2), {}, 3 * 32 + 32),
        (TINY, "h100", (1, 16, 1), {}, 7 * 2),
        (TINY, "h100-pcie", (1, 8, 1), {}, 7 * 2),
        (LLAMA, "h100", (1, 4, 2), {}, 32),
        (LLAMA, "h100", (1, 8, 1), {}, 0),
    ],
)
def test_a_plan_counts_nccls_buffers_within_a_host(model, gpu, layout, env, channels):
    """A GPU that is described only by its memory has unknown links, which are not counted."""
    stages, lanes, tp = layout
    flags = ["--workers", stages * lanes * tp, "--stages", stages, "--tensor-parallel", tp]
    known, unknown = (
        plan(model, *flags, *machine, env=env)["workers"][0]["working_bytes"]
        for machine in (["--gpu", gpu], ["--memory", "80G"])
    )
    assert known - unknown == channels * 12 * 2**20
