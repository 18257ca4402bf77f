"""Failed lines in the middle of an output, and running them again."""

import json
import shutil
import signal

import pytest
from harness import (
    DEMO,
    FIXTURES,
    GRAMLINE,
    Process,
    Server,
    as_batch,
    gramline,
    json_lines,
    start,
    wait_until,
)

MODEL, CPU = FIXTURES / "llama-tiny", ["--device", "cpu", "--threads", 1]
LOST = {"code": "UNAVAILABLE", "message": "the server went away"}
BLAMED = {"code": "INTERNAL", "message": "the workers kept failing while they ran this request"}
SHORT, LONG = ({"prompt_ids": [7] * n, "max_tokens": 2, "temperature": 0} for n in (2, 40))


class Batch:
    def __init__(self, folder, text):
        self.input, self.output = folder / "batch.jsonl", folder / "results.jsonl"
        self.input.write_text(text)
        self.files = ["--input", self.input, "--output", self.output, "--resume"]

    def run(self, *flags, model=MODEL):
        return gramline("run", model, *CPU, *self.files, *flags)

    def lines(self):
        return self.output.read_text().splitlines(keepends=True)

    def failures(self):
        return ["error" in json.loads(line) for line in self.lines()]

    def fail(self, index, error):
        lines = self.lines()
        lines[index] = as_batch([{"id": str(index + 1), "error": error}])
        self.output.write_text("".join(lines))


def test_lines_that_failed_under_a_wrong_flag_or_were_mended(tmp_path):
    unseeded = as_batch([{"prompt_ids": [3], "max_tokens": 20, "ignore_eos": True}])
    broken, mended = '{"id": "mine", "prompt_ids": [1,]}\n', as_batch([{"id": "mine", **SHORT}])
    batch = Batch(tmp_path, (unseeded + as_batch([LONG]) + unseeded + broken) * 2)
    assert batch.run("--max-context", 32).returncode == 1
    before = batch.lines()
    assert batch.failures() == [False, True] * 4
    assert batch.run().returncode == 1 and batch.lines() == before

    batch.input.write_text(batch.input.read_text().replace(broken, mended))
    refused = batch.run()
    assert refused.returncode == 2 and "--retry-failed" in refused.stderr
    batch.output.chmod(0o640)
    assert "8 requests, 0 failed" in batch.run("--retry-failed").succeed().stderr
    assert batch.failures() == [False] * 8 and batch.lines()[::2] == before[::2]
    assert json.loads(batch.lines()[3])["id"] == "mine"
    assert batch.output.stat().st_mode & 0o777 == 0o640
    assert "checksum" not in batch.run().succeed().stderr
    assert len(list(tmp_path.iterdir())) == 3


def test_a_retry_still_checks_the_results_that_it_keeps(tmp_path):
    batch = Batch(tmp_path, as_batch([{"prompt_ids": []}, SHORT]))
    batch.run()
    before = batch.lines()
    batch.input.write_text(as_batch([SHORT, {**SHORT, "seed": 1}]))
    assert batch.run("--retry-failed").returncode == 2 and batch.lines() == before
    alone = gramline("run", MODEL, "--input", batch.input, "--retry-failed")
    assert alone.returncode == 2 and "--retry-failed needs --resume" in alone.stderr


def test_a_retry_may_bring_an_adapter_unless_the_model_has_answered_in_its_name(tmp_path):
    lora = f"--lora=sql={FIXTURES / 'lora/llama-tiny/broad'}"
    batch = Batch(tmp_path, as_batch([{**SHORT, "adapter": "sql"}, SHORT]))
    assert batch.run().returncode == 1
    batch.run("--retry-failed", lora).succeed()

    line = {"custom_id": "a", "url": "/v1/completions", "body": {"model": "sql", "prompt": [1]}}
    batch.output.unlink()
    batch.input.write_text(as_batch([line]))
    batch.run().succeed()
    refused = batch.run("--retry-failed", lora)
    assert refused.returncode == 2 and "the adapter sql (new)" in refused.stderr


def test_a_line_that_was_blamed_for_deaths_is_run_again_even_from_a_pipe(tmp_path):
    batch = Batch(tmp_path, as_batch([SHORT] * 3))
    batch.run().succeed()
    whole = batch.lines()
    batch.fail(1, BLAMED)
    link = tmp_path / "link"
    link.symlink_to(batch.output)
    piped = ["sh", "-c", f'cat {batch.input} | "$@"', "sh"]
    start("run", MODEL, *CPU, "--input=-", "--output", link, "--resume", launcher=piped).succeed()
    assert batch.lines() == whole and link.is_symlink()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_rerun_that_is_cut_short_loses_no_later_result(tmp_path, number):
    slow = {"prompt_ids": [3], "max_tokens": 900, "ignore_eos": True}
    batch = Batch(tmp_path, as_batch([SHORT, *[{"prompt_ids": []}] * 2000, SHORT, SHORT]))
    batch.run()
    batch.input.write_text(as_batch([SHORT, SHORT, *[slow] * 1999, SHORT, SHORT]))
    before = batch.lines()
    client = start("run", MODEL, *CPU, *batch.files, "--retry-failed")
    draft = tmp_path / ".results.jsonl.new"
    wait_until(lambda: draft.exists() and draft.read_text().count("\n") >= 2, "a new result")
    client.popen.send_signal(number)
    client.wait()
    after = batch.lines()
    assert len(after) == len(before) and after[0] == before[0] and after[-2:] == before[-2:]
    assert after[1] == (before[1] if number == signal.SIGKILL else before[0].replace("1", "2", 1))


def test_memory_does_not_grow_with_the_results_after_a_failure(tmp_path):
    count = 60_000
    batch = Batch(tmp_path, as_batch([{"prompt_ids": [1], "max_tokens": 0}]) * count)
    result = {"text": "x" * 500, "usage": {"prompt_tokens": 1, "completion_tokens": 0}}
    batch.output.write_text(as_batch({"id": str(i + 1), **result} for i in range(count)))

    def peak_megabytes():
        measure = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = [GRAMLINE, "submit", "--server", server.address, *batch.files]
        env = {"ASAN_OPTIONS": "quarantine_size_mb=1"}
        return int(Process(["python3", "-c", measure, *command], env=env).succeed().stdout) / 1024

    with Server(MODEL, *CPU) as server:
        usual = peak_megabytes()
        batch.fail(1, LOST)
        assert peak_megabytes() < usual + 10
    assert batch.failures() == [False] * count


def test_what_the_first_release_left_half_done_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "resume-format-1", tmp_path / "old")
    batch = Batch(folder, (folder / "batch.jsonl").read_text())
    before = batch.lines()
    undisturbed = gramline("run", DEMO, *CPU, "--input", batch.input).stdout.splitlines(True)

    text = batch.input.read_text()
    batch.input.write_text(text.replace('"seed": 7', '"seed": 8'))
    assert "line 2 answers another request" in batch.run(model=DEMO).stderr
    batch.input.write_text(text)

    done = batch.run(model=DEMO)
    assert "10 requests, 1 failed" in done.stderr and "checksum" not in done.stderr
    kept = (0, 1, 2, 3, 6, 7)
    assert batch.lines() == [(before if i in kept else undisturbed)[i] for i in range(10)]
    assert [bool(result.get("error")) for result in json_lines("".join(before))].count(True) == 4
    again = batch.run("--dtype=f32", model=DEMO)
    assert again.returncode == 2 and "--dtype" in again.stderr
