"""Runs a peer in a process of its own, which is stopped while other engines are timed."""

from __future__ import annotations

import contextlib
import ctypes.util
import importlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

ENDING_SECONDS = 20


class PeerFailed(Exception):
    pass


def serve(pipe: Connection, log: Path, setting: str, args: Namespace) -> None:
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    name, *words = setting.split("/")
    engine = importlib.import_module("in_" + re.sub(r"\W", "_", name)).Engine(args, *words)
    while True:
        pipe.send(engine.time(pipe.recv()))


def environment(setting: str, threads: int, venv: object = sys.prefix) -> dict[str, str]:
    # Gramline asks for huge pages, and with this so does a peer's malloc.
    variables = {"OMP_NUM_THREADS": str(threads), "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    if setting.startswith("vllm/"):  # its manual asks for these two libraries
        tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
        if not tcmalloc:
            raise SystemExit("vLLM needs libtcmalloc_minimal to run at its best")
        variables["LD_PRELOAD"] = f"{tcmalloc}:{venv}/lib/libiomp5.so"
    return variables


class Peer:
    """The setting NAME/WORD/... is `Engine(args, WORD, ...)` of the module in_NAME."""

    def __init__(self, setting: str, args: Namespace, warm_up: Any) -> None:
        self.setting, self.args, self.warm_up = setting, args, warm_up
        self.cleanup = contextlib.ExitStack()
        self.pid: int | None = None

    def start(self) -> int:
        self.log = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()), "log")
        self.pipe, theirs = multiprocessing.Pipe()
        arguments = (theirs, self.log, self.setting, self.args)
        process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
        with theirs, mock.patch.dict(os.environ, environment(self.setting, self.args.threads)):
            process.start()
        assert process.pid
        self.cleanup.callback(self.end, process)
        self.ask(self.warm_up)
        return process.pid

    def end(self, process: Any) -> None:
        """A peer that ends by itself, at the end of its pipe, removes its semaphores and files."""
        self.pipe.close()
        if process.is_alive():
            os.kill(process.pid, signal.SIGCONT)
        process.join(ENDING_SECONDS)
        process.kill()
        process.join()

    def ask(self, work: Any) -> Any:
        try:
            self.pipe.send(work)
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            log = self.log.read_text(errors="replace")
            raise PeerFailed(f"{self.setting} failed:\n{log[-2000:]}") from None

    def time(self, works: Sequence[Any]) -> list[Any]:
        self.pid = self.pid or self.start()
        os.kill(self.pid, signal.SIGCONT)
        results = [self.ask(work) for work in works]
        os.kill(self.pid, signal.SIGSTOP)
        if self.args.unload:
            self.close()
        return results

    def close(self) -> None:
        self.cleanup.close()
        self.pid = None


def try_each(
    settings: Sequence[str], args: Namespace, warm_up: Any, works: Sequence[Any]
) -> Iterator[tuple[str, list[Any]]]:
    """Yield the results of those of one peer's settings that run on this host."""
    failures = 0
    for setting in settings:
        with contextlib.closing(Peer(setting, args, warm_up)) as peer:
            try:
                yield setting, peer.time(works)
            except PeerFailed as failure:
                print(failure, file=sys.stderr)
                failures += 1
    if failures == len(settings):
        raise SystemExit(f"none of these settings ran: {' '.join(settings)}")
