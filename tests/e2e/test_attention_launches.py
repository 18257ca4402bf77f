"""How CUDA attention shares out its work, read from the emulated GPU's log."""

import os
import subprocess

import pytest
import test_emulated_gpu
from harness import BUILD, ROOT
from launch_log import LaunchLog

pytestmark = test_emulated_gpu.pytestmark


def run_case(folder, pattern, **machine):
    """Run the rows of the kernel table that match, on a GPU as large as an H100."""
    log = LaunchLog(folder)
    variables = {f"GRAMLINE_EMU_{name}": value for name, value in {"SMS": "132", **machine}.items()}
    table = [BUILD / "tests/kernel_table", "--device", "cuda", "--large", pattern]
    env = {**os.environ, "GRAMLINE_BUILD": str(BUILD), **log.env, **variables}
    subprocess.run([ROOT / "tests/emulated-gpu", *table], env=env, check=True, timeout=300)
    return log


@pytest.mark.parametrize(
    ("case", "capability", "kernel", "blocks"),
    [
        ("mla_attend*rows=1,context=5000", "9.0", "attend_absorbed_hopper", 20),
        ("mla_attend*rows=1,context=5000", "8.0", "attend_absorbed<", 20),
        ("gqa *64},turned=2,rows=1,context=5000", "9.0", "attend_rows", 2 * 20),
        ("gqa *most_blocks=512,rows=1,context=5000", "9.0", "attend_rows", 8),
    ],
    ids=["latent-sm90", "latent-sm80", "grouped", "sparse"],
)
def test_a_deterministic_row_has_a_block_for_each_part(tmp_path, case, capability, kernel, blocks):
    log = run_case(tmp_path, f"{case} bf16 deterministic", CAPABILITY=capability)
    assert log.busy_blocks(kernel) == [blocks]


def test_rows_of_one_sequence_share_a_block(tmp_path):
    """Fourteen rows read five steps of keys between them, and another sequence reads one."""
    log = run_case(tmp_path, "mla_attend*{250,14},{3,1}} bf16 fast")
    assert log.busy_blocks("attend_absorbed_hopper") == [5 + 1]
