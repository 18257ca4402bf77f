"""The systemd unit, the Kubernetes manifest and the Grafana dashboard of launch/deploy."""

import json
import re
import shlex
import shutil
import signal

import kubernetes_validate
import pytest
import yaml
from harness import DEMO, FIXTURES, GRAMLINE, ROOT, Process, gramline, start, wait_until
from test_monitoring import METRICS, PROMTOOL, Page, fetch

DEPLOY = ROOT / "launch/deploy"
UNIT = (DEPLOY / "gramline.service").read_text()
OBJECTS = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
PODS = [item["spec"]["template"]["spec"] for item in OBJECTS if "template" in item.get("spec", {})]
DASHBOARD = json.loads((DEPLOY / "grafana.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "gramline.service"
    unit.write_text(UNIT.replace("/usr/bin/gramline", str(GRAMLINE)))
    done = Process(["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit])
    assert "gramline" not in done.succeed().stderr


def test_the_units_command_serves_with_a_token_and_drains(tmp_path):
    settings = dict(re.findall(r"^(\w+)=(.*)", UNIT.replace("\\\n", ""), re.M))
    line = re.sub(r"127.0.0.1:\d+", "127.0.0.1:0", settings["ExecStart"])
    values = {"${MODEL}": DEMO, "%d/token": tmp_path / "token", "$OPTIONS": "--device=cpu"}
    words = [values.get(word, word) for word in shlex.split(line)[1:]]
    assert int(words[words.index("--grace") + 1]) + 15 < int(settings["TimeoutStopSec"])
    (tmp_path / "token").write_text("secret\n")
    server = start(*words, "--listen", "127.0.0.1:0")
    try:
        found = wait_until(
            lambda: re.search(r"listening on (\S+)\s", server.stderr) or server.returncode, "it"
        )
        assert server.returncode is None, server.stderr
        assert "token" in gramline("status", "--server", found[1]).stderr
        probes = [PODS[1]["containers"][0][f"{kind}Probe"] for kind in ("liveness", "readiness")]
        assert [fetch(server, probe["httpGet"]["path"])[0] for probe in probes] == [200, 200]
    finally:
        server.popen.send_signal(signal.SIGTERM)
        server.wait()
    assert "draining" in server.succeed().stderr


def test_the_manifest_fits_kubernetes_and_the_program():
    for item in OBJECTS:
        kubernetes_validate.validate(item, "1.34", strict=True)
    args = PODS[1]["containers"][0]["args"]
    flags = dict(word.split("=") for word in args[2:])
    assert flags.keys() <= set(start(args[0], "--help").succeed().stdout.split())
    (workers,) = (item["spec"] for item in OBJECTS if item["kind"] == "StatefulSet")
    gpus = PODS[0]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    hosts = [f"gramline-worker-{i}.{workers['serviceName']}" for i in range(workers["replicas"])]
    assert OBJECTS[0]["data"]["hostfile"].splitlines() == [f"{h} slots={gpus}" for h in hosts]
    assert int(flags["--workers"]) == gpus * len(hosts) and "--token-file" in flags
    for pod in PODS:
        assert pod["terminationGracePeriodSeconds"] > int(flags["--grace"]) + 15
        mounts = pod["containers"][0]["volumeMounts"]
        assert [mount["name"] for mount in mounts] == [volume["name"] for volume in pod["volumes"]]


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")
def test_promtool_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{i}", "expr": query} for i, query in enumerate(QUERIES)]
    text = json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    (tmp_path / "rules.yml").write_text(text.replace("$__rate_interval", "1m"))
    done = Process([PROMTOOL, "check", "rules", tmp_path / "rules.yml"]).succeed()
    assert f"{len(QUERIES)} rules found" in done.stdout


def test_every_metric_and_label_of_the_dashboard_exists(serve):
    server = serve(FIXTURES / "longcat-tiny", "--device", "cpu", *METRICS)
    server.submit([{"prompt_ids": [3], "max_tokens": 2}, {"prompt_ids": []}]).wait()

    def missing():
        samples = [sample for family in Page(server).families for sample in family.samples]
        labels = {sample.name: sample.labels.keys() for sample in samples}
        return [
            name
            for query in QUERIES
            for name in re.findall(r"gramline_\w+", query)
            if name not in labels
            or not set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
            <= labels[name]
        ]

    assert QUERIES and all("gramline_" in query for query in QUERIES)
    wait_until(lambda: not missing(), "every metric", seconds=20)
