"""The experts' loads are counted and saved, and placing experts by them changes no bit."""

import json
import random

import pytest
import test_emulated_gpu as emulated
from faults import bits, workers_of
from harness import DEMO, FIXTURES, TINY, config_of, gramline, grid, run_batch
from test_monitoring import METRICS, Page, await_page

QWEN = FIXTURES / "qwen4-exp-tiny"
REQUESTS = [
    {"prompt_ids": [3 + (7 * i + 5 * j) % 50 for j in range(3 + 9 * i)], "max_tokens": 6}
    | {"seed": i, "temperature": 1.0, "logprobs": 2, "ignore_eos": True}
    for i in range(4)
]
# Every token but a request's last goes through the model once.
ROWS = sum(len(request["prompt_ids"]) + request["max_tokens"] - 1 for request in REQUESTS)
ONCE = ["--no-prefix-cache", "--draft", "off"]


def loads_in(path):
    return json.loads(path.read_text())["loads"]


def write_loads(path, loads):
    path.write_text(json.dumps({"loads": loads}))
    return path


@pytest.mark.parametrize("model", [TINY, QWEN], ids=["longcat", "qwen"])
def test_any_placement_gives_the_same_bits_and_counts(model, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    second.touch()
    expected = run_batch(model, REQUESTS, *grid(1, 1), *ONCE, "--save-expert-loads", first)
    counted = loads_in(first)
    if model == QWEN:  # LongCat's identity experts are not counted
        config = config_of(model)
        top_k = config.get("text_config", config)["num_experts_per_tok"]
        assert {sum(layer) for layer in counted} == {ROWS * top_k}
    assert all(sum(layer) > 0 for layer in counted)

    rng = random.Random(1)
    skewed = [[rng.choice([0, 1, 30, 1000]) for _ in layer] for layer in counted]
    placed = ["--expert-loads", write_loads(tmp_path / "skewed.json", skewed)]
    layouts = [(grid(2, 2), 0), (grid(1, 3), 5), (grid(1, 2, 2), 999)]
    for runs, (layout, copies) in enumerate(layouts, 1):
        flags = [*placed, "--redundant-experts", copies, "--save-expert-loads", second]
        assert run_batch(model, REQUESTS, *layout, *ONCE, *flags) == expected
        assert loads_in(second) == [[runs * load for load in layer] for layer in counted]
    assert second.stat().st_mode & 0o077 == 0
    assert not list(tmp_path.glob("*.json.*"))


@emulated.pytestmark
def test_an_emulated_gpu_counts_in_graphs_and_takes_any_placement(tmp_path):
    alone, spread = tmp_path / "alone.json", tmp_path / "spread.json"
    flags = ["--deterministic", *ONCE, "--save-expert-loads"]
    expected = emulated.run(TINY, REQUESTS[:2], *emulated.cuda(1, 1), *flags, alone)
    placed = [*emulated.cuda(1, 3), "--expert-loads", alone, "--redundant-experts", 4]
    results = emulated.run(TINY, REQUESTS[:2], *placed, *flags, spread).results
    assert bits(results) == bits(expected.results) != []
    assert loads_in(spread) == loads_in(alone)
    assert all(sum(layer) > 0 for layer in loads_in(alone))


def test_new_workers_are_placed_by_what_was_counted(serve):
    server = serve(DEMO, *grid(1, 3), *ONCE, *METRICS, "--redundant-experts", 3)
    assert Page(server)("expert_imbalance_ratio") == 1
    expected = server.generate(REQUESTS[-1:])  # one lane, and so one report, has all the counts
    before = await_page(server, lambda page: page("expert_imbalance_ratio") > 1)
    workers_of(server)[1].kill()
    after = await_page(server, lambda page: page("restarts_total") == 1 and page("ready") == 1)
    assert after("expert_imbalance_ratio") < before("expert_imbalance_ratio")
    assert server.generate(REQUESTS[-1:]) == expected


def test_the_plan_counts_the_copies_that_workers_hold(serve, tmp_path):
    config = config_of(TINY)
    even = [[1] * config["n_routed_experts"]] * config["num_layers"]
    flags = [*grid(1, 2), "--redundant-experts", 3]
    flags += ["--expert-loads", write_loads(tmp_path / "even.json", even)]
    planned = json.loads(gramline("plan", TINY, *flags, "--json").stdout)["workers"]
    held = serve(TINY, *flags).status()["workers"]
    assert sum(worker["experts"] for worker in held) == sum(len(layer) + 3 for layer in even)
    assert [worker["experts"] for worker in held] == [worker["experts"] for worker in planned]
    assert held[0]["bytes"] - held[1]["bytes"] == planned[0]["bytes"] - planned[1]["bytes"] > 0


@pytest.mark.parametrize("flag", ["--expert-loads", "--save-expert-loads"])
def test_a_bad_file_is_named_and_left_alone(flag, tmp_path):
    config = config_of(TINY)
    layer, layers = [1] * config["n_routed_experts"], config["num_layers"]
    path = tmp_path / "loads.json"
    for content, cause in [
        ({"prompt": "a batch"}, "no list named 'loads'"),
        ({"format": 2, "loads": [layer] * layers}, "'format'"),
        ({"loads": [layer]}, f"the model has {layers}"),
        ({"loads": [layer[1:]] * layers}, f"the model has {len(layer)}"),
        *(({"loads": [[bad, *layer[1:]]] * layers}, "[0][0]") for bad in (-1, 0.5, float("nan"))),
    ]:
        path.write_text(json.dumps(content))
        done = gramline("run", TINY, "--input", "-", flag, path, stdin='{"prompt_ids": [3]}')
        assert done.returncode == 2
        assert all(part in done.stderr for part in (flag, str(path), cause)), done.stderr
        assert path.read_text() == json.dumps(content)
    done = gramline("run", TINY, "--input", "-", flag, tmp_path / "no/such", stdin="{}")
    assert done.returncode == 2
    assert "No such file" in done.stderr
