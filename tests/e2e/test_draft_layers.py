"""--draft mtp against the goldens of tests/reference/drafts.py, and checkpoints that lack a layer.

A wrong draft changes no output. So only the counts of accepted drafts, and the guesses that
GRAMLINE_TRACE_DRAFTS shows, can tell that a draft layer is right. test_drafts.py has preemption
and recovery, and a layer that does not fit.
"""

import json
import re
import sys

import numpy as np
import pytest
from faults import wrap_mpirun
from harness import (
    BUILD,
    DEMO,
    FIXTURES,
    ROOT,
    TINY,
    as_batch,
    config_of,
    gramline,
    grid,
    json_lines,
    run_batch,
)
from tensor_files import edited_copy, read_raw, write_raw

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

LONGCAT, QWEN = FIXTURES / "longcat-draft", FIXTURES / "qwen4-exp-draft"
MODELS = pytest.mark.parametrize("model", [LONGCAT, QWEN], ids=lambda path: path.name)
NEEDS_CUDA = pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)
TRACE = {"GRAMLINE_TRACE_DRAFTS": "1"}
CPU = ["--device", "cpu", "--threads", 1]
REQUEST = {"prompt_ids": [5, 9, 2], "max_tokens": 12, "temperature": 0, "ignore_eos": True}


def mtp(tokens):
    return ["--dtype", "f32", "--draft", "mtp", "--draft-tokens", tokens]


def counts(server):
    counters = server.status()["counters"]
    return [counters["drafted_tokens"], counters["accepted_tokens"]]


def check_rounds(server, cases, tokens, **options):
    before = counts(server)
    requests = [{k: v for k, v in case.items() if k != "expected"} for case in cases]
    results = server.generate([{**request, "logprobs": 0, **options} for request in requests])
    check_fixture.compare_f32(cases, results)
    rounds = [case["expected"][f"k{tokens}"] for case in cases]
    wanted = [sum(one[key] for one in rounds) for key in ("drafted", "accepted")]
    assert [now - then for now, then in zip(counts(server), before, strict=True)] == wanted
    return results


def first_guesses(server, case, every=1):
    """Return {p: the best token and its log-probability} for rows p of the case's prompt.

    A request ends its prompt at p, and a bias makes the trunk go on as the case does.
    """
    tokens = case["prompt_ids"] + case["expected"]["token_ids"][:1]
    rows = range(len(tokens) - 2, -1, -every)
    requests = [
        {"prompt_ids": tokens[: p + 1], "logit_bias": {str(tokens[p + 1]): 100}, "max_tokens": 3}
        for p in rows
    ]
    logged = len(server.stderr)
    server.generate([{**request, "temperature": 0, "ignore_eos": True} for request in requests])
    pattern = r"after (\d+) tokens and 0 drafts, guess 0 is (\d+), of log-probability (\S+)"
    found = re.findall(pattern, server.stderr[logged:])
    assert sorted(int(length) - 1 for length, _, _ in found) == sorted(rows)
    return {int(length) - 1: (int(token), float(logprob)) for length, token, logprob in found}


def check_guesses(server, case, every=1):
    expected = case["expected"]
    for p, (token, logprob) in first_guesses(server, case, every).items():
        assert token == expected["draft_token_ids"][p], p
        assert abs(logprob - expected["draft_logprobs"][p]) <= check_fixture.F32_TOLERANCE, p


def traced_cases(model):
    return [c for c in check_fixture.load_cases(model) if "draft_logprobs" in c["expected"]]


