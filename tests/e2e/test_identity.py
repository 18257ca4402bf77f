"""One output never holds the answers of two models, and a file that changes gives an error."""

import json
import os
import shutil

import grpc
import numpy as np
import pytest
from faults import bits, make_requests, workers_of
from grpc_client import SHORT, Client, code_of, connect
from harness import (
    BUILD,
    DEMO,
    FIXTURES,
    GRAMLINE,
    ROOT,
    TINY,
    Process,
    as_batch,
    gramline,
    grid,
    json_lines,
    mpirun,
    run_batch,
    start,
    wait_until,
)
from tensor_files import edited_copy

CPU = ["--device", "cpu", "--threads", 1]
LLAMA, LORAS = FIXTURES / "llama-tiny", FIXTURES / "lora/llama-tiny"
BROAD, NARROW = (f"--lora=sql={LORAS / name}" for name in ("broad", "narrow"))
REQUESTS = [{"prompt_ids": [5, i], "max_tokens": 3, "seed": i} for i in range(4)]


def flip(path, at, count=1, time_is_set_back=False):
    """Changes bytes in place, by so little that the weights stay finite."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_SET if at >= 0 else os.SEEK_END)
        values = np.frombuffer(file.read(2 * count), np.uint16) ^ 1
        file.seek(-2 * count, os.SEEK_CUR)
        file.write(values.tobytes())
    if time_is_set_back:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


class HalfDone:
    def __init__(self, folder, model, *flags, requests=REQUESTS):
        self.input, self.output = folder / "batch.jsonl", folder / "results.jsonl"
        self.input.write_text(as_batch(requests))
        self.resume(model, *flags).succeed()
        self.whole = self.output.read_text()
        self.half = "".join(self.whole.splitlines(keepends=True)[:2])
        self.output.write_text(self.half)

    def resume(self, model, *flags, **options):
        files = ["--input", self.input, "--output", self.output, "--resume"]
        return gramline("run", model, *CPU, *files, *flags, **options)

    def assert_refused(self, cause, model, *flags):
        refused = self.resume(model, *flags)
        assert refused.returncode == 2 and cause in refused.stderr, refused.stderr
        assert "loading on" not in refused.stderr
        assert self.output.read_text() == self.half


CHANGES = {
    "the weights": lambda m: flip(m / "model.safetensors", -2),
    "config.json": lambda m: edit_json(m / "config.json", lambda c: c.update(rms_norm_eps=1e-6)),
    "the tokenizer": lambda m: edit_json(
        m / "tokenizer.json", lambda t: t["model"]["merges"].pop()
    ),
    # One that renders would also change the guards, which count as part of the tokenizer.
    "the chat template": lambda m: (m / "chat_template.jinja").write_text("{{ 1 / 0 }}"),
    "the sampling defaults": lambda m: edit_json(
        m / "generation_config.json", lambda c: c.update(top_p=0.5)
    ),
}


@pytest.mark.parametrize("part", CHANGES)
def test_resuming_with_a_changed_file_is_refused(tmp_path, part):
    model = shutil.copytree(DEMO, tmp_path / "model")
    batch = HalfDone(tmp_path, model)
    CHANGES[part](model)
    batch.assert_refused(f"differs in {part}", model)


def test_resuming_with_other_flags_is_refused(tmp_path):
    batch = HalfDone(tmp_path, LLAMA, BROAD)
    batch.assert_refused("--quantize (none, now int8)", LLAMA, BROAD, "--quantize=int8")
    batch.assert_refused("--dtype (bf16, now f32)", LLAMA, BROAD, "--dtype=f32")
    batch.assert_refused("the weights", LLAMA, "--random-weights")
    batch.assert_refused("differs in the adapter sql;", LLAMA, NARROW)
    batch.assert_refused("the adapter sql (now missing)", LLAMA)
    batch.assert_refused("the adapter b (new)", LLAMA, BROAD, f"--lora=b={LORAS / 'narrow'}")


def test_another_layout_folder_or_way_of_saving_is_no_difference(tmp_path):
    batch = HalfDone(tmp_path, TINY)
    one_file = edited_copy(TINY, tmp_path / "elsewhere", transformers_version="9.9")
    batch.resume(one_file, "--workers", 2, "--tables", "disk", "--max-context", 64).succeed()
    assert batch.output.read_text() == batch.whole


def test_openai_results_name_their_model_even_without_the_ledger(tmp_path, serve):
    lines = [
        {"custom_id": str(i), "url": "/v1/completions", "body": {"prompt": [i], "seed": 1}}
        for i in range(3)
    ]
    batch = HalfDone(tmp_path, LLAMA, requests=lines)
    fingerprint = json_lines(batch.half)[0]["response"]["body"]["system_fingerprint"]
    assert serve(LLAMA, *grid(2, 1)).status()["system_fingerprint"] == fingerprint
    (tmp_path / ".results.jsonl.resume").unlink()
    batch.assert_refused("differs in system_fingerprint", LLAMA, "--dtype=f32")


def test_results_outrank_a_ledger_that_another_run_has_left(tmp_path):
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [1], "seed": 1}}
    batch = HalfDone(tmp_path, LLAMA, requests=[line] * 3)
    other = start("run", LLAMA, *CPU, "--dtype=f32", "--input", batch.input).succeed().stdout
    batch.half = other.splitlines(keepends=True)[0]
    batch.output.write_text(batch.half)
    batch.assert_refused("differs in system_fingerprint", LLAMA)
    batch.resume(LLAMA, "--dtype=f32").succeed()


def test_the_fingerprint_of_a_model_never_changes(serve):
    """Users' half-done results hold these parts, so a new value would keep them from resuming."""
    assert serve(DEMO, *CPU).status()["system_fingerprint"] == "fp_881eabbc298ec986"


