"""Help, bad usage, synth and the demo."""

import math
import re
import shlex

import pytest
from harness import ROOT, TINY, Process, gramline, grid, json_lines, run_batch, start

COMMANDS = ["serve", "submit", "run", "status", "synth", "bench"]


def test_help_lists_the_commands():
    listing = start("--help").succeed().stdout
    assert all(re.search(rf"^\s+{command}\s", listing, re.MULTILINE) for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    text = start(command, "--help").succeed().stdout
    _, example = re.split("examples?:", text, flags=re.IGNORECASE)
    assert f"gramline {command} " in example


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "serve"),
        ("frobnicate", "frobnicate"),
        ("serve", "MODEL"),
        ("serve TINY --frobnicate", "--frobnicate"),
        ("serve TINY --dtype f8", "--dtype"),
        ("serve TINY --threads many", "--threads"),
        ("serve TINY --stages", "--stages"),
        ("serve TINY --quantize int4", "--quantize"),
        ("serve no/such/model", "no/such/model"),
        ("run TINY", "--input"),
        ("run TINY --input no-such.jsonl", "no-such.jsonl"),
        ("synth no-such.json out", "no-such.json"),
    ],
)
def test_bad_usage(line, cause):
    done = gramline(*(TINY if word == "TINY" else word for word in shlex.split(line)))
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_synth_then_run(tmp_path):
    model = tmp_path / "model"
    start("synth", TINY / "config.json", model).succeed()
    requests = [{"prompt_ids": [5, 9, 7], "max_tokens": 20, "seed": 1, "logprobs": 0}]
    results = run_batch(model, requests, *grid(2, 2))
    assert len(set(results[0]["logprobs"])) > 1
    assert all(math.isfinite(value) and value < 0 for value in results[0]["logprobs"])
    assert results == run_batch(model, requests, *grid(1, 1))


def test_the_demo():
    done = Process([ROOT / "launch/demo.sh"]).succeed()
    assert re.search(r"^\d+ tokens in \d+ ms: [1-9]\d* tokens/s$", done.stdout, re.MULTILINE)
    off, mtp = re.findall(r"^--draft .* (\d+) steps, [1-9]\d* tokens/s$", done.stdout, re.MULTILINE)
    assert int(mtp) < 0.8 * int(off)
    answers = dict(re.findall(r"^\[(.*?)\](.+)$", done.stdout, re.MULTILINE))
    requests = json_lines((ROOT / "launch/demo/prompts.jsonl").read_text())
    assert list(answers) == [request["prompt"] for request in requests]
    # These three are a sixth of the training text's words, and untrained weights seldom give them.
    words = " ".join(answers.values()).split()
    assert sum(word in ("the", "and", "of") for word in words) > len(words) / 20, done.stdout
