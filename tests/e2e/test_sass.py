"""What ptxas made of the Hopper kernels. It only remarks on wgmmas that it has serialised, and on a
setmaxnreg that it ignores, so these tests turn both into failures."""

import functools
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from harness import BUILD

OBJECTS = BUILD / "kernels/cuda/CMakeFiles/gramline-cuda.dir"
TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"

pytestmark = pytest.mark.skipif(not OBJECTS.exists(), reason="built without CUDA")

# A row has a source file, a part of a kernel's mangled name, and instructions that it must have.
# The numbers in the products' names are the gl_dtype of weights and of inputs.
FP8_PRODUCT = ("gemm_hopper", "gemm_hopperIL8gl_dtype3ELS1_3E")
KERNELS = [
    ("gemm_hopper", "gemm_hopperIL8gl_dtype0ELS1_0E", ["HGMMA.64x128x16", "UTMALDG"]),
    ("gemm_hopper", "gemm_hopperIL8gl_dtype2ELS1_0E", ["HGMMA.64x128x16", "UTMALDG"]),
    ("gemm_hopper", "gemm_hopperIL8gl_dtype3ELS1_0E", ["HGMMA.64x128x16", "UTMALDG"]),
    (*FP8_PRODUCT, ["QGMMA.64x128x32.F32.E4M3.E4M3", "UTMALDG"]),
    ("attention_absorbed_hopper", "attend_absorbed_hopper", ["HGMMA"]),
    ("attention_expanded_hopper", "attend_prompts_hopper", ["HGMMA"]),
    ("gqa_spans_hopper", "attend_prompts_hopper", ["HGMMA"]),
]
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +(?:@!?U?P\w+ )?([^;]+);")


def dump(source, *options):
    return subprocess.run(
        [TOOLS / "cuobjdump", *options, OBJECTS / f"{source}.cu.o"],
        env={**os.environ, "NVDISASM_PATH": str(TOOLS)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


@functools.cache
def registers(source):
    """Returns {architecture: {kernel: registers of a thread at its start}}."""
    return {
        part.split()[0]: {k: int(n) for k, n in re.findall(r"Function (\S+):\s+REG:(\d+)", part)}
        for part in dump(source, "--dump-resource-usage").split("arch = ")[1:]
        if "REG:" in part
    }


@functools.cache
def disassemble(source):
    """Returns {kernel: {address: instruction}} for sm_90a."""
    if "sm_90a" not in registers(source):
        pytest.skip("not built for sm_90a")
    return {
        part.split()[0]: {int(at, 16): op for at, op in INSTRUCTION.findall(part)}
        for part in dump(source, "--dump-sass", "-arch", "sm_90a").split("Function : ")[1:]
    }


def kernels_named(kernels, name):
    chosen = [code for mangled, code in kernels.items() if name in mangled]
    assert chosen, f"there is no {name} among {list(kernels)}"
    return chosen


def starting_with(code, *prefixes):
    return [op for op in code.values() if op.startswith(prefixes)]


def innermost_loop(code, prefix):
    """Returns the shortest loop that has such an instruction."""
    places = [at for at, op in code.items() if op.startswith(prefix)]
    jumps = [(int(op.split()[-1], 16), at) for at, op in code.items() if op.startswith("BRA")]
    around = [(first, last) for first, last in jumps if any(first < p < last for p in places)]
    first, last = min(around, key=lambda loop: loop[1] - loop[0])
    return {at: op for at, op in code.items() if first <= at <= last}


@pytest.mark.parametrize(("source", "name", "wanted"), KERNELS)
def test_a_hopper_kernel_is_pipelined_and_in_registers(source, name, wanted):
    for code in kernels_named(disassemble(source), name):
        for prefix in [*wanted, "USETMAXREG.TRY_ALLOC", "USETMAXREG.DEALLOC", "BPT.TRAP"]:
            assert starting_with(code, prefix), f"it has no {prefix}"
        assert starting_with(code, "LDL", "STL", "HMMA") == []
        # A serialised wgmma ends its group at once, which "gsb0" marks.
        products = starting_with(code, "HGMMA", "QGMMA")
        assert 2 * sum("gsb0" in op for op in products) <= len(products)


@pytest.mark.parametrize(("source", "name"), [row[:2] for row in KERNELS])
def test_a_block_starts_with_the_registers_that_it_will_want(source, name):
    """Two warpgroups take what the third gives up, and would wait for ever for more."""
    for mangled, code in disassemble(source).items():
        if name in mangled:
            (fewer,) = {int(op.split()[-1], 16) for op in starting_with(code, "USETMAXREG.DE")}
            (more,) = {int(op.split()[-1], 16) for op in starting_with(code, "USETMAXREG.TRY")}
            assert fewer + 2 * more <= 3 * registers(source)["sm_90a"][mangled]


@pytest.mark.parametrize(("source", "name"), [row[:2] for row in KERNELS])
def test_other_gpus_get_no_code_for_it(source, name):
    for architecture, kernels in registers(source).items():
        for count in kernels_named(kernels, name):
            assert (count > 32) == (architecture == "sm_90a"), architecture


@pytest.mark.parametrize(("source", "name"), [row[:2] for row in KERNELS if "attend" in row[1]])
def test_attention_fences_each_step_of_copied_keys(source, name):
    """A step awaits two buffers of cp.async's, or one in each of two warpgroups."""
    for code in kernels_named(disassemble(source), name):
        assert len(starting_with(innermost_loop(code, "HGMMA"), "FENCE.VIEW.ASYNC")) == 2


def test_the_fp8_loop_only_multiplies_and_scales():
    (code,) = kernels_named(disassemble(FP8_PRODUCT[0]), FP8_PRODUCT[1])
    loop = innermost_loop(code, "QGMMA.64x128x32")
    assert starting_with(loop, "F2F", "F2I", "I2F", "PRMT", "HFMA2", "HADD2", "HMUL2", "LDG") == []
    # A thread has 128 sums. Each takes one FMUL for its scale and one FFMA.
    assert len(starting_with(loop, "QGMMA")) == 8
    assert len(starting_with(loop, "FFMA")) == 128
    assert len(loop) < 3.5 * 128
