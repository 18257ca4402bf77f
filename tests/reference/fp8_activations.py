"""Write a fixture's goldens for `--activations fp8`, as fp8_activations.jsonl beside its weights.

    python fp8_activations.py FIXTURE --seed S

The model is transformers', but every product with FP8 weights first rounds its input. A Llama
fixture's weights are rounded too, as `--quantize fp8` does.

An input near a boundary may round either way, and all that follows then differs by about as much
as if nothing had been rounded. So the cases are short, and only those are kept whose results
survive noise of the size that the order of f32 sums makes.

Needs torch, safetensors and transformers 5.17 or later.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fp8
import longcat
import qwen4_checkpoint
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import LlamaForCausalLM

CASES, PROMPT_TOKENS, NEW_TOKENS = 24, 6, 2
NOISE = 5e-7  # as a share of the root mean square of a row of inputs
NOISY_RUNS = 6
MOST_CHANGE = 1e-4  # of a logit under that noise
MIN_MARGIN = 0.3  # between the two best logits, so that bfloat16 mostly chooses alike


class RoundInputs(TorchFunctionMode):  # type: ignore[misc]
    """While entered, a product with one of `weights`, or a slice of one, rounds its input."""

    def __init__(self, weights: list[Tensor], noise: float) -> None:
        super().__init__()
        self.storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self.noise = noise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        linear = torch.nn.functional.linear
        if func is not linear or args[1].untyped_storage().data_ptr() not in self.storages:
            return func(*args, **(kwargs or {}))
        inputs = args[0].float()
        size = inputs.square().mean(-1, keepdim=True).sqrt()
        inputs = inputs + self.noise * size * torch.randn_like(inputs)
        return linear(fp8.round_groups(inputs), args[1].float(), *args[2:]).to(args[0].dtype)


@dataclass(frozen=True)
class Model:
    """A fixture in one dtype. `unrounded` gives the logits of each position."""

    unrounded: Callable[[list[int]], Tensor]
    fp8_weights: list[Tensor]
    vocab: int

    def logits(self, tokens: list[int], noise: float = 0.0) -> Tensor:
        with RoundInputs(self.fp8_weights, noise):
            return self.unrounded(tokens)


def parameters(network: Any, pattern: str) -> list[Tensor]:
    return [weight for name, weight in network.named_parameters() if re.search(pattern, name)]


def plain_model(network: Any, pattern: str) -> Model:
    def unrounded(tokens: list[int]) -> Tensor:
        logits: Tensor = network(torch.tensor([tokens]), use_cache=False).logits
        return logits[0].float()

    return Model(unrounded, parameters(network, pattern), network.config.vocab_size)


def load_longcat(folder: Path, dtype: torch.dtype) -> Model:
    """Attention absorbs kv_b_proj, which is therefore never held in FP8."""
    reference = longcat.Reference(*longcat.read_checkpoint(folder), dtype)
    weights = parameters(reference.decoder, r"(?<!kv_b)_proj")
    vocab = reference.config["vocab_size"]
    return Model(lambda tokens: reference.forward(tokens)[0], weights, vocab)


def load_qwen(folder: Path, dtype: torch.dtype) -> Model:
    stored: dict[str, Tensor] = {}
    for file in folder.glob("*.safetensors"):
        stored |= load_file(file)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    with tempfile.TemporaryDirectory() as scratch:
        exact = qwen4_checkpoint.dequantize(stored, config["text_config"]["num_experts"])
        qwen4_checkpoint.write_checkpoint(Path(scratch), config, exact)
        network = qwen4_checkpoint.load_model(Path(scratch), dtype)
    for weight in network.parameters():
        weight.data = weight.data.clone()  # Loaded tensors may share their file's storage.
    return plain_model(network, r"\.experts\.")


def load_llama(folder: Path, dtype: torch.dtype) -> Model:
    network = LlamaForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    for weight in parameters(network, "_proj"):
        weight.data = fp8.round_groups(weight.data).to(dtype)
    return plain_model(network, "_proj")


def load(folder: Path, dtype: torch.dtype) -> Model:
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    loaders = {"Longcat": load_longcat, "Qwen4": load_qwen, "Llama": load_llama}
    loader = next(loader for name, loader in loaders.items() if architecture.startswith(name))
    return loader(folder, dtype)


def draw_stable(model: Model, rng: random.Random) -> list[int] | None:
    """Return a prompt and its greedy continuation, or None if they have a near tie of any kind."""
    tokens = [rng.randrange(model.vocab) for _ in range(PROMPT_TOKENS)]
    for _ in range(NEW_TOKENS):
        logits = model.logits(tokens)
        best = logits[-1].topk(2)
        if best.values[0] - best.values[1] < MIN_MARGIN:
            return None
        tokens.append(int(best.indices[0]))
    for _ in range(NOISY_RUNS):
        if (model.logits(tokens[:-1], NOISE) - logits).abs().max() > MOST_CHANGE:
            return None
    return tokens


def logprobs_of(logits: Tensor, tokens: list[int]) -> Tensor:
    return logits.log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def rounded(values: Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def make_case(name: str, exact: Model, coarse: Model, tokens: list[int]) -> dict[str, Any]:
    last = PROMPT_TOKENS - 1
    logits = exact.logits(tokens[:-1])
    logprobs = logprobs_of(logits, tokens)
    best = logits[last:].topk(2).values
    drift = logprobs_of(coarse.logits(tokens[:-1]), tokens) - logprobs
    unrounded = logprobs_of(exact.unrounded(tokens[:-1]), tokens)
    expected = {
        "token_ids": tokens[PROMPT_TOKENS:],
        "logprobs": rounded(logprobs[last:]),
        "margins": rounded(best[:, 0] - best[:, 1]),
        "prompt_logprobs": [None, *rounded(logprobs[:last])],
        "unrounded_prompt_logprobs": [None, *rounded(unrounded[:last])],
        "bf16_error": round(float(drift[:last].abs().mean()), 5),
    }
    request = {"prompt_ids": tokens[:PROMPT_TOKENS], "max_tokens": NEW_TOKENS, "ignore_eos": True}
    return {"id": name, **request, "expected": expected}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a fixture's goldens for FP8 activations.")
    parser.add_argument("fixture", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(args.seed)
    rng = random.Random(args.seed)
    exact, coarse = (load(args.fixture, dtype) for dtype in (torch.float32, torch.bfloat16))
    lines: list[str] = []
    while len(lines) < CASES:
        if tokens := draw_stable(exact, rng):
            lines.append(json.dumps(make_case(f"case-{len(lines)}", exact, coarse, tokens)) + "\n")
    (args.fixture / "fp8_activations.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
