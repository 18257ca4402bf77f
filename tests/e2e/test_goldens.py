"""Tokens and log-probabilities against those that transformers gave for each fixture."""

import re
import shlex
import sys

import pytest
from harness import FIXTURES, GRAMLINE, ROOT, TINY, Process, config_of, grid, mpirun

# test_parakeet.py and test_draft_layers.py have the models whose goldens hold only in f32.
MODELS = sorted(
    path.parent
    for path in FIXTURES.glob("*/cases.jsonl")
    if not re.search("parakeet|draft", path.parent.name)
)
GRIDS = [(1, 1), (4, 1), (1, 3), (2, 2)]


def layers_of(model):
    config = config_of(model).get("text_config", config_of(model))
    return config.get("num_layers") or config["num_hidden_layers"]


def check(model, dtype, flags, launcher=()):
    command = shlex.join([*launcher, str(GRAMLINE)])
    script = [sys.executable, ROOT / "tests/check_fixture.py", model, "--command", command]
    Process([*script, "--dtype", dtype, "--", *flags]).succeed()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("stages", "lanes"), GRIDS)
def test_under_mpirun(stages, lanes, dtype):
    check(TINY, dtype, ["--device", "cpu", "--stages", stages], mpirun(stages * lanes + 1))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("stages", "lanes"), GRIDS)
@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
def test_by_hand(model, stages, lanes, dtype):
    check(model, dtype, grid(min(stages, layers_of(model)), lanes))
