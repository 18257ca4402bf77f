"""Fixtures for all end-to-end tests. harness.py has the helpers that they import."""

import contextlib
import ctypes
import os
import re
from collections import Counter

import psutil
import pytest

# No test reaches a real hub. tests/setup.sh fetches the tokenizers that tests read from the cache.
os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("harness")

from harness import Server, is_alive, wait_until  # noqa: E402

PR_SET_CHILD_SUBREAPER = 36


# Bad input and clients that misbehave are where sanitizers find the most.
NEVER_THINNED = ("test_bad_requests", "test_checkpoints", "test_soak")


def pytest_addoption(parser):
    parser.addoption("--thin", type=int, default=1, metavar="N", help="runs every Nth test")


def pytest_collection_modifyitems(config, items):
    seen, kept = Counter(), []
    for item in items:
        if item.path.stem in NEVER_THINNED or seen[item.path] % config.getoption("thin") == 0:
            kept.append(item)
        seen[item.path] += 1
    items[:] = kept


def descendants():
    """A server's helpers count only once it has ended, since it starts them on demand."""
    helpers = ("gramline-decode", "gramline-grammar")
    me, found = psutil.Process(), set()
    for child in me.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_alive(child) and (child.name() not in helpers or child.ppid() == me.pid):
                found.add(child)
    return found


@contextlib.contextmanager
def nothing_left_running():
    before = descendants()
    yield
    try:
        wait_until(lambda: descendants() <= before, "the test's processes to end", seconds=10)
    finally:
        for process in descendants() - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                print("left running:", process.cmdline())
                process.kill()


@pytest.fixture(scope="session", autouse=True)
def adopt_orphans():
    """Keeps a worker among our descendants, and so in sight, even after its parent dies."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    with nothing_left_running():
        yield


@pytest.fixture(autouse=True)
def clean_ending(sanitizer_reports):
    with nothing_left_running():
        yield
    assert_no_reports(sanitizer_reports)


@pytest.fixture(scope="session", autouse=True)
def sanitizer_reports(tmp_path_factory):
    """Reports go to files, or a worker's could pass unseen in a test that expects a failure."""
    folder = tmp_path_factory.mktemp("sanitizers")
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS"):
        os.environ[name] = f"{os.environ.get(name, '')}:log_path={folder}/report"
    yield folder
    assert_no_reports(folder)


def assert_no_reports(folder):
    reports = ""
    for path in folder.iterdir():
        reports += path.read_text(errors="replace")
        path.unlink()
    assert not re.search("ERROR: |runtime error: ", reports), reports


@pytest.fixture
def serve():
    """serve(model, *flags) returns a ready Server, and stops it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Server(*args, **options))
