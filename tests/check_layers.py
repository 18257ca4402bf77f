"""Checks that the product's includes and calls point down its layers, and go in no circle.

A module is a source file with its header. The layers of a top-level folder are the rows of the
table in its README.md, from the top down; a module is in the row that names most of its path.
Calls are read from the objects of a finished build, because a call through a shared header shows
in no include. Run it as: check_layers.py BUILD [PREFIX], where PREFIX picks among the faults.
"""

import graphlib
import itertools
import json
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# From the top down. Folders in one row may not use each other.
TOP_LEVEL = [
    ["launch"],
    ["coordinator", "worker"],
    ["model"],
    ["parallel"],
    ["kernels"],
    ["proto"],
    ["base"],
]
RANKS = {folder: rank for rank, row in enumerate(TOP_LEVEL) for folder in row}
MOST_FILES, LARGE_FOLDERS = 26, {Path("kernels/cuda")}
SOURCES = {".c", ".h", ".cu", ".cuh"}

Edges = dict[str, dict[str, str]]


def module_of(path: Path) -> str:
    return str(path.with_suffix(""))


def list_sources() -> list[Path]:
    found = (path for top in RANKS for path in sorted((ROOT / top).rglob("*")))
    return [path.relative_to(ROOT) for path in found if path.suffix in SOURCES]


def add_includes(edges: Edges, sources: list[Path]) -> None:
    for path in sources:
        for name in re.findall(r'^#include "(.+)"', (ROOT / path).read_text(), re.M):
            if (ROOT / name).exists():
                edges[module_of(path)][module_of(Path(name))] = f"{path} includes {name}"


def add_calls(edges: Edges, sources: list[Path], build: Path) -> None:
    """Only the product's own objects count, and not the copies that tests compile."""
    known = {ROOT / path: path for path in sources}
    owners: dict[str, Path] = {}
    uses: set[tuple[Path, str]] = set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        output = re.search(r" -o (\S+)", entry["command"])
        path = known.get(Path(entry["file"]).resolve())
        if not path or not output or output[1].startswith("tests/"):
            continue
        if not (build / output[1]).exists():
            print(f"{path} is not built, so its calls are not checked", file=sys.stderr)
            continue
        command = ["nm", "--extern-only", "--portability", output[1]]
        for line in subprocess.check_output(
            command, cwd=entry["directory"], text=True
        ).splitlines():
            symbol, kind = line.split()[:2]
            if kind == "U":
                uses.add((path, symbol))
            elif kind in "TDRB" and symbol.startswith(("gl_", "_Z")):
                owners[symbol] = path
    for path, symbol in sorted(uses):
        if symbol in owners:
            reason = f"{path} uses {symbol} of {owners[symbol]}"
            edges[module_of(path)].setdefault(module_of(owners[symbol]), reason)


def find_circles(edges: Edges) -> list[str]:
    graph = {user: set(used) - {user} for user, used in edges.items()}
    faults: list[str] = []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return faults
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            steps = [edges[user][used] for user, used in itertools.pairwise(circle)]
            faults.append("a circle: " + "; ".join(steps))
            graph[circle[0]].remove(circle[1])


def read_layers(top: str) -> list[list[str]]:
    """A row's first cell names folders, as `name/` or `./`, or modules, as `name.c`."""
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / top / "README.md").read_text(), re.M)
    return [[module_of(Path(top, name)) for name in re.findall("`(.+?)`", row)] for row in rows]


def find_place(module: str, layers: list[list[str]]) -> tuple[int, str] | None:
    """The row, and the name in it. A folder's row does not cover the folders inside it."""
    for name in (module, str(Path(module).parent)):
        for number, row in enumerate(layers):
            if name in row:
                return number, name
    return None


def find_upward_edges(edges: Edges, sources: list[Path]) -> list[str]:
    layers = {top: read_layers(top) for top in RANKS}
    places = {
        module_of(path): find_place(module_of(path), layers[path.parts[0]]) for path in sources
    }
    faults = [f"in no row of its README.md: {name}" for name, place in places.items() if not place]
    for user, uses in edges.items():
        for used, reason in uses.items():
            tops = user.split("/")[0], used.split("/")[0]
            above, below = places.get(user), places.get(used)
            if tops[0] != tops[1]:
                points_down = RANKS[tops[0]] < RANKS.get(tops[1], -1)
            else:
                points_down = not above or not below or above[0] <= below[0]
            if not points_down:
                faults.append(f"against the layers: {reason}")
    return faults


def find_crowded_folders(sources: list[Path]) -> list[str]:
    return [
        f"{folder} has {count} source files, and may have {MOST_FILES}"
        for folder, count in Counter(path.parent for path in sources).items()
        if count > MOST_FILES and folder not in LARGE_FOLDERS
    ]


def main(build: str, prefix: str = "") -> int:
    sources = list_sources()
    edges: Edges = defaultdict(dict)
    add_includes(edges, sources)
    add_calls(edges, sources, Path(build))
    faults = find_crowded_folders(sources) + find_upward_edges(edges, sources) + find_circles(edges)
    faults = [fault for fault in faults if f" {prefix}" in f" {fault}"]
    print(*faults, f"{len(sources)} source files, {len(faults)} faults of layering", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
