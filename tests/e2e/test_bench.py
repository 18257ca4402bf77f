"""What bench reports and refuses. No test here depends on how fast the machine is."""

import json
import signal

import pytest
from harness import FIXTURES, TINY, Server, as_batch, gramline, grid, mpirun, start, wait_until

ONCE = ["--runs", 1, "--no-warm-up", "--no-limits", "--threads", 1, "--json"]


def test_json_has_each_case_and_consistent_figures():
    lists = ["--prompt-tokens", "8,70", "--output-tokens", "200,1", "--concurrency", 3]
    report = json.loads(start("bench", TINY, *grid(2, 1), *lists, "--json").succeed().stdout)
    assert (report["format"], report["stages"], report["lanes"]) == (1, 2, 1)
    decoding, prefilling = report["cases"]
    assert (decoding["prompt_tokens"], decoding["output_tokens"]) == (8, 200)
    assert prefilling["warm"]["decode"] is None

    for case, name in [(decoding, "decode"), (prefilling, "prefill")]:
        phases = [run[name] for run in case["runs"]]
        assert case["warm"][name] == sorted(phases, key=lambda p: p["tokens_per_second"])[1]
        for phase in [*phases, case["warm_up"][name]]:
            rate = phase["tokens"] / phase["seconds"]
            assert phase["tokens_per_second"] == pytest.approx(rate, rel=1e-4)
            assert 0 < phase["tokens"] <= 3 * 199
            shares = phase["bandwidth_share"], phase["arithmetic_share"]
            assert 0 < min(shares) <= max(shares) <= phase["limit_share"] <= sum(shares)
    assert prefilling["warm"]["prefill"]["tokens"] == 3 * 70
    assert decoding["warm_up"]["minor_faults"] > 0
    assert decoding["warm"]["total"]["tokens"] == 3 * 208
    assert report["limits"]["flops"] >= decoding["warm"]["limits"]["flops"] > 0
    assert min(report["startup"].values()) > 0


def test_the_default_table():
    table = start("bench", TINY, *grid(1, 1), "--runs", 1, "--no-limits").succeed().stdout
    rows = [line.split()[:4] for line in table.splitlines() if "warm" in line and "|" in line]
    cases = [["32", "32", "1"], ["512", "1", "1"]]
    assert rows == [[*case, run] for case in cases for run in ("warm-up", "warm")]


def test_a_sweep_times_every_stage_of_every_layout():
    load = ["--concurrency", 4, "--requests", 12, "--spread", 50, "--output-tokens", 8]
    done = start("bench", TINY, "--device", "cpu", "--layouts", "1x1,2x2", *load, *ONCE).succeed()
    report = json.loads(done.stdout)
    assert [(layout["stages"], layout["lanes"]) for layout in report["layouts"]] == [(1, 1), (2, 2)]
    alone, spread = (case["warm"] for case in report["cases"])
    assert alone["output_tokens"] == spread["output_tokens"] > 12 * 4
    assert alone["prefill"] is None
    assert [stage["communication"] for stage in alone["whole"]["stages"]] == [0]
    first, last = spread["whole"]["stages"]
    assert first["table_wait"] > 0 == last["table_wait"]
    for stage in (first, last):
        assert min(stage["compute"], stage["communication"], stage["idle"]) > 0
        assert sum(stage.values()) == pytest.approx(1, abs=1e-4)


def test_a_server_takes_a_file_at_a_rate_and_goes_on_serving():
    good = {"prompt_ids": list(range(70)), "max_tokens": 5, "ignore_eos": True}
    batch = as_batch([good, {"prompt_ids": [-1]}, good, {"prompt_ids": [3, 4], "max_tokens": 0}])
    flags = ["--input", "-", "--rate", 200, "--runs", 1, "--no-limits", "--json"]
    with Server(TINY, *grid(1, 1), "--threads", 1) as server:
        done = gramline("bench", "--server", server.address, *flags, stdin=batch)
        assert len(server.generate([good])[0]["token_ids"]) == 5
    assert done.returncode == 1
    assert "request 2: prompt_ids[0]" in done.stderr
    report = json.loads(done.stdout)
    warm = report["cases"][0]["warm"]
    counts = [warm[key] for key in ("failed", "prompt_tokens", "cached_tokens", "output_tokens")]
    assert counts == [1, 142, 128, 10]
    assert warm["total"]["tokens"] == 142 - 128 + 10
    assert warm["whole"]["stages"][0]["compute"] > 0
    assert report["startup"] is None


def test_a_busy_server_gives_no_limits():
    endless = {"prompt_ids": [1], "max_tokens": 1000, "ignore_eos": True}
    with Server(TINY, *grid(1, 1), "--threads", 1, "--max-queue", 64) as server:
        other = server.submit([endless] * 1000)
        wait_until(lambda: server.status()["queue"]["running"], "the other client")
        done = start("bench", "--server", server.address, "--output-tokens", 2, "--json").succeed()
        other.popen.kill()
        other.wait()
    assert "other requests are open" in done.stderr
    warm_up = json.loads(done.stdout)["cases"][0]["warm_up"]
    assert (warm_up["limits"], warm_up["total"]["limit_share"]) == (None, None)


