"""The routes of `serve --http`, and who may call them."""

import contextlib
import io
import json
import shutil
import ssl

import openai
import pytest
from grpc_client import Client, connect
from harness import DEMO, FIXTURES, Server, gramline, start
from http_util import HTTP, api_address, ask, connection_to, events
from test_access import SECOND_TOKEN, TOKEN, bearing, keys  # noqa: F401
from test_tenants import reload
from test_transcribe import CLIP1, CPU, TDT, TEXT1
from tokenizers import Tokenizer

PAGE = "https://app.example"
COMPLETE, TRANSCRIBE = "/v1/completions", "/v1/audio/transcriptions"
GREEDY = {"prompt": "And the king said", "max_tokens": 8, "temperature": 0}
FORM = {"Content-Type": "multipart/form-data; boundary=cut-here"}


def form(*fields):
    head = b'--cut-here\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    parts = [head % (k.encode(), v if isinstance(v, bytes) else v.encode()) for k, v in fields]
    return b"".join(parts) + b"--cut-here--\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = shutil.copytree(DEMO, tmp_path_factory.mktemp("http") / "model")
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    names = ["--served-model-name", "m", "--served-model-name", "org/other"]
    with Server(model, *HTTP, *names, "--allowed-origins", PAGE) as running:
        yield running


def test_answers_equal_grpcs_whole_and_streamed_on_one_connection(server):
    assert server.stderr.index("HTTP on") < server.stderr.index("listening on")
    (expected,) = server.generate([GREEDY])
    with contextlib.closing(connection_to(server)) as connection:
        reply = ask(connection, COMPLETE, {**GREEDY, "model": "org/other"}).json
        first_socket = connection.sock
        stream = ask(connection, COMPLETE, {**GREEDY, "stream": True})
        in_chunks = ask(connection, COMPLETE, (c.encode() for c in json.dumps(GREEDY))).json
        assert connection.sock is first_socket is not None
    assert (reply["model"], in_chunks["model"]) == ("org/other", "m")
    assert reply["choices"][0]["text"] == in_chunks["choices"][0]["text"] == expected["text"]
    assert stream.headers["Content-Type"].startswith("text/event-stream")
    *chunks, last = events(io.BytesIO(stream.body))
    assert "".join(c["choices"][0]["text"] for c in chunks) == expected["text"]
    assert last == "[DONE]"
    chat = {"messages": [{"role": "user", "content": "O"}], "max_tokens": 2}
    assert ask(server, "/v1/chat/completions", chat).json["object"] == "chat.completion"
    response = ask(server, "/v1/responses", {"input": "O", "max_output_tokens": 2})
    assert response.json["object"] == "response"


def test_each_refusal_has_its_status_and_stays_out_of_the_log(server):
    for status, words, path, body, headers in [
        (400, "the body", COMPLETE, b"{secret", {}),
        (400, "empty", COMPLETE, b"", {}),
        (400, "temperature", COMPLETE, {**GREEDY, "temperature": -1, "stream": True}, {}),
        (400, "max_tokens", COMPLETE, {**GREEDY, "max_tokens": 10**6}, {}),
        (400, "model must be a string", COMPLETE, {**GREEDY, "model": 3}, {}),
        (400, "Transfer-Encoding", COMPLETE, b"0\r\n\r\n", {"Transfer-Encoding": "gzip"}),
        (400, "needs a speech model", TRANSCRIBE, form(("file", "secret")), FORM),
        (404, "secret", COMPLETE, {**GREEDY, "model": "secret\r\nX: 1"}, {}),
        (404, "model is", COMPLETE, {**GREEDY, "model": "m\0"}, {}),
        (404, "no path", "/secret%0d%0aX:%201%ff", None, {}),
        (404, "model is", "/v1/models/org", None, {}),
        (405, "only POST", COMPLETE, None, {}),
        (405, "only GET", "/v1/models", {}, {}),
        (415, "application/json", COMPLETE, GREEDY, {"Content-Type": "text/plain"}),
        (415, "Content-Encoding", COMPLETE, GREEDY, {"Content-Encoding": "gzip"}),
        (415, "multipart/form-data", TRANSCRIBE, GREEDY, {}),
    ]:
        reply = ask(server, path, body, headers)
        assert words in reply.error(status)
        assert "X" not in reply.headers and (status == 405) == ("Allow" in reply.headers)
    assert "secret" not in server.stderr


def test_models_health_and_metrics(server):
    models = ask(server, "/v1/models").json["data"]
    assert [(m["id"], m["max_model_len"]) for m in models] == [("m", 512), ("org/other", 512)]
    for path in ("org/other", "org%2Fother"):
        assert ask(server, f"/v1/models/{path}").json == models[1]
    assert [ask(server, p, method="HEAD").status for p in ("/health", "/ping", "/live")] == [
        200
    ] * 3
    assert ask(server, "/version").json["version"] in gramline("--version").stdout
    assert b'gramline_ready{model_name="m"} 1' in ask(server, "/metrics").body


