"""Output that is held to a schema, a choice, a regular expression or a grammar.

The demo model has never seen JSON, so only the masks can make it write some.
GRAMLINE_SCHEMA_MODEL names another model for the test of 300 requests, and
GRAMLINE_RANDOM_SCHEMAS is the number of random ones to try.
"""

import json
import os
import random
import re

import jsonschema
import psutil
import pytest
import test_emulated_gpu as emulated
from faults import workers_of
from grpc_client import Client, connect, join
from harness import DEMO, TINY, Server, as_batch, gramline, grid, is_alive, wait_until
from schemas import (
    BOUNDED,
    DIGIT,
    UNBOUNDED,
    Event,
    Owner,
    random_pattern,
    random_schema,
    record,
    string,
)

EOS = 2
PLAIN = [*grid(1, 1), "--threads", 1, "--draft", "off"]


def with_schema(schema, **fields):
    described = {"name": "answer", "schema": schema, "strict": True}
    response_format = {"type": "json_schema", "json_schema": described}
    return {"prompt": "Write it in JSON:\n", "response_format": response_format, **fields}


def with_outputs(**outputs):
    return {"prompt": "And he said", "max_tokens": 40, "seed": 1, "structured_outputs": outputs}


def assert_valid(result, schema):
    assert result.get("finish_reason") == "stop", (schema, result)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    jsonschema.validate(json.loads(result["text"]), schema, format_checker=checker)


@pytest.fixture(scope="module")
def server():
    with Server(DEMO, *PLAIN) as running:
        yield running


def grammar_processes(server):
    """Those that gramline-grammar has forked."""
    family = psutil.Process(server.popen.pid).children()
    parents = [child for child in family if child.name() == "gramline-grammar"]
    return {child for parent in parents for child in parent.children() if is_alive(child)}


def test_300_samples_over_30_schemas_end_valid_or_say_length(server, serve):
    if model := os.environ.get("GRAMLINE_SCHEMA_MODEL"):
        server = serve(model, "--device", "cpu", "--max-context", 512)
    schemas = BOUNDED | UNBOUNDED
    cases = [(name, seed) for name in schemas for seed in range(10)]
    requests = [
        with_schema(schemas[name], temperature=1 + seed % 2, seed=seed, top_k=-1, top_p=1)
        | {"max_tokens": 480 if name in BOUNDED else 60}
        for name, seed in cases
    ]
    results = server.generate(requests)
    assert len(schemas) == 30 and len(results) == 300
    cut = 0
    for (name, _), result in zip(cases, results, strict=True):
        if name in UNBOUNDED and result.get("finish_reason") == "length":
            assert result["usage"]["completion_tokens"] == 60
            cut += 1
            continue
        assert_valid(result, schemas[name])
        if name in ("pydantic union", "pydantic formats"):
            (Owner if name == "pydantic union" else Event).model_validate_json(result["text"])
    print(f"{300 - cut} valid, {cut} cut")
    assert 0 < cut < 10 * len(UNBOUNDED)


def test_a_random_schema_is_refused_or_enforced(server):
    count = int(os.environ.get("GRAMLINE_RANDOM_SCHEMAS", 60))
    schemas = [random_schema(random.Random(seed)) for seed in range(count)]
    schemas += [string(pattern=f"^{random_pattern(random.Random(i))}$") for i in range(count)]
    cases = [(schema, seed) for schema in schemas for seed in range(3)]
    requests = [
        with_outputs(json=schema, disable_any_whitespace=True) | {"temperature": 2, "seed": seed}
        for schema, seed in cases
    ]
    results = server.submit([r | {"max_tokens": 20} for r in requests]).wait().results
    for (schema, _), result in zip(cases, results, strict=True):
        if "error" in result:
            assert result["error"]["code"] == "INVALID_ARGUMENT", schema
        elif result["finish_reason"] != "length":
            assert_valid(result, schema)
    assert sum(result.get("finish_reason") == "stop" for result in results) > len(cases) / 4


def test_choices_expressions_and_grammars(server):
    lured = {"logit_bias": {token_of("a"): 100}}
    cases = [
        (with_outputs(choice=["a.b", "(c|d)", "\u00e9\n"]), r"a\.b|\(c\|d\)|\u00e9\n"),
        (with_outputs(choice=[""]), ""),
        (with_outputs(regex=r"\d{2}\@[x-z]{3}"), r"\d{2}@[x-z]{3}"),
        (with_outputs(grammar='root ::= "(" digit ")"\ndigit ::= [0-9]'), r"\(\d\)"),
        (with_outputs(grammar='start: "SELECT " C\nC: "id" | "name"'), "SELECT (id|name)"),
        (with_outputs(json=string(pattern="x(~a{1,2})?")) | lured, '"x(~a{1,2})?"'),
        (with_outputs(json=json.dumps(DIGIT)), r"\d"),
        (
            with_outputs(json=record(a=DIGIT), disable_any_whitespace=True),
            r'\{\s?"a"\s?:\s?\d\s?\}',
        ),
    ]
    for result, (_, pattern) in zip(server.generate([c[0] for c in cases]), cases, strict=True):
        assert re.fullmatch(pattern, result["text"]) and result["finish_reason"] == "stop", result
    asked = {"prompt": "And", "max_tokens": 3, "seed": 1}
    kinds = [{}, *({"response_format": {"type": kind}} for kind in ("text", "json_object"))]
    free, text, some_object = server.generate([asked | kind for kind in kinds])
    assert text["text"] == free["text"] and some_object["text"].startswith("{")


