"""What the simulator predicts for GPUs, against measured figures and plain arithmetic."""

import json
import random

import pytest
from harness import ROOT, gramline, start

FLASH = ROOT / "model/longcat/configs/longcat-flash-chat.json"
LITE = ROOT / "model/longcat/configs/longcat-flash-lite.json"
FP8 = ["--quantize", "fp8"]


def simulate(model, *flags, gpu="h100", env=None):
    done = start("bench", model, "--simulate", "--gpu", gpu, "--json", *flags, env=env)
    return json.loads(done.succeed().stdout)


def drafts(tokens, acceptance):
    return ["--draft", "mtp", "--draft-tokens", tokens, "--acceptance", acceptance]


def decode(model, layout, users, *flags):
    load = ["--context", 5000, "--concurrency", users, "--output-tokens", 16]
    return simulate(model, "--layouts", layout, *load, *flags)["cases"]


@pytest.mark.parametrize(
    ("flags", "measured"), [([], [266, 1271, 38951]), (FP8, [373, 1992, 20025])]
)
def test_measured_rates_give_what_an_h100_did(flags, measured):
    lengths = ["--prompt-tokens", "32,32,4096", "--output-tokens", "128,64,1"]
    load = ["--workers", 1, "--tables", "host", "--concurrency", "1,16,1"]
    # The runs that were measured planned no step ahead.
    report = simulate(LITE, *flags, *lengths, *load, env={"GRAMLINE_OVERLAP": "0"})
    one, sixteen, prompt = (case["warm"] for case in report["cases"])
    phases = [one["decode"], sixteen["decode"], prompt["prefill"]]
    assert [phase["tokens_per_second"] for phase in phases] == pytest.approx(measured, rel=0.2)


def test_the_design_differs_only_where_it_says_so():
    report = simulate(LITE, *FP8, "--prompt-tokens", 4096, "--output-tokens", 1)
    case = report["cases"][0]
    rates = [case[key]["prefill"]["tokens_per_second"] for key in ("warm", "design")]
    assert rates[1] > 2 * rates[0]
    listed = " ".join(report["assumptions"]["design"])
    assert all(word in listed for word in ("DeepGEMM", "FlashMLA", "FlashAttention-3", "10 us"))
    assert {row["kind"] for row in report["constants"].values()} == {
        "measured",
        "published",
        "assumed",
    }

    report = simulate(LITE, *FP8, "--prompt-tokens", 4096, "--output-tokens", 1, gpu="a100")
    timed, design = (report["cases"][0][key]["prefill"]["seconds"] for key in ("warm", "design"))
    assert 0.18e-3 < timed - design < 0.2e-3  # only the sampler differs
    assert "Sampling" in " ".join(report["assumptions"]["design"])
    assert "DeepGEMM" not in " ".join(report["assumptions"]["design"])
    assert any("scaled" in line for line in report["assumptions"]["measured_rates"])