def test_a_call_can_insist_on_a_model(serve):
    server = serve(LLAMA, *CPU)
    own = server.status()["system_fingerprint"]
    with connect(server.address) as channel:

        def generate(fingerprint):
            return Client(channel).call(
                "Generate", requests=[SHORT], system_fingerprint=fingerprint
            )

        assert Client(channel).call("GetModelInfo").system_fingerprint == own
        assert {response.system_fingerprint for response in generate(own)} == {own}
        assert code_of(lambda: generate("fp_0")) == grpc.StatusCode.FAILED_PRECONDITION


def test_a_server_that_comes_back_with_new_weights_stops_the_batch(serve, tmp_path):
    model = shutil.copytree(LLAMA, tmp_path / "model")
    first, pipe, output = serve(model, *CPU), tmp_path / "pipe", tmp_path / "results.jsonl"
    os.mkfifo(pipe)
    files = ["--server", first.address, "--output", output]
    client = start("submit", *files, "--input", pipe)
    with pipe.open("wb", buffering=0) as lines:
        lines.write(as_batch(REQUESTS[:1]).encode())
        wait_until(lambda: output.exists() and output.read_text(), "the first result")
        first.stop()
        flip(model / "model.safetensors", -2)
        serve(model, *CPU, "--listen", first.address)
        lines.write(as_batch(REQUESTS[1:2]).encode())
    assert client.wait().returncode == 1 and "differs in the weights" in client.stderr
    before, after = json_lines(output.read_text())
    assert "error" not in before and after["error"]["code"] == "UNAVAILABLE"
    again = gramline("submit", *files, "--input", "-", "--resume", stdin=as_batch(REQUESTS))
    assert again.returncode == 2 and "differs in the weights" in again.stderr


def test_a_replaced_recording_is_seen_and_a_removed_one_is_no_loss(tmp_path):
    model = FIXTURES / "parakeet-ctc-tiny"
    clips = sorted(model.glob("clip*.wav"))[:3]
    for clip in clips:
        shutil.copy(clip, tmp_path)
    batch = HalfDone(tmp_path, model, requests=[{"audio": clip.name} for clip in clips])
    shutil.copy(clips[0], tmp_path / clips[1].name)
    batch.assert_refused("line 2 is of another recording", model)
    (tmp_path / clips[1].name).unlink()
    batch.resume(model).succeed()
    assert batch.output.read_text() == batch.whole