def token_of(text):
    return json.loads((DEMO / "tokenizer.json").read_text())["model"]["vocab"][text]


def test_the_format_wins_over_biases_and_stops(server):
    word = with_outputs(regex="a{1,9}")
    lured = {"logit_bias": {token_of("\u0120"): 100, token_of("\u0109"): 100}, "max_tokens": 200}
    lure = {token_of("~"): 100}
    eager = {"logit_bias": {EOS: 100}}
    requests = [
        with_schema(record(a=DIGIT), **lured),
        word | eager,
        word | eager | {"min_tokens": 4},
        word | {"min_tokens": 30},
        word | {"ignore_eos": True, "logit_bias": {EOS: 100}},
        with_outputs(regex="[~|]") | {"suppress_tokens": [token_of("~")], "logit_bias": lure},
        with_outputs(regex="~") | {"stop_token_ids": [token_of("~")]},
    ]
    spaced, short, least, most, endless, other, stuck = server.submit(requests).wait().results
    assert_valid(spaced, record(a=DIGIT))
    assert max(map(len, re.findall(r"\s+", spaced["text"]))) == 16
    assert short["token_ids"][1:] == [EOS] and least["token_ids"][4:] == [EOS]
    for result in most, endless:
        assert (result["text"], result["finish_reason"]) == ("a" * 9, "stop")
    assert other["text"] == "|"
    assert "cannot go on" in stuck["error"]["message"]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


DOUBLING = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(25)}
REFUSED = [
    (with_schema(record(a=record(b={"not": DIGIT}))), 'properties.b: the keyword "not"'),
    (with_schema({"if": DIGIT, "then": DIGIT}), '"if"'),
    (with_schema(string(maxlength=3)), '"maxlength"'),
    (with_schema({"type": "text"}), "type has a value"),
    (with_schema(string(maxLength=-1)), "maxLength"),
    (with_schema({"items": DIGIT, "uniqueItems": True}), "uniqueItems"),
    (with_schema({"type": "number", "multipleOf": 0.1}), "multipleOf"),
    (with_schema({"type": "integer", "minimum": 3, "multipleOf": 2}), "multipleOf"),
    (with_schema({"minimum": 2, "maximum": 1}), "minimum"),
    (with_schema(string(format="colour")), 'format "colour"'),
    (with_schema(string(format="uuid", maxLength=9)), "maxLength"),
    (with_schema(string(pattern="a+b+", maxLength=9)), "maxLength"),
    (with_schema(string(pattern="(?!a).")), "Lookahead"),
    (with_schema(string(pattern="[a")), "egex"),
    (with_schema({"enum": ["a", "bb"], "minLength": 2}), "minLength"),
    (with_schema({"oneOf": [DIGIT, {"type": "number"}]}), "oneOf"),
    (with_schema({"allOf": [record(a=DIGIT), {"additionalProperties": False}]}), "allOf"),
    (with_schema({"$ref": "other.json"}), "$ref"),
    (with_schema({"$ref": "#/$defs/none"}), "$ref"),
    (with_schema({"$ref": "#"}), "circle"),
    (with_schema(nested(200)), "deep"),
    (with_schema({"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d25": {}}}), "too large"),
    (with_schema({"enum": ["a" * 99999], "anyOf": [{}] * 99}), "200000 keywords"),
    (with_schema({"properties": {"a" * 99999: {}}, "anyOf": [{}] * 99}), "200000 keywords"),
    (with_outputs(regex="(a"), "parenthesis"),
    (with_outputs(regex="(" * 100000 + "a" + ")" * 100000), "structured_outputs: "),
    (with_schema(string(pattern="(" * 200000 + "a" + ")" * 200000)), "too deep"),
    (with_outputs(regex=""), "structured_outputs: Invalid"),
    (with_outputs(grammar="root ::= other"), "other"),
    (with_outputs(choice=[]), "choice"),
    (with_outputs(choice=["a"], regex="a"), "just one"),
    (with_outputs(regex="a", whitespace_pattern=" "), "whitespace_pattern"),
    (with_outputs(regex="a") | with_schema(DIGIT), "not both"),
    ({"prompt": "a", "response_format": {"type": "xml"}}, "response_format: type"),
]