def test_a_lone_token_waits_for_the_worker_with_most_of_its_experts():
    dice = random.Random(0)

    def busiest():
        chosen = [expert // 32 for expert in dice.sample(range(384), 12) if expert < 256]
        return max(chosen.count(worker) for worker in range(8))

    share = sum(busiest() for _ in range(2000)) / 2000 / 8
    alone, spread = (case["warm"]["step_seconds"] for case in decode(LITE, "1x1,1x8", 1))
    assert spread["experts"] / alone["experts"] == pytest.approx(share, rel=0.05)


def test_padding_and_determinism_are_charged():
    fewer, full = (case["warm"]["step_seconds"] for case in decode(LITE, "1x2", "66,96"))
    assert fewer["dense"] == pytest.approx(full["dense"], rel=0.02)
    assert fewer["attention"] == pytest.approx(full["attention"] * 66 / 96, rel=0.02)
    prompt = ["--prompt-tokens", 4096, "--output-tokens", 1]
    fast, fixed = (
        simulate(LITE, *prompt, *flags)["cases"][0]["design"]["step_seconds"]
        for flags in ([], ["--deterministic"])
    )
    assert fixed["dense"] > 3 * fast["dense"]
    assert fixed["attention"] > 3.4 * fast["attention"]


def test_a_split_lane_reads_less_and_pays_for_gathers():
    whole, split = decode(LITE, "1x1,1x1x4", 1)
    one, four = whole["warm"]["step_seconds"], split["warm"]["step_seconds"]
    assert one["dense"] / 4 < four["dense"] < one["dense"] / 2.5
    assert four["launches"] >= one["launches"]
    assert one["gathers"] == 0 < split["design"]["step_seconds"]["gathers"] < four["gathers"]
    # A worker's three peers get its part of the logits, the embedding and each layer's experts'
    # sums. From all four they get the partial sums of two attentions and two networks in a layer.
    layer = 3072 * 4 + 4 * (2 + 2) * 3072 * 2
    sent = 16 * 3 * (131072 * 4 + 3072 * 4 + 14 * layer)
    gathers = split["warm"]["wire_bytes"]["gathers"]
    assert gathers == {"within_hosts": pytest.approx(sent, rel=0.01), "between_hosts": 0}


def test_experts_work_while_the_dense_branch_waits_for_its_lane():
    """Two of a layer's four all-reduces are beside the experts, and can at most be hidden."""
    (case,) = decode(FLASH, "2x1x8", 1, *FP8)
    exchanges = case["design"]["step_seconds"]["gathers"] / 10e-6
    assert 28 * 2 < exchanges < 28 * 4


def test_a_context_is_swept_until_the_cache_is_full():
    report = simulate(LITE, "--layouts", "2x2", "--context", 5000, "--kv-tokens", 64000)
    assert [case["concurrency"] for case in report["cases"]] == [1, 4, 8, 16, 24]
    runs = [case["warm"] for case in report["cases"]]
    assert all(case["decode_only"] for case in report["cases"])
    assert all(run["prefill"] is None for run in runs)
    speeds = [run["user_tokens_per_second"] for run in runs]
    assert speeds == sorted(speeds, reverse=True)
    for case, run in zip(report["cases"], runs, strict=True):
        total = case["concurrency"] * run["user_tokens_per_second"]
        assert 4 * run["worker_tokens_per_second"] == pytest.approx(total, rel=0.03)
    assert sum(runs[0]["step_seconds"].values()) == pytest.approx(1 / speeds[0], rel=1e-3)


def test_the_estimate_finds_the_load_at_which_the_scheduler_gives_a_speed():
    flags = ["--layouts", "2x32", "--context", 5000, "--user-speed", 30, "--output-tokens", 16]
    measured, design = simulate(FLASH, *FP8, *flags)["cases"]
    assert measured["concurrency"] < design["concurrency"]
    assert 30 * 0.98 < measured["warm"]["user_tokens_per_second"] < 30 * 1.1
    assert 30 * 0.98 < design["design"]["user_tokens_per_second"] < 30 * 1.1
    assert min(design["warm"]["wire_bytes"]["exchange"].values()) > 0


def test_steady_decoding_is_labelled(tmp_path):
    page, picture = tmp_path / "r.html", tmp_path / "r.svg"
    flags = ["--simulate", "--gpu", "h100", "--context", 100, "--concurrency", "1,2"]
    table = start("bench", LITE, *flags, "--html", page, "--svg", picture).succeed().stdout
    assert "Steady decoding, with no prompts" in table
    for text in (table, page.read_text(), picture.read_text()):
        assert "from measured rates" in text
        assert "for the design" in text
    assert all("FlashMLA" in text for text in (table, page.read_text()))
    assert "without prompts" in picture.read_text()
    flags += ["--no-design", "--svg", picture, "--overwrite"]
    for text in (start("bench", LITE, *flags).succeed().stdout, picture.read_text()):
        assert "design" not in text
        assert "measured" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "only --simulate"),
        (["--simulate", "--prompt-tokens", 4], "do not go with it"),
        (["--simulate", "--output-tokens", 1], "2 or more"),
        (["--simulate", "--gpu", "h100", "--concurrency", 5000], "can run at once"),
        (["--simulate", "--gpu", "h100", "--max-context", 4096], "--context 5000"),
    ],
)
def test_a_context_that_cannot_be_simulated(flags, cause):
    done = gramline("bench", LITE, "--context", 5000, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_drafts_are_kept_as_stated_and_paid_for():
    load = ["--context", 5000, "--concurrency", "1,8", "--output-tokens", 200]
    plain = simulate(LITE, *load)["cases"]
    report = simulate(LITE, *load, *drafts(3, 70))
    assert report["stated_acceptance"] == 0.7
    for off, on in ((a["warm"], b["warm"]) for a, b in zip(plain, report["cases"], strict=True)):
        assert off["drafted_tokens"] == off["step_seconds"]["drafts"] == 0
        assert on["accepted_tokens"] / on["drafted_tokens"] == pytest.approx(0.7, abs=0.02)
        step = on["step_seconds"]
        assert on["user_tokens_per_second"] * sum(step.values()) == pytest.approx(3.1, rel=0.05)
        assert step["drafts"] > 3 * off["step_seconds"]["head"]
        assert step["experts"] > 2.5 * off["step_seconds"]["experts"]
        assert step["attention"] > 3.5 * off["step_seconds"]["attention"]
        assert 0.3 < on["decode"]["limit_share"] < off["decode"]["limit_share"]
    table = start("bench", LITE, "--simulate", "--gpu", "h100", *drafts(1, 90)).succeed().stdout
    assert "if 90% of 1 draft a step are kept (stated, not measured)" in table
    assert "drafts kept)" in table


def test_a_plan_counts_drafts_as_the_simulation_does():
    flags = [*drafts(3, 70), "--workers", 1, "--typical-context", 5000, "--user-speed", 200]
    plan = json.loads(start("plan", LITE, "--gpu", "h100", *flags, "--json").succeed().stdout)
    assert "if 70% of 3 drafts a step are kept" in plan["why"]
    planned = plan["prediction"]["layouts"][0]
    case = simulate(LITE, *flags, "--context", 5000, "--output-tokens", 200)["cases"][0]
    assert case["concurrency"] == planned["users"]
    assert case["warm"]["user_tokens_per_second"] == pytest.approx(planned["user_speed"], rel=0.05)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--draft", "mtp"], "cannot know which drafts"),
        (["--draft", "lookup"], "cannot know which drafts"),
        (["--acceptance", 50], "add --draft mtp"),
        (drafts(1, 101), "at most 100"),
    ],
)
def test_drafts_that_cannot_be_simulated(flags, cause):
    done = gramline("bench", LITE, "--simulate", "--gpu", "h100", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
