"""What each engine is asked to do, how fast it was, and the rounds in which engines take turns."""

import json
import os
import statistics
import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")

# The peers read these as they are imported, and then report to nobody and listen on loopback only.
PRIVATE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Load(NamedTuple):
    """Requests that start together, and the tokens of each."""

    requests: int
    prompt: int
    output: int

    @property
    def phase(self) -> str:
        """The phase that is timed. The first token of each request comes from its prefill."""
        return "decode" if self.output > 1 else "prefill"

    def rate(self, steps: Sequence[tuple[float, int]]) -> float:
        """The phase's tokens a second, from the seconds and the new tokens of an engine's steps."""
        seconds, tokens = zip(*steps, strict=True)
        if sum(tokens) != self.requests * self.output:
            raise RuntimeError(f"{self} gave {sum(tokens)} tokens")
        if self.phase == "prefill":
            return float(self.requests * self.prompt / sum(seconds))
        # Decoding is timed from the step after the first in which every request got a token.
        first = tokens.index(self.requests) + 1
        return float(sum(tokens[first:]) / sum(seconds[first:]))


def run(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def parse_arguments(parser: ArgumentParser) -> Namespace:
    """Add the options of every comparison, and confine this process and its children to them."""
    cores = sorted(os.sched_getaffinity(0))
    parser.add_argument("--gramline", default="build/gramline")
    parser.add_argument("--threads", type=int, default=len(cores))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--unload", action="store_true", help="hold one engine in memory at a time")
    args = parser.parse_args()
    if not 1 <= args.threads <= len(cores):
        parser.error(f"--threads must be from 1 to {len(cores)}")
    os.sched_setaffinity(0, cores[: args.threads])
    os.environ.update(PRIVATE)
    return args


def bench(args: Namespace, *flags: object) -> list[Any]:
    """Return one run of each case of `gramline bench`."""
    model: Path = args.model
    command = [args.gramline, "bench", model, "--device", "cpu", "--threads", args.threads]
    command += ["--runs", 1, "--json", *flags, *(["--random-weights"] if model.is_file() else [])]
    return [case["warm"] for case in json.loads(run(command).stdout)["cases"]]


def take_turns(
    engines: Mapping[str, Callable[[], Result]], rounds: int
) -> Iterator[tuple[str, Result]]:
    """Every other round goes backwards, so that a drift in the host's speed favours no engine."""
    for index in range(rounds):
        for name in reversed(list(engines)) if index % 2 else engines:
            yield name, engines[name]()


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def print_comparison(
    title: str, ours: Sequence[float], shares: Sequence[float], peers: Mapping[str, list[float]]
) -> None:
    """Print the median and range of each engine's rates, which are listed by round."""
    print(f"\n{title}\n  {spread(ours):28}Gramline, at {spread(shares, '.0%')} of the limit")
    ranked = sorted(peers, key=lambda name: -statistics.median(peers[name]))
    for name in ranked:
        print(f"  {spread(peers[name]):28}{name}")
    ratios = [our / their for our, their in zip(ours, peers[ranked[0]], strict=True)]
    print(f"  {spread(ratios):28}ratio to the fastest peer, by round")
