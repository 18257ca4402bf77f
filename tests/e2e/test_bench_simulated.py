"""bench --simulate, and the files that bench writes. A simulated GPU repeats exactly."""

import itertools
import json
import re
import signal
from collections import defaultdict
from xml.etree import ElementTree

import pytest
from harness import ROOT, TINY, as_batch, gramline, start, wait_until

FLASH = ROOT / "model/longcat/configs/longcat-flash-chat.json"
LITE = ROOT / "model/longcat/configs/longcat-flash-lite.json"
H100 = ["--simulate", "--gpu", "h100"]


def simulate(model, *flags):
    return json.loads(start("bench", model, *H100, "--json", *flags).succeed().stdout)


def test_one_sequence_is_bound_by_memory_and_keeps_one_stage_busy():
    report = simulate(LITE, "--layouts", "1x1,4x1", "--output-tokens", 200)
    assert report["predicted"]
    assert report["limits"]["bytes_per_second"] == 3350e9
    alone, staged = (case["warm"] for case in report["cases"])
    assert 0.5 < alone["decode"]["bandwidth_share"] < 0.8
    assert alone["whole"]["busy"] > 0.9
    assert alone["major_faults"] is alone["peak_resident_bytes"] is None
    assert staged["whole"]["busy"] == pytest.approx(0.25, abs=0.02)
    ratio = staged["decode"]["tokens_per_second"] / alone["decode"]["tokens_per_second"]
    assert 0.9 < ratio < 1
    first, *later = staged["whole"]["stages"]
    assert first["table_wait"] > 0 == first["communication"]
    assert all(stage["communication"] > 0 == stage["table_wait"] for stage in later)


def test_a_rate_is_met_until_the_cluster_is_full():
    flags = ["--prompt-tokens", 1000, "--output-tokens", 20, "--requests", 300]
    light, heavy = (case["warm"] for case in simulate(LITE, *flags, "--rate", "2,2000")["cases"])
    assert 300 / light["whole"]["seconds"] == pytest.approx(2, rel=0.15)
    assert 300 / heavy["whole"]["seconds"] < 200
    assert heavy["first_token_seconds"]["median"] > 10 * light["first_token_seconds"]["median"]
    assert light["whole"]["busy"] < 0.5 < 0.95 < heavy["whole"]["busy"]
    assert 0 < light["total"]["limit_share"] < heavy["total"]["limit_share"] < 1


def test_the_largest_grid_follows_the_planner_and_repeats():
    flags = ["--workers", 256, "--stages", 16, "--kv-tokens", 4096]
    load = ["--concurrency", 64, "--requests", 256, "--spread", 50, "--output-tokens", 8]
    report = simulate(FLASH, *flags, *load)
    assert report == simulate(FLASH, *flags, *load)
    assert report != simulate(FLASH, *flags, *load, "--seed", 1)
    plan = json.loads(start("plan", FLASH, "--gpu", "h100", *flags, "--json").succeed().stdout)
    weight_bytes = sum(worker["bytes"] for worker in plan["workers"])
    assert (report["lanes"], report["weight_bytes"]) == (16, weight_bytes)
    for stage in report["cases"][0]["warm"]["steady"]["stages"]:
        assert sum(stage.values()) == pytest.approx(1, abs=1e-4)
        assert min(stage["compute"], stage["communication"], stage["lane_wait"]) > 0


def test_prompts_mixed_with_decode_keep_the_stages_busy():
    lengths = ["--prompt-tokens", 2048, "--output-tokens", 256, "--spread", 75]
    load = ["--layouts", "4x8,7x4", "--concurrency", 512, "--requests", 1536]
    busy = [case["warm"]["steady"]["busy"] for case in simulate(FLASH, *lengths, *load)["cases"]]
    assert busy[0] >= 0.9
    assert busy[1] >= 0.9


def test_fp8_decodes_faster_with_recurrent_state():
    model = ROOT / "model/qwen4/configs/qwen-slice.json"
    wide, narrow = (simulate(model, "--concurrency", 16, "--quantize", q) for q in ("none", "fp8"))
    assert (wide["quantize"], narrow["quantize"]) == ("none", "fp8")
    rates = [r["cases"][0]["warm"]["decode"]["tokens_per_second"] for r in (wide, narrow)]
    assert rates[0] < rates[1] < 2 * rates[0]


def test_a_layout_that_does_not_fit_leaves_the_others():
    done = gramline("bench", FLASH, *H100, "--layouts", "1x8,4x8", "--json")
    assert done.returncode == 1
    assert "would fit" in done.stderr
    assert [layout["stages"] for layout in json.loads(done.stdout)["layouts"]] == [4]


