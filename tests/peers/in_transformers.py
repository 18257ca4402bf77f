"""Times a model's config in transformers, with random weights."""

from __future__ import annotations

import json
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from timing import Load
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

NOISE_LENGTH = 4_194_301  # a prime, so that no two rows of a matrix repeat it alike


def read_config(model: Path) -> Any:
    """transformers has LongCat's decoder but not its n-gram embedding, so it is spared that."""
    keys = json.loads((model if model.is_file() else model / "config.json").read_text())
    if "num_layers" in keys:
        keys["model_type"] = "longcat_flash"
        keys["head_dim"] = keys["qk_rope_head_dim"]
        keys["num_hidden_layers"] = 2 * keys["num_layers"]
    return AutoConfig.for_model(**keys)


def fill_with_noise(network: PreTrainedModel) -> None:
    """Repeating one run of noise is many times quicker than drawing every weight."""
    noise = torch.randn(NOISE_LENGTH)
    for name, weight in network.named_parameters():
        if weight.dim() == 1:
            weight.fill_(1)
            continue
        scaled = (noise if "embed" in name else noise / weight.shape[-1] ** 0.5).bfloat16()
        scaled = scaled.roll(int(torch.randint(NOISE_LENGTH, ())))
        for part in weight.view(-1).split(NOISE_LENGTH):
            part.copy_(scaled[: len(part)])


class Engine:
    def __init__(self, args: Namespace, dtype: str) -> None:
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        with no_init_weights():
            config = read_config(args.model)
            self.network = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        fill_with_noise(self.network)

    def time(self, load: Load) -> float:
        """Greedy decoding of one batch with a cache, and logits for the last position only."""
        tokens = torch.randint(self.network.config.vocab_size, (load.requests, load.prompt))
        cache, steps = None, []
        for _ in range(load.output):
            began = time.perf_counter()
            output = self.network(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            steps.append((time.perf_counter() - began, len(tokens)))
        if not output.logits.isfinite().all():
            raise SystemExit("transformers gave logits that are not finite")
        return load.rate(steps)
