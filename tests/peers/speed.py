"""Time Gramline and its peers on the CPU, in rounds that take turns, with equal threads.

    speed.py MODEL [vllm] [openvino] [llama.cpp] [--weights FILE...]
    speed.py MODEL transformers [--unload]

MODEL is a checkpoint folder, or a config.json for random weights. A short trial of each of a peer's
settings finds its fastest for each measure, and prints the --use that skips the trials next time.
A peer may compute in 32 bits where that is faster, but in no fewer than 16. Gramline is timed over
gRPC and samples at temperature 1; the peers are timed without a server, and greedy at most.
docs/reference/performance.md says how to install them.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import fnmatch
import functools
import itertools
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from peer import Peer, PeerFailed, try_each
from timing import Load, bench, parse_arguments, print_comparison, take_turns

PEERS = ("vllm", "openvino", "llama.cpp", "transformers")
TORCH_DTYPES = ("bfloat16", "float16", "float32")


def measures(args: Namespace) -> dict[str, Load]:
    return {
        "prefill": Load(1, args.prefill_tokens, 1),
        "batch": Load(args.requests, args.prompt_tokens, args.output_tokens),
        "single": Load(1, args.prompt_tokens, args.output_tokens),
    }


def warm_up(args: Namespace) -> Load:
    return Load(args.requests, 1, 2)


def settings(peer: str, args: Namespace) -> list[str]:
    ggufs = [name for name, path in args.files.items() if path.is_file()]
    words = {
        "vllm": (TORCH_DTYPES, ("eager", "compiled")),
        "openvino": (args.files, ("bf16", "f16", "f32"), ("paged", "stateful")),
        "llama.cpp": (ggufs, ("flash", "plain"), ("512", "64")),
        "transformers": (TORCH_DTYPES,),
    }[peer]
    every = ["/".join(each) for each in itertools.product([peer], *words)]
    return [each for each in every if not any(fnmatch.fnmatch(each, s) for s in args.skip)]


def is_quantized(path: Path) -> bool:
    if path.is_dir():
        graph = (path / "openvino_model.xml").read_text()
        return bool(re.search(r'element_type="([iu][48]|nf4|f[48]e\w+)" shape="\d+, \d+', graph))
    from gguf import GGUFReader

    kinds = {tensor.tensor_type.name for tensor in GGUFReader(path).tensors}
    return not kinds <= {"F32", "F16", "BF16"}


def choose(peer: str, args: Namespace) -> dict[str, list[str]]:
    """Return the settings that won a trial, each with the measures that it won."""
    trials = {
        name: Load(load.requests, min(load.prompt, 2), min(load.output, 4))
        for name, load in measures(args).items()
    }
    trials["prefill"] = Load(1, min(args.prefill_tokens, args.trial_tokens), 1)
    rates = {}
    for setting, each in try_each(settings(peer, args), args, warm_up(args), [*trials.values()]):
        rates[setting] = dict(zip(trials, each, strict=True))
        print("trial of", setting, *(f"{n} {r:.2f}" for n, r in rates[setting].items()), flush=True)
    winners = collections.defaultdict(list)
    for name in trials:
        winners[max((rate[name], setting) for setting, rate in rates.items())[1]].append(name)
    return winners


def plan(args: Namespace) -> dict[str, list[str]]:
    """Return the settings that take part in the rounds, each with its measures."""
    chosen = {}
    for setting, _, names in (each.partition(":") for each in args.use):
        chosen[setting] = names.split(",") if names else list(measures(args))
        if setting.split("/")[0] not in args.peers or set(chosen[setting]) - set(measures(args)):
            raise SystemExit(
                f"--use {setting}: name one of the peers, and prefill, batch or single"
            )
    for peer in args.peers:
        if not any(setting.startswith(peer + "/") for setting in chosen):
            chosen |= choose(peer, args)
    if missing := set(measures(args)).difference(*chosen.values()):
        raise SystemExit(f"--use gives no peer for {', '.join(missing)}")
    print("--use", *(f"{setting}:{','.join(names)}" for setting, names in chosen.items()))
    return chosen


def time_gramline(args: Namespace, shares: dict[str, list[float]]) -> list[float]:
    """Return each measure's rate, and add its share of the machine's limit to `shares`."""
    loads = measures(args)
    columns = zip(warm_up(args), *loads.values(), strict=True)
    requests, prompts, outputs = (",".join(map(str, column)) for column in columns)
    flags = ["--concurrency", requests, "--prompt-tokens", prompts, "--output-tokens", outputs]
    flags += ["--no-warm-up", *(["--quantize", args.quantize] if args.quantize else [])]
    rates = []
    for (name, load), result in zip(loads.items(), bench(args, *flags)[1:], strict=True):
        rates.append(result[load.phase]["tokens_per_second"])
        shares[name].append(result[load.phase]["limit_share"])
    return rates


def compare(args: Namespace) -> None:
    loads, chosen = measures(args), plan(args)
    shares: dict[str, list[float]] = {name: [] for name in loads}
    rates: dict[str, dict[str, list[float]]] = {n: collections.defaultdict(list) for n in loads}
    turns: dict[str, Callable[[], list[float]]] = {"Gramline": lambda: time_gramline(args, shares)}
    with contextlib.ExitStack() as peers:
        for setting, names in chosen.items():
            peer = peers.enter_context(contextlib.closing(Peer(setting, args, warm_up(args))))
            turns[setting] = functools.partial(peer.time, [loads[name] for name in names])
        for engine, results in take_turns(turns, args.rounds):
            named = dict(zip(chosen.get(engine, loads), results, strict=True))
            print(engine, *(f"{name} {rate:.2f}" for name, rate in named.items()), flush=True)
            for name, rate in named.items():
                rates[name][engine].append(rate)
    for name, load in loads.items():
        size = load.prompt if load.phase == "prefill" else load.requests
        title = f"{load.phase} of {size}, in tokens/s with {args.threads} threads"
        print_comparison(title, rates[name].pop("Gramline"), shares[name], rates[name])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("peers", nargs="+", choices=PEERS)
    add("--weights", type=Path, nargs="+", default=[], help="GGUF files and OpenVINO folders")
    add("--quantize", choices=["int8"], help="for Gramline, beside a Q8_0 file")
    add("--prefill-tokens", type=int, default=512, help="of the measure 'prefill'")
    add("--requests", type=int, default=16, help="of the measure 'batch'")
    add("--prompt-tokens", type=int, default=32, help="of 'batch' and 'single'")
    add("--output-tokens", type=int, default=32, help="of 'batch' and 'single'")
    add("--trial-tokens", type=int, default=256, help="of a trial's prefill")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="settings not to try")
    add("--use", nargs="+", default=[], metavar="SETTING[:MEASURE,...]", help="without a trial")
    args = parse_arguments(parser)
    args.files = {path.name: path for path in args.weights}
    if args.output_tokens < 3:
        parser.error("--output-tokens must be at least 3")
    for peer in args.peers:
        if not settings(peer, args):
            parser.error(f"{peer} has no setting left: see --weights and --skip")
    for path in args.weights:
        if is_quantized(path) and not args.quantize:
            parser.error(f"{path} has weights of fewer than 16 bits")
    try:
        compare(args)
    except PeerFailed as failure:
        raise SystemExit(failure) from None


if __name__ == "__main__":
    main()
