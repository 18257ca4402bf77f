"""Steps that verify drafts replay as graphs, read from the emulated GPU's log."""

import json

import pytest
import test_emulated_gpu
from harness import FIXTURES
from launch_log import LaunchLog
from test_emulated_gpu import cuda, run

pytestmark = test_emulated_gpu.pytestmark

MOST_DRAFTS = [7, 2, 4, 1]  # of each request
TOKENS = 24


@pytest.mark.parametrize(("model", "lanes"), [("qwen4-exp-odd", 1), ("longcat-odd", 2)])
def test_unlike_drafts_replay_few_graphs(tmp_path, model, lanes):
    """Every guess is the same token, so each step verifies drafts and few are accepted."""
    scripts = {
        str(seed): {"most": most, "tokens": [3] * TOKENS} for seed, most in enumerate(MOST_DRAFTS)
    }
    (tmp_path / "drafts.json").write_text(json.dumps(scripts))
    request = {"prompt_ids": [5, 9], "max_tokens": TOKENS, "ignore_eos": True}
    log = LaunchLog(tmp_path)
    run(
        FIXTURES / model,
        [{**request, "seed": seed} for seed in range(len(MOST_DRAFTS))],
        *cuda(1, lanes),
        *("--draft", "lookup", "--draft-tokens", 7),
        env={**log.env, "GRAMLINE_DRAFT_SCRIPTS": str(tmp_path / "drafts.json")},
    ).succeed()

    # Only a step with a prompt is queued kernel by kernel.
    samples = log.kernels("sample")
    assert len([x for x in samples if not x.graph]) <= lanes * len(MOST_DRAFTS)
    # A block samples each row, so a graph with more blocks than sequences verifies drafts.
    rows = {(x.pid, x.graph): x.blocks for x in samples if x.graph}
    replayed = [rows[x.pid, x.size] for x in log.launches() if x.kind == "replay"]
    assert len([count for count in replayed if count > len(MOST_DRAFTS)]) >= lanes * TOKENS // 2
    assert set(replayed) <= {1, 2, 4, 8, 16, 24}
    assert len(rows) <= len(replayed) // 2
