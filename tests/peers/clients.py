"""Run the clients that vLLM's users have against two stages, unchanged but for the base URL.

    clients.py MODEL [--only CHECK...] [--tools MODEL] [--speech MODEL RECORDING WORDS]

MODEL is a chat model's folder, such as SmolLM2-135M-Instruct's. --tools needs a model that calls
tools, and --speech a speech model, a recording and some words that are said in it. Install openai,
langchain-openai, guidellm and lm_eval[api] beside torch and transformers.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
from servers import Server, gramline, guidellm
from timing import PRIVATE, Load

QUESTION = "What is the capital of France?"
ORDER = "Order 17 is two blue mugs. Which colour are they?"
WEATHER = "What is the weather in Paris today?"
# The last few are hard for a small model, so that a score is not simply full marks.
QUIZ = [
    ("Bees make", "honey", "bread", "glass"),
    ("The opposite of hot is", "cold", "tall", "wet"),
    ("A young cat is called a", "kitten", "puppy", "calf"),
    ("The capital of Japan is", "Tokyo", "Lima", "Oslo"),
    ("The café served crème", "brûlée", "granite", "Tuesday"),
    ("The day before Monday is", "Sunday", "Tuesday", "Friday"),
    ("Seventeen minus nine equals", "eight", "nine", "seven"),
    ("The capital of Burkina Faso is", "Ouagadougou", "Bamako", "Niamey"),
    ("The fourth letter of the word planet is", "n", "a", "e"),
    ("A spider has this many legs:", "eight", "four", "six"),
]
LOGPROB_TOLERANCE = 1e-3


class Order(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    is_mug: bool


class Weather(pydantic.BaseModel):
    """Gives today's weather in a city."""

    city: str


def sdk_of(server: Server) -> Any:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat_model_of(server: Server) -> Any:
    from langchain_openai import ChatOpenAI

    address = {"base_url": f"{server.url}/v1", "api_key": "none"}
    return ChatOpenAI(model="m", temperature=0, max_completion_tokens=48, **address)


def check_sdk(server: Server, _: Path) -> str:
    sdk, asked = sdk_of(server), {"model": "m", "temperature": 0}
    chat = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 16, **asked}
    text = sdk.chat.completions.create(**chat).choices[0].message.content
    chunks = sdk.chat.completions.create(**chat, stream=True)
    assert "Paris" in text and "".join(c.choices[0].delta.content for c in chunks) == text
    assert sdk.responses.create(input=QUESTION, max_output_tokens=16, **asked).output_text == text
    messages = [{"role": "user", "content": ORDER}]
    parsed = sdk.chat.completions.parse(messages=messages, response_format=Order, **asked)
    order = sdk.responses.parse(input=ORDER, text_format=Order, **asked).output_parsed
    assert isinstance(order, Order) and order == parsed.choices[0].message.parsed
    assert [model.id for model in sdk.models.list()] == ["m"]
    return f"{text!r}, {order!r}"


def check_langchain(server: Server, _: Path) -> str:
    from langchain_openai import OpenAI

    model = chat_model_of(server)
    reply = model.invoke(QUESTION)
    assert "Paris" in reply.content and reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in model.stream(QUESTION)) == reply.content
    assert model.model_copy(update={"use_responses_api": True}).invoke(QUESTION).text == reply.text
    order = model.with_structured_output(Order).invoke(ORDER)
    assert isinstance(order, Order)
    plain = OpenAI(model="m", base_url=f"{server.url}/v1", api_key="none", temperature=0)
    assert "five" in plain.invoke("one, two, three, four,", max_tokens=4)
    return f"{reply.content!r}, {order!r}"


def check_guidellm(server: Server, model: Path) -> str:
    metrics = guidellm(server, model, Load(8, 16, 8), users=4, seed=0)
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0
    return f"{metrics['request_totals']}"


