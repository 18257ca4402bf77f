"""Runs the built program as a user would. Every wait here has a time limit."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRAMLINE_BUILD", ROOT / "build")).resolve()
GRAMLINE = BUILD / "gramline"
FIXTURES = ROOT / "tests/fixtures"
TINY = FIXTURES / "longcat-tiny"  # random weights, goldens, no tokenizer
DEMO = ROOT / "launch/demo/model"  # trained, with a tokenizer
TIME_LIMIT = 90

# What mpirun needs as root, on few cores, and to end a job without a pause.
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
    *("--mca", "odls_base_sigkill_timeout", "0"),
]


def mpirun(ranks):
    """A launcher: the words that go before the program."""
    return [*MPIRUN, "-n", str(ranks)]


def grid(stages, lanes, tp=1):
    """The flags that start such a grid by hand."""
    flags = ["--device", "cpu", "--workers", stages * lanes * tp, "--stages", stages]
    return flags + (["--tensor-parallel", tp] if tp > 1 else [])


def config_of(model):
    return json.loads((model / "config.json").read_text())


def wait_until(condition, what, seconds=TIME_LIMIT):
    """Return the first true value of condition()."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def as_batch(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


class Process:
    """A command in the background. Its streams are files, so it never blocks on them."""

    def __init__(self, command, stdin="", env=None):
        self.command = [str(word) for word in command]
        self._folder = tempfile.TemporaryDirectory(prefix="gramline-test-")
        source, self._out, self._err = (Path(self._folder.name, name) for name in "012")
        source.write_bytes(stdin if isinstance(stdin, bytes) else stdin.encode())
        with source.open() as i, self._out.open("w") as o, self._err.open("w") as e:
            self.popen = subprocess.Popen(
                self.command, stdin=i, stdout=o, stderr=e, env={**os.environ, **(env or {})}
            )

    @property
    def stdout(self):
        return self._out.read_text(encoding="utf-8")

    @property
    def stderr(self):
        return self._err.read_text(encoding="utf-8", errors="replace")

    @property
    def returncode(self):
        return self.popen.poll()

    @property
    def results(self):
        return json_lines(self.stdout)

    def wait(self, seconds=TIME_LIMIT):
        try:
            self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            raise AssertionError(f"{self.command} ran for {seconds} s:\n{self.stderr}") from None
        assert not re.search("Sanitizer|runtime error:", self.stderr), self.stderr
        return self

    def succeed(self):
        assert self.wait().returncode == 0, f"{self.command}:\n{self.stderr}\n{self.stdout[:2000]}"
        return self


def start(*args, launcher=(), stdin="", env=None):
    return Process([*launcher, GRAMLINE, *args], stdin, env)


def gramline(*args, **options):
    """Run the program to its end. The result has returncode, stdout, stderr and results."""
    return start(*args, **options).wait()


def run_batch(model, requests, *flags, **options):
    """Return the results of `gramline run`, which must succeed."""
    stdin = as_batch(requests)
    return start("run", model, "--input", "-", *flags, stdin=stdin, **options).succeed().results


class Server(Process):
    """`gramline serve` on a free loopback port, ready for calls. Use it in a `with`."""

    def __init__(self, model, *flags, launcher=(), env=None):
        command = [*launcher, GRAMLINE, "serve", model, "--listen", "127.0.0.1:0", *flags]
        super().__init__(command, env=env)
        self.address = wait_until(self._find_address, "the server to listen")

    def _find_address(self):
        assert self.returncode is None, f"the server ended:\n{self.stderr}"
        found = re.search(r"listening on (\S+:\d+)\s", self.stderr)
        return found and found[1]

    def submit(self, requests, *flags):
        """Start `gramline submit`; follow with .wait() or .succeed(), then .results."""
        words = ["submit", "--server", self.address, "--input", "-", "--reconnect", 0, *flags]
        return start(*words, stdin=as_batch(requests))

    def generate(self, requests):
        return self.submit(requests).succeed().results

    def status(self):
        return json.loads(start("status", "--server", self.address, "--json").succeed().stdout)

    def stop(self):
        if self.returncode is None:
            self.popen.send_signal(signal.SIGINT)
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
