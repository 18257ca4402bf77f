"""Checkpoints with chat templates, and the ids that transformers gives for conversations."""

import json
import shutil
from pathlib import Path

from harness import BUILD, DEMO, FIXTURES, Process, as_batch, json_lines
from huggingface_hub import hf_hub_download, try_to_load_from_cache

CHAT = FIXTURES / "chat"
CHATML = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = ["longcat", "qwen", CHATML]
HELLO = [{"role": "user", "content": "Hello"}]


def cases_of(template):
    cases = json_lines((CHAT / "conversations.jsonl").read_text())
    return [case for case in cases if case["template"] == template]


def demo_with(folder, files):
    """The demo model with more files, each given as text, bytes or JSON."""
    for path in DEMO.iterdir():
        (folder / path.name).symlink_to(path)
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def folder_of(template, folder):
    if template == CHATML:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            path = try_to_load_from_cache(CHATML, name) or hf_hub_download(CHATML, name)
        return Path(path).parent
    shutil.copy(CHAT / "tokenizer_config.json", folder)
    return demo_with(folder, {"chat_template.jinja": (CHAT / f"{template}.jinja").read_bytes()})


def ask(folder, questions):
    """What the server's own code makes of requests, or of templates."""
    return Process([BUILD / "tests/prompts", folder], as_batch(questions)).succeed().results


BY_NAME = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
SHOWS_TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}"
GENERIC = {"tokenizer_class": "TokenizersBackend", "chat_template": SHOWS_TOKENS}
OLD_MAP = {"special_tokens_map.json": {"eos_token": {"content": "old"}}}
# The files in which transformers looks for a template and its tokens, and the text that results.
LAYOUTS = [
    ({"chat_template.jinja": "\ufeffsaved on\r\nWindows\r\n"}, "saved on\nWindows"),
    ({"chat_template.json": {"chat_template": "processor"}}, "processor"),
    ({"tokenizer_config.json": {"chat_template": BY_NAME}}, "plain"),
    (
        {"tokenizer_config.json": {"chat_template": "config"}, "chat_template.jinja": "file\n"},
        "file",
    ),
    ({"tokenizer_config.json": {**GENERIC, "bos_token": None, "image_token": "i"}}, "||i"),
    ({"tokenizer_config.json": {**GENERIC, "extra_special_tokens": {"image_token": "x"}}}, "||x"),
    ({"tokenizer_config.json": {**GENERIC, "eos_token": "new"}, **OLD_MAP}, "|old|"),
    (
        {"tokenizer_config.json": {**GENERIC, "eos_token": "new", "added_tokens_decoder": {}}}
        | OLD_MAP,
        "|new|",
    ),
]


# Tools in the Hermes style and thoughts, in few enough tokens for the demo model's context.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}Tool: {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
)
