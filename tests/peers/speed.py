"""Time Gramline and its peers side by side on the CPU, with equal threads.

    speed.py MODEL transformers [--requests 16 --prompt-tokens 256 --output-tokens 64]
    speed.py MODEL llama.cpp --bin FOLDER --gguf FILE... [--quantize int8]

MODEL is a checkpoint folder, or a config.json for random weights. Each peer gets its fastest
setting: transformers its faster dtype, llama.cpp its best file with flash attention on or off.
docs/reference/performance.md says how to install them.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import json
import os
import re
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from timing import Load, Seconds

LLAMA_CPP_LOADS = {
    "decode of 1": Load(1, 32, 128),
    "decode of 16": Load(16, 32, 32),
    "prefill of 512": Load(1, 512, 1),
}


def run(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def time_gramline(args: argparse.Namespace, loads: Sequence[Load], *flags: str) -> list[Seconds]:
    def listed(field: str) -> str:
        return ",".join(str(getattr(load, field)) for load in loads)

    command = [args.gramline, "bench", args.model, "--device", "cpu", "--threads", args.threads]
    command += ["--concurrency", listed("requests"), "--prompt-tokens", listed("prompt")]
    command += ["--output-tokens", listed("output"), "--runs", 1, "--json", *flags]
    if args.model.is_file():
        command.append("--random-weights")
    results = []
    for load, case in zip(loads, json.loads(run(command).stdout)["cases"], strict=True):
        prefill, decode, total = (case["warm"][phase] for phase in ("prefill", "decode", "total"))
        # Some requests decode while others prefill, so the phases need not add up to the total.
        decoding = load.decoded / decode["tokens_per_second"] if decode else 0
        results.append(Seconds(prefill["seconds"], decoding, total["seconds"]))
    return results


def time_llama_cpp(args: argparse.Namespace, setting: tuple[Path, str], load: Load) -> Seconds:
    gguf, flash = setting
    command = [args.bin / "llama-batched-bench", "-m", gguf, "-fa", flash, "-c", 4096]
    command += ["-t", args.threads, "-tb", args.threads, "--output-format", "jsonl"]
    done = run([*command, "-npl", load.requests, "-npp", load.prompt, "-ntg", load.output])
    (line,) = re.findall(r'\{"n_kv_max".*\}', done.stdout + done.stderr)
    result = json.loads(line)
    decoding = load.decoded / result["speed_tg"]
    return Seconds(result["t_pp"], decoding, result["t_pp"] + decoding)


def print_row(name: str, ours: float, theirs: float, setting: str) -> None:
    print(f"{name:16}{ours:10.1f}{theirs:10.1f}{ours / theirs:7.2f}  {setting}", flush=True)


def against_llama_cpp(args: argparse.Namespace) -> None:
    """Rounds take turns, so that a change in the host's speed reaches both."""
    ggml = ctypes.CDLL(str(args.bin.resolve() / "libggml-cpu.so"))
    if not (ggml.ggml_cpu_has_avx2() or ggml.ggml_cpu_has_neon()):
        raise SystemExit("this llama.cpp has no vector instructions; build it for the machine")
    loads = list(LLAMA_CPP_LOADS.values())
    settings = list(itertools.product(args.gguf, ("on", "off")))
    flags = ["--quantize", args.quantize] if args.quantize else []
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(time_gramline(args, loads, *flags))
        theirs.append({s: [time_llama_cpp(args, s, load) for load in loads] for s in settings})

    def rate(rounds: Sequence[Sequence[Seconds]], index: int) -> float:
        load, times = loads[index], [each[index] for each in rounds]
        if load.decoded:
            return load.decoded / statistics.median(time.decode for time in times)
        return load.prompted / statistics.median(time.prefill for time in times)

    for index, name in enumerate(LLAMA_CPP_LOADS):
        best, (gguf, flash) = max((rate([each[s] for each in theirs], index), s) for s in settings)
        print_row(name, rate(ours, index), best, f"{gguf.name}, flash attention {flash}")


def against_transformers(args: argparse.Namespace) -> None:
    from in_transformers import time_transformers  # only this peer needs torch

    load = Load(args.requests, args.prompt_tokens, args.output_tokens)
    (ours,) = time_gramline(args, [load], "--no-warm-up")
    theirs, dtype = time_transformers(args.model, load, args.threads)
    print_row("prefill", load.prompted / ours.prefill, load.prompted / theirs.prefill, dtype)
    print_row("decode", load.decoded / ours.decode, load.decoded / theirs.decode, dtype)
    tokens = load.prompted + load.decoded
    print_row("end to end", tokens / ours.total, tokens / theirs.total, dtype)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gramline", default="build/gramline")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    peers = parser.add_subparsers(dest="peer", required=True)
    peer = peers.add_parser("transformers")
    peer.add_argument("--requests", type=int, default=16)
    peer.add_argument("--prompt-tokens", type=int, default=256)
    peer.add_argument("--output-tokens", type=int, default=64, help="at least 2")
    peer.set_defaults(compare=against_transformers)
    peer = peers.add_parser("llama.cpp")
    peer.add_argument("--bin", type=Path, required=True, help="has llama-batched-bench")
    peer.add_argument("--gguf", type=Path, nargs="+", required=True)
    peer.add_argument("--quantize", choices=["int8"], help="for Gramline, beside a Q8_0 file")
    peer.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    peer.set_defaults(compare=against_llama_cpp)
    args = parser.parse_args()
    print(f"{'tokens/s':16}{'Gramline':>10}{'peer':>10}{'ratio':>7}  the peer's setting")
    args.compare(args)


if __name__ == "__main__":
    main()
