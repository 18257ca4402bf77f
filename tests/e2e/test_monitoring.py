"""/metrics, HTTP health and JSON logs."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import pytest
import riva.client
import tritonclient.grpc as triton
from harness import DEMO, ROOT, TINY, Process, Server, gramline, grid, json_lines, start, wait_until
from prometheus_client.parser import text_string_to_metric_families
from test_triton import tensors

METRICS = ("--metrics", "127.0.0.1:0")
MANUAL = ROOT / "docs/guide/operations.md"
PROMTOOL = shutil.which(
    "promtool", path=f"{os.environ['PATH']}:{Path(sys.prefix)}/promtool/usr/bin"
)


def http_address(server):
    found = wait_until(lambda: re.search(r"at http://([^/]+)/metrics", server.stderr), "its port")
    return found[1]


def fetch(server, path, method="GET"):
    connection = http.client.HTTPConnection(http_address(server), timeout=30)
    connection.request(method, path)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


class Page:
    def __init__(self, server):
        status, self.text = fetch(server, "/metrics")
        assert status == 200
        self.families = list(text_string_to_metric_families(self.text))

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels."""
        values = [
            sample.value
            for family in self.families
            for sample in family.samples
            if sample.name == f"gramline_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"there is no {name} with {labels}"
        return sum(values)


def await_page(server, condition):
    return wait_until(lambda: condition(page := Page(server)) and page, "the metrics")


@pytest.fixture(scope="module")
def used():
    """Two stages that have had five requests: two alike, one score, one stop and one refusal."""
    long = {"prompt_ids": list(range(3, 153)), "max_tokens": 5, "temperature": 0}
    with Server(DEMO, *grid(2, 1), "--tables", "disk", *METRICS) as server:
        results = server.generate([long]) + server.generate([long])
        results += server.generate([{**long, "stop_token_ids": results[0]["token_ids"][:1]}])
        results += server.generate([{"prompt_ids": [4, 5], "max_tokens": 0, "prompt_logprobs": 0}])
        assert server.submit([{"prompt_ids": [10**6]}]).wait().returncode == 1
        server.usages = [result["usage"] for result in results]
        yield server


def test_the_counts_are_those_of_the_results(used):
    page = Page(used)
    prompt, output, cached = (
        sum(usage[f"{kind}_tokens"] for usage in used.usages)
        for kind in ("prompt", "completion", "cached")
    )
    assert (prompt, output) == (452, 11) and cached > 0
    assert page("prompt_tokens_total") == page("request_prompt_tokens_sum") == prompt
    assert page("generation_tokens_total") == page("request_generation_tokens_sum") == output
    assert (page("prefix_cache_queries_total"), page("prefix_cache_hits_total")) == (prompt, cached)
    assert page("request_success_total", finished_reason="length") == 3
    assert page("request_success_total", finished_reason="stop") == 1
    assert page("request_failure_total", code="INVALID_ARGUMENT") == 1
    assert page("request_failure_total") == 1
    assert [page("request_generation_tokens_bucket", le=n) for n in ("2", "5", "+Inf")] == [2, 4, 4]
    assert page("num_requests_running") == page("kv_cache_usage_perc") == 0
    pages = used.status()["pages"]
    assert page("kv_cache_reusable_ratio") == pytest.approx(pages["cached"] / pages["total"])
    assert page("ready", model_name=str(DEMO)) == 1


def test_what_the_adapters_refuse_is_counted(serve):
    server = serve(DEMO, *METRICS)
    with triton.InferenceServerClient(server.address) as client:
        for inputs in (tensors(sampling_parameters={"n": 2}), tensors(stream=True)):
            with pytest.raises(triton.InferenceServerException):
                client.infer("any", inputs)
    speech = riva.client.ASRService(riva.client.Auth(uri=server.address))
    no_rate = riva.client.RecognitionConfig(encoding=riva.client.AudioEncoding.LINEAR_PCM)
    with pytest.raises(grpc.RpcError, match="sample_rate_hertz"):
        speech.offline_recognize(bytes(640), no_rate)
    page = Page(server)
    assert page("request_failure_total", code="INVALID_ARGUMENT") == 3
    assert page("request_failure_total") == 3


def test_the_latencies_add_up(used):
    page = Page(used)
    counts = {"time_to_first_token": 3, "inter_token_latency": 8, "e2e_request_latency": 4}
    counts |= {"request_time_per_output_token": 2, "request_queue_time": 4}
    assert {name: page(f"{name}_seconds_count") for name in counts} == counts
    queue, prefill, decode, inference = (
        page(f"request_{part}_time_seconds_sum")
        for part in ("queue", "prefill", "decode", "inference")
    )
    assert min(queue, prefill, decode) > 0
    assert prefill + decode == pytest.approx(inference)
    assert queue + inference == pytest.approx(page("e2e_request_latency_seconds_sum"))
    assert page("inter_token_latency_seconds_sum") == pytest.approx(decode)


def test_each_stage_reports_its_work(used):
    computed = sum(
        usage["prompt_tokens"] - usage["cached_tokens"] + usage["completion_tokens"] - 1
        for usage in used.usages
    )
    config = json.loads((DEMO / "config.json").read_text())
    rows = computed * config["emb_split_num"] * (config["emb_neighbor_num"] - 1)
    page = await_page(
        used,
        lambda page: (
            page("table_rows_read_total", stage="0") == rows
            and page("stage_steps_total", stage="0") == page("stage_steps_total", stage="1")
        ),
    )
    assert page("table_rows_read_total", stage="1") == 0
    assert min(page("stage_busy_seconds_total", stage=stage) for stage in "01") > 0
    assert page("stage_wait_seconds_total", stage="0", cause="receive") == 0
    assert page("stage_wait_seconds_total", stage="1", cause="receive") > 0
    assert 0 < page("table_cache_hits_total") + page("table_cache_misses_total") <= rows
    assert 0 < page("table_disk_reads_total") < page("table_disk_read_bytes_total")


def test_a_workers_counts_start_at_zero(serve):
    server = serve(TINY, *grid(1, 1), *METRICS)
    server.generate([{"prompt_ids": [5], "max_tokens": 1}])
    page = await_page(server, lambda page: page("stage_steps_total") >= 1)
    assert page("stage_steps_total") == 1 and page("stage_wait_seconds_total", cause="send") < 1
    for name in ("cache_hits", "cache_misses", "disk_reads", "disk_read_bytes"):
        assert page(f"table_{name}_total") == 0


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")
def test_promtool_accepts_the_page_and_the_manuals_config(used, tmp_path):
    done = Process([PROMTOOL, "check", "metrics"], Page(used).text).succeed()
    assert done.stdout + done.stderr == ""
    config = re.search("```yaml\n(scrape.*?)```", MANUAL.read_text(), re.S)
    (tmp_path / "prometheus.yml").write_text(config[1])
    Process([PROMTOOL, "check", "config", tmp_path / "prometheus.yml"]).succeed()


def test_the_manual_lists_every_metric(used):
    manual = MANUAL.read_text()
    names = re.findall(r"^# TYPE gramline_(\w+)", Page(used).text, re.M)
    assert len(names) > 30 and [name for name in names if f"`{name}`" not in manual] == []


def test_other_http_requests(used):
    host, port = http_address(used).split(":")
    with socket.create_connection((host, port)) as stalled:
        stalled.sendall(b"GET /met")
        assert fetch(used, "/health") == fetch(used, "/v2/health/ready") == (200, "ready\n")
    assert fetch(used, "/health", "HEAD") == (200, "")
    assert fetch(used, "/v1/completions")[0] == 404
    assert fetch(used, "/metrics", "POST")[0] == 405
    taken = gramline("serve", TINY, "--listen", "127.0.0.1:0", "--metrics", f"{host}:{port}")
    assert taken.returncode == 2 and "--metrics: cannot listen" in taken.stderr


def test_health_and_counts_through_a_restart(serve, tmp_path):
    model = tmp_path / os.fsdecode(b'a"b\\c\nd\xff')
    model.symlink_to(TINY)
    server = serve(model, *grid(1, 1), *METRICS)
    server.generate([{"prompt_ids": [5], "max_tokens": 3, "ignore_eos": True}])
    os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
    page = await_page(server, lambda page: page("restarts_total") == page("ready") == 1)
    assert page("generation_tokens_total", model_name=f'{tmp_path}/a"b\\c\nd\ufffd') == 3


def test_it_is_live_but_not_ready_while_it_loads(tmp_path):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text("#!/bin/sh\nexec sleep 60\n")
    mpirun.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    server = start("serve", TINY, *grid(2, 1), "--listen", "127.0.0.1:0", *METRICS, env=env)
    try:
        assert fetch(server, "/live") == (200, "live\n")
        assert fetch(server, "/health") == (503, "the server is still loading its model\n")
        assert Page(server)("ready") == 0
    finally:
        server.popen.terminate()
        server.wait()


def test_metrics_beyond_loopback_need_no_insecure_and_lift_no_guard():
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if Process([*private, "true"]).wait().returncode != 0:
        pytest.skip("this host cannot make a network namespace")
    everywhere = ["--metrics", "0.0.0.0:7001"]
    done = gramline("serve", TINY, *everywhere, "--listen", "0.0.0.0:7000", launcher=private)
    assert done.returncode == 2 and "--token-file" in done.stderr
    with Server(TINY, *everywhere, launcher=private) as server:
        assert http_address(server) == "0.0.0.0:7001"


def test_json_logs_reach_the_workers():
    flags = [*grid(2, 1), "--tables", "disk", "--log-format", "json"]
    done = start("run", TINY, "--input", "-", *flags, stdin='{"prompt_ids": [5]}').succeed()
    lines = json_lines(done.stderr)
    assert {"gramline", "gramline worker 0"} <= {line["process"] for line in lines}
    for line in lines:
        assert list(line) == ["time", "process", "pid", "message"]
        assert abs(datetime.fromisoformat(line["time"]) - datetime.now(UTC)) < timedelta(minutes=10)


def test_a_terminal_obeys_nothing_in_a_log():
    assert "'??2J?é'" in gramline("status", "\x1b\x9b2J\né").stderr
    assert "\\u009b2J" in gramline("status", "--log-format", "json", "\x9b2J").stderr


def test_any_text_stays_one_json_line():
    word = b'"\\\n\x1b\x7f\xc3\xa9\xf0\x9f\x91\x8d \xff\xc0\xed\xa0\x80\xf4\x90\xe2\x82'
    done = gramline("status", os.fsdecode(word), env={"GRAMLINE_LOG_FORMAT": "json"})
    (line,) = json_lines(done.stderr)
    assert "'\"\\\n\x1b\x7fé👍 " + "\ufffd" * 9 + "'" in line["message"]
