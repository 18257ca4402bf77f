"""LoRA adapters against peft, in mixed batches, and the adapters that are refused."""

import struct
import sys

import pytest
from harness import BUILD, FIXTURES, ROOT, gramline, grid, run_batch
from tensor_files import edited_copy, read_raw

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

LORAS = FIXTURES / "lora"
FAMILIES = ["longcat-aligned", "qwen4-exp-tiny", "llama-tiny"]
CPU = ["--device", "cpu", "--threads", 1]
NO_CUDA = pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)


def adapters(family, names=("broad", "narrow")):
    return [f"--lora={name}={LORAS / family / name}" for name in names]


def run(family, device, requests, *flags):
    if device == "cpu":
        return run_batch(FIXTURES / family, requests, *CPU, *flags)
    emulator = [ROOT / "tests/emulated-gpu"]
    return run_batch(FIXTURES / family, requests, "--device", "cuda", *flags, launcher=emulator)


def check_goldens(family, device, dtype, *flags):
    cases = check_fixture.load_cases(LORAS / family)
    if device == "cuda":  # emulating the long prompts takes many seconds
        cases = [case for case in cases if len(case["prompt_ids"]) < 10]
    requests = [check_fixture.to_request(case, LORAS) for case in cases]
    results = run(family, device, requests, "--dtype", dtype, *flags)
    (check_fixture.compare_f32 if dtype == "f32" else check_fixture.compare_bf16)(cases, results)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_matches_peft(family, dtype):
    check_goldens(family, "cpu", dtype, *adapters(family))


@NO_CUDA
@pytest.mark.parametrize("family", ["longcat-aligned", "llama-tiny"])  # without graphs, and with
def test_a_mixed_batch_matches_peft_on_the_emulated_gpu(family):
    check_goldens(family, "cuda", "f32", *adapters(family))


def test_every_worker_of_a_grid_loads_the_adapters():
    check_goldens(FAMILIES[0], "cpu", "f32", *adapters(FAMILIES[0]), *grid(2, 2))


@pytest.mark.parametrize(
    ("family", "device"),
    [*((family, "cpu") for family in FAMILIES), pytest.param("llama-tiny", "cuda", marks=NO_CUDA)],
)
def test_a_mixed_batch_has_the_bits_of_separate_servers(family, device):
    """The prompts share pages' worth of tokens, which the prefix cache must keep apart."""

    def request(adapter, length):
        asked = {"prompt_ids": [3 + 7 * i % 100 for i in range(length)], "max_tokens": 3}
        return {
            **asked,
            "temperature": 0,
            "logprobs": 0,
            **({"adapter": adapter} if adapter else {}),
        }

    def outputs(requests, *flags):
        results = run(family, device, requests, "--deterministic", *flags)
        return [(result["token_ids"], result["logprobs"]) for result in results]

    names, lengths = ["broad", None, "narrow"], [35, 2, 37] if device == "cpu" else [7, 2]
    requests = [request(name, length) for length in lengths for name in names]
    mixed = outputs(requests, *adapters(family), "--max-batch-tokens", 48)
    for place, name in enumerate(names):
        alone = outputs(requests[place::3], *adapters(family, [name] if name else []))
        assert mixed[place::3] == alone, name
    assert mixed[0] != mixed[1] != mixed[2]


def test_adapters_work_on_a_quantised_model():
    family = FAMILIES[2]
    cases = check_fixture.load_cases(LORAS / family)
    requests = [check_fixture.to_request(case, LORAS) for case in cases]
    plain = [{k: v for k, v in request.items() if k != "adapter"} for request in requests]
    results = run(family, "cpu", requests + plain, "--quantize", "int8", *adapters(family))
    near, far = (
        sum(
            sum(check_fixture.errors_of("prompt_logprobs", case["expected"], result))
            for case, result in zip(cases, part, strict=True)
        )
        for part in (results[: len(cases)], results[len(cases) :])
    )
    assert near < far / 5


def test_an_adapter_may_name_the_multimodal_models_modules(tmp_path):
    source = LORAS / FAMILIES[1] / "narrow"
    old = read_raw(source)
    new = {name.replace(".layers.", ".language_model.layers."): t for name, t in old.items()}
    edited_copy(source, tmp_path, dict.fromkeys(old) | new, target_modules=".*_proj.*")
    flags = [*adapters(FAMILIES[1], ["broad"]), f"--lora=narrow={tmp_path}"]
    check_goldens(FAMILIES[1], "cpu", "f32", *flags)


