"""Compare the server's prompts with transformers' for any chat templates that you have.

    python chat_survey.py BUILD TEMPLATE.jinja...

It prints each template that differs or is refused, then the totals, and fails if any differs.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from chat import CASES, FIXTURE, ROOT, load

# With "none", the server renders tools even if it does not know the model's format of calls.
ASKED = [case | {"tool_choice": "none"} for case in CASES]


def expected_ids(tokenizer: Any, case: dict[str, Any]) -> list[int] | None:
    options = {"add_generation_prompt": True, **case.get("chat_template_kwargs", {})}
    options["tools"] = case.get("tools")
    try:
        return list(tokenizer.apply_chat_template(case["messages"], **options)["input_ids"]) or None
    except Exception:  # a template can raise whatever Python can
        return None


def judge(build: str, tokenizer: Any, folder: str) -> tuple[str, str]:
    lines = "".join(json.dumps(case) + "\n" for case in ASKED)
    output = subprocess.check_output([Path(build, "tests/prompts"), folder], input=lines, text=True)
    verdict = "same", ""
    for case, answer in zip(ASKED, map(json.loads, output.splitlines()), strict=True):
        if answer.get("ids") != expected_ids(tokenizer, case):
            if "ids" in answer:
                return "different", json.dumps(case)
            verdict = "refused", answer["error"]
    return verdict


def main(build: str, *templates: str) -> int:
    tokenizer, totals = load("longcat"), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "launch/demo/model/tokenizer.json", folder)
        shutil.copy(FIXTURE / "tokenizer_config.json", folder)
        for path in templates:
            shutil.copy(path, Path(folder, "chat_template.jinja"))
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
            verdict, detail = judge(build, tokenizer, folder)
            totals[verdict] += 1
            if detail:
                print(Path(path).name, verdict, detail)
    print(dict(totals))
    return totals["different"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
