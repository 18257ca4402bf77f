"""Drafts change no bit of any result, whatever they guess, and nor do overlapped steps.

GRAMLINE_DRAFT_SCRIPTS supplies the guesses, which these tests make from a run without drafts.
"""

import functools
import json
import os
import random
import shutil

import pytest
import test_emulated_gpu
from faults import bits
from harness import BUILD, DEMO, FIXTURES, ROOT, as_batch, gramline, grid, json_lines, run_batch
from test_monitoring import METRICS, Page, await_page

LONGCAT, QWEN, LLAMA = MODELS = [
    FIXTURES / f"{family}-tiny" for family in ("longcat", "qwen4-exp", "llama")
]
each_family = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
VOCAB, MOST = 200, 7  # ids that every model has, and drafts in a span
OFF = ["--draft", "off"]
ALWAYS = ["--draft", "lookup", "--draft-tokens", MOST]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.0, "prompt_logprobs": 1},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3},
    # Few tokens are likely, so that a span's drafts repeat each other.
    {"temperature": 1.0, "frequency_penalty": 0.4, "logit_bias": {"5": 9, "6": 9, "7": 8}},
    {"temperature": 1.0, "logit_bias": {"9": 100}, "stop_token_ids": [9], "min_tokens": 11},
]
DEADLY = [13, 13, 13, 13, 4]  # see tripwire.c
LEFT_OUT = "gramline: leaving out the draft layer: "
KINDS = ["perfect", "wrong", "random"]


def make_requests(count, max_tokens, shared_tokens=33):
    """Request i has up to 1 + i % 7 drafts of kind i % 3, so 21 requests have every pair."""
    rng = random.Random(1)
    shared = [rng.randrange(VOCAB) for _ in range(shared_tokens)]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    return [
        {"prompt_ids": [*shared[: rng.randint(0, 2 * len(shared))], i], "seed": i, **common}
        | SAMPLING[i % len(SAMPLING)]
        for i in range(count)
    ]


REQUESTS = make_requests(21, 40)


def kill_once(folder):
    """Returns the environment in which one worker dies of the tokens DEADLY."""
    (folder / "fuse").touch()
    return {
        "TRIPWIRE_FUSE": str(folder / "fuse"),
        "LD_PRELOAD": str(BUILD / "tests/libtripwire.so"),
        "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0",
    }


