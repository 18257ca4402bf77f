"""Parakeet on the pipeline: goldens, same bits, long recordings, and what it refuses."""

import json
import math
import random
import shutil
import struct
import sys
import wave

import pytest
from harness import FIXTURES, ROOT, as_batch, config_of, gramline, grid, run_batch
from tensor_files import edited_copy

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

CTC, TDT = FIXTURES / "parakeet-ctc-tiny", FIXTURES / "parakeet-tdt-tiny"
ODD, ALIGNED = FIXTURES / "parakeet-ctc-odd", FIXTURES / "parakeet-tdt-aligned"
CONFIGS = ROOT / "model/parakeet/configs"
FRAME_SAMPLES = 1280


def golden_requests(model):
    return [check_fixture.to_request(case, model) for case in check_fixture.load_cases(model)]


def write_clip(path, samples):
    """Stretches of the fixture's sounds, in an order that never repeats."""
    with wave.open(str(CTC / "clip3.wav")) as source:
        sounds = source.readframes(source.getnframes())
    rng = random.Random(samples)
    starts = (2 * rng.randrange(len(sounds) // 2 - 4000) for _ in range(samples // 4000 + 1))
    with wave.open(str(path), "wb") as out:
        out.setparams((1, 2, 16000, 0, "NONE", ""))
        out.writeframes(b"".join(sounds[start : start + 8000] for start in starts)[: 2 * samples])
    return str(path)


def mixed_requests(folder, clips):
    return [
        {"id": str(i), "audio": write_clip(folder / f"{i}.wav", samples), "logprobs": 0}
        | ({"attention": attention} if attention else {})
        for i, (samples, attention) in enumerate(clips)
    ]


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("model", [CTC, TDT, ODD, ALIGNED], ids=lambda path: path.name)
def test_goldens(model, stages):
    """Steps of 11 frames cut the local clips into pieces, and the others into tiles."""
    small_steps = ["--max-batch-tokens", 11] if stages > 1 else []
    flags = ["--dtype", "f32", *grid(stages, 1), *small_steps]
    results = run_batch(model, golden_requests(model), *flags)
    check_fixture.compare_f32(check_fixture.load_cases(model), results)


def agreement(model, results):
    """The share of the goldens' tokens that come at the same frame, with a like log-probability."""
    same = total = 0
    for case, result in zip(check_fixture.load_cases(model), results, strict=True):
        want, got = (
            dict(zip(zip(r["frames"], r["token_ids"], strict=True), r["logprobs"], strict=True))
            for r in (case["expected"], result)
        )
        same += sum(abs(got.get(key, math.inf) - want[key]) < 0.5 for key in want)
        total += len(want)
    return same / total


@pytest.mark.parametrize("weights", [[], ["--quantize", "int8"]], ids=["bf16", "int8"])
def test_quantized_weights_change_few_tokens(weights):
    """With CTC one changed token does not change those after it."""
    assert agreement(CTC, run_batch(CTC, golden_requests(CTC), *grid(1, 1), *weights)) > 0.85


MIXED = [
    *[(0, None), (319, None), (320, None), (1280, "local:0,0"), (1440, "chunked:0,0")],
    *[(40_000, mask) for mask in ("full", "local:9,0", "local:0,9", "chunked:20,6")],
    (400 * FRAME_SAMPLES, "local:128,128"),
    (333 * FRAME_SAMPLES + 170, "local:37,5"),
    (300 * FRAME_SAMPLES, "local:400,200"),  # too wide to be cut
    (1025 * FRAME_SAMPLES, "full"),  # the longest whose offsets are all kept
    (1026 * FRAME_SAMPLES, "local:2000,3"),
    (7777, None),
]


@pytest.mark.parametrize(
    ("model", "weights"),
    [(CTC, ["--dtype", "f32"]), (ALIGNED, ["--quantize", "int8"])],
    ids=["ctc-f32", "tdt-int8"],
)
def test_same_bits(model, weights, tmp_path, serve):
    requests = mixed_requests(tmp_path, MIXED)
    whole = ["--max-batch-tokens", 4096, "--threads", 1]
    server = serve(model, *weights, *grid(1, 1), *whole)
    alone = [server.generate([request])[0] for request in requests]
    assert [bool(result["token_ids"]) for result in alone[:2]] == [False, False]
    assert all(result["token_ids"] for result in alone[5:-1])
    assert server.generate(requests[::-1]) == alone[::-1]
    for flags in (
        [*grid(1, 1), "--threads", 3, "--max-batch-tokens", 29],
        [*grid(2, 2), "--max-batch-tokens", 150],
    ):
        assert run_batch(model, requests, *weights, *flags) == alone


def test_a_long_recording_turns_to_local_attention(tmp_path):
    samples = 8192 * FRAME_SAMPLES + 160
    requests = mixed_requests(tmp_path, [(samples, None), (9000, None)])
    requests += [{**requests[0], "attention": mask} for mask in ("local:128,128", "full")]
    flags = [*grid(1, 1), "--kv-tokens", 64]
    done = gramline("run", ODD, "--input", "-", *flags, stdin=as_batch(requests))
    long, short, asked, refused = done.results
    assert (long["attention"], short["attention"]) == ("local:128,128", "full")
    assert long == asked
    assert long["frames"][-1] > 8100
    assert "needs all 8193 frames of the clip at once" in refused["error"]["message"]


def test_damaged_weights_fail_a_clip_with_the_cause(tmp_path):
    nan = ("F32", [64], struct.pack("64f", *[math.nan] * 64))
    for model in (CTC, TDT):
        copy = edited_copy(model, tmp_path / model.name, {"encoder.layers.1.norm_out.bias": nan})
        stdin = as_batch(golden_requests(model)[:1])
        (result,) = gramline("run", copy, "--input", "-", *grid(1, 1), stdin=stdin).results
        assert "NaN" in result["error"]["message"]


def test_random_weights_and_synth(tmp_path):
    requests = golden_requests(TDT)
    made = run_batch(TDT / "config.json", requests, "--random-weights", *grid(1, 1))
    assert any(result["token_ids"] for result in made)
    assert run_batch(TDT / "config.json", requests, "--random-weights", *grid(2, 1)) == made
    gramline("synth", TDT, tmp_path / "model").succeed()
    written = run_batch(tmp_path / "model", requests, *grid(1, 1))
    assert any(result["token_ids"] for result in written)


@pytest.mark.parametrize(
    ("config", "millions"), [("parakeet-ctc-0.6b", 608.8), ("parakeet-tdt-0.6b-v3", 627.0)]
)
def test_plan_of_a_release(config, millions):
    flags = ["--gpu", "h100", "--stages", 3, "--json"]
    plan = json.loads(gramline("plan", CONFIGS / f"{config}.json", *flags).succeed().stdout)
    assert plan["fits"]
    assert plan["kv_tokens"] >= 135_000
    assert plan["model"]["checkpoint"]["bytes"] / 2e6 == pytest.approx(millions, abs=0.11)
    assert [worker["layers"] for worker in plan["workers"]] == [[0, 8], [8, 16], [16, 24]]


def refusal(model, *flags):
    done = gramline("run", model, "--input", "-", "--device", "cpu", *flags)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "flags",
    [("--tables", "host"), ("--table-cache", "1G"), ("--state-slots", 4), ("--lora", "a=b")],
    ids=lambda flags: flags[0],
)
def test_flags_of_text_models_are_refused(flags):
    assert f"{flags[0]} does not apply to a speech model" in refusal(CTC, *flags)


@pytest.mark.parametrize(
    ("encoder", "top", "said"),
    [
        ({"subsampling_factor": 4}, {}, "subsampling_factor must be 8"),
        ({"hidden_act": "gelu"}, {}, 'hidden_act must be "silu"'),
        ({"conv_kernel_size": 8}, {}, "must be odd"),
        ({"num_attention_heads": 5}, {}, "divide among the 5 heads"),
        ({"attention_bias": True}, {}, "feed_forward1.linear1.bias is missing"),
        ({"conv_kernel_size": 7}, {}, "has shape [64, 1, 9], but the config needs [64, 1, 7]"),
        ({}, {"blank_token_id": 41}, "blank_token_id is 41, but the vocabulary has 41"),
        ({}, {"durations": [0, -1]}, "durations must list"),
        ({}, {"num_decoder_layers": 1}, "_l1 is unknown"),
    ],
)
def test_a_config_that_cannot_run_is_refused(encoder, top, said, tmp_path):
    settings = {"encoder_config": config_of(TDT)["encoder_config"] | encoder, **top}
    assert said in refusal(edited_copy(TDT, tmp_path, **settings))


@pytest.mark.parametrize(
    ("model", "name", "old", "new", "said"),
    [
        (CTC, "preprocessor_config.json", "160,", "80,", "hop_length must be 160"),
        (TDT, "processor_config.json", "128", "80", "feature_size must be 128"),
    ],
)
def test_another_front_end_is_refused(model, name, old, new, said, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / name).write_text((model / name).read_text().replace(old, new))
    assert f"{name}: {said}" in refusal(copy)
