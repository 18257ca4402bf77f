"""Three hosts on one machine: network namespaces on a bridge, with a script in the place of ssh."""

import contextlib
import json
import os
import shlex
from pathlib import Path

import psutil
import pytest
from faults import LONG, bits, make_requests
from harness import (
    GRAMLINE,
    ROOT,
    TINY,
    Process,
    Server,
    as_batch,
    grid,
    is_alive,
    run_batch,
    start,
    wait_until,
)

SUBNET = "10.77.0"
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
# What ssh does about a host that is cut off: one says so at once, the other waits.
REFUSES, HANGS = "exit 255", "exec sleep 600"


class Network:
    """Host n has the address SUBNET.n, and host 1 has the bridge."""

    def __init__(self):
        self.hosts = {}

    def enter(self, number):
        """A launcher for that host."""
        user = ["--user", "--preserve-credentials"] if AS_ROOT else []
        return ["nsenter", "--target", str(self.hosts[number].popen.pid), *user, "--net", "--uts"]

    def run(self, number, script):
        Process([*self.enter(number), "sh", "-ec", f"PATH=$PATH:/usr/sbin; {script}"]).succeed()

    def add(self, number):
        outside = [*self.enter(1), "unshare"] if self.hosts else ["unshare", *AS_ROOT]
        script = f"hostname host{number} && echo ready && exec sleep infinity"
        host = self.hosts[number] = Process([*outside, "--net", "--uts", "sh", "-c", script])
        wait_until(lambda: host.stdout or host.returncode is not None, "a namespace")
        if host.returncode is not None:
            pytest.skip(f"this host forbids network namespaces: {host.stderr}")
        pair = f"port{number} up master eth0 type veth peer name eth0 netns {host.popen.pid}"
        self.run(1, "ip link add eth0 type bridge" if number == 1 else f"ip link add {pair}")
        address = f"ip address add {SUBNET}.{number}/24 dev eth0"
        self.run(number, f"{address}; ip link set eth0 up; ip link set lo up")

    def write_ssh(self, folder, when_cut_off):
        """Like ssh, it passes on no environment. It notes each command that it is given."""
        lines = ["#!/bin/sh", f'echo "$@" >>{folder}/logins', 'host=$1; shift; case "$host" in']
        for number, host in self.hosts.items():
            reachable = f"/usr/sbin/ip link show port{number} | grep -q master || {when_cut_off}"
            kept = " ".join(shlex.quote(f"{n}={os.environ[n]}") for n in ("PATH", "ASAN_OPTIONS"))
            login = f'nsenter --target {host.popen.pid} --net --uts env -i {kept} sh -c "$*"'
            lines.append(f"{SUBNET}.{number}|host{number}) {reachable}; exec {login};;")
        (folder / "agent").write_text("\n".join([*lines, "esac; exit 255\n"]))
        (folder / "agent").chmod(0o755)
        return {"OMPI_MCA_plm_rsh_agent": str(folder / "agent")}

    def close(self):
        """Ends Open MPI's daemon on a host that was cut off, which waits for TCP to give up."""
        live = [host.popen.pid for host in self.hosts.values() if host.returncode is None]
        ours = {os.readlink(f"/proc/{pid}/ns/net") for pid in live}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                inside = os.readlink(f"/proc/{process.pid}/ns/net") in ours
                if inside and process.name() != "gramline":
                    process.kill()
        for host in self.hosts.values():
            host.wait()


@pytest.fixture
def network():
    with contextlib.closing(Network()) as made:
        for number in (1, 2, 3):
            made.add(number)
        yield made


@pytest.mark.parametrize("ssh", [REFUSES, HANGS] if LONG else [REFUSES])
def test_a_batch_has_the_bits_of_one_worker_even_if_a_host_is_cut_off(network, tmp_path, ssh):
    requests = make_requests(4, 60, 10)
    longer = requests + make_requests(4, 60, 250)
    expected = bits(run_batch(TINY, longer, *grid(1, 1), "--threads", 1))
    (tmp_path / "hosts").write_text(f"host1 slots=1\n{SUBNET}.2 slots=1\n{SUBNET}.3 slots=2\n")
    flags = [*grid(2, 2), "--hostfile", tmp_path / "hosts", "--heartbeat-timeout", 1]
    head, env = network.enter(1), network.write_ssh(tmp_path, ssh)

    with Server(TINY, *flags, "--threads", 1, launcher=head, env=env) as server:

        def ask(command, *flags, **options):
            return start(command, "--server", server.address, *flags, launcher=head, **options)

        def submit(batch):
            return ask("submit", "--input", "-", "--reconnect", 0, stdin=as_batch(batch))

        def workers():
            return json.loads(ask("status", "--json").succeed().stdout)["workers"]

        first = workers()
        assert [worker["host"] for worker in first] == ["host1", "host2", "host3", "host3"]
        assert bits(submit(requests).succeed().results) == expected[:4]
        stranded = [psutil.Process(worker["pid"]) for worker in first[2:]]
        secret = stranded[0].environ()["GRAMLINE_TICKET"].split()[1]
        assert secret not in Path(tmp_path, "logins").read_text()

        os.mkfifo(tmp_path / "pipe")  # so that the batch cannot end before the cut
        client = ask("submit", "--input", tmp_path / "pipe", "--reconnect", 0)
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            pipe.write(as_batch(longer[:-1]).encode())
            wait_until(lambda: client.stdout, "the first result")
            network.run(1, "ip link set port3 nomaster")  # its packets vanish, and nothing closes
            assert client.returncode is None
            pipe.write(as_batch(longer[-1:]).encode())
        assert bits(client.succeed().results) == expected
        assert [worker["host"] for worker in workers()] == ["host1", "host2"]
        assert f"leaving out host {SUBNET}.3" in server.stderr
        wait_until(lambda: not any(map(is_alive, stranded)), "the stranded workers to end", 30)

        if LONG:
            network.run(1, "ip link set port3 master eth0")
            psutil.Process(workers()[0]["pid"]).kill()
            assert bits(submit(requests).succeed().results) == expected[:4]
            assert len(workers()) == 4
    assert server.returncode == 0


def test_the_slurm_script_gives_the_allocation_to_gramline(tmp_path):
    """scontrol is a script here, and the allocation is this host."""
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$3" = "node[1]" ] && echo localhost\n')
    (tmp_path / "scontrol").chmod(0o755)
    script, requests = ROOT / "launch/slurm.sh", make_requests(1, 9, 2)
    assert "usage: sbatch" in Process([script, "run", TINY]).wait().stderr
    command = [script, "run", TINY, "--device", "cpu", "--stages", 2]
    env = {"SLURM_JOB_NODELIST": "node[1]", "SLURM_NTASKS_PER_NODE": "2", "GRAMLINE": str(GRAMLINE)}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    done = Process([*command, "--input", "-"], as_batch(requests), env).succeed()
    assert "grid of 2 x 1" in done.stderr
    assert len(bits(done.results)) == 1
