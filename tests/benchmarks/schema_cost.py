"""Measures what a schema costs in throughput: schema_cost.py MODEL [ROUNDS [TOKENS [FLAG...]]]

16 users generate the same number of tokens, in turn without a schema and with one. Drafts are off,
since a schema changes how many of them are accepted.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
from harness import Server
from schemas import integer, record, string

USERS = 16
PERSON = record(name=string(maxLength=24), age=integer(0, 120), city=string())
SCHEMA = {"type": "array", "items": PERSON, "minItems": 40}


def main(model, rounds=5, tokens=64, *flags):
    prompt = "Some people, with their name, age and city, in JSON:\n"
    free = {"prompt": prompt, "max_tokens": int(tokens), "ignore_eos": True, "temperature": 0.7}
    kinds = {"free": free, "schema": free | {"structured_outputs": {"json": SCHEMA}}}
    speeds = {kind: [] for kind in kinds}
    with Server(model, "--draft", "off", *flags) as server:
        server.generate([free | {"max_tokens": 2}] * USERS)
        start = time.monotonic()
        server.generate([kinds["schema"] | {"max_tokens": 1}])
        print(f"the first request with the schema: {time.monotonic() - start:.2f} s")
        for number in range(int(rounds)):
            for kind in sorted(kinds, reverse=number % 2):
                start = time.monotonic()
                results = server.generate([kinds[kind] | {"seed": i} for i in range(USERS)])
                assert all(result["finish_reason"] == "length" for result in results)
                speeds[kind].append(USERS * int(tokens) / (time.monotonic() - start))
    for kind, values in speeds.items():
        print(f"{kind}: {' '.join(f'{value:.0f}' for value in values)} tokens/s")
    ratios = [b / a for a, b in zip(speeds["free"], speeds["schema"], strict=True)]
    print(f"a schema costs {1 - statistics.median(ratios):.1%}, by the median of the rounds")


if __name__ == "__main__":
    main(*sys.argv[1:])
