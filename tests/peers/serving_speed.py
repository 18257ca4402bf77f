"""Put one guidellm load on Gramline and on vLLM's own server, in rounds that take turns.

    serving_speed.py MODEL --vllm VENV

Run it with a Python that has guidellm. Both servers keep their prefix caches, and get the same
prompts, which are new in each round. One is stopped while the other is timed. The exit status is 1
unless Gramline's medians are better in both throughput and p99 time to first token.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import signal
import statistics
import urllib.request
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from peer import environment
from servers import Server, free_port, gramline, guidellm, serving
from timing import Load, parse_arguments, spread, take_turns


def vllm(args: Namespace, context: int) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    # `vllm serve` runs this, but first looks for a package name that the CPU build does not have.
    command = [args.vllm / "bin/python", "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += ["--model", args.model]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "m"]
    command += ["--dtype", args.vllm_dtype, "--max-model-len", context]
    command += ["--kv-cache-memory-bytes", 1 << 30, "--disable-uvicorn-access-log"]
    command += [] if args.vllm_compiled else ["--enforce-eager"]
    variables = environment("vllm/", args.threads, args.vllm)
    # With the worker in the engine's process, no polling scheduler takes a core from its threads.
    variables.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
    return serving(command, port, variables)


def warm_up(server: Server, users: int) -> None:
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions",
        json.dumps({**body, "n": users}).encode(),
        {"Content-Type": "application/json"},
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


def measure(server: Server, args: Namespace, seeds: Iterator[int]) -> tuple[float, float]:
    """Return output tokens a second, and the p99 of the seconds to the first token."""
    load = Load(args.requests, args.prompt_tokens, args.output_tokens)
    os.killpg(server.pid, signal.SIGCONT)
    metrics = guidellm(server, args.model, load, args.users, next(seeds))
    os.killpg(server.pid, signal.SIGSTOP)
    first_token = metrics["time_to_first_token_ms"]["successful"]["percentiles"]["p99"]
    return metrics["output_tokens_per_second"]["successful"]["mean"], first_token / 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--vllm", type=Path, required=True, help="a virtual environment with vLLM")
    parser.add_argument("--vllm-dtype", default="float32", help="speed.py finds the fastest")
    parser.add_argument("--vllm-compiled", action="store_true")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=24)
    args = parse_arguments(parser)
    context = args.prompt_tokens + args.output_tokens + 256  # with room for the template
    flags = ["--threads", args.threads, "--max-context", context]
    starts = {
        "Gramline": functools.partial(gramline, args.gramline, args.model, *flags),
        "vLLM": functools.partial(vllm, args, context),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in starts}
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, start in starts.items():
            server = stack.enter_context(start())
            warm_up(server, args.users)
            os.killpg(server.pid, signal.SIGSTOP)
            turns[name] = functools.partial(measure, server, args, iter(range(args.rounds)))
        for name, result in take_turns(turns, args.rounds):
            results[name].append(result)
            print(f"{name}: {result[0]:.2f} tokens/s, p99 {result[1]:.2f} s", flush=True)

    print(f"\n{'':10}{'output tokens/s':28}p99 seconds to the first token")
    medians = []
    for name, rounds in results.items():
        rates, waits = zip(*rounds, strict=True)
        print(f"{name:10}{spread(rates):28}{spread(waits)}")
        medians.append((statistics.median(rates), statistics.median(waits)))
    (our_rate, our_wait), (their_rate, their_wait) = medians
    raise SystemExit(0 if our_rate > their_rate and our_wait < their_wait else 1)


if __name__ == "__main__":
    main()
