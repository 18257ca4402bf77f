"""Compares the throughput of HTTP and gRPC streams on one server of the demo model.

A real client would take as much of a small machine as the server does, and the dearer library would
lose. So both kinds are bare sockets here, which decode nothing and are emptied every 20 ms. The
server still writes each update as it comes. Rounds alternate, and each kind's median is given.
"""

import argparse
import json
import socket
import statistics
import struct
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from balancer import endpoint
from google.protobuf import message_factory
from grpc_client import SERVICE, from_proto
from harness import DEMO, Server
from http_util import HTTP, api_address, post_head
from test_connections import DATA, PREFACE, SETTINGS, call_headers, frame

PROMPT = "And the king said unto them,"
WINDOW_UPDATE, WIDEST = 8, 2**31 - 1
# No flow control holds the server back.
GREETING = (
    PREFACE
    + frame(SETTINGS, 0, 0, struct.pack(">HI", 4, WIDEST))
    + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", WIDEST - 65535))
)


@dataclass
class Load:
    address: str
    messages: list[bytes]  # one for each connection
    end: bytes  # of one stream


def fields(seed: int, tokens: int) -> dict[str, object]:
    return {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "seed": seed}


def http_request(seed: int, tokens: int) -> bytes:
    body = json.dumps({**fields(seed, tokens), "stream": True}).encode()
    return bytes(post_head("/v1/completions", len(body)) + body)


def grpc_call(seed: int, tokens: int) -> bytes:
    kind = from_proto().FindMessageTypeByName("gramline.v1.GenerateRequest")
    batch = message_factory.GetMessageClass(kind)(requests=[fields(seed, tokens)])
    packed, stream = batch.SerializeToString(), 2 * seed + 1
    message = frame(DATA, 1, stream, struct.pack(">BI", 0, len(packed)) + packed)
    return bytes(call_headers(stream, f"/{SERVICE}/Generate") + message)


def run(load: Load, streams: int) -> None:
    tails = {socket.create_connection(endpoint(load.address)): b"" for _ in load.messages}
    for connection, message in zip(tails, load.messages, strict=True):
        connection.sendall(message)
    ended, deadline = 0, time.monotonic() + 60
    while ended < streams:
        assert time.monotonic() < deadline, f"only {ended} streams ended"
        time.sleep(0.02)
        for connection, tail in tails.items():
            try:
                seen = tail + connection.recv(1 << 22, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            ended += seen.count(load.end)
            tails[connection] = seen[1 - len(load.end) :]
    for connection in tails:
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    calls = [grpc_call(seed, args.tokens) for seed in range(args.streams)]
    requests = [http_request(seed, args.tokens) for seed in range(args.streams)]
    tokens = args.streams * args.tokens
    with Server(DEMO, *HTTP, *flags) as server:
        loads = {
            "gRPC, one connection": Load(
                server.address, [GREETING + b"".join(calls)], b"J\6length"
            ),
            "gRPC, one each": Load(server.address, [GREETING + c for c in calls], b"J\6length"),
            "HTTP": Load(api_address(server), requests, b"data: [DONE]"),
        }
        processes = [psutil.Process(server.popen.pid), psutil.Process()]
        rounds: dict[str, list[list[float]]] = {name: [] for name in loads}
        for _ in range(args.rounds + 1):
            for name, load in loads.items():
                before = [time.monotonic(), *(sum(p.cpu_times()[:2]) for p in processes)]
                run(load, args.streams)
                after = [time.monotonic(), *(sum(p.cpu_times()[:2]) for p in processes)]
                rounds[name].append([b - a for a, b in zip(before, after, strict=True)])
        made = server.status()["counters"]["completion_tokens"]
    assert made == tokens * len(loads) * (args.rounds + 1), "some requests were cut short"
    rates = {}
    for name, figures in rounds.items():
        wall, *used = (statistics.median(column) for column in zip(*figures[1:], strict=True))
        rates[name] = tokens / wall
        spread = sorted(tokens / figure[0] for figure in figures[1:])
        print(
            f"{name:21} {rates[name]:7.0f} tokens/s ({spread[0]:.0f} to {spread[-1]:.0f});",
            f"CPU a token: coordinator {used[0] / tokens * 1e6:.1f} us,",
            f"client {used[1] / tokens * 1e6:.1f} us",
        )
    http_rate = rates.pop("HTTP")
    print(f"HTTP has {http_rate / max(rates.values()):.0%} of the faster gRPC's throughput")


if __name__ == "__main__":
    main()
