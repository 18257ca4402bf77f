"""Save models and adapters in transformers' and PEFT's usual ways, and run each with Gramline.

    python saved_survey.py FIXTURES GRAMLINE

Each line of the output has a way of saving, and Gramline's largest logprob error against what
transformers loads from the same files, or else its refusal. Any of those but a small error exits 1.

Needs torch, transformers 5.17 or later, and peft.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForCausalLM, Qwen4ExpForConditionalGeneration
from transformers.utils import logging

# They fit every indexer's budget, since transformers leaves the order of equal scores open.
TOKENS = [3 + 11 * i % 120 for i in range(10)]
TOLERANCE = 1e-3
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
LONGCAT = {"model_type": "longcat_flash", "head_dim": 6, "num_hidden_layers": 10}


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER).eval()


def build(fixture: Path, **settings: Any) -> Any:
    """Return a new model of a fixture's sizes, with weights large enough to move the logits."""
    keys = json.loads((fixture / "config.json").read_text())
    keys = {**keys, **(LONGCAT if "longcat" in fixture.name else {}), **settings}
    config = AutoConfig.for_model(**{**keys, "initializer_range": 0.2})
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, **EAGER).eval()


def save_models(fixture: Path, out: Path) -> Iterator[Path]:
    """Yield each folder once it is written."""
    ways: dict[str, dict[str, Any]] = {
        "plain": {},
        "sharded": {"max_shard_size": "20KB"},
        "fused": {"save_original_format": False},
    }
    for name, options in ways.items():
        build(fixture, tie_word_embeddings=False).save_pretrained(out / name, **options)
        yield out / name
    for dtype in (torch.float16, torch.bfloat16):
        build(fixture).to(dtype).save_pretrained(out / str(dtype))
        yield out / str(dtype)
    tied = build(fixture, tie_word_embeddings=True)
    tied.save_pretrained(out / "tied")
    yield out / "tied"
    tied.model.save_pretrained(out / "headless")
    yield out / "headless"
    tied.config.save_pretrained(out / "save_model")
    save_model(tied, str(out / "save_model" / "model.safetensors"))
    yield out / "save_model"
    untied = build(fixture, tie_word_embeddings=False)
    untied.config.tie_word_embeddings = True
    untied.save_pretrained(out / "tied-in-name")
    yield out / "tied-in-name"
    resized = build(fixture)
    resized.resize_token_embeddings(resized.config.vocab_size + 5, mean_resizing=False)
    resized.save_pretrained(out / "resized")
    yield out / "resized"
    adapt(build(fixture)).merge_and_unload().save_pretrained(out / "merged")
    yield out / "merged"


def adapt(model: Any, **settings: Any) -> Any:
    settings = {"target_modules": ["o_proj"], "init_lora_weights": False, **settings}
    return get_peft_model(model, LoraConfig(r=2, **settings))


def save_adapters(base: Path, out: Path) -> Iterator[Path]:
    ways: dict[str, dict[str, Any]] = {
        "all-linear": {"target_modules": "all-linear"},
        "regex": {"target_modules": r".*\.[qv]_proj", "exclude_modules": r".*\.1\..*"},
        "layers": {"layers_to_transform": [0, 2], "layers_pattern": "layers"},
        "bias": {"bias": "all", "fan_in_fan_out": True},
    }
    for name, settings in ways.items():
        adapt(load(base), **settings).save_pretrained(out / name)
        yield out / name
    adapt(load(base)).save_pretrained(out / "embeddings", save_embedding_layers=True)
    yield out / "embeddings"
    model = load(base)
    model.add_adapter(LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(out / "add_adapter")
    yield out / "add_adapter"


def save_multimodal(fixture: Path, out: Path) -> tuple[Any, Path, Path]:
    """Return Qwen4-Exp with a vision tower and an adapter on both parts, and their folders."""
    config = AutoConfig.from_pretrained(fixture)
    config.text_config.initializer_range = 0.2
    vision = config.vision_config
    vision.depth, vision.hidden_size, vision.intermediate_size, vision.num_heads = 1, 16, 16, 2
    vision.out_hidden_size = config.text_config.hidden_size
    model = Qwen4ExpForConditionalGeneration._from_config(config, dtype=torch.float32, **EAGER)
    model.save_pretrained(out / "model")
    adapted = adapt(model.eval(), target_modules=["o_proj", "qkv"])
    adapted.save_pretrained(out / "adapter")
    return adapted, out / "model", out / "adapter"


def compare(program: Path, reference: Any, folder: Path, adapter: Path | None = None) -> bool:
    request = {"prompt_ids": TOKENS, "max_tokens": 1, "prompt_logprobs": 0}
    flags = [f"--lora=mine={adapter}"] if adapter else []
    done = subprocess.run(
        [program, "run", folder, "--input", "-", "--dtype", "f32", "--device", "cpu", *flags],
        input=json.dumps({**request, "adapter": "mine"} if adapter else request),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    name = "/".join((adapter or folder).parts[-2:])
    if done.returncode != 0:
        print(f"{name}: {done.stderr.splitlines()[-1]}")
        return False
    ours = torch.tensor(json.loads(done.stdout)["prompt_logprobs"][1:])
    error = float((ours - llama.token_logprobs(reference, TOKENS)).abs().max())
    print(f"{name}: {error:.1e}")
    return error <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description="Run what transformers and PEFT save.")
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("gramline", type=Path)
    args = parser.parse_args()

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    held = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("llama-tiny", "longcat-odd", "qwen4-exp-odd"):
            for folder in save_models(args.fixtures / name, Path(scratch, name)):
                held.append(compare(args.gramline, load(folder), folder))
        base = args.fixtures / "llama-tiny"
        for adapter in save_adapters(base, Path(scratch, "lora")):
            adapted = PeftModel.from_pretrained(load(base), adapter).eval()
            held.append(compare(args.gramline, adapted, base, adapter))
        saved = save_multimodal(args.fixtures / "qwen4-exp-tiny", Path(scratch, "multimodal"))
        held.append(compare(args.gramline, *saved))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