def test_every_output_says_prediction_and_keeps_names_as_text(tmp_path):
    model = tmp_path / '<script a="b">&.json'
    model.write_text(LITE.read_text())
    page, picture, trace = (tmp_path / name for name in ("r.html", "r.svg", "r.json"))
    load = ["--layouts", "2x1,2x2", "--concurrency", "2,8", "--requests", 16]
    files = ["--html", page, "--svg", picture, "--trace", trace]
    assert "PREDICTION" in start("bench", model, *H100, *load, *files).succeed().stdout

    html = page.read_text()
    assert "Prediction." in html
    assert not re.search(r"<script|src=|href=|url\(|\bnan\b|\binf\b", html)
    drawings = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", html, re.DOTALL)]
    assert len(drawings) == 1 + 4
    # Four cases have two predictions in one plot, and a median and a p99 in each of two others.
    assert len(drawings[0].findall(".//{*}circle")) == 24
    text = "".join(ElementTree.parse(picture).getroot().itertext())
    assert f"PREDICTION for {model.name}" in text

    events = json.loads(trace.read_text())["traceEvents"]
    processes = [e["args"]["name"] for e in events if e["name"] == "process_name"]
    assert len(processes) == 2 * 4
    assert all("predicted" in name for name in processes)
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    assert len(tracks) == 2 * (2 + 4) + 2 * (2 + 8)
    for slices in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))


def test_nothing_is_overwritten_unasked(tmp_path):
    page, trace, batch = tmp_path / "r.html", tmp_path / "t.json", tmp_path / "in.jsonl"
    page.write_text("old")
    batch.write_text(as_batch([{"prompt_ids": [1, 2], "max_tokens": 2}]))
    for flags, cause in [
        (["--html", page, "--trace", trace], "--overwrite"),
        (["--html", page, "--svg", page, "--overwrite"], "two outputs"),
        (["--input", batch, "--trace", batch, "--overwrite"], "also the input"),
        (["--html", page, "--trace", trace, "--overwrite", "--prompt-tokens", 10**6], "context"),
        (["--html", tmp_path / "absent/r.html"], "cannot write"),
    ]:
        done = gramline("bench", TINY, *H100, *flags)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
        assert (page.read_text(), trace.exists()) == ("old", False)
    start("bench", TINY, *H100, "--html", page, "--overwrite").succeed()
    assert page.read_text().endswith("</html>\n")
    full = gramline("bench", TINY, *H100, "--html", "/dev/full")
    assert (full.returncode, "PREDICTION" in full.stdout) == (1, True)


def test_an_interruption_leaves_no_empty_report(tmp_path):
    page = tmp_path / "r.html"
    bench = start(
        "bench", LITE, *H100, "--output-tokens", 10**5, "--requests", 1000, "--html", page
    )
    wait_until(lambda: "simulating" in bench.stderr, "the simulation to start")
    bench.popen.send_signal(signal.SIGINT)
    assert (bench.wait().returncode, page.exists()) == (1, False)


@pytest.mark.parametrize(
    ("flags", "lines", "cause"),
    [
        (["--workers", 257], "", "at most 256"),
        (["--gpu", "h1000"], "", "the known ones"),
        (["--layouts", "2x"], "", "STAGESxLANES"),
        (["--layouts", "1x1x"], "", "STAGESxLANESxT"),
        (["--layouts", "1x1x2x2"], "", "STAGESxLANESxT"),
        (["--layouts", "1x2", "--tensor-parallel", 2], "", "takes the place"),
        (["--layouts", "2x1", "--stages", 2], "", "takes the place"),
        (["--rate", "nan"], "", "--rate takes"),
        (["--rate", "1,"], "", "--rate takes"),
        (["--rate", 1, "--concurrency", 1], "", "not both"),
        (["--spread", 101], "", "at most 100"),
        (["--concurrency", 4, "--requests", 3], "", "only 3 requests"),
        (["--requests", 2**30], "", "a run has at most"),
        (["--server", "127.0.0.1:1"], "", "takes no MODEL"),
        (["--input", "-"], "\n", "no request"),
        (["--input", "-"], '{"prompt_ids": [1]}\n{"prompt_ids": 1}\n', "line 2"),
        (["--input", "-", "--requests", 2], '{"prompt_ids": [1]}', "has only 1"),
        (["--input", "-", "--output-tokens", 2], '{"prompt_ids": [1]}', "sets the lengths"),
    ],
)
def test_bad_usage(flags, lines, cause):
    done = gramline("bench", TINY, *H100, *flags, stdin=lines)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
