#!/usr/bin/env python3
"""Prints what gpu-check.sh measured, from a folder of `bench --json` reports, beside the targets.

Run it as: gpu_targets.py FOLDER. It needs only the standard library. A missed target is no failure,
since the GPU may be another than an H100; a figure that is missing is one, and it exits with 1.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# gpu-check.sh gives every report these cases, in this order.
DECODE_OF_1, PREFILL, LONG_DECODE = 0, 2, 3


def read_reports(folder: Path) -> dict[str, Json]:
    """A bench that failed or ran out of time leaves a file that is not JSON."""
    reports = {}
    for path in sorted(folder.glob("*.json")):
        try:
            reports[path.stem] = json.loads(path.read_text())
        except ValueError:
            print(f"{path.stem}: no report")
    return reports


def print_cases(name: str, report: Json) -> None:
    print(f"{name}: {Path(report['model']).name} on {report['device']}")
    for case in report["cases"]:
        run = case["warm"]
        phase = "decode" if run["decode"] else "prefill"
        figures = run[phase] or {"tokens_per_second": 0, "limit_share": None}
        waited = run["whole"]["stages"][0]["table_wait"] if run["whole"] else 0
        print(
            f"  {phase:7} of {case['concurrency']:2} after {case['prompt_tokens']:4} tokens:"
            f" {figures['tokens_per_second']:9,.0f} tokens/s,"
            f" {figures['limit_share'] or 0:4.0%} of the limit, {waited:4.0%} waiting for tables"
        )


def print_targets(reports: dict[str, Json]) -> bool:
    """Returns whether every figure was measured."""

    def figure(name: str, case: int, key: str = "tokens_per_second") -> float | None:
        if name not in reports:
            return None
        run = reports[name]["cases"][case]["warm"]
        phase = run["prefill" if case == PREFILL else "decode"]
        return phase[key] if phase and not run["failed"] else None

    exact, fast = figure("lite-deterministic", LONG_DECODE), figure("lite", LONG_DECODE)
    kept = exact / fast if exact and fast else None
    rows = [
        ("Lite, prefill of 4,096, BF16", figure("lite", PREFILL), 55_000, ",.0f"),
        ("the same with FP8 weights", figure("lite-fp8", PREFILL), 50_000, ",.0f"),
        ("and FP8 activations", figure("lite-fp8-activations", PREFILL), 70_000, ",.0f"),
        ("Lite, decode of 1, BF16", figure("lite", DECODE_OF_1), 310, ",.0f"),
        ("--deterministic : default, decode at 5,000", kept, 0.85, ".0%"),
        ("Qwen slice, prefill : limit", figure("qwen", PREFILL, "limit_share"), 0.45, ".0%"),
    ]
    print(f"\n{'targets for an H100':44}{'measured':>10}{'target':>10}")
    for name, value, target, form in rows:
        verdict = "NOT MEASURED" if value is None else "met" if value >= target else "missed"
        shown = "" if value is None else format(value, form)
        print(f"{name:44}{shown:>10}{target:>10{form}}  {verdict}")
    models = {Path(report["model"]).name for name, report in reports.items() if "lite" in name}
    for model in models - {"longcat-flash-lite.json"}:
        print(f"Lite's rows are of {model}, so they cannot be held to the targets.")
    return all(value is not None for _, value, _, _ in rows)


def main() -> int:
    if len(sys.argv) != 2:
        print("usage: gpu_targets.py FOLDER", file=sys.stderr)
        return 2
    reports = read_reports(Path(sys.argv[1]))
    for name, report in reports.items():
        print_cases(name, report)
    return 0 if print_targets(reports) else 1


if __name__ == "__main__":
    sys.exit(main())
