"""Batches that are cut short, and go on. GRAMLINE_KILLS and GRAMLINE_SEED make a longer test."""

import contextlib
import fcntl
import json
import os
import random
import signal
import time

import pytest
from harness import FIXTURES, TINY, Server, as_batch, gramline, json_lines, start, wait_until

MODEL = FIXTURES / "llama-odd"
FLAGS = ["--device", "cpu", "--threads", 1]
KILLS = int(os.environ.get("GRAMLINE_KILLS", "3"))
SEED = int(os.environ.get("GRAMLINE_SEED", "1"))
LOST = {"code": "UNAVAILABLE", "message": "the server went away"}


def requests_of(count):
    """They have no ids, and are too short for the prefix cache. A few are bad."""
    return [
        {"prompt_ids": [i % 211], "max_tokens": i % 5, "seed": i, "logprobs": 0}
        for i in range(count)
    ]


class Batch:
    def __init__(self, folder, requests):
        self.input, self.output = folder / "batch.jsonl", folder / "results.jsonl"
        self.input.write_text(as_batch(requests))
        self.files = ["--input", self.input, "--output", self.output]

    def size(self):
        return self.output.stat().st_size if self.output.exists() else 0

    def submit(self, server, *flags):
        return start("submit", "--server", server.address, *self.files, *flags)


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, *FLAGS) as running:
        yield running


@pytest.fixture(scope="module")
def undisturbed(server):
    """Requests enough for several parts, and their results."""
    requests = requests_of(2500)
    return requests, server.submit(requests).wait().stdout


@pytest.fixture
def finished(server, tmp_path):
    """A short batch that has run, and its lines."""
    batch = Batch(tmp_path, requests_of(6))
    batch.submit(server).succeed()
    return batch, batch.output.read_text().splitlines(keepends=True)


def await_size(batch, size, client):
    while batch.size() < size and client.returncode is None:
        time.sleep(0.001)


def start_victim(victim, batch, server, stack):
    """Returns the client, and the process to kill."""
    if victim == "run":
        client = start("run", MODEL, *FLAGS, *batch.files, "--resume")
        return client, client
    doomed = stack.enter_context(Server(MODEL, *FLAGS)) if victim == "serve" else None
    client = batch.submit(doomed or server, "--resume", "--reconnect", 0)
    return client, doomed or client


