"""The manual: its links, the paths, names and flags that it cites, and its shell examples."""

import contextlib
import glob
import json
import re
import shutil
import signal

import pytest
from harness import BUILD, FIXTURES, ROOT, Process, start, wait_until


def git(*words):
    return Process(["git", "-C", ROOT, *words]).succeed().stdout.splitlines()


PAGES = git("ls-files", "*.md")
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.M)
FOLDERS = r"(?:base|coordinator|docs|kernels|launch|model|parallel|proto|tests|worker|\.ci)"
SERVE = re.compile(r"^build/gramline serve .*\n\Z", re.M)
USUAL_ADDRESS = "127.0.0.1:50051"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, language):
    found = BLOCK.findall(read(page))
    return [
        code for not_run, its_language, code in found if its_language == language and not not_run
    ]


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((\S+?)\)", prose(page))]
    broken = []
    for page, link in links:
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((page, link))
    assert broken == []
    assert links


def test_the_readme_lists_every_page():
    manual = [page for page in PAGES if page.startswith("docs/")]
    assert manual and [page for page in manual if f"({page})" not in read("README.md")] == []


def test_every_cited_path_exists():
    """A word in capitals, such as NAME, stands for any name. A README may count from its folder."""
    cited, missing = 0, []
    for page in PAGES:
        for path in re.findall(rf"(?<![\w/.-]){FOLDERS}/[\w/.*-]*", read(page)):
            pattern = re.sub(r"\b(?!README)[A-Z]+\b", "*", path.rstrip("."))
            cited += 1
            if not any(glob.glob(pattern, root_dir=at) for at in (ROOT, (ROOT / page).parent)):
                missing.append((page, path))
    assert missing == []
    assert cited


def test_every_cited_name_is_in_the_source():
    name = r"\b(gl|GL|GRAMLINE)_\w+"
    defined = set(git("grep", "-IohP", name, "--", ":!*.md"))
    cited = {(page, found[0]) for page in PAGES for found in re.finditer(name, read(page))}
    assert [
        (page, word) for page, word in cited if word not in defined and "NAME" not in word
    ] == []
    assert cited


def test_every_page_that_the_source_names_exists():
    named = git("grep", "-IoP", r"\bdocs/[\w/-]+\.md", "--", ":!*.md")
    assert [line for line in named if line.split(":")[1] not in PAGES] == []
    assert named


def test_the_reference_has_every_flag():
    flag = r"--[a-z][a-z-]*"
    listing = start("--help").succeed().stdout
    commands = re.findall(r"^  ([a-z]+) +[a-z]", listing.split("Example")[0], re.M)
    helps = listing + "".join(start(command, "--help").succeed().stdout for command in commands)
    flags = set(re.findall(rf"^  ({flag})", helps, re.M))
    assert {"--version", "--listen", "--format", "--simulate"} <= flags
    assert flags == set(re.findall(flag, prose("docs/reference/commands.md").replace("---", "")))


def test_the_json_examples_parse():
    lines = [line for page in PAGES for code in blocks(page, "json") for line in code.splitlines()]
    assert lines and all(isinstance(json.loads(line), dict) for line in lines)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A folder that looks like a built checkout, with a fixture in place of the speech model."""
    parakeet = FIXTURES / "parakeet-tdt-tiny"
    (tmp_path / "nvidia").mkdir()
    for name, target in {
        "build": BUILD,
        "launch": ROOT / "launch",
        "model": ROOT / "model",
        "nvidia/parakeet-tdt-0.6b-v3": parakeet,
        "talk.wav": parakeet / "clip1.wav",
    }.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(ROOT / ".venv/grpcurl/bin"), prepend=":")


def shell(code):
    return Process(["bash", "-euo", "pipefail", "-c", code])


@contextlib.contextmanager
def serving(code):
    """Runs an example that ends with `serve` on free ports, and yields the address."""
    code = re.sub(r"(--metrics|--http) 127\.0\.0\.1:\d+", r"\1 127.0.0.1:0", code)
    server = shell(SERVE.sub(lambda line: f"exec {line[0].strip()} --listen 127.0.0.1:0", code))

    def listening():
        assert server.returncode is None, f"{code}\n{server.stderr}"
        return re.search(r"listening on (\S+:\d+)\s", server.stderr)

    try:
        yield wait_until(listening, "the server to listen")[1]
    finally:
        server.popen.send_signal(signal.SIGINT)
        server.wait()
    server.succeed()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_the_shell_examples_run(page, checkout):
    """A page's examples run in order, and its clients call the server that it started last."""
    address = None
    with contextlib.ExitStack() as servers:
        for code in blocks(page, "sh"):
            assert not re.search("--listen|--hostfile|mpirun|://", code), f"not on loopback: {code}"
            if SERVE.search(code):
                servers.close()
                address = servers.enter_context(serving(code))
                continue
            if code.startswith("grpcurl") and not shutil.which("grpcurl"):
                pytest.skip("grpcurl is not installed")
            code = re.sub(r"gramline (submit|status)\b", rf"\g<0> --server {USUAL_ADDRESS}", code)
            assert address or USUAL_ADDRESS not in code, f"no server was started for: {code}"
            shell(code.replace(USUAL_ADDRESS, str(address))).succeed()