@pytest.mark.parametrize(
    ("layout", "tokens", "chunk", "overlap"),
    [
        pytest.param((1, 1), 1, 512, 1, id="1x1-k1"),
        pytest.param((1, 1), 3, 7, 1, id="1x1-k3-chunks"),
        pytest.param((2, 2), 3, 512, 0, id="2x2-k3"),
        pytest.param((1, 1, 2), 1, 41, 0, id="1x1x2-k1-chunks"),
    ],
)
@MODELS
def test_goldens(serve, model, layout, tokens, chunk, overlap):
    flags = [*grid(*layout), "--threads", 1, *mtp(tokens), "--max-batch-tokens", chunk]
    server = serve(model, *flags, env={**TRACE, "GRAMLINE_OVERLAP": str(overlap)})
    cases = check_fixture.load_cases(model)
    # Drafts get only the rows that a step has to spare, so small steps take one case at a time.
    for batch in [cases] if chunk == 512 else [[case] for case in cases[-2:]]:
        check_rounds(server, batch, tokens, prompt_logprobs=0)
    assert check_rounds(server, cases[-1:], tokens)[0]["usage"]["cached_tokens"] > 0
    for case in traced_cases(model):
        check_guesses(server, case, every=1 if chunk == 512 else 7)


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("model", "layout", "tokens", "streams"),
    [
        pytest.param(LONGCAT, (1, 1), 1, "lazy", id="longcat-1x1-k1"),
        pytest.param(LONGCAT, (2, 1, 2), 3, "eager", id="longcat-2x1x2-k3"),
        pytest.param(QWEN, (1, 1), 1, "eager", id="qwen-1x1-k1"),
        pytest.param(QWEN, (1, 2), 3, "lazy", id="qwen-1x2-k3"),
    ],
)
def test_goldens_on_the_emulated_gpu(serve, model, layout, tokens, streams):
    server = serve(
        *(model, *grid(*layout), "--device", "cuda", *mtp(tokens)),
        launcher=[ROOT / "tests/emulated-gpu"],
        env={**TRACE, "GRAMLINE_EMU_STREAMS": streams},
    )
    cases = check_fixture.load_cases(model)
    check_rounds(server, [cases[0], cases[-1]] if tokens > 1 else cases[4:5], tokens)
    check_guesses(server, traced_cases(model)[-1], every=19)
    assert "using device cuda (Emulated GPU" in server.stderr
    assert "emulated GPU:" not in server.stop().stderr


