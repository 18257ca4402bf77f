"""Reads what an emulated GPU was given, from the file that GRAMLINE_EMU_LOG names."""

import json
import re
from dataclasses import dataclass


@dataclass
class Launch:
    pid: int
    stream: int  # numbered by first use
    priority: int  # of that stream; lower numbers go first
    graph: int  # that recorded it, from 1 in each process, or else 0
    kind: str  # kernel, cublas, nccl, upload, download, copy, memset, replay or busy
    name: str = ""  # of a kernel, with its template arguments: "gemm_few_rows<1, (gl_dtype)1>"
    blocks: int = 0
    threads: int = 0
    size: int = 0  # a copy's bytes, a cuBLAS product's outputs, or the graph that is replayed


class LaunchLog:
    """Give `env` to a command that runs on the emulator, and read the log when it has ended."""

    def __init__(self, folder):
        self.path = folder / "launches.jsonl"
        self.path.unlink(missing_ok=True)
        self.env = {"GRAMLINE_EMU_LOG": str(self.path)}

    def entries(self):
        launches = [Launch(**json.loads(line)) for line in self.path.read_text().splitlines()]
        for launch in launches:
            launch.name = re.sub(r"\(anonymous namespace\)::|^void ", "", launch.name)
            launch.name = re.sub(r"\([^()]*\)$", "", launch.name) or launch.kind
        return launches

    def launches(self):
        """Return everything in the order queued. A graph's nodes appear once, when recorded."""
        return [x for x in self.entries() if x.kind != "busy"]

    def busy_blocks(self, prefix):
        """Return, for each run of these kernels, how many blocks fetched with cp.async."""
        return [x.blocks for x in self.entries() if x.kind == "busy" and x.name.startswith(prefix)]

    def kernels(self, prefix=""):
        return [x for x in self.launches() if x.kind == "kernel" and x.name.startswith(prefix)]

    def graphs(self):
        """Return the nodes of each graph, without its waits and timing marks."""
        graphs = {}
        for launch in self.launches():
            if launch.graph:
                graphs.setdefault((launch.pid, launch.graph), []).append(launch)
        return list(graphs.values())