@pytest.mark.timeout(180 + 10 * KILLS)
@pytest.mark.parametrize("victim", ["run", "submit", "serve"])
def test_kills_at_random_points(victim, server, undisturbed, tmp_path):
    requests, expected = undisturbed
    batch, chance, kills = Batch(tmp_path, requests), random.Random(f"{victim}{SEED}"), 0
    while kills < KILLS:
        batch.output.unlink(missing_ok=True)
        for size in sorted(chance.randrange(len(expected) * 3 // 4) for _ in range(3)):
            with contextlib.ExitStack() as stack:
                client, target = start_victim(victim, batch, server, stack)
                if chance.random() < 0.2:  # while it starts, or reads the old results
                    time.sleep(chance.uniform(0, 0.1))
                else:
                    await_size(batch, size, client)
                target.popen.send_signal(chance.choice([signal.SIGKILL] * 3 + [signal.SIGINT]))
                client.wait()
            kills += batch.size() == 0 or batch.output.read_text() != expected
            if batch.size() and chance.random() < 0.5:  # as if the last write had been cut short
                os.truncate(batch.output, max(batch.size() - chance.randrange(200), 0))
        last = batch.submit(server, "--resume").wait()
        assert batch.output.read_text() == expected, last.stderr
        assert f"{len(requests)} requests, {expected.count('INVALID')} failed" in last.stderr
        assert last.returncode == 1 and "checksum" not in last.stderr
    print(f"{victim}: {kills} kills")


@pytest.mark.parametrize("rest", ["", '{"id": "4", "te', "\0\0\0", "{"])
def test_only_what_is_missing_is_computed(server, finished, rest):
    batch, lines = finished
    batch.output.write_text("".join(lines[:3]) + rest)
    before = server.status()["counters"]["prompt_tokens"]
    assert "which has 3 results" in batch.submit(server, "--resume").succeed().stderr
    assert batch.output.read_text() == "".join(lines)
    assert server.status()["counters"]["prompt_tokens"] <= before + 3


def test_a_lost_servers_errors_are_redone_and_the_results_among_them_kept(server, finished):
    batch, lines = finished
    lines[3] = lines[3].replace('"text": ""', '"text": "kept"')
    lines[5] = lines[5].replace('"text": ""', '"text": "kept, though its line has no end"')
    lost = [as_batch([{"id": str(number), "error": LOST}]) for number in (2, 5)]
    batch.output.write_text("".join([lines[0], lost[0], *lines[2:4], lost[1], lines[5].strip()]))
    batch.submit(server, "--resume").succeed()
    assert batch.output.read_text() == "".join(lines)


def test_the_input_may_grow_or_be_saved_another_way(server, finished):
    batch, _ = finished
    batch.input.write_text(json.dumps(requests_of(8), indent=1, sort_keys=True), encoding="utf-16")
    assert "which has 6 results" in batch.submit(server, "--resume").succeed().stderr
    assert json_lines(batch.output.read_text()) == server.generate(requests_of(8))


def test_the_output_of_another_input_is_refused(server, finished):
    batch, lines = finished

    def assert_refused(requests, output, cause):
        batch.input.write_text(as_batch(requests))
        batch.output.write_text(output)
        refused = batch.submit(server, "--resume").wait()
        assert refused.returncode == 2 and cause in refused.stderr
        assert batch.output.read_text() == output

    same, whole = requests_of(6), "".join(lines)
    reseeded = [*same[:4], {**same[4], "seed": 99}, same[5]]
    assert_refused(reseeded, whole, "line 5 answers another request than line 5")
    lost_first = as_batch([{"id": "1", "error": LOST}]) + "".join(lines[1:])
    assert_refused(reseeded, lost_first, "line 5 answers another request")
    assert_refused([{**same[0], "id": "a"}], lines[0], 'id "1", but line 1 of the input has "a"')
    assert_refused(same[:2], whole, "line 3 comes after the input's last request")
    assert_refused(same, "my notes", "line 1 is not a result")
    assert_refused(same, as_batch([{**same[0], "id": "1"}]), "line 1 is not a result")
    assert_refused(same, lines[0][:20] + "\n" + lines[1], "line 1 is not a result")
    (batch.output.parent / ".results.jsonl.resume").unlink()
    assert_refused([{"prompt_ids": [1, 2]}], lines[0], "line 1 answers another request")


def test_a_truncated_prompt_resumes_without_its_checksum(server, tmp_path):
    batch = Batch(tmp_path, [{"prompt_ids": [1, 2], "truncate_prompt_tokens": 1, "max_tokens": 1}])
    batch.submit(server).succeed()
    (tmp_path / ".results.jsonl.resume").unlink()
    assert "which has 1 result" in batch.submit(server, "--resume").succeed().stderr


def test_misuse_is_refused(server, finished):
    batch, lines = finished
    submit = ["submit", "--server", server.address, "--resume"]
    for flags, cause in [
        ([*batch.files, "--overwrite"], "but not both"),
        (["--input", batch.input], "--resume needs a regular file"),
        (["--prompt", "a", "--output", batch.output], "--resume needs --input"),
        (batch.files, "another process is writing"),
    ]:
        with batch.output.open() as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            refused = gramline(*submit, *flags)
        assert refused.returncode == 2 and cause in refused.stderr
    assert batch.output.read_text() == "".join(lines)


def test_a_write_that_fails_part_way_can_be_resumed(server, undisturbed, tmp_path):
    requests, expected = undisturbed
    batch = Batch(tmp_path, requests[:100])
    words = ["submit", "--server", server.address, *batch.files]
    failed = gramline(*words, launcher=["prlimit", "--fsize=5000"])
    assert failed.returncode == 1 and batch.size() == 5000
    assert f"cannot write {batch.output}: File too large" in failed.stderr
    assert "--resume goes on with it" in failed.stderr
    start(*words, "--resume").succeed()
    assert batch.output.read_text().splitlines() == expected.splitlines()[:100]


def test_submit_outlasts_a_restart(serve, undisturbed, tmp_path):
    """The input is a pipe, so that the batch cannot end before the server does."""
    requests, expected = undisturbed
    first, batch = serve(MODEL, *FLAGS), Batch(tmp_path, [])
    batch.input.unlink()
    os.mkfifo(batch.input)
    client = batch.submit(first, "--reconnect", 60)
    with batch.input.open("w") as pipe:
        pipe.write(as_batch(requests[:-200]))
        await_size(batch, 1, client)
        first.popen.kill()
        first.wait()
        pipe.write(as_batch(requests[-200:]))
    wait_until(lambda: "waiting for the server" in client.stderr, "the client to notice")
    serve(MODEL, *FLAGS, "--listen", first.address)
    assert "the server is back" in client.wait().stderr
    assert batch.output.read_text() == expected


@pytest.mark.parametrize(
    ("successor", "seconds", "cause"),
    [(None, 1, "no server for 1 s"), (TINY, 60, "came back with the model")],
)
def test_submit_gives_up(serve, tmp_path, successor, seconds, cause):
    first = serve(MODEL, *FLAGS)
    batch = Batch(tmp_path, [{"prompt_ids": [1], "max_tokens": 1000, "ignore_eos": True}] * 500)
    client = batch.submit(first, "--reconnect", seconds)
    wait_until(lambda: first.status()["counters"]["completion_tokens"], "tokens to flow")
    first.popen.kill()
    first.wait()
    if successor:
        serve(successor, *FLAGS, "--listen", first.address)
    assert client.wait().returncode == 1 and cause in client.stderr
    results = json_lines(batch.output.read_text())
    assert len(results) == 500 and results[-1]["error"]["code"] == "UNAVAILABLE"


def test_a_model_that_changes_between_two_calls_is_noticed(serve, tmp_path):
    """No call is lost, since the input pauses while the servers change places."""
    first, batch = serve(MODEL, *FLAGS), Batch(tmp_path, [])
    batch.input.unlink()
    os.mkfifo(batch.input)
    client = batch.submit(first)
    with batch.input.open("wb", buffering=0) as pipe:
        pipe.write(b'{"prompt_ids": [1], "max_tokens": 1}\n')
        await_size(batch, 1, client)
        first.stop()
        serve(TINY, *FLAGS, "--listen", first.address)
        pipe.write(b'{"prompt_ids": [2], "max_tokens": 1}\n')
    assert client.wait().returncode == 1 and "came back with the model" in client.stderr
    before, after = json_lines(batch.output.read_text())
    assert "error" not in before and after["error"]["code"] == "UNAVAILABLE"


def test_logs_stay_out_of_the_results_when_the_standard_streams_are_closed(finished):
    batch, lines = finished
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    start("run", MODEL, *FLAGS, *batch.files, "--overwrite", launcher=closing).succeed()
    assert batch.output.read_text() == "".join(lines)
    assert gramline("run", MODEL, *FLAGS, "--input", batch.input, launcher=closing).returncode == 1


@pytest.mark.parametrize("limit", [["--max-queue", 64], ["--max-message", "4K"]])
def test_submit_works_within_a_servers_limits(serve, undisturbed, limit):
    requests, expected = undisturbed
    large = {"prompt_ids": [200] * 3000}
    done = serve(MODEL, *FLAGS, *limit).submit([*requests, large]).wait()
    *lines, last = done.stdout.splitlines()
    assert lines == expected.splitlines()
    assert json.loads(last)["error"]["code"] == "INVALID_ARGUMENT"


def test_submit_waits_for_a_busy_server(serve, undisturbed):
    requests, expected = undisturbed
    server = serve(MODEL, *FLAGS, "--max-queue", 1)
    hog = server.submit([{"prompt_ids": [1], "max_tokens": 1000, "ignore_eos": True}] * 1000)
    wait_until(lambda: server.status()["counters"]["completion_tokens"], "tokens to flow")
    client = server.submit(requests[:1030])
    wait_until(lambda: "waiting for room" in client.stderr, "the client to be refused")
    time.sleep(1.5)  # until it turns to its second part, in case that holds the room
    hog.popen.kill()
    hog.wait()
    assert client.wait().stdout.splitlines() == expected.splitlines()[:1030]
