"""Starts servers of OpenAI's API on loopback, and puts a guidellm load on them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from timing import Load

STARTING_SECONDS, ENDING_SECONDS = 300, 20


class Server(NamedTuple):
    url: str
    pid: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_healthy(url: str) -> bool:
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def serving(command: Sequence[object], port: int, variables: Mapping[str, str]) -> Iterator[Server]:
    """Run a server in a process group of its own, and wait until it is healthy."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=log,
            stderr=log,
            env={**os.environ, **variables},
            process_group=0,
        )
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + STARTING_SECONDS
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.2)
            yield Server(url, process.pid)
        finally:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGCONT)
                process.terminate()
                process.wait(ENDING_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def gramline(
    program: str, model: object, *flags: object
) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    command = [program, "serve", model, "--device", "cpu", "--served-model-name", "m", *flags]
    return serving([*command, "--listen", "127.0.0.1:0", "--http", f"127.0.0.1:{port}"], port, {})


def guidellm(server: Server, tokenizer: Path, load: Load, users: int, seed: int) -> dict[str, Any]:
    """Return the metrics of one run of streamed chats, all of which must succeed in full."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = {
            "backend": f"openai_http,target={server.url},model=m",
            "tokenizer": f"hf_auto,model={tokenizer}",
            "profile": f"concurrent,streams={users}",
            "constraint": f"max_requests,count={load.requests}",
            "data": f"synthetic_text,prompt_tokens={load.prompt},output_tokens={load.output}",
            "seed": f"static,value={seed}",
            "output": f"json,path={report}",
        }
        command = [sys.executable, "-m", "guidellm", "run", "--disable-console"]
        command += [
            word for name, kind in options.items() for word in (f"--{name}", f"kind={kind}")
        ]
        # One process sends the load, so that the cores are left to the server.
        variables = {**os.environ, "GUIDELLM__MAX_WORKER_PROCESSES": "1"}
        subprocess.run(command, check=True, cwd=folder, env=variables)
        metrics: dict[str, Any] = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    if metrics["request_totals"]["successful"] != load.requests:
        raise SystemExit(f"not every request succeeded: {metrics['request_totals']}")
    if metrics["output_token_count"]["successful"]["mean"] != load.output:
        raise SystemExit(f"the answers do not have {load.output} tokens each")
    return metrics