def assert_ends_naming(server, path):
    (result,) = server.submit(make_requests(1, 30, 4)).wait().results
    assert str(path) in result["error"]["message"]
    assert server.wait().returncode == 1
    assert str(path) in server.stderr and "recovered" not in server.stderr


def shard_of_tables(model):
    places = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    return model / next(file for name, file in places.items() if "embedders" in name)


@pytest.mark.parametrize("time_is_set_back", [False, True])
def test_a_table_file_that_is_overwritten_gives_an_error(serve, tmp_path, time_is_set_back):
    model = shutil.copytree(TINY, tmp_path / "model")
    server, shard = serve(model, *CPU, "--tables", "disk"), shard_of_tables(model)
    flip(shard, -2, time_is_set_back=time_is_set_back)
    assert_ends_naming(server, shard)


def test_a_table_file_may_be_touched_linked_or_protected(serve, tmp_path):
    model, requests = shutil.copytree(TINY, tmp_path / "model"), make_requests(2, 30, 4)
    expected = bits(run_batch(model, requests, *CPU))
    server, shard = serve(model, *CPU, "--tables", "disk"), shard_of_tables(model)
    shard.chmod(0o400)
    os.link(shard, tmp_path / "backup")
    assert bits(server.generate(requests[:1])) == expected[:1]
    assert server.status()["counters"]["restarts"] == 0
    shard.touch()
    assert bits(server.generate(requests)) == expected


def large_copy(folder):
    """A tensor that is never loaded makes it too large to be hashed whole. It is a hole."""
    model, name, size = shutil.copytree(TINY, folder), "model.mtp.filler", 2**31
    header = json.dumps({name: {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}})
    with (model / "filler.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)
    index = model / "model.safetensors.index.json"
    edit_json(index, lambda content: content["weight_map"].update({name: "filler.safetensors"}))
    return model


@pytest.mark.parametrize("time_is_set_back", [False, True])
def test_a_change_that_no_sample_meets_stops_a_recovery(serve, tmp_path, time_is_set_back):
    model = large_copy(tmp_path / "model")
    server = serve(model, *CPU)
    workers_of(server)[0].kill()
    wait_until(lambda: "recovered" in server.stderr, "a recovery with the files as they were")
    flip(model / "filler.safetensors", -2, time_is_set_back=time_is_set_back)
    workers_of(server)[0].kill()
    assert server.wait().returncode == 1
    assert f"{model}/filler.safetensors has changed" in server.stderr


def test_a_large_checkpoint_is_sampled_in_every_tensor(tmp_path):
    model = large_copy(tmp_path / "model")
    batch = HalfDone(tmp_path, model)
    flip(model / "filler.safetensors", 10**9, count=590_000 // 2)
    batch.assert_refused("the weights", model)


@pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)
def test_unlike_gpus_are_refused_only_if_the_same_bits_are_asked_for():
    def run(*flags):
        command = [GRAMLINE, "run", LLAMA, "--device=cuda", "--kv-tokens=256", "--input=-", *flags]
        older = [":", "-n", 1, "env", "GRAMLINE_EMU_CAPABILITY=8.0", *command]
        job = [ROOT / "tests/emulated-gpu", *mpirun(2), *command, *older]
        return Process(job, as_batch(REQUESTS[:1])).wait()

    refused = run("--deterministic")
    assert refused.returncode == 2 and "worker 1 " in refused.stderr
    assert "--deterministic needs one model of GPU" in refused.stderr
    run().succeed()


def test_workers_with_unlike_cpus_agree_on_a_path(serve):
    with open("/proc/cpuinfo") as cpu:
        if " avx2" not in cpu.read():
            pytest.skip("this CPU has only one path")
    requests = make_requests(1, 30, 8) * 4
    expected = bits(run_batch(TINY, requests, *CPU, env={"GRAMLINE_CPU": "portable"}))
    command = [GRAMLINE, "run", TINY, *CPU, "--stages", 1, "--input", "-"]
    weaker = [":", "-n", 1, "env", "GRAMLINE_CPU=portable", *command]
    job = Process([*mpirun(2), *command, *weaker], as_batch(requests)).succeed()
    assert bits(job.results) == expected
    assert "using device cpu (portable)" in job.stderr