def scripts(folder, results, deadly=False):
    """Returns the environment that supplies guesses at these results. If `deadly`, a worker dies
    of the wrong guesses in the middle of request 1."""
    rng, entries = random.Random(2), {}
    for i, result in enumerate(results):
        right = {"perfect": 1, "wrong": 0, "random": 0.7}[KINDS[i % len(KINDS)]]
        tokens = [t if rng.random() < right else (t + 1) % VOCAB for t in result["token_ids"]]
        entries[i] = {"tokens": tokens, "most": 1 + i % MOST}
    env = {"GRAMLINE_DRAFT_SCRIPTS": str(folder / "scripts.json")}
    if deadly:
        wrong = entries[1]["tokens"]
        entries[1] = {"tokens": wrong[: len(wrong) // 4] + DEADLY * 9, "most": MOST}
        env |= kill_once(folder)
    (folder / "scripts.json").write_text(json.dumps(entries))
    return env


def count_rounds(folder, requests, results):
    """Returns the drafted and the accepted tokens, if no draft lacks a row or a page."""
    drafted = accepted = 0
    entries = json.loads((folder / "scripts.json").read_text()).values()
    for request, result, entry in zip(requests, results, entries, strict=True):
        real, done = result["token_ids"], 1
        while done < len(real):
            least = request.get("min_tokens", 0)
            room = (least if done < least else request["max_tokens"]) - done - 1
            drafts = entry["tokens"][done : done + min(entry["most"], room)]
            kept = 0
            while kept < len(drafts) and done + kept + 1 < len(real):
                if drafts[kept] != real[done + kept]:
                    break
                kept += 1
            drafted, accepted, done = drafted + len(drafts), accepted + kept, done + kept + 1
    return drafted, accepted


@functools.cache
def expected(model):
    return bits(run_batch(model, REQUESTS, *grid(1, 1), *OFF))


def draft_counts(server):
    counters = server.status()["counters"]
    return counters["drafted_tokens"], counters["accepted_tokens"]


@each_family
def test_each_draft_that_is_right_is_kept_and_changes_no_bit(serve, tmp_path, model):
    server = serve(model, *grid(1, 1), *ALWAYS, env=scripts(tmp_path, expected(model)))
    assert bits(server.generate(REQUESTS)) == expected(model)
    drafted, accepted = count_rounds(tmp_path, REQUESTS, expected(model))
    assert 0 < accepted < drafted
    # The first steps are full of prompts, which leave drafts no rows.
    before = draft_counts(server)
    again = [request | {"prompt_logprobs": None} for request in REQUESTS]
    assert [r["token_ids"] for r in server.generate(again)] == [
        r["token_ids"] for r in expected(model)
    ]
    assert draft_counts(server) == (before[0] + drafted, before[1] + accepted)


@each_family
def test_a_later_turn_starts_from_accepted_drafts(serve, tmp_path, model):
    """Its pages hold no rejected row, and its snapshot is of the state among a span's drafts."""
    server = serve(model, *grid(1, 1), *ALWAYS, env=scripts(tmp_path, expected(model)))
    turns = [
        {"prompt_ids": request["prompt_ids"] + result["token_ids"], "seed": 99, "max_tokens": 3}
        | {"logprobs": 1, "ignore_eos": True}
        for request, result in zip(REQUESTS, server.generate(REQUESTS), strict=True)
    ]
    warm = server.generate(turns)
    assert sum(result["usage"]["cached_tokens"] == 64 for result in warm) >= 5
    assert bits(warm) == bits(run_batch(model, turns, *grid(1, 1), *OFF, "--no-prefix-cache"))


@each_family
@pytest.mark.parametrize("layout", [(2, 2), (1, 1, 2)], ids=["2x2", "T=2"])
def test_on_a_grid_through_preemption_and_recovery(serve, tmp_path, model, layout):
    flags = [*grid(*layout), *ALWAYS, "--kv-tokens", 192, "--max-batch-tokens", 64]
    flags += ["--tables", "disk"] if model != LLAMA and layout == (2, 2) else []
    server = serve(model, *flags, env=scripts(tmp_path, expected(model), deadly=True))
    assert bits(server.generate(REQUESTS)) == expected(model)
    status = server.status()
    assert status["counters"]["restarts"] == 1
    assert status["counters"]["preemptions"] > 0
    assert 0 < status["counters"]["accepted_tokens"] < status["counters"]["drafted_tokens"]
    assert status["pages"]["used"] == status["states"]["used"] == 0


@pytest.mark.parametrize("tokens", range(1, MOST + 1))
def test_lookup_with_each_number_of_drafts(tokens):
    model = MODELS[tokens % len(MODELS)]
    flags = [*grid(1, 1), "--draft", "lookup", "--draft-tokens", tokens]
    done = gramline("run", model, "--input", "-", *flags, stdin=as_batch(REQUESTS)).succeed()
    assert bits(done.results) == expected(model)
    assert "drafted tokens were accepted" in done.stderr


def test_adapters(tmp_path):
    loras = [
        f"--lora={name}={FIXTURES / 'lora' / QWEN.name / name}" for name in ("broad", "narrow")
    ]
    names = ["broad", "", "narrow", "broad"]
    requests = [request | {"adapter": names[request["seed"] % 4]} for request in REQUESTS[:9]]
    plain = bits(run_batch(QWEN, requests, *grid(1, 1), *loras, *OFF))
    env = scripts(tmp_path, plain)
    assert bits(run_batch(QWEN, requests, *grid(1, 1), *loras, *ALWAYS, env=env)) == plain


def test_stop_strings_and_the_end_of_the_context_inside_a_round(tmp_path):
    common = {"prompt": "And the king said unto", "temperature": 0, "fill_context": True}
    flags = [*grid(1, 1), "--max-context", 40]
    whole = run_batch(DEMO, [common | {"ignore_eos": True}], *flags, *OFF)[0]
    stops = [[], *([whole["text"][at : at + 9]] for at in range(10, 70, 3))]
    requests = [common | {"seed": i, "stop": stop} for i, stop in enumerate(stops)]
    plain = bits(run_batch(DEMO, requests, *flags, *OFF))
    assert {result["finish_reason"] for result in plain} == {"stop", "length"}
    env = scripts(tmp_path, [whole] * len(requests))
    assert bits(run_batch(DEMO, requests, *flags, *ALWAYS, env=env)) == plain


@each_family
def test_overlapped_steps(model):
    """Penalties, n-grams and stops all need the tokens that a worker fills in for itself."""
    flags = [*grid(1, 1), *OFF, "--kv-tokens", 640]
    assert bits(run_batch(model, REQUESTS, *flags, env={"GRAMLINE_OVERLAP": "1"})) == expected(
        model
    )


def test_a_step_is_sent_before_the_last_result_is_in(serve):
    """So one step more runs than a request that stops has tokens."""
    request = {"prompt_ids": [5], "logit_bias": {"9": 100}, "stop_token_ids": [9], "min_tokens": 4}
    server = serve(LLAMA, *grid(1, 1), *OFF, *METRICS, env={"GRAMLINE_OVERLAP": "1"})
    assert len(server.generate([request])[0]["token_ids"]) == 5
    await_page(server, lambda page: page("stage_steps_total") == 6)


EVERY_EMULATED = [(model, layout) for model in MODELS for layout in [(1, 1), (2, 2), (1, 1, 2)]]


@test_emulated_gpu.pytestmark
@pytest.mark.parametrize(
    ("model", "layout"),
    EVERY_EMULATED if os.environ.get("GRAMLINE_LONG_DRAFTS") else EVERY_EMULATED[::4],
    ids=lambda value: getattr(value, "name", None) or "x".join(map(str, value)),
)
def test_emulated_through_preemption_and_recovery(serve, tmp_path, model, layout):
    """Emulation is slow, so the requests are few. Their spans have 1 to 7 drafts."""
    requests = make_requests(MOST, 12, shared_tokens=0)
    for request in requests[::3]:
        request["prompt_ids"] = list(range(24 + request["seed"] // 3))
    emulated = {"launcher": [ROOT / "tests/emulated-gpu"]}
    cuda = ["--device", "cuda", "--deterministic"]
    plain = run_batch(model, requests, *cuda, "--workers", 1, *OFF, **emulated)
    flags = [*cuda, *grid(*layout)[2:], *ALWAYS, "--kv-tokens", 96]
    server = serve(model, *flags, env=scripts(tmp_path, plain, deadly=True), **emulated)
    assert bits(server.generate(requests)) == bits(plain)
    counters = server.status()["counters"]
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]
    assert counters["restarts"] == 1
    assert counters["preemptions"] > 0
    assert "emulated GPU:" not in server.stderr.split("restarting the workers")[1]


def test_auto_is_the_default_and_shows_what_it_keeps(serve):
    request = {"prompt_ids": [5, 6, 5], "logit_bias": {"5": 100}, "max_tokens": 60, "seed": 1}
    server = serve(LLAMA, *grid(1, 1), *METRICS)
    assert "drafting by lookup, without a draft layer" in server.stderr
    assert bits(server.generate([request])) == bits(run_batch(LLAMA, [request], *grid(1, 1), *OFF))
    drafted, accepted = draft_counts(server)
    assert 0 < accepted == drafted
    text = gramline("status", "--server", server.address).succeed().stdout
    assert f"drafts       {accepted} accepted of {drafted} (100%)" in text
    page = Page(server)
    assert page("spec_decode_num_draft_tokens_total") == drafted
    assert page("spec_decode_num_accepted_tokens_total") == accepted


@pytest.mark.parametrize(
    "command", [["serve"], ["run", "--input", "-"], ["bench"], ["plan"]], ids=str
)
def test_bad_flags(command):
    for model, flags, message in [
        (LLAMA, ["--draft", "mtp"], "--draft mtp needs a draft layer, but"),
        (LLAMA, ["--draft-tokens", 8], "--draft-tokens is 8, but the most is 7"),
        (LLAMA, ["--draft-tokens", 2, *OFF], "--draft-tokens does not go with --draft off"),
        (LLAMA, ["--draft", "eagle"], "auto|off|mtp|lookup"),
        (FIXTURES / "parakeet-ctc-tiny", ["--draft", "lookup"], "does not apply to a speech model"),
    ]:
        listen = ["--listen", "127.0.0.1:0"] if command == ["serve"] else []
        done = gramline(*command, model, *listen, "--device", "cpu", *flags)
        assert done.returncode == 2
        assert message in done.stderr


def test_a_batch_resumes_whatever_drafted_its_start(tmp_path):
    """The model's identity, which a resumed batch must match, has no part for drafts."""
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(as_batch(REQUESTS))
    run = ["run", DEMO, "--input", source, "--output", output, *grid(1, 1)]
    gramline(*run, *OFF).succeed()
    lines = output.read_text().splitlines(keepends=True)
    output.write_text("".join(lines[:5]))
    assert "which has 5 results" in gramline(*run, "--resume").succeed().stderr
    assert bits(json_lines(output.read_text())) == bits(json_lines("".join(lines)))


@pytest.mark.parametrize(
    ("name", "layout", "drafts"),
    [
        ("longcat", (2, 2), ["--draft", "mtp", "--draft-tokens", MOST]),
        ("qwen4-exp", (1, 1), ["--draft", "mtp", "--draft-tokens", 4]),
        ("qwen4-exp", (1, 1, 2), []),
    ],
    ids=["longcat-2x2", "qwen-overlapped", "qwen-T=2-auto"],
)
def test_draft_layers_through_preemption_and_recovery(serve, tmp_path, name, layout, drafts):
    model = FIXTURES / f"{name}-draft"
    requests = [*REQUESTS[:10], {"prompt_ids": DEADLY, "seed": 1, "max_tokens": 9}]
    env = {"GRAMLINE_OVERLAP": "1", **kill_once(tmp_path)}
    server = serve(model, *grid(*layout), *drafts, "--kv-tokens", 128, env=env)
    assert bits(server.generate(requests)) == bits(run_batch(model, requests, *grid(1, 1), *OFF))
    counters = server.status()["counters"]
    if drafts:  # how many auto makes depends on the machine's timing
        assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]
    assert counters["restarts"] == 1
    assert counters["preemptions"] > 0


def test_auto_leaves_out_a_draft_layer_that_takes_too_much(tmp_path):
    """This layer has as large a cache as the rest of the model."""
    model = shutil.copytree(FIXTURES / "qwen4-exp-draft", tmp_path / "model")

    def plan(*flags):
        done = gramline("plan", model, "--memory", "2G", "--json", *flags).succeed()
        return done.results[0], done.stderr

    room = plan()[0]["workers"][0]["kv_capacity"]
    assert room < 0.6 * plan(*OFF)[0]["workers"][0]["kv_capacity"]
    tight = ["--kv-tokens", room * 3 // 2]
    assert plan(*tight) == (plan(*tight, *OFF)[0], f"{LEFT_OUT}it does not fit\n")
    assert not plan(*tight, "--draft", "mtp")[0]["fits"]

    config = (model / "config.json").read_text()
    (model / "config.json").write_text(config.replace('embeddings": 4096', 'embeddings": 16000000'))
    assert plan()[0] == plan(*OFF)[0]
    assert f"{LEFT_OUT}it would shorten the longest request" in plan()[1]
    assert plan("--max-context", 4096)[1] == ""
