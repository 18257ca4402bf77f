"""Compare Gramline's transcripts with those of transformers in f32, on a trained Parakeet model.

    transcripts.py MODEL FILE...

The files are mono at 16 kHz. Exits with 1 unless every transcript in f32 is the same.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import soundfile
import torch
from in_transformers_speech import load_network
from timing import run
from transformers import AutoProcessor

SETTINGS = {"f32": ["--dtype", "f32"], "bf16": [], "int8": ["--quantize", "int8"]}


def in_transformers(model: Path, files: list[Path]) -> list[str]:
    network = load_network(model, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(model)
    texts = []
    for file in files:
        samples, rate = soundfile.read(file, dtype="float32")
        inputs = processor([samples], sampling_rate=rate, return_tensors="pt")
        tokens = network.generate(**inputs, return_dict_in_generate=True).sequences
        texts += processor.batch_decode(tokens, skip_special_tokens=True)
    return texts


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--gramline", default="build/gramline")
    args = parser.parse_args()
    torch.set_grad_enabled(False)

    expected = in_transformers(args.model, args.files)
    words = sum(len(text.split()) for text in expected)
    print(f"transformers: {len(expected)} transcripts of {words} words in all")
    same = {}
    for name, flags in SETTINGS.items():
        command = [args.gramline, "transcribe", args.model, *args.files, "--format", "json"]
        texts = [json.loads(line)["text"] for line in run(command + flags).stdout.splitlines()]
        different = [pair for pair in zip(texts, expected, strict=True) if pair[0] != pair[1]]
        same[name] = not different
        print(f"{name}: {len(texts) - len(different)} are the same")
        for ours, theirs in different:
            print(f"  Gramline     {ours!r}\n  transformers {theirs!r}")
    return 0 if words and same["f32"] else 1


if __name__ == "__main__":
    sys.exit(main())
