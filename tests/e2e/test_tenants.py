"""Each credential has its own cached prefixes, and SIGHUP changes which credentials count."""

import json
import shutil
import signal

import grpc
import pytest
import tritonclient.grpc as triton
from grpc_client import SERVICE, Client, connect
from harness import DEMO, FIXTURES, TINY, wait_until
from test_access import (  # noqa: F401
    SECOND_TOKEN,
    TOKEN,
    UNAUTHENTICATED,
    UNAVAILABLE,
    bearing,
    channel_to,
    identity,
    keys,
    outcome,
)
from test_triton import GREEDY, PROMPT, tensors

PREFIX = {"prompt_ids": list(range(70)), "max_tokens": 1}
GETS_IN = grpc.StatusCode.INVALID_ARGUMENT  # since the message is malformed


def cached(client, **fields):
    return client.generate([{**PREFIX, **fields}])[0].usage.cached_tokens


@pytest.mark.parametrize("model", [TINY, FIXTURES / "qwen4-exp-tiny"], ids=["pages", "states"])
def test_tokens_and_salts_divide_the_cache(serve, keys, model):  # noqa: F811
    with connect(serve(model, "--token-file", keys / "tokens").address) as channel:
        clients = [Client(channel, headers=bearing(token)) for token in (TOKEN, SECOND_TOKEN)]
        scopes = [(client, salt) for salt in ("", "a", "a\0") for client in clients]
        assert [cached(client, cache_salt=salt) for client, salt in scopes] == [0] * 6
        assert [cached(client, cache_salt=salt) for client, salt in scopes] == [64] * 6


def test_certificates_divide_the_cache(serve, keys):  # noqa: F811
    server = serve(TINY, *identity(keys, "server"), "--tls-client-ca", keys / "ca.pem")
    seen = []
    for name in ("client", "server", "client", "server"):
        with channel_to(server, keys, name) as channel:
            seen.append(cached(Client(channel)))
    assert seen == [0, 0, 64, 64]


def test_tritons_calls_have_the_same_scopes(serve, keys):  # noqa: F811
    server = serve(DEMO, "--token-file", keys / "tokens")
    with connect(server.address) as channel, triton.InferenceServerClient(server.address) as stock:
        own = Client(channel, headers=bearing(TOKEN))

        def is_cached(token, **more):
            before = own.call("GetStatus").counters.cached_tokens
            inputs = tensors(PROMPT * 20, json.dumps({**GREEDY, **more}))
            stock.infer("any", inputs, headers=dict(bearing(token)))
            return own.call("GetStatus").counters.cached_tokens > before

        own.generate([{"prompt": PROMPT * 20, "max_tokens": 1}])
        assert [is_cached(SECOND_TOKEN), is_cached(TOKEN)] == [False, True]
        assert [is_cached(TOKEN, cache_salt="7") for _ in range(2)] == [False, True]


def reload(server):
    """Returns the line that it logs."""
    before = len(server.stderr)
    server.popen.send_signal(signal.SIGHUP)
    wait_until(
        lambda: "certificates" in server.stderr[before:] or server.returncode is not None,
        "a reload",
    )
    assert server.returncode is None
    return server.stderr[before:]


def attempt(channel, token):
    return outcome(channel, f"/{SERVICE}/GetStatus", bearing(token))


def test_a_hangup_reloads_tokens(serve, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(TOKEN)
    server = serve(DEMO, "--token-file", tokens, launcher=["nohup"])
    with connect(server.address) as channel, triton.InferenceServerClient(server.address) as stock:
        heard = []
        stock.start_stream(lambda result, error: heard.append(error), headers=dict(bearing(TOKEN)))
        stock.async_stream_infer("any", tensors())
        assert wait_until(lambda: heard, "an answer") == [None]

        tokens.write_text(f"{SECOND_TOKEN} and more")
        assert "keeping the old" in (line := reload(server)) and "one token a line" in line
        assert [attempt(channel, t) for t in (TOKEN, SECOND_TOKEN)] == [GETS_IN, UNAUTHENTICATED]

        tokens.write_text(SECOND_TOKEN)
        assert "reloaded" in reload(server)
        assert [attempt(channel, t) for t in (TOKEN, SECOND_TOKEN)] == [UNAUTHENTICATED, GETS_IN]
        stock.async_stream_infer("any", tensors())
        assert "not one of the server's" in str(wait_until(lambda: heard[1:], "a refusal")[0])


def test_a_hangup_reloads_certificates(serve, keys, tmp_path):  # noqa: F811
    def install(**files):
        for name, source in files.items():
            shutil.copy(keys / source, tmp_path / name)

    def attempt_anew(name):
        with channel_to(server, keys, name) as channel:
            return attempt(channel, "")

    install(cert="server.pem", key="server.key", ca="ca.pem")
    files = ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"]
    server = serve(TINY, *files, "--tls-client-ca", tmp_path / "ca")
    with channel_to(server, keys, "client") as channel:
        install(cert="client.pem", ca="other-ca.pem")
        assert "is not the key of" in reload(server)
        assert [attempt(channel, ""), attempt_anew("stranger")] == [GETS_IN, UNAVAILABLE]

        install(cert="server.pem")
        assert "reloaded" in reload(server)
        assert attempt(channel, "") == UNAUTHENTICATED
    assert [attempt_anew("stranger"), attempt_anew("client")] == [GETS_IN, UNAVAILABLE]

    install(cert="client.pem", key="client.key")  # which does not have the server's name
    assert "reloaded" in reload(server)
    assert attempt_anew("stranger") == UNAVAILABLE