def to_f32(tensor):
    _, shape, raw = tensor
    return (np.frombuffer(raw, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)


def to_bf16(values):
    return (
        "BF16",
        list(values.shape),
        (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes(),
    )


def in_fp8(name, values):
    """Return a matrix as an FP8 release has it, and a twin in BF16 with the very same values."""
    exponents, mantissas = np.divmod(np.arange(127), 8)
    levels = np.where(exponents, (8 + mantissas) * 2.0 ** (exponents - 10), mantissas / 512)
    blocks = [-(-size // 128) for size in values.shape]
    least = np.ceil(np.log2(abs(values).max() / 448))
    scales = 2 ** (least + np.arange(np.prod(blocks)).reshape(blocks) % 3).astype("<f4")
    each = scales.repeat(128, 0).repeat(128, 1)[: values.shape[0], : values.shape[1]]
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, abs(values) / each)
    stored = {
        name: ("F8_E4M3", list(values.shape), (codes + 128 * (values < 0)).astype("u1").tobytes()),
        f"{name}_scale_inv": ("F32", blocks, scales.tobytes()),
    }
    return stored, {name: to_bf16(np.copysign(levels[codes] * each, values))}


def matrices_of_fp8_release(model):
    """Yield each stored tensor that the release has in FP8, and the matrices that it becomes."""
    for name, tensor in read_raw(model).items():
        if name.startswith("model.mtp.layers.") and len(tensor[1]) == 2:
            yield name, {name: to_f32(tensor)}
        elif name.startswith("mtp.layers.0.mlp.experts."):
            prefix, fused = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
            yield (
                name,
                {
                    f"{prefix}.{expert}.{part}.weight": matrix
                    for expert, values in enumerate(to_f32(tensor))
                    for part, matrix in zip(parts, np.split(values, len(parts)), strict=True)
                },
            )


@MODELS
def test_a_layer_in_fp8_guesses_as_its_dequantised_twin(serve, tmp_path, model):
    stored, twin = {}, {}
    for name, matrices in matrices_of_fp8_release(model):
        stored[name] = twin[name] = None
        for part, values in matrices.items():
            narrow, wide = in_fp8(part, values)
            stored |= narrow
            twin |= wide
    case, guesses = traced_cases(model)[0], []
    for name, tensors in (("fp8", stored), ("twin", twin)):
        server = serve(edited_copy(model, tmp_path / name, tensors), *CPU, *mtp(1), env=TRACE)
        guesses.append(np.array(sorted(first_guesses(server, case).items()), object)[:, 1].tolist())
    np.testing.assert_allclose(*guesses, rtol=0, atol=check_fixture.F32_TOLERANCE, equal_nan=False)
    unrounded = case["expected"]["draft_logprobs"]
    assert 1e-4 < np.abs(np.array(guesses[0])[:, 1] - unrounded).mean() < 0.1


# Three in four of these drafts are accepted without quantising, and a broken layer gets under 10%.
@pytest.mark.parametrize(
    ("model", "flags"),
    [(LONGCAT, ["--quantize", "fp8", "--activations", "fp8"]), (QWEN, ["--quantize", "fp8"])],
    ids=["longcat", "qwen"],
)
def test_a_quantised_layer_is_accepted_and_changes_no_bit(serve, model, flags):
    requests = [check_fixture.to_request(case, model) for case in check_fixture.load_cases(model)]
    server = serve(model, *grid(1, 1, 2), *flags, "--draft", "mtp", "--draft-tokens", 2)
    assert server.generate(requests) == run_batch(model, requests, *CPU, *flags, "--draft", "off")
    drafted, accepted = counts(server)
    assert accepted > 0.6 * drafted > 0


# This copy only says that it is an FP8 release, so nothing but the guesses' head is rounded.
@MODELS
def test_a_quantised_model_guesses_with_an_8_bit_head(serve, tmp_path, model):
    release = {"quantization_config": {"quant_method": "fp8"}}
    case = traced_cases(model)[0]
    server = serve(edited_copy(model, tmp_path, {}, **release), *CPU, *mtp(1), env=TRACE)
    guesses = np.array(sorted(first_guesses(server, case).items()), object)[:, 1].tolist()
    error = np.abs(np.array(guesses)[:, 1] - case["expected"]["draft_logprobs"]).max()
    assert check_fixture.F32_TOLERANCE < error < 0.05


# Three in ten of these tokens are a toss-up, so a guess that is drawn apart fails 15% of the time.
def test_a_guess_is_drawn_with_the_random_number_that_verifies_it(serve):
    server = serve(LONGCAT, *CPU, *mtp(1))
    settings = {"prompt_ids": [159, 232], "max_tokens": 100, "temperature": 1, "min_p": 0.2}
    server.generate([{**REQUEST, **settings, "seed": seed} for seed in range(16)])
    drafted, accepted = counts(server)
    assert accepted > 0.92 * drafted > 0


def run(model, *flags, **options):
    batch = as_batch([REQUEST])
    return gramline("run", model, "--input", "-", *CPU, *flags, stdin=batch, **options)


EH_PROJ = "model.mtp.layers.0.eh_proj.weight"
TEXT_CONFIG = config_of(QWEN)["text_config"]
NOT_NUMBERS = np.full(read_raw(LONGCAT)[EH_PROJ][1], np.nan)


def with_infinite_scales():
    stored, _ = in_fp8(EH_PROJ, np.ones_like(NOT_NUMBERS))
    _, blocks, _ = stored[f"{EH_PROJ}_scale_inv"]
    return {**stored, f"{EH_PROJ}_scale_inv": to_bf16(np.full(blocks, np.inf))}


def check_logged_or_refused(start, cause):
    auto = start("auto").succeed()
    assert cause in auto.stderr
    assert len(json_lines(auto.stdout)[0]["token_ids"]) == REQUEST["max_tokens"]
    refused = start("mtp")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert cause in refused.stderr
    return auto.stderr


@pytest.mark.parametrize(
    ("model", "tensors", "settings", "cause"),
    [
        (TINY, {}, {}, "tensor model.mtp.layers.0."),
        (LONGCAT, {EH_PROJ: ("BF16", [2, 2], bytes(8))}, {}, f"{EH_PROJ} has shape [2, 2]"),
        (LONGCAT, with_infinite_scales(), {}, f"{EH_PROJ}_scale_inv holds inf"),
        (
            QWEN,
            {},
            {"text_config": {**TEXT_CONFIG, "mtp_num_hidden_layers": 2}},
            "mtp_num_hidden_layers must be 1",
        ),
    ],
    ids=["incomplete", "misshapen", "infinite-scale", "unimplemented"],
)
def test_a_faulty_layer_is_logged_or_refused(tmp_path, model, tensors, settings, cause):
    copy = edited_copy(model, tmp_path, tensors, **settings)
    log = check_logged_or_refused(lambda mode: run(copy, "--draft", mode), cause)
    assert "trying again" not in log  # which a job under the user's own mpirun cannot do


def test_a_fault_that_only_loading_finds_is_logged_or_refused(tmp_path):
    copy = edited_copy(LONGCAT, tmp_path, {EH_PROJ: to_bf16(NOT_NUMBERS)})
    check_logged_or_refused(
        lambda mode: run(copy, "--quantize", "int8", "--draft", mode), f"{EH_PROJ} holds a NaN"
    )


# The file goes once the coordinator has opened it, so the workers are as on a host that lacks it.
def test_a_layer_that_the_workers_lack_is_logged_or_refused(tmp_path):
    def start(mode):
        write_raw(copy / "mtp.safetensors", layer)
        return run(copy, "--workers", 2, "--stages", 2, "--draft", mode, env=env)

    layer = {name: t for name, t in read_raw(LONGCAT).items() if name.startswith("model.mtp.")}
    copy = edited_copy(LONGCAT, tmp_path / "model", dict.fromkeys(layer))
    env = wrap_mpirun(tmp_path, f'rm -f "{copy}/mtp.safetensors"')
    check_logged_or_refused(start, "lacks the coordinator's draft layer")


def test_a_layer_in_a_file_of_its_own_is_no_part_of_the_identity(serve, tmp_path):
    def start(mode):
        server = serve(copy, *CPU, "--dtype", "f32", "--draft", mode)
        return server.stderr, server.status()["system_fingerprint"], server.generate([REQUEST])

    layer = {name: t for name, t in read_raw(LONGCAT).items() if name.startswith("model.mtp.")}
    copy = edited_copy(LONGCAT, tmp_path, dict.fromkeys(layer))
    log, *without = start("auto")
    assert "no tensor under model.mtp.* and no mtp.safetensors" in log

    (copy / "mtp.safetensors").write_bytes(b"cut short")
    log, *damaged = start("auto")
    assert f"{copy}/mtp.safetensors" in log

    write_raw(copy / "mtp.safetensors", layer)
    assert start("mtp")[1:] == tuple(damaged) == tuple(without)


def test_synth_writes_a_layer_and_adapters_leave_it_alone(tmp_path):
    gramline("synth", FIXTURES / "qwen4-exp-tiny", tmp_path, "--draft-layer").succeed()
    flags = [*CPU, f"--lora=broad={FIXTURES / 'lora/qwen4-exp-tiny/broad'}"]
    requests = [{**REQUEST, "logprobs": 0, "adapter": name} for name in ("broad", "")]
    plain = run_batch(tmp_path, requests, *flags, "--draft", "off")
    assert plain[0]["logprobs"] != plain[1]["logprobs"]
    assert run_batch(tmp_path, requests, *flags, "--draft", "mtp", "--draft-tokens", 2) == plain


def plan(model, *flags):
    return json.loads(gramline("plan", model, *flags, "--json").stdout)


def test_only_the_last_stage_holds_it_and_as_planned(serve):
    def added(describe):
        modes = [describe(QWEN, *flags), describe(QWEN, *flags, "--draft", "lookup")]
        return np.subtract(*([worker["bytes"] for worker in mode["workers"]] for mode in modes))

    flags = [*grid(2, 2), "--split", "1,2"]
    loaded = added(lambda *words: serve(*words).status())
    assert list(np.sign(loaded)) == [0, 0, 1, 1]
    np.testing.assert_allclose(added(plan), loaded, rtol=0.05)  # a CPU pads its matrices


# The training script finds 61% on other text, and an untrained layer gets under 10%.
def test_the_demo_model_has_a_trained_layer(serve):
    server = serve(DEMO, *CPU, *mtp(1))
    requests = json_lines((DEMO.parent / "prompts.jsonl").read_text())
    server.generate([{**request, "temperature": 0} for request in requests])
    drafted, accepted = counts(server)
    assert accepted > 0.5 * drafted > 0
