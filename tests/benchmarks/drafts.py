"""Measures --draft auto against --draft off on a chat model, in interleaved rounds.

Run it as: drafts.py HuggingFaceTB/SmolLM2-1.7B-Instruct [--users 1] [--prompts edit] [FLAGS]
Other flags go to both servers, which run side by side and take turns. With that model, the whole
takes six or seven minutes on two cores. It fails if the servers' tokens differ.
"""

import argparse
import random
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from draft_prompts import EDITS, QUESTIONS

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
from grpc_client import Client, connect
from harness import Server

# For each kind of prompt and number of users: the rounds, and the most tokens of an answer.
CASES = {
    ("edit", 1): (len(EDITS), 130),
    ("open", 1): (2, 64),
    ("random", 1): (2, 48),
    ("open", 16): (2, 24),
    ("random", 16): (2, 24),
    ("open", 64): (2, 8),
    ("random", 64): (2, 8),
}


@dataclass
class Totals:
    tokens: int = 0
    seconds: float = 0
    # Each round's time after its first token.
    later_seconds: list[float] = field(default_factory=list)


def make_request(kind, number, max_tokens):
    """Edits are greedy, and of the others every second one is sampled."""
    common = {"max_tokens": max_tokens, "seed": number}
    common["temperature"] = 0.8 if kind != "edit" and number % 2 else 0
    if kind == "random":
        ids = random.Random(number).sample(range(100, 30000), 8)
        return common | {"prompt_ids": ids, "ignore_eos": True}
    text = EDITS[number] if kind == "edit" else QUESTIONS[number % len(QUESTIONS)]
    return common | {"messages": [{"role": "user", "content": text}]}


def run_round(client, requests, totals):
    answers, began, first = [[] for _ in requests], time.monotonic(), None
    for response in client.call("Generate", timeout=3600, requests=requests):
        first = first or time.monotonic()
        for update in response.updates:
            assert not update.HasField("error"), update.error
            answers[update.index] += update.token_ids
    ended, tokens = time.monotonic(), sum(map(len, answers))
    totals.tokens += tokens
    totals.seconds += ended - began
    totals.later_seconds.append(ended - first)
    return answers


def run_case(clients, kind, users, scale):
    rounds, max_tokens = CASES[kind, users]
    off, auto = totals = Totals(), Totals()
    before = clients[1].call("GetStatus").counters
    for turn in range(rounds):
        requests = [make_request(kind, turn * users + i, max_tokens * scale) for i in range(users)]
        order = (1, 0) if turn % 2 else (0, 1)
        first, second = (run_round(clients[i], requests, totals[i]) for i in order)
        if first != second:
            sys.exit(f"drafts changed the tokens of {kind} prompts, with {users} users")
    after = clients[1].call("GetStatus").counters
    speeds = [each.tokens / each.seconds for each in totals]
    ratios = [a / b for a, b in zip(off.later_seconds, auto.later_seconds, strict=True)]
    decoding = f"{sum(off.later_seconds) / sum(auto.later_seconds):9.2f}"
    print(
        f"{kind:7} {users:5} {speeds[0]:7.1f} {speeds[1]:7.1f} {speeds[1] / speeds[0]:6.2f}",
        f"{after.drafted_tokens - before.drafted_tokens:8}",
        f"{after.accepted_tokens - before.accepted_tokens:9}",
        f"{decoding} ({' '.join(f'{ratio:.2f}' for ratio in ratios)})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--users", type=int, nargs="+", choices=[1, 16, 64], default=[1, 16, 64])
    kinds = ["edit", "open", "random"]
    parser.add_argument("--prompts", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the answers' limits")
    options, flags = parser.parse_known_args()
    flags += ["--kv-tokens", 8192 * options.scale]
    with (
        Server(options.model, "--draft", "off", *flags) as off,
        Server(options.model, "--draft", "auto", *flags) as auto,
        connect(off.address) as to_off,
        connect(auto.address) as to_auto,
    ):
        clients = Client(to_off), Client(to_auto)
        for client in clients:  # This caches the template's system message.
            client.generate([{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}])
        print("Tokens a second, prompts included. `decoding` is the ratio after the first token.")
        print("prompts users     off    auto  ratio  drafted  accepted  decoding (each round)")
        for kind, users in CASES:
            if kind in options.prompts and users in options.users:
                run_case(clients, kind, users, options.scale)


if __name__ == "__main__":
    main()
