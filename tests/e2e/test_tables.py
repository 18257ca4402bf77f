"""Where table rows are kept changes no bit, and a table that cannot be read is never zeros."""

import json
import os
import random
import re
import shutil

import psutil
import pytest
from harness import BUILD, FIXTURES, ROOT, TINY, as_batch, config_of, gramline, grid, run_batch

TWO_TABLES = FIXTURES / "qwen4-exp-odd"  # in its first layer and its fifth
FP8 = FIXTURES / "qwen4-exp-fp8"
DISK = ["--tables", "disk"]
THREADS = {"GRAMLINE_DISK_IO": "threads"}


def requests(lengths, vocab=100, max_tokens=6):
    rng = random.Random(1)
    common = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    scores = {"logprobs": 0, "prompt_logprobs": 0}
    prompts = [[rng.randrange(vocab) for _ in range(length)] for length in lengths]
    return [{"prompt_ids": prompt, **common, **scores} for prompt in prompts]


REQUESTS = requests([1, 9, 70, 45, 100])


@pytest.mark.parametrize(
    ("model", "flags"),
    [(TINY, []), (TWO_TABLES, []), (TWO_TABLES, ["--quantize", "fp8"]), (FP8, [])],
    ids=["longcat", "two-tables", "narrowed", "fp8"],
)
def test_placement_changes_no_bit(model, flags):
    flags = [*flags, "--max-batch-tokens", 32]  # so that prompts are read ahead
    expected = run_batch(model, REQUESTS, *flags, *grid(1, 1), "--tables", "host")
    assert [len(result["logprobs"]) for result in expected] == [6] * len(REQUESTS)
    for placement, env in [
        ([*grid(1, 1), *DISK], {}),
        ([*grid(2, 2), *DISK, "--table-cache", "2K"], THREADS),
        ([*grid(2, 1), "--tables", "device"], {}),
    ]:
        assert run_batch(model, REQUESTS, *flags, *placement, env=env) == expected, placement


@pytest.mark.skipif(
    not (BUILD / "tests/libgramline-cuda-emulated.so").exists(), reason="built without CUDA"
)
@pytest.mark.parametrize("model", [TINY, FP8], ids=lambda path: path.name)
def test_placement_changes_no_bit_on_the_emulated_gpu(model):
    flags = ["--device", "cuda", "--deterministic", "--max-batch-tokens", 16]
    first, *others = (
        run_batch(
            *(model, requests([3, 25], max_tokens=3), *flags, *placement),
            launcher=[ROOT / "tests/emulated-gpu"],
        )
        for placement in [
            ["--workers", 1, "--tables", "host"],
            ["--workers", 2, "--stages", 2, "--tables", "device"],
            ["--workers", 2, "--stages", 1, *DISK],
        ]
    )
    assert [len(result["logprobs"]) for result in first] == [3, 3]
    assert others == [first, first]


def tensor_places(model):
    """Return {name: (file, start, end)}."""
    places = {}
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name, entry in header.items():
                if "data_offsets" in entry:
                    places[name] = (path, *(file.tell() + at for at in entry["data_offsets"]))
    return places


@pytest.mark.parametrize("layout", [(1, 1), (2, 1)], ids=str)
def test_a_file_cut_short_while_serving(serve, tmp_path, layout):
    """With two stages the last table's owner is not its reader."""
    model = shutil.copytree(TINY, tmp_path / "model")
    server = serve(model, *grid(*layout), *DISK)
    assert "token_ids" in server.generate(REQUESTS[:1])[0]
    path, start, _ = tensor_places(model)["model.ngram_embeddings.embedders.5.weight"]
    os.truncate(path, start)
    results = server.submit(REQUESTS[2:]).wait().results
    assert [result["error"]["code"] for result in results] == ["UNAVAILABLE"] * 3
    assert server.wait().returncode != 0
    assert "embedders.5.weight" in server.stderr and path.name in server.stderr
    # Another worker that reads the same file may notice first, by its stamp.
    noticed = layout != (1, 1) and f"{path} has changed" in server.stderr
    assert noticed or all(words in server.stderr for words in ["cannot read row", "ends too soon"])


@pytest.fixture(scope="module")
def large_table(tmp_path_factory):
    """The tiny model with tables of 150 MB."""
    folder = tmp_path_factory.mktemp("large")
    config = folder / "config.json"
    config.write_text(json.dumps({**config_of(TINY), "ngram_vocab_size_ratio": 2100}))
    gramline("synth", config, folder / "model").succeed()
    assert sum(path.stat().st_size for path in (folder / "model").iterdir()) > 150e6
    yield folder / "model"
    shutil.rmtree(folder)


def test_memory_does_not_grow_with_the_table(serve, large_table):
    """The batch's 15,000 rows lie in more than 30 MB of the files' pages."""
    resident = []
    for model in (TINY, large_table):
        server = serve(model, *grid(1, 1), *DISK, "--table-cache", "1M")
        server.generate(requests([100] * 25, config_of(TINY)["vocab_size"], max_tokens=1))
        resident.append(psutil.Process(server.status()["workers"][0]["pid"]).memory_info().rss)
    assert resident[1] - resident[0] < 10e6


@pytest.mark.parametrize("layout", [(1, 1), (2, 1)], ids=str)
def test_prompts_are_read_ahead(large_table, layout):
    """How many rows come in time is a race. That each row read ahead is then used is not."""
    batch = as_batch(requests([300] * 3, config_of(TINY)["vocab_size"], max_tokens=1))
    flags = [*grid(*layout), *DISK, "--max-batch-tokens", 32]
    done = gramline("run", large_table, "--input", "-", *flags, stdin=batch).succeed()
    counts = re.findall(
        r"(\d+) found in the cache, (\d+) waited for, (\d+) read ahead", done.stderr
    )
    assert len(counts) == layout[0]
    for found, _, ahead in counts:
        assert 0 < int(ahead) <= int(found)


@pytest.mark.parametrize("value", [b"\x00\x00", b"\xc0\x7f"], ids=["zero", "nan"])
def test_a_useless_scale_is_refused(tmp_path, value):
    model = shutil.copytree(FP8, tmp_path / "model")
    name = next(name for name in tensor_places(model) if name.endswith("weight_scale"))
    path, start, _ = tensor_places(model)[name]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(value)
    done = gramline("run", model, "--input", "-", *grid(1, 1), stdin=as_batch(REQUESTS))
    assert (done.returncode, done.stdout) == (2, "")
    assert name in done.stderr


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--random-weights"], {}, "gramline synth"),
        (["--table-cache", "lots"], {}, "--table-cache takes a size"),
        ([], {"GRAMLINE_DISK_IO": "aio"}, "GRAMLINE_DISK_IO"),
    ],
)
def test_bad_usage(flags, env, words):
    done = gramline(
        *("run", TINY, "--input", "-", *grid(1, 1), *DISK, *flags),
        stdin=as_batch(REQUESTS),
        env=env,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
