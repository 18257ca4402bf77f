"""--device auto takes the CPU only on a host that shows no GPU. The driver here is a mock."""

import shutil
from pathlib import Path

import pytest
from harness import BUILD, GRAMLINE, TINY, Process, as_batch

BATCH = as_batch([{"prompt_ids": [5, 9, 2], "max_tokens": 2}])


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("mock_driver.c")
    Process(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"]).succeed()
    return folder


def run(driver, *flags, program=GRAMLINE, **variables):
    env = {"LD_LIBRARY_PATH": str(driver), "CUDA_VISIBLE_DEVICES": "0", **variables}
    return Process([program, "run", TINY, "--input", "-", *flags], BATCH, env).wait()


def refusal(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert "--device cpu" in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "host",
    [
        pytest.param({"MOCK_INIT": "100"}, id="no-device"),
        pytest.param({"MOCK_DEVICES": "0"}, id="none-counted"),
        pytest.param({"MOCK_INIT": "34"}, id="stub-library"),
        pytest.param({"MOCK_INIT": "803", "CUDA_VISIBLE_DEVICES": ""}, id="hidden"),
        pytest.param({"CUDA_VISIBLE_DEVICES": "-1"}, id="hidden-by-minus-one"),
    ],
)
def test_a_host_with_no_gpu_takes_the_cpu(driver, host):
    assert "using device cpu" in run(driver, **host).succeed().stderr


# Given --workers, the coordinator counts no GPUs, and it is a worker that finds the fault.
@pytest.mark.parametrize("flags", [[], ["--workers", 1], ["--workers", 2]], ids=str)
def test_a_driver_that_does_not_start(driver, flags):
    assert "error 803: the mock's description" in refusal(run(driver, *flags, MOCK_INIT="803"))


def test_the_way_out_works(driver):
    assert run(driver, "--device", "cpu", MOCK_INIT="803").succeed().results


def test_a_program_without_its_module(driver, tmp_path):
    program = shutil.copy(GRAMLINE, tmp_path)
    assert "libgramline-cuda.so: cannot open" in refusal(run(driver, program=program))


@pytest.mark.skipif(not (BUILD / "libgramline-cuda.so").exists(), reason="built without CUDA")
def test_an_old_driver_under_the_real_runtime(driver):
    assert "driver is for CUDA 11.4" in refusal(run(driver))


def test_a_module_whose_library_is_missing(driver, tmp_path):
    needed, module = tmp_path / "libcublas-absent.so", tmp_path / "module.so"
    link = ["cc", "-shared", "-x", "c", "/dev/null", "-Wl,--no-as-needed", f"-L{tmp_path}"]
    Process([*link, "-o", needed]).succeed()
    Process([*link, "-lcublas-absent", "-o", module]).succeed()
    assert needed.name in refusal(run(driver, GRAMLINE_CUDA_MODULE=str(module)))