def test_an_adapter_is_a_model(serve):
    model = FIXTURES / "llama-tiny"
    server = serve(model, *HTTP, f"--lora=broad={FIXTURES / 'lora/llama-tiny/broad'}")
    listed = [(m["id"], m["parent"]) for m in ask(server, "/v1/models").json["data"]]
    assert listed == [(str(model), None), ("broad", str(model))]
    fields = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    expected = server.generate(
        {"prompt_ids": [5, 6], "adapter": a, **fields} for a in ("", "broad")
    )
    assert expected[0]["token_ids"] != expected[1]["token_ids"]
    for (name, _), result in zip(listed, expected, strict=True):
        reply = ask(server, COMPLETE, {"model": name, "prompt": [5, 6], **fields}).json
        assert reply["choices"][0]["token_ids"] == result["token_ids"]


def test_tokens_equal_those_of_hugging_faces_tokenizer(server):
    reference = Tokenizer.from_file(str(DEMO / "tokenizer.json"))
    special = reference.id_to_token(2)
    every_kind = "".join(map(chr, range(256))) + special + " and 王"
    for text in ["", every_kind, "the king's men " * 3000]:
        expected = reference.encode(text, add_special_tokens=False)
        body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
        assert ask(server, "/tokenize", body).json == {
            "count": len(expected.ids),
            "max_model_len": 512,
            "tokens": expected.ids,
            "token_strs": expected.tokens,
        }
        assert ask(server, "/detokenize", {"tokens": expected.ids}).json == {"prompt": text}
    chat = ask(server, "/tokenize", {"messages": [{"role": "user", "content": "O LORD"}]}).json
    assert chat["tokens"] == reference.encode("<user>O LORD", add_special_tokens=False).ids
    assert "prompt as a string" in ask(server, "/tokenize", {"prompt": [1]}).error(400)
    for bad in (-1, 2048, "1"):
        assert "tokens[1]" in ask(server, "/detokenize", {"tokens": [1, bad]}).error(400)


def test_transcripts_equal_the_commands(serve):
    server = serve(TDT, *CPU, *HTTP, "--served-model-name", "ear")
    audio = ("file", CLIP1.read_bytes())

    def transcribe(**fields):
        return ask(server, TRANSCRIBE, form(audio, *fields.items()), FORM)

    def command(kind):
        return start("transcribe", "--server", server.address, CLIP1, "--format", kind).succeed()

    url, direct = f"http://{api_address(server)}/v1", openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="any", http_client=direct) as sdk:
        more = {
            "language": "en",
            "temperature": 0.0,
            "timestamp_granularities": ["word", "segment"],
        }
        assert sdk.audio.transcriptions.create(model="ear", file=CLIP1, **more).text == TEXT1
    for kind in ("text", "srt", "vtt"):
        assert transcribe(response_format=kind).body.decode() == command(kind).stdout
    verbose, (expected,) = transcribe(response_format="verbose_json").json, command("json").results
    assert all(verbose[key] == expected[key] for key in ("text", "words", "duration"))
    assert "".join(segment["text"] for segment in verbose["segments"]).split() == TEXT1.split()
    delta, done, _ = events(io.BytesIO(transcribe(stream="true").body))
    assert delta["delta"] == done["text"] == TEXT1

    for name in ("prompt", "temperature", "response_format", "stream", "file", "include[]"):
        assert transcribe(**{name: "0.5"}).error(400).startswith(name)
    assert "whisper-1" in transcribe(model="whisper-1").error(404)
    for words, body in [
        ("file is missing", form(("model", "ear"))),
        ("whole multipart form", form(audio)[:-100]),
        ("audio: ", form(("file", "no recording"))),
    ]:
        assert words in ask(server, TRANSCRIBE, body, FORM).error(400)


