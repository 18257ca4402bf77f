"""Write golden outputs for the fixtures under other settings in their config.json.

    python settings.py FIXTURES OUT_FILE

Each line of OUT_FILE has a fixture's name, the `settings` that replace keys of its text config,
the keys that are `absent`, any `vectors` that join its tensors, and one case as in cases.jsonl.

Needs torch, transformers 5.17 or later, and peft.
"""

from __future__ import annotations

import argparse
import json
import random
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import lora
import torch
from safetensors.torch import load_file, save_file

PROMPT_LENGTH = 70  # past SHORT's positions, and past the indexers' budgets
MIN_EFFECT = 0.02  # of a variant on the mean logprob
SHORT = {"max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
QWEN_YARN = {**YARN, "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
LONGCAT_YARN = {**YARN, "beta_fast": 32, "beta_slow": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@dataclass
class Variant:
    name: str
    fixture: str
    settings: dict[str, Any]
    absent: list[str] = field(default_factory=list)
    vectors: dict[str, list[float]] = field(default_factory=dict)


def llama(name: str, rope: dict[str, Any], **settings: Any) -> Variant:
    parameters = {"rope_theta": 1000.0, **rope}
    return Variant(f"llama-{name}", "llama-odd", {"rope_parameters": parameters, **settings})


VARIANTS = [
    llama("yarn", YARN, **SHORT),
    llama("yarn-attention-factor", {**YARN, "attention_factor": 0.7, "truncate": False}),
    llama("yarn-mscale", {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 2.0}),
    llama("yarn-lone-mscale", {**YARN, "mscale_all_dim": 3.0, "beta_slow": 0, "truncate": None}),
    llama("yarn-implied-factor", {**YARN, "factor": None}),
    llama("yarn-implied-original", {"type": "yarn", "factor": 4.0}, **SHORT),
    llama("outer-original", {**YARN, **LLAMA3}, original_max_position_embeddings=256),
    llama("dynamic", {"rope_type": "dynamic", "factor": 4.0}),
    Variant(
        "llama-theta-in-rope-scaling",
        "llama-odd",
        {"rope_theta": 1000.0, "rope_scaling": {"type": "linear", "factor": 2.0, "rope_theta": 50}},
        absent=["rope_parameters"],
    ),
    llama("empty-rope-scaling", {"rope_type": "linear", "factor": 2.0}, rope_scaling={}),
    Variant(
        "llama-defaults",
        "llama-odd",
        {"hidden_act": "swish", "rope_interleaved": True, "partial_rotary_factor": 0.5},
        absent=["rope_parameters", "rms_norm_eps", "max_position_embeddings", "architectures"],
    ),
    Variant("llama-biases", "llama-odd", {"attention_bias": True, "mlp_bias": True}),
    Variant("qwen4-yarn", "qwen4-exp-tiny", {"rope_parameters": QWEN_YARN, **SHORT}),
    Variant(
        "qwen4-yarn-in-rope-scaling",
        "qwen4-exp-odd",
        {"rope_scaling": {**QWEN_YARN, "partial_rotary_factor": 0.5, "attention_factor": 2.0}},
        absent=["rope_parameters", "partial_rotary_factor"],
    ),
    Variant("longcat-yarn", "longcat-odd", {"rope_scaling": LONGCAT_YARN, **SHORT}),
    Variant(
        "longcat-yarn-mscale",
        "longcat-odd",
        {"rope_scaling": {**LONGCAT_YARN, "mscale": 3.0, "mscale_all_dim": 0.5}},
    ),
    Variant("longcat-other-top-k", "longcat-odd", {"num_experts_per_tok": 3}),
]


def add_biases(variant: Variant, folder: Path, rng: random.Random) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name, weight in sorted(tensors.items()):
        if name.endswith("_proj.weight"):
            bias = [rng.randint(-4, 4) / 4 for _ in weight]
            variant.vectors[name.replace("weight", "bias")] = bias
    biases = {name: torch.tensor(values) for name, values in variant.vectors.items()}
    save_file(tensors | biases, folder / "model.safetensors")


def make_line(variant: Variant, fixture: Path, folder: Path) -> dict[str, Any]:
    rng = random.Random(1)
    shutil.copytree(fixture, folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(variant.settings)
    for key in variant.absent:
        text.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    if variant.settings.get("attention_bias"):
        add_biases(variant, folder, rng)
    family = lora.family_of(fixture)
    model = family(folder, torch.float32)
    tokens = model.draw(PROMPT_LENGTH, rng)
    logprobs = lora.token_logprobs(model, tokens)
    plain = lora.token_logprobs(family(fixture, torch.float32), tokens)
    if not (logprobs - plain).abs().mean() >= MIN_EFFECT:
        raise SystemExit(f"the goldens are blind to {variant.name}")
    rounded = [round(value, 5) for value in logprobs.tolist()]
    case = {
        "id": variant.name,
        "prompt_ids": tokens[:PROMPT_LENGTH],
        "max_tokens": lora.NEW_TOKENS,
        "ignore_eos": True,
        "expected": {
            "token_ids": tokens[PROMPT_LENGTH:],
            "logprobs": rounded[PROMPT_LENGTH - 1 :],
            "prompt_logprobs": [None, *rounded[: PROMPT_LENGTH - 1]],
        },
    }
    return {**asdict(variant), "case": case}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write goldens under other settings.")
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("out_file", type=Path)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        lines = [
            make_line(variant, args.fixtures / variant.fixture, Path(scratch, variant.name))
            for variant in VARIANTS
        ]
    args.out_file.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
