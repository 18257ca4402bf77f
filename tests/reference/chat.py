"""Write the ids that transformers' apply_chat_template gives for some conversations.

    python chat.py > ../fixtures/chat/conversations.jsonl

The templates beside that file use the demo model's tokenizer. SmolLM2 brings its own of both.
Needs transformers 5.17 or later.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
FIXTURE = ROOT / "tests/fixtures/chat"
CHATML = "HuggingFaceTB/SmolLM2-135M-Instruct"


def talk(*turns: str) -> list[dict[str, Any]]:
    """Each turn is a role's first letter, and then its text."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[turn[0]], "content": turn[1:]} for turn in turns]


THOUGHT = "a<think>\nLet me see.\n</think>\n\nThe king."
CALL = {"function": {"name": "weather", "arguments": {"city": "Zürich <b>", "days": [1, 2.5]}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "It's <hot> & 晴"}}
PROPERTIES = {
    "city": {"type": "string", "description": 'A "town"\tor city.'},
    "days": {"type": "array", "items": {"type": "number", "maximum": 0.1}},
    "hot": {"type": ["boolean", "null"], "default": None},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TYPED_TOOL = {
    "type": "function",
    "function": {"name": "forecast", "description": "", "parameters": PARAMETERS},
}
TYPED_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "forecast", "arguments": {"city": "a\nb", "hot": True, "days": 1e-7}},
}
CASES: list[dict[str, Any]] = [
    {"messages": talk("uHello")},
    {"messages": talk("sBe brief.", "uWhat is 2+2?")},
    {"messages": talk("s", "u")},
    {"messages": talk("u \n Who?\u3000\x1f", THOUGHT, "uAnd then?\r\n", "a\tNothing. ", "uWhy?")},
    {"messages": talk("uWho?", THOUGHT)},
    {"messages": talk("u你好 👩‍👧 cafe\u0301 nul\0 {{ x }} {% y %} %s <b> [x]")},
    {"messages": talk("uHi", "sLate.", "uHi")},
    {"messages": talk("sAlone.")},
    {"messages": talk("uHi"), "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": talk("uHi", "aHo", "uHi"), "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": talk("uHi", "aHo"), "chat_template_kwargs": {"add_generation_prompt": False}},
    {
        "messages": [*talk("uWarm?"), {**talk("a")[0], "tool_calls": [CALL]}, *talk("tYes")],
        "tools": [TOOL],
    },
    {
        "messages": [
            *talk("sBe brief.", "uWarm?"),
            {**talk("aWait.")[0], "reasoning_content": "Ask.", "tool_calls": [TYPED_CALL]},
            {**talk('t{"é": 1}')[0], "tool_call_id": "call12345", "name": "forecast"},
        ],
        "tools": [TYPED_TOOL],
    },
]


def load(template: str) -> Any:
    if template == CHATML:
        return AutoTokenizer.from_pretrained(template)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "launch/demo/model/tokenizer.json", folder)
        shutil.copy(FIXTURE / "tokenizer_config.json", folder)
        shutil.copy(FIXTURE / f"{template}.jinja", Path(folder, "chat_template.jinja"))
        return AutoTokenizer.from_pretrained(folder)


def main() -> None:
    for template in ("longcat", "qwen", CHATML):
        tokenizer = load(template)
        for case in CASES:
            options = {"add_generation_prompt": True, **case.get("chat_template_kwargs", {})}
            try:
                encoded = tokenizer.apply_chat_template(
                    case["messages"], tools=case.get("tools"), **options
                )
                outcome = {"ids": encoded["input_ids"]}
            except TemplateError as error:
                outcome = {"error": str(error)}
            print(json.dumps({"template": template, "request": case, **outcome}))


if __name__ == "__main__":
    main()
