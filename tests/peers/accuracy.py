"""Compare Gramline with transformers in f32 on a trained model and real text.

    accuracy.py MODEL TEXT_FILE [--windows 16] [--tokens 512] [--fp8] [-- RUN_FLAGS...]

The text is cut into windows, and each is scored from its start. Exits with 1 unless the token ids
agree, f32 log-probabilities are within 1e-3, and INT8's perplexity is within 1%.

--fp8 compares the FP8 settings with Gramline's own bf16 instead, which suits a larger model. It
exits with 1 unless the perplexity with FP8 weights and activations is within 1%.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM

F32_TOLERANCE, PERPLEXITY_TOLERANCE = 1e-3, 0.01
SETTINGS = {
    "f32": ["--dtype", "f32"],
    "bf16": [],
    "int8": ["--quantize", "int8"],
    "fp8": ["--quantize", "fp8"],
    "fp8 activations": ["--quantize", "fp8", "--activations", "fp8"],
}


def score_in_gramline(command: list[str], texts: list[str]) -> Tensor:
    """Gramline gets the text, so that its tokenizer is compared too."""
    requests = [{"prompt": text, "max_tokens": 0, "prompt_logprobs": 0} for text in texts]
    batch = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output([*command, "--input", "-"], input=batch, text=True)
    results = [json.loads(line) for line in output.splitlines()]
    return torch.tensor([value for result in results for value in result["prompt_logprobs"][1:]])


def score_in_transformers(model: Path, tokenizer: Tokenizer, texts: list[str]) -> Tensor:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    scores = []
    for text in texts:
        window = torch.tensor(tokenizer.encode(text).ids)
        logprobs = network(window[None]).logits[0, :-1].log_softmax(-1)
        scores.append(logprobs.gather(1, window[1:, None])[:, 0])
    return torch.cat(scores)


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--gramline", default="build/gramline")
    args = parser.parse_args(argv[:split])

    torch.set_grad_enabled(False)
    # AutoTokenizer would swap the file's pre-tokenizer for that of its class.
    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    ids = torch.tensor(tokenizer.encode(args.text.read_text(), add_special_tokens=False).ids)
    texts = [tokenizer.decode(window.tolist()) for window in ids.split(args.tokens)[: args.windows]]

    def score(name: str) -> Tensor:
        command = [args.gramline, "run", str(args.model), *SETTINGS[name], *argv[split + 1 :]]
        return score_in_gramline(command, texts)

    baseline = score("bf16") if args.fp8 else score_in_transformers(args.model, tokenizer, texts)
    title = "bf16" if args.fp8 else "transformers f32"
    print(f"{title}: {len(baseline)} tokens, perplexity {(-baseline.mean()).exp():.4f}")

    # A first token draws attention with huge activations, which rounding can upset on its own.
    later = torch.cat([torch.arange(len(tokenizer.encode(text).ids) - 1) > 0 for text in texts])
    errors, changes = {}, {}
    for name in ("fp8", "fp8 activations") if args.fp8 else SETTINGS:
        ours = score(name)
        if ours.shape != baseline.shape:
            raise SystemExit(f"Gramline scored {len(ours)} tokens")
        losses = baseline - ours
        errors[name], changes[name] = float(losses.abs().max()), float(losses.mean().expm1())
        print(
            f"{name:15} largest error {errors[name]:.2g}, perplexity {changes[name]:+.3%}",
            f"(standard error {losses.std() / len(losses) ** 0.5:.3%}),",
            f"{losses[later].mean().expm1():+.3%} without what follows each first token",
        )
    if args.fp8:
        return 0 if abs(changes["fp8 activations"]) <= PERPLEXITY_TOLERANCE else 1
    holds = errors["f32"] <= F32_TOLERANCE and abs(changes["int8"]) <= PERPLEXITY_TOLERANCE
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