@pytest.mark.parametrize(("model", "quantize"), [("qwen4-exp-tiny", "fp8"), ("llama-tiny", "int8")])
def test_a_comparison_simulates_the_same_requests(model, quantize):
    flags = ["--quantize", quantize, "--concurrency", 3, "--spread", 50, "--compare", *ONCE]
    report = json.loads(start("bench", FIXTURES / model, *grid(1, 1), *flags).succeed().stdout)
    measured, predicted = report["cases"]
    assert (measured["predicted"], predicted["predicted"]) == (False, True)
    assert [layout["quantize"] for layout in report["layouts"]] == [quantize] * 2
    ours, theirs = predicted["warm"]["total"], measured["warm"]["total"]
    assert ours["tokens"] == theirs["tokens"]
    ratio = theirs["seconds"] / ours["seconds"]
    assert 1 + predicted["prediction_error"] == pytest.approx(ratio, rel=1e-3, abs=1e-5)


def test_a_split_lane_is_measured_and_simulated():
    flags = ["--device", "cpu", "--layouts", "1x1x2", "--output-tokens", 4, "--compare", *ONCE]
    report = json.loads(start("bench", FIXTURES / "llama-tiny", *flags).succeed().stdout)
    assert [layout["tensor_parallel"] for layout in report["layouts"]] == [2, 2]
    for case in report["cases"]:
        whole = case["warm"]["whole"]
        assert whole["stages"][0]["communication"] > 0
        rate = whole["output_tokens_per_second"] / 2
        assert case["warm"]["worker_tokens_per_second"] == pytest.approx(rate, rel=1e-4)


def test_the_limit_reads_weights_once_for_the_tokens_of_a_step():
    model = FIXTURES / "longcat-draft"
    case = json.loads((model / "cases.jsonl").read_text().splitlines()[0])
    expected = case.pop("expected")["k3"]

    def bench(*flags):
        flags = [*grid(1, 1), "--dtype", "f32", "--input", "-", "--threads", 1, *flags]
        done = gramline(
            "bench", model, *flags, "--runs", 1, "--no-warm-up", "--json", stdin=as_batch([case])
        )
        run = json.loads(done.stdout)["cases"][0]["warm"]
        decode = run["decode"]
        read = decode["bandwidth_share"] * decode["seconds"] * run["limits"]["bytes_per_second"]
        return [run["drafted_tokens"], run["accepted_tokens"]], read / (run["steps"] - 1)

    counts, drafting = bench("--draft", "mtp", "--draft-tokens", 3)
    assert counts == [expected["drafted"], expected["accepted"]]
    counts, plain = bench("--draft", "off")
    assert counts == [0, 0]
    # A step's further rows add only the experts that they choose.
    assert plain < drafting < 1.8 * plain


def test_under_mpirun_only_the_coordinator_writes(tmp_path):
    page = tmp_path / "report.html"
    flags = ["--device", "cpu", "--output-tokens", 2, "--html", page, *ONCE]
    report = json.loads(start("bench", TINY, *flags, launcher=mpirun(2)).succeed().stdout)
    assert len(report["cases"]) == 1
    assert "Measured: " in page.read_text()


def test_an_interruption_keeps_the_cases_that_ended():
    load = ["--rate", "1000,0.001", "--requests", 2]
    bench = start("bench", TINY, *grid(1, 1), *load, *ONCE)
    wait_until(lambda: "0.001/s" in bench.stderr, "the second case")
    bench.popen.send_signal(signal.SIGINT)
    assert bench.wait().returncode == 1
    assert [case["rate"] for case in json.loads(bench.stdout)["cases"]] == [1000]


def test_an_interruption_does_not_wait_for_the_server():
    load = ["--output-tokens", "1,4000", "--concurrency", "1,8", "--requests", "1,1000"]
    load += ["--runs", 1, "--no-warm-up"]
    with Server(TINY, *grid(1, 1), "--threads", 1) as server:
        bench = start("bench", "--server", server.address, *load, "--no-limits", "--json")
        wait_until(lambda: server.status()["queue"]["running"] > 1, "the second case")
        server.popen.send_signal(signal.SIGSTOP)
        try:
            bench.popen.send_signal(signal.SIGINT)
            assert bench.wait().returncode == 1
        finally:
            server.popen.send_signal(signal.SIGCONT)
    assert [case["output_tokens"] for case in json.loads(bench.stdout)["cases"]] == [1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt-tokens", "1,2", "--concurrency", "1,2,3"], "one length"),
        (["--prompt-tokens", "1,,2"], "--prompt-tokens"),
        (["--gpu", "h100"], "add --simulate"),
        (["--output-tokens", 0], "--output-tokens"),
        (["--prompt-tokens", 100, "--max-context", 128], "context of 128"),
        (["--concurrency", 3, "--kv-tokens", 128], "only 2 sequences"),
    ],
)
def test_impossible_cases(flags, cause):
    done = gramline("bench", TINY, *grid(1, 1), *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