def evaluate(kind: str, **model_args: object) -> dict[str, Any]:
    """Run the quiz twice over: by ranking its choices, and by generating its answers."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    with tempfile.TemporaryDirectory() as folder:
        rows = [{"text": text, "choices": choices, "answer": 0} for text, *choices in QUIZ]
        Path(folder, "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"data_files": {"test": f"{folder}/quiz.jsonl"}, "cache_dir": folder}
        shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        shared["doc_to_text"] = "text"
        ranked = {"task": "ranked", "output_type": "multiple_choice", "doc_to_choice": "choices"}
        generated = {
            "task": "generated",
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
        }
        tasks = [{**shared, **ranked, "doc_to_target": "answer"}, {**shared, **generated}]
        manager = TaskManager(include_defaults=False)
        report: dict[str, Any] = lm_eval.simple_evaluate(
            kind, model_args, tasks, batch_size=4, task_manager=manager, bootstrap_iters=0
        )
    return report


def check_lm_eval(server: Server, model: Path) -> str:
    url = f"{server.url}/v1/completions"
    tokenizer = {"tokenizer": str(model), "tokenizer_backend": "huggingface"}
    ours = evaluate("local-completions", model="m", base_url=url, **tokenizer)
    theirs = evaluate("hf", pretrained=str(model), dtype="float32", device="cpu")
    assert ours["results"] == theirs["results"], (ours["results"], theirs["results"])

    def answers(report: dict[str, Any], task: str) -> list[Any]:
        return [each for sample in report["samples"][task] for each in sample["filtered_resps"]]

    assert answers(ours, "generated") == answers(theirs, "generated")
    pairs = list(zip(answers(ours, "ranked"), answers(theirs, "ranked"), strict=True))
    assert len(pairs) == 3 * len(QUIZ) and all(our[1] == their[1] for our, their in pairs)
    gaps = [abs(our[0] - their[0]) for our, their in pairs]
    assert all(gap < LOGPROB_TOLERANCE for gap in gaps), gaps
    scores = ours["results"]["ranked"]["acc,none"], ours["results"]["generated"]["exact_match,none"]
    return f"both score {scores}; log-likelihoods differ by {max(gaps):.1e} at most"


def check_tools(server: Server) -> str:
    asked = {"model": "m", "temperature": 0, "max_tokens": 48}
    asked["tools"] = [openai.pydantic_function_tool(Weather, name="weather")]
    chat, messages = sdk_of(server).chat.completions, [{"role": "user", "content": WEATHER}]
    with chat.stream(messages=messages, **asked) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Paris"), call
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}]
    # SmolLM2 has learnt to call tools, but reads a result only when it is asked about it.
    messages.append({"role": "user", "content": "So how many degrees is it? Give the number."})
    answer = chat.create(messages=messages, tool_choice="none", **asked).choices[0].message
    assert "23" in (answer.content or ""), answer
    (same,) = chat_model_of(server).bind_tools(asked["tools"]).invoke(WEATHER).tool_calls
    assert (same["name"], same["args"]) == ("weather", {"city": "Paris"})
    return f"{call.function.arguments}, then {answer.content!r}"


def check_speech(server: Server, recording: Path, words: str) -> str:
    text = sdk_of(server).audio.transcriptions.create(model="m", file=recording).text
    assert words.lower() in text.lower(), text
    return repr(text)


def main() -> None:
    checks = {
        "sdk": check_sdk,
        "langchain": check_langchain,
        "guidellm": check_guidellm,
        "lm_eval": check_lm_eval,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--gramline", default="build/gramline")
    parser.add_argument("--only", nargs="*", choices=list(checks), default=list(checks))
    parser.add_argument("--tools", type=Path, metavar="MODEL")
    parser.add_argument("--speech", nargs=3, metavar=("MODEL", "RECORDING", "WORDS"))
    args = parser.parse_args()
    os.environ.update(PRIVATE)
    if args.only:
        with gramline(args.gramline, args.model, "--stages", 2, "--dtype", "f32") as server:
            for name in args.only:
                print(f"{name}: {checks[name](server, args.model)}", flush=True)
    if args.tools:
        with gramline(args.gramline, args.tools, "--stages", 2) as server:
            print(f"tools: {check_tools(server)}", flush=True)
    if args.speech:
        model, recording, words = args.speech
        with gramline(args.gramline, model, "--stages", 2) as server:
            print(f"speech: {check_speech(server, Path(recording), words)}")


if __name__ == "__main__":
    main()
