"""Several hosts on one machine: network namespaces on a bridge, and a script in place of ssh."""

import contextlib
import os
import shlex

import psutil
import pytest
from harness import Process, wait_until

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


@contextlib.contextmanager
def spread_over_hosts(folder, *slots):
    """Yields the flags, and the options of `start`, that put so many workers on each host.

    A server there can be reached only with the same launcher.
    """
    with contextlib.closing(Network()) as network:
        lines = []
        for number, count in enumerate(slots, 1):
            network.add(number)
            lines.append(f"{'host1' if number == 1 else f'{SUBNET}.{number}'} slots={count}\n")
        (folder / "hosts").write_text("".join(lines))
        options = {"launcher": network.enter(1), "env": network.write_ssh(folder, REFUSES)}
        yield ["--hostfile", folder / "hosts"], options