def test_only_allowed_pages_get_in_and_other_clients_always_do(server):
    browser = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64)"}
    rebound = {**browser, "Host": "evil.example:8000"}
    same_origin = {**rebound, "Origin": "http://evil.example:8000"}
    before = server.status()["counters"]
    for method, path, body, headers in [
        ("OPTIONS", COMPLETE, None, {"Origin": "https://evil.example"}),
        ("POST", COMPLETE, GREEDY, {"Origin": PAGE + ".evil.example"}),
        ("POST", COMPLETE, GREEDY, {"Origin": "null", "Content-Type": "text/plain"}),
        ("POST", TRANSCRIBE, form(("file", "x")), {"Origin": "http://localhost", **FORM}),
        ("POST", COMPLETE, GREEDY, same_origin),
        ("GET", "/v1/models", None, rebound),
        ("GET", "/metrics", None, {**browser, "Sec-Fetch-Site": "cross-site"}),
    ]:
        reply = ask(server, path, body, headers, method)
        assert "--allowed-origins" in reply.error(403)
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert server.status()["counters"] == before

    preflight = ask(server, COMPLETE, None, {"Origin": PAGE}, "OPTIONS")
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
    replies = [preflight, *(ask(server, COMPLETE, b, {"Origin": PAGE}) for b in (GREEDY, {}))]
    allowed = [(r.status, r.headers["Access-Control-Allow-Origin"]) for r in replies]
    assert allowed == [(204, PAGE), (200, PAGE), (400, PAGE)]
    for headers in [
        {**browser, "Sec-Fetch-Site": "none"},
        {**browser, "Host": "app.example"},
        {"Host": "llm.default.svc", "User-Agent": "node", "Sec-Fetch-Mode": "cors"},
        {"Host": "gpu-7:8000", "User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"},
    ]:
        assert ask(server, "/v1/models", None, headers).status == 200


def test_bad_options_stop_the_server_before_it_loads(server):
    for words, flags in [
        ("--http: 0.0.0.0:0 is not a loopback address", ["--http", "0.0.0.0:0"]),
        ("--http: cannot listen", ["--http", api_address(server)]),
        ("one origin with no path", [*HTTP, "--allowed-origins", PAGE + "/"]),
    ]:
        ended = gramline("serve", DEMO, "--listen", "127.0.0.1:0", *flags)
        assert ended.returncode == 2 and words in ended.stderr, ended.stderr


def cached(to, token, **options):
    body = {"prompt": list(range(70)), "max_tokens": 1}
    usage = ask(to, COMPLETE, body, dict(bearing(token)), **options).json["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_tokens_are_needed_and_are_the_tenants_of_grpc(serve, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"{TOKEN}\n{SECOND_TOKEN}")
    server = serve(DEMO, *HTTP, "--token-file", tokens, "--allowed-origins", "*")
    gets = [(path, None) for path in ("/v1/models", "/metrics", "/version", "/health/../metrics")]
    posts = [(path, GREEDY) for path in (COMPLETE, TRANSCRIBE, "/tokenize", "/v1/responses")]
    for path, body in [*gets, *posts, (COMPLETE, b" " * (16 << 20))]:
        for headers in [{}, dict(bearing(TOKEN[:-1])), {"Authorization": TOKEN}]:
            reply = ask(server, path, body, headers)
            assert "token" in reply.error(401) and reply.headers["WWW-Authenticate"] == "Bearer"
    assert ask(server, "/health").status == 200
    preflight = ask(server, COMPLETE, None, {"Origin": PAGE}, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, "*")

    with connect(server.address) as channel:
        Client(channel, headers=bearing(TOKEN)).generate([{"prompt_ids": list(range(70))}])
    with contextlib.closing(connection_to(server)) as kept:
        assert [cached(kept, token) for token in (TOKEN, SECOND_TOKEN)] == [64, 0]
        tokens.write_text(SECOND_TOKEN)
        assert "reloaded" in reload(server)
        assert cached(kept, SECOND_TOKEN) == 64
        assert "not one of" in ask(kept, "/v1/models", None, dict(bearing(TOKEN))).error(401)
    assert TOKEN[:-1] not in server.stderr


def test_certificates_are_needed_and_are_reloaded(serve, keys, tmp_path):  # noqa: F811
    def showing(name):
        tls = ssl.create_default_context(cafile=keys / "ca.pem")
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        tls.set_alpn_protocols(["h2", "http/1.1"])
        if name:
            tls.load_cert_chain(keys / f"{name}.pem", keys / f"{name}.key")
        return tls

    shutil.copy(keys / "ca.pem", tmp_path / "ca")
    own = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    server = serve(DEMO, *HTTP, *own, "--tls-client-ca", tmp_path / "ca")
    assert ask(server, "/health", tls=showing(None)).status == 200
    assert "certificate" in ask(server, COMPLETE, b" " * (8 << 20), tls=showing(None)).error(401)
    for tls in (None, showing("stranger"), showing("expired")):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            ask(server, "/health", tls=tls)
    names = ("client", "server", "client")
    assert [cached(server, "", tls=showing(name)) for name in names] == [0, 0, 64]

    with contextlib.closing(connection_to(server, showing("client"))) as kept:
        assert ask(kept, COMPLETE, {**GREEDY, "stream": True}).body.endswith(b"[DONE]\n\n")
        assert kept.sock.selected_alpn_protocol() == "http/1.1"
        shutil.copy(keys / "other-ca.pem", tmp_path / "ca")
        assert "reloaded" in reload(server)
        assert "certificate" in ask(kept, "/v1/models").error(401)
    assert ask(server, "/v1/models", tls=showing("stranger")).status == 200
