"""How the coordinator starts its workers, and what it tells them."""

import os
import signal

import psutil
import pytest
from harness import TINY, Server, as_batch, gramline, grid, mpirun, run_batch, start, wait_until

BATCH = [{"prompt_ids": [5, 9, 2], "max_tokens": 4, "seed": 1}]


def run(*flags, **options):
    return gramline("run", TINY, "--input", "-", *flags, stdin=as_batch(BATCH), **options)


def fake_mpirun(folder, script):
    """Returns an environment in which `script` is the mpirun on PATH."""
    (folder / "mpirun").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "mpirun").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_only_several_workers_need_mpirun(tmp_path):
    env = {"PATH": str(tmp_path)}
    assert "using device cpu" in run("--device", "cpu", env=env).succeed().stderr
    done = run(*grid(2, 1), env=env)
    assert done.returncode == 2
    assert "mpirun on PATH" in done.stderr


def test_a_job_of_one_process_starts_its_own_worker():
    assert run_batch(TINY, BATCH, "--device", "cpu", launcher=mpirun(1)) == run_batch(
        TINY, BATCH, "--device", "cpu", "--stages", 2
    )


def test_mpirun_gets_the_names_of_variables_and_its_failure_is_reported(tmp_path):
    env = fake_mpirun(tmp_path, 'echo "$@"; exit 7')
    names = ["GRAMLINE_X", "NCCL_X", "CUDA_VISIBLE_DEVICES", "CUDA_X", "FI_X", "UCX_X"]
    done = run(*grid(2, 1), env={**env, **dict.fromkeys([*names, "UNRELATED"], "its-value")})
    assert (done.returncode, done.stdout) == (2, "")
    assert "mpirun exited with status 7" in done.stderr
    assert all(f"-x {name} " in done.stderr for name in names)
    assert "UNRELATED" not in done.stderr
    assert "its-value" not in done.stderr


def test_a_signal_during_start_up(tmp_path):
    env = fake_mpirun(tmp_path, "echo stalling; exec sleep 60")
    server = start("serve", TINY, "--listen", "127.0.0.1:0", *grid(2, 1), env=env)
    wait_until(lambda: "stalling" in server.stderr, "mpirun to start")
    (child,) = psutil.Process(server.popen.pid).children()
    server.popen.send_signal(signal.SIGINT)
    assert server.wait(20).returncode == 2
    assert not child.is_running()


def test_the_secret_is_on_no_command_line_and_a_local_hostfile_opens_no_port(tmp_path):
    (tmp_path / "hosts").write_text("# this host alone\nlocalhost slots=2\n")
    with Server(TINY, *grid(1, 2), "--hostfile", tmp_path / "hosts") as server:
        coordinator = psutil.Process(server.popen.pid)
        worker = psutil.Process(server.status()["workers"][0]["pid"])
        _, secret, _, *addresses = worker.environ()["GRAMLINE_TICKET"].split()
        assert addresses == ["127.0.0.1"]
        for process in coordinator.children(recursive=True):
            assert secret not in " ".join(process.cmdline())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hostfile", "no-such-file", "--workers", 2], "no-such-file"),
        (["--hostfile", os.devnull, "--workers", 2], "names no host"),
        (["--hostfile", os.devnull], "needs --workers"),
        (["--tables", "tape"], "auto|device|host|disk"),
        (["--max-context", 10**9], "--max-context"),
        (["--threads", 10**6], "--threads"),
        (["--device", "cuda"], "CUDA"),
        (["--device", "cuda", "--workers", 2], "CUDA"),
    ],
)
def test_refusals(flags, cause):
    done = run(*flags, env={"GRAMLINE_CUDA_MODULE": "no-such-module.so"})
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