def test_a_bad_format_fails_alone_and_names_the_cause(server):
    """The deepest pattern crashes its compiler."""
    requests = [request for request, _ in REFUSED] + [with_schema(DIGIT)]
    *failures, good = server.submit(requests).wait().results
    for result, (_, cause) in zip(failures, REFUSED, strict=True):
        assert result.get("error", {}).get("code") == "INVALID_ARGUMENT", (cause, result)
        assert cause in result["error"]["message"]
    assert_valid(good, DIGIT)
    request = {"prompt_ids": [1], "structured_outputs": {"regex": "a"}}
    assert (
        "tokenizer.json" in gramline("run", TINY, "--input", "-", stdin=as_batch([request])).stdout
    )


def test_a_format_that_is_slow_to_compile_or_to_match_fails_alone(serve):
    server = serve(DEMO, *PLAIN, env={"GRAMLINE_GRAMMAR_MILLISECONDS": "400"})
    large = record(**{f"p{i}": string(pattern=f".{{{1 + i % 90}}}{i}") for i in range(3000)})
    ambiguous = "root ::= x [\\x00]\nx ::= x x x | x x | [a-z ]"
    requests = [with_schema(large), with_outputs(grammar=ambiguous) | {"max_tokens": 400}]
    compiling, matching, good = server.submit([*requests, with_schema(DIGIT)]).wait().results
    assert "too slow" in compiling["error"]["message"]
    assert "too much time" in matching["error"]["message"]
    assert_valid(good, DIGIT)


def test_a_grammar_is_compiled_once_for_each_salt_and_again_if_it_is_killed(server):
    request = with_outputs(regex="cached [0-9]")
    before = grammar_processes(server)
    first, *_ = server.generate([request] * 3)
    (process,) = grammar_processes(server) - before
    server.generate([request, request | {"cache_salt": "other"}])
    assert len(grammar_processes(server) - before) == 2
    process.kill()
    wait_until(lambda: not is_alive(process), "the process to end")
    assert server.generate([request])[0]["text"] == first["text"]


MIXED = [
    request | {"max_tokens": 70, "seed": i, "logprobs": 1, "temperature": i % 3 / 2}
    for i, request in enumerate(
        [
            *(with_schema(BOUNDED[name]) for name in ("pydantic union", "dates", "list")),
            with_schema(UNBOUNDED["text"], repetition_penalty=1.2),
            with_outputs(regex="( the king of Israel,){9}"),
            with_outputs(regex="[a-zA-Z ,.]+") | {"min_tokens": 20},
            with_outputs(regex="( and the Lord){3}") | {"ignore_eos": True},
            {"prompt": "In the beginning"},
        ]
        * 2
    )
]


def bits(results):
    return [result | {"usage": None} for result in results]


@pytest.fixture(scope="module")
def expected(server):
    return bits(server.generate(MIXED))


@pytest.mark.parametrize(
    ("flags", "overlap"),
    [
        ([*grid(1, 1), "--draft", "mtp", "--draft-tokens", 3], "1"),
        ([*grid(1, 1), "--draft", "lookup", "--draft-tokens", 7, "--kv-tokens", 256], "0"),
        ([*grid(1, 1, 2), "--draft", "mtp", "--draft-tokens", 1], "1"),
    ],
    ids=["overlapped", "preempted", "tensor-parallel"],
)
def test_drafts_overlap_and_preemption_give_the_same_bits(serve, expected, flags, overlap):
    server = serve(DEMO, *flags, env={"GRAMLINE_OVERLAP": overlap})
    assert bits(server.generate(MIXED)) == expected
    counters = server.status()["counters"]
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]
    assert counters["preemptions"] > 0 or "--kv-tokens" not in flags


def test_a_grid_that_loses_a_worker_gives_the_same_bits(serve, expected):
    server = serve(DEMO, *grid(2, 2), "--draft", "mtp", "--draft-tokens", 2)
    client = Client(connect(server.address))
    victim = workers_of(server)[-1]
    call = client.call("Generate", requests=[as_message(request) for request in MIXED * 2])
    first = next(call)
    victim.kill()
    results = join([first, *call])
    assert [list(r.token_ids) for r in results] == [r["token_ids"] for r in expected * 2]
    assert bits(server.generate(MIXED)) == expected
    assert server.status()["counters"]["restarts"] == 1


def as_message(request):
    texts = ("response_format", "structured_outputs")
    return {key: json.dumps(value) if key in texts else value for key, value in request.items()}


@emulated.pytestmark
def test_an_emulated_gpu_masks_after_replaying_a_graph():
    requests = [with_outputs(regex="[0-9]{3}"), {"prompt": "And", "max_tokens": 7}]
    flags = ["--workers", 1, "--draft", "mtp", "--draft-tokens", 1]
    masked, _ = emulated.run(DEMO, requests, *flags).succeed().results
    assert re.fullmatch("[0-9]{3}", masked["text"]) and masked["finish_reason"] == "stop"
