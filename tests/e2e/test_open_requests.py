"""`status --requests`."""

import json
import re
import time

from grpc_client import ENDLESS, Client, connect
from harness import TINY, grid, start, wait_until

KEYS = {"number", "state", "lane", "age_seconds", "prompt_tokens", "completion_tokens"}


def test_the_list_is_bounded_and_has_no_content(serve):
    server = serve(TINY, *grid(1, 2))

    def status(*flags):
        return start("status", "--server", server.address, "--requests", *flags).succeed().stdout

    def when_busy():
        now = json.loads(status("--json"))
        lanes = {row["lane"] for row in now["requests"] if row["state"] == "decode"}
        return lanes == {0, 1} and now["queue"]["waiting"] > 100 and now

    assert json.loads(status("--json"))["requests"] == []
    assert "requests" not in server.status()
    secret = {"id": "secret", "cache_salt": "secret", "prompt_ids": [3, 4, 5]}
    with connect(server.address) as channel:
        began = time.monotonic()
        call = Client(channel).call("Generate", requests=[one | secret for one in ENDLESS])
        now, text = wait_until(when_busy, "both lanes to decode"), status()
        elapsed = time.monotonic() - began
        call.cancel()
    running, waiting = now["requests"][:-100], now["requests"][-100:]
    assert len(running) == now["queue"]["running"]
    assert all(row["lane"] in (0, 1) and row["state"] in ("prefill", "decode") for row in running)
    assert all(row["completion_tokens"] > 0 for row in running if row["state"] == "decode")
    assert all(row["lane"] == -1 and row["state"] in ("waiting", "preempted") for row in waiting)
    assert len({row["number"] for row in now["requests"]}) == len(now["requests"])
    for row in now["requests"]:
        assert row.keys() == KEYS and row["prompt_tokens"] == 3 and 0 < row["age_seconds"] < elapsed
    assert "secret" not in text + json.dumps(now)
    assert re.search(r"^ +\d+  waiting +- +\d+\.\d +3 +0\nand \d+ more\n\Z", text, re.M)