@pytest.mark.parametrize("settings", [{"exclude_modules": ["q_proj"]}, {"layers_to_transform": 0}])
def test_a_listed_target_may_be_filtered_out(tmp_path, settings):
    """Layer 0 is a DeltaNet, so either setting leaves PEFT no q_proj to train."""
    source = LORAS / FAMILIES[1] / "broad"
    others = {name: None for name in read_raw(source) if ".0.linear_attn.in_proj_z." not in name}
    edited_copy(source, tmp_path, others, target_modules=["q_proj", "in_proj_z"], **settings)
    request = {"prompt_ids": [3, 4, 5], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    requests = [request, {**request, "adapter": "mine"}]
    plain, adapted = run(FAMILIES[1], "cpu", requests, f"--lora=mine={tmp_path}")
    assert plain["logprobs"] != adapted["logprobs"]


def refusal(*flags):
    done = gramline("run", FIXTURES / FAMILIES[0], "--input", "-", *CPU, *flags, stdin="")
    assert done.returncode == 2, done.stderr
    return done.stderr


def zeros(rows, columns):
    return ("F32", [rows, columns], bytes(4 * rows * columns))


def pair(module, rows, columns):
    name = f"base_model.model.{module}.lora_"
    return {name + "A.weight": zeros(2, columns), name + "B.weight": zeros(rows, 2)}


UP = "base_model.model.model.layers.1.mlps.0.up_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
ROUTER = "model.layers.0.mlp.router.classifier"
NO_O_PROJ = {name: None for name in read_raw(LORAS / FAMILIES[0] / "broad") if "o_proj" in name}
INFINITE = ("F32", [64, 2], struct.pack("<f", float("inf")) * 128)


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({f"{UP}.lora_A.weight": zeros(2, 127)}, {}, "lora_A.weight has shape [2, 127]"),
        ({f"{UP}.lora_B.weight": zeros(128, 2)}, {}, "needs [64, 2]"),
        ({f"{UP}.lora_B.weight": None}, {}, "up_proj.lora_B.weight is missing"),
        ({f"{UP}.lora_B.weight": INFINITE}, {}, "lora_B.weight holds a NaN or an infinity"),
        ({f"{UP}.lora_magnitude_vector": zeros(1, 64)}, {}, "lora_magnitude_vector is not sup"),
        (pair("lm_head", 128, 128), {}, "lm_head is not supported"),
        (pair(EXPERT, 64, 128), {}, f"{EXPERT} is not supported"),
        (pair(ROUTER, 6, 128), {}, f"{ROUTER} is not supported"),
        (pair("model.layers.2.mlps.0.up_proj", 64, 128), {}, "layers.2.mlps.0.up_proj, which"),
        ({}, {"r": 4}, "needs [4, "),
        ({}, {"r": 0}, "r is 0"),
        ({}, {"alpha_pattern": {"o_proj": "2"}}, "alpha_pattern: o_proj must be a number"),
        ({}, {"rank_pattern": {"(": 2}}, "rank_pattern: '(' is not a regular expression"),
        ({}, {"target_modules": ["o_proj", "embed_tokens"]}, "embed_tokens is not supported"),
        (NO_O_PROJ, {"target_modules": ["o_proj"]}, "lists o_proj, but it has no tensors"),
        ({}, {"use_dora": True}, "use_dora"),
        ({f"{UP}.base_layer.bias": zeros(1, 64)}, {"bias": "all"}, "base_layer.bias is not sup"),
        ({}, {"target_modules": "none"}, "no LoRA that its target_modules apply"),
        ({}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changes the base weights"),
        ({}, {"peft_type": "IA3"}, "peft_type is IA3"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(tmp_path, tensors, settings, words):
    edited_copy(LORAS / FAMILIES[0] / "broad", tmp_path, tensors, **settings)
    said = refusal("--lora", f"mine={tmp_path}")
    assert words in said
    assert "adapter mine" in said or str(tmp_path) in said


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora", "nameless"], "NAME=DIR"),
        (["--lora", "a=/no/such/folder"], "/no/such/folder"),
        (["--lora", f"a={LORAS}"], "adapter_config.json"),
        (adapters(FAMILIES[0], ["broad", "broad"]), "two adapters are named broad"),
        (adapters(FAMILIES[2]), "which this model does not have"),
    ],
)
def test_a_bad_flag_is_refused(flags, words):
    assert words in refusal(*flags)
