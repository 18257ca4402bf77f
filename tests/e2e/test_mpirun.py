"""The mpirun that a coordinator starts: its ports, its files, and its failures."""

import ipaddress
import os
import signal

import psutil
import pytest
from faults import bits, make_requests, worker_processes, wrap_mpirun
from harness import (
    BUILD,
    TINY,
    Process,
    Server,
    as_batch,
    gramline,
    grid,
    is_alive,
    start,
    wait_until,
)

REQUESTS = make_requests(1, 9, 2)
RUN = ["run", TINY, "--input", "-", *grid(2, 1)]


def listeners(processes):
    return [
        (process.name(), ipaddress.ip_address(link.laddr.ip))
        for process in processes
        for link in process.net_connections("inet")
        if link.status == psutil.CONN_LISTEN
    ]


def family_of(server):
    parent = psutil.Process(server.popen.pid)
    return [parent, *parent.children(recursive=True)]


def is_loopback(address):
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_nothing_listens_beyond_loopback(serve):
    server = serve(TINY, *grid(2, 1))
    found = listeners(family_of(server))
    assert {"mpirun", "gramline"} <= {name for name, _ in found}
    assert all(is_loopback(address) for _, address in found), found
    for worker in worker_processes(server):
        assert worker.environ()["LD_PRELOAD"] == ""
    bits(server.generate(REQUESTS))


def test_under_a_users_own_mpirun_no_rank_listens_beyond_loopback(serve):
    plain = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]
    server = serve(TINY, "--device", "cpu", launcher=plain)
    found = listeners(family_of(server)[1:])
    assert found and all(is_loopback(address) for _, address in found), found


def test_a_frozen_mpirun_is_replaced(tmp_path):
    """Each of the first workers stops it, and so none can finish starting MPI."""
    (tmp_path / "freeze").write_text('#!/bin/sh\nsleep 0.2; kill -STOP $PPID; exec "$@"\n')
    (tmp_path / "freeze").chmod(0o755)
    once = f"mkdir {tmp_path}/done && export OMPI_MCA_orte_fork_agent={tmp_path}/freeze"
    env = wrap_mpirun(tmp_path, once)
    done = start(*RUN, "--heartbeat-timeout", 2, stdin=as_batch(REQUESTS), env=env).wait(40)
    assert len(bits(done.succeed().results)) == 1
    assert "mpirun has been frozen for 2 s" in done.stderr


@pytest.mark.slow
def test_a_load_that_hangs_has_a_deadline():
    """The worker's heart goes on beating, as when a file server stops answering."""
    env = {
        "LD_PRELOAD": str(BUILD / "tests/libtripwire.so"),
        "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0",
        "TRIPWIRE_HANG_IN": "pread",
    }
    limits = ["--heartbeat-timeout", 1, "--step-timeout", 1, "--max-restarts", 0]
    done = gramline("run", TINY, "--input", "-", *grid(1, 1), *limits, env=env)
    assert done.returncode == 2 and "stuck loading the model: no progress" in done.stderr


def test_kills_leave_nothing_in_tmpdir(tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    with Server(TINY, *grid(2, 1), env=env) as server:
        for kills in (1, 2):
            frozen = worker_processes(server)[0]
            frozen.suspend()
            frozen.parent().kill()
            wait_until(lambda n=kills: server.stderr.count("recovered") == n, "a recovery")
            assert len(list(tmp_path.iterdir())) == 1 and not frozen.is_running()
    assert not list(tmp_path.iterdir())

    server = Server(TINY, *grid(2, 1), env=env)
    family = family_of(server)
    for process in family:
        process.send_signal(signal.SIGSTOP)
    for process in reversed(family):
        process.kill()
    wait_until(lambda: not any(map(is_alive, family)), "the job to end")
    (abandoned,) = tmp_path.iterdir()
    os.utime(abandoned, (0, 0))
    start(*RUN, env=env).succeed()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("folder", "size", "cause"),
    [
        ("/dev/shm", "4k", "/dev/shm is too full"),
        ("/dev/shm", "5m", "MPI needs 8 for 2 processes"),
        ("$TMPDIR", "4k", "No space left on device; make room there, or set TMPDIR"),
    ],
)
def test_a_full_folder_is_named_the_first_time(tmp_path, folder, size, cause):
    mount = f'mount -t tmpfs -o size={size} none {folder} && exec "$@"'
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    env = {"TMPDIR": str(tmp_path)}
    if Process([*small, "true"], env=env).wait().returncode != 0:
        pytest.skip("this host forbids mount namespaces")
    done = gramline(*RUN, launcher=small, stdin=as_batch(REQUESTS), env=env)
    assert done.returncode == 2 and cause in done.stderr and "restarting" not in done.stderr
