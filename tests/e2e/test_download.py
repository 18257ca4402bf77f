"""Models that are named ORG/NAME come from the hub, which here is a mock on loopback."""

import hashlib
import json
import os
import socket
import sys
import threading

import pytest
from harness import DEMO, FIXTURES, Process, as_batch, grid, mpirun, run_batch, start, wait_until
from huggingface_hub import scan_cache_dir
from mock_hub import COMMIT, Hub

NAME, WEIGHTS, TOKEN = "org/demo", "model.safetensors", "hf_secret"
NEEDED = ["config.json", "generation_config.json", WEIGHTS, "mtp.safetensors", "tokenizer.json"]
NEEDLESS = {"README.md": b"#", "pytorch_model.bin": b"0", "vocab.json": b"{}", "onnx/m": b"1"}
ASKED = [{"prompt": "Once", "max_tokens": 4, "temperature": 0}]
ONE_CPU = ("--device", "cpu", "--threads", 1)
SIZE = (DEMO / WEIGHTS).stat().st_size


@pytest.fixture
def hub(tmp_path):
    mock = Hub(tmp_path / "home")
    mock.add(NAME, DEMO, NEEDLESS)
    yield mock
    mock.close()


@pytest.fixture(scope="module")
def expected():
    return run_batch(DEMO, ASKED, *ONE_CPU)


def run(hub, *flags, name=NAME, launcher=(), **env):
    words = ("run", name, "--input", "-", *(flags or ONE_CPU))
    return start(*words, stdin=as_batch(ASKED), env=hub.env | env, launcher=launcher)


def refusal(hub, **options):
    process = run(hub, **options).wait()
    assert process.returncode == 2, process.stderr
    return process.stderr


def partial_file(hub):
    digest = hashlib.sha256(hub.models[NAME][WEIGHTS]).hexdigest()
    return hub.home / f"hub/models--org--demo/blobs/{digest}.incomplete"


def in_python(hub, call):
    code = f"import huggingface_hub as hub; hub.{call}"
    env = hub.env | {"HF_HUB_CACHE": str(hub.home / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    Process(
        [sys.executable, "-c", code], env=env | {"HF_TOKEN_PATH": str(hub.home / "token")}
    ).succeed()


def test_only_what_is_needed_comes_and_only_once(hub, expected):
    start("plan", NAME, env=hub.env).succeed()
    assert hub.names_fetched() == NEEDED[:2]
    assert run(hub).succeed().results == expected
    assert hub.names_fetched() == NEEDED
    hub.requests.clear()
    assert run(hub).succeed().results == expected
    assert hub.requests == []

    cache = scan_cache_dir(hub.home / "hub")
    ((revision,),) = (repository.revisions for repository in cache.repos)
    assert (cache.warnings, revision.commit_hash, revision.refs) == ([], COMMIT, {"main"})
    in_python(hub, f"snapshot_download({NAME!r})")
    assert hub.names_fetched() == sorted([*NEEDED, *NEEDLESS])


@pytest.mark.parametrize("hidden", ["", "1"])
def test_a_terminal_shows_progress(hub, hidden):
    screen, terminal = os.openpty()
    launcher = ("sh", "-c", 'exec "$@" 2>"$0"', os.ttyname(terminal))
    env = hub.env | {"HF_HUB_DISABLE_PROGRESS_BARS": hidden}
    start("plan", NAME, env=env, launcher=launcher).succeed()
    os.write(terminal, b"the end")
    shown = b""
    while b"the end" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"downloading config.json" in shown and (b" MB/s" in shown) == (not hidden)


def test_a_download_by_huggingface_hub_is_completed_at_its_commit(hub, expected):
    in_python(hub, f"hf_hub_download({NAME!r}, {WEIGHTS!r})")
    hub.commit = "1" * 40
    assert run(hub).succeed().results == expected
    assert hub.names_fetched() == NEEDED
    repository = hub.home / "hub/models--org--demo"
    assert [path.name for path in (repository / "snapshots").iterdir()] == [COMMIT]
    (repository / f"trees/{COMMIT}.json").unlink()
    hub.requests.clear()
    assert run(hub).succeed().results == expected
    assert hub.requests == []


def test_shards_and_an_adapter_come_once_under_mpirun(hub):
    files = hub.add("org/llama", FIXTURES / "llama-tiny")
    hub.add("org/lora", FIXTURES / "lora/llama-tiny/broad")
    weights = files["parts/one.safetensors"] = files.pop(WEIGHTS)
    header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
    index = {name: "parts/one.safetensors" for name in header if name != "__metadata__"}
    files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": index}).encode()
    files["unlisted.safetensors"] = b"0"
    asked = [{"prompt_ids": [3, 4], "max_tokens": 4, "temperature": 0, "adapter": "a"}]
    flags = (*grid(2, 1), "--lora", "a=org/lora")
    got = run_batch("org/llama", asked, *flags, env=hub.env, launcher=mpirun(3))
    local = ("--lora", f"a={FIXTURES}/lora/llama-tiny/broad", *ONE_CPU)
    assert got == run_batch(FIXTURES / "llama-tiny", asked, *local)
    large = [name for name in hub.names_fetched() if name.endswith("safetensors")]
    assert large == ["adapter_model.safetensors", "parts/one.safetensors"]


def test_a_broken_connection_and_a_killed_process_resume(hub, expected):
    release, tries = threading.Event(), []

    def alter(name, body):
        tries.append(name)
        if tries.count(WEIGHTS) == 2:
            release.wait(60)
            return b""
        return body[:1000] if tries.count(WEIGHTS) == 1 and name == WEIGHTS else body

    hub.alter = alter
    first = run(hub)
    wait_until(lambda: tries.count(WEIGHTS) == 2, "the second try")
    second = run(hub)
    wait_until(lambda: "waiting for another process" in second.stderr, "the second to wait")
    first.popen.kill()
    first.wait()
    release.set()
    assert second.succeed().results == expected
    assert [at for name, at in hub.fetched if name == WEIGHTS] == [0, 1000, 1000]
    assert hub.names_fetched().count("tokenizer.json") == 1


@pytest.mark.parametrize(("ranges", "starts"), [(True, [7, 0]), (False, [0])])
def test_a_damaged_part_is_fetched_again(hub, expected, ranges, starts):
    hub.ranges = ranges
    partial_file(hub).parent.mkdir(parents=True)
    partial_file(hub).write_bytes(b"damaged")
    assert run(hub).succeed().results == expected
    assert [at for name, at in hub.fetched if name == WEIGHTS] == starts


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        (WEIGHTS, lambda body: body[::-1], "it does not match its hash"),
        ("tokenizer.json", lambda body: body[::-1], "it does not match its hash"),
        (WEIGHTS, lambda body: body + b"0", f"the hub sent more than its {SIZE} bytes"),
    ],
)
def test_wrong_bytes_never_enter_the_cache(hub, file, change, said):
    hub.alter = lambda name, body: change(body) if name == file else body
    assert f"{file}: {said}" in refusal(hub)
    assert [*hub.home.rglob(file), *hub.home.rglob("*.incomplete")] == []


