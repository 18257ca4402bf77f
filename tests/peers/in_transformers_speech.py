"""Times a trained Parakeet model in transformers, from the samples to the transcript."""

from __future__ import annotations

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoProcessor, ParakeetForCTC, ParakeetForTDT


def load_network(model: Path, **options: Any) -> Any:
    is_ctc = AutoConfig.from_pretrained(model).model_type == "parakeet_ctc"
    return (ParakeetForCTC if is_ctc else ParakeetForTDT).from_pretrained(model, **options)


def features(processor: Any, samples: Any) -> Any:
    """Without its padding one clip needs no mask, which saves time."""
    rate = processor.feature_extractor.sampling_rate
    inputs = processor([samples], sampling_rate=rate, return_tensors="pt")
    return inputs["input_features"][:, : inputs["attention_mask"].sum()]


class Engine:
    def __init__(self, args: Namespace, dtype: str, attention: str) -> None:
        torch.set_grad_enabled(False)
        self.processor = AutoProcessor.from_pretrained(args.model)
        self.network = load_network(args.model, dtype=dtype, attn_implementation=attention)

    def time(self, samples: Any) -> tuple[float, str]:
        began = time.perf_counter()
        inputs = features(self.processor, samples).to(self.network.dtype)
        output = self.network.generate(input_features=inputs, return_dict_in_generate=True)
        (text,) = self.processor.batch_decode(output.sequences, skip_special_tokens=True)
        return time.perf_counter() - began, text