def test_the_token_goes_to_the_hub_alone(hub):
    hub.token = TOKEN
    assert "it is gated; accept its terms" in refusal(hub)
    said = refusal(hub, HF_TOKEN="hf_wrong") + refusal(hub, HF_TOKEN="hf_wrong\nX-Header: 1")
    assert "check that your token" in said and "one word" in said and "hf_wrong" not in said
    (hub.home / "token").write_text(TOKEN + "\r\n")
    assert "set HF_TOKEN" in refusal(hub, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    hub.requests.clear()
    assert TOKEN not in run(hub).succeed().stderr
    assert set(hub.requests) == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_nothing_from_the_hub_leaves_the_folder(hub, tmp_path):
    hub.commit = "../../../../out"
    assert "no valid commit" in refusal(hub)
    hub.commit, hub.listed = COMMIT, {"config.json": {"oid": "../../../../out"}}
    assert "no valid hash and size for config.json" in refusal(hub)
    hub.listed, files, escape = {}, hub.models[NAME], "../../../../../out.safetensors"
    config = json.loads(files["config.json"]) | {"transformers_weights": escape}
    files |= {"config.json": json.dumps(config).encode(), escape: b"0"}
    assert f"'{escape}' is not a safe name" in refusal(hub)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_no_weight_comes_for_a_model_that_cannot_run_or_fit(hub):
    hub.add("org/bert", DEMO, {"config.json": b'{"architectures": ["BertModel"]}'})
    assert "BertModel is not supported" in refusal(hub, name="org/bert")
    hub.models["org/pickle"] = files = {**hub.models[NAME]}
    del files[WEIGHTS]
    assert "only safetensors are supported" in refusal(hub, name="org/pickle")
    hub.listed = {WEIGHTS: {"size": 1 << 47}}
    assert "MB free; make room" in refusal(hub)
    assert not any(name.endswith("safetensors") for name in hub.names_fetched())


def test_a_name_that_leads_nowhere_says_why(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert "the folder models has no such entry" in refusal(hub, name="models/lama")
    for path in ("./org/demo", "/org/demo", "org/demo/more", "org/../demo"):
        assert f"cannot open {path}: No such file" in refusal(hub, name=path)
    assert "HF_HUB_OFFLINE forbids" in refusal(hub, HF_HUB_OFFLINE="yes")
    assert hub.requests == []
    assert "does not have it (HTTP 401)" in refusal(hub, name="org/absent")
    assert not hub.home.exists()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        endpoint = f"http://me:password@127.0.0.1:{silent.getsockname()[1]}"
        said = refusal(hub, HF_ENDPOINT=endpoint)
        assert "the connection to 127.0.0.1" in said and "password" not in said
        silent.listen()
        assert "Timeout" in refusal(hub, HF_ENDPOINT=endpoint, HF_HUB_ETAG_TIMEOUT="1")
