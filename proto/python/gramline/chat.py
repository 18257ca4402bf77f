"""Renders a checkpoint's own chat template, as transformers' apply_chat_template does."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn, NotRequired, Self, TypedDict

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from . import tracing
from .types import Error, ModelInfo

STANDARD_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class Prompt(TypedDict):
    """The fields of a request that send rendered text as it is."""

    prompt: str
    add_special_tokens: bool
    user_spans: NotRequired[list[int]]
    assistant_spans: NotRequired[list[int]]


class ChatTemplate:
    """A template is a program from the checkpoint, so it runs in Jinja2's sandbox.

    `source` is one template, or several by name, of which "default" and "tool_use" are used.
    Reading one of `unknown_tokens` fails, unless a variable gives it.
    """

    def __init__(
        self,
        source: str | Mapping[str, str],
        special_tokens: Mapping[str, str] | None = None,
        unknown_tokens: Iterable[str] = (),
    ) -> None:
        self._sources = {"default": source} if isinstance(source, str) else dict(source)
        if not self._sources:
            raise Error("NOT_FOUND", "the model has no chat template that can be read")
        self._variables: dict[str, Any] = {
            name: jinja2.StrictUndefined(f"the checkpoint does not say what {name} is; pass it")
            for name in unknown_tokens
        }
        self._variables.update(special_tokens or {})

    @classmethod
    def from_model_info(cls, info: ModelInfo) -> Self:
        config = json.loads(info.chat_config or "{}")
        tokens = config.get("special_tokens"), config.get("unknown_tokens", ())
        return cls(config.get("templates", {}), *tokens)

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Self:
        config = _read_json(Path(folder, "tokenizer_config.json"))
        if "added_tokens_decoder" not in config:  # as in older checkpoints
            config |= _read_json(Path(folder, "special_tokens_map.json"))
        files = {
            "default": Path(folder, "chat_template.jinja"),
            "tool_use": Path(folder, "additional_chat_templates/tool_use.jinja"),
        }
        texts = {name: path.read_text("utf-8-sig") for name, path in files.items() if path.exists()}
        source = texts or config.get("chat_template")
        source = source or _read_json(Path(folder, "chat_template.json")).get("chat_template") or {}
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        return cls(source, _special_tokens(config), _unknown_tokens(config))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """`tools` are JSON schemas. Other keywords, such as enable_thinking, become variables."""
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise Error("NOT_FOUND", "the model has no default chat template")
        if variables.get("continue_final_message"):
            raise Error("INVALID_ARGUMENT", "continue_final_message is not supported")
        given = {"messages": messages, "tools": tools, "documents": None}
        try:
            return _compile(self._sources[name]).render(
                self._variables | given | variables, add_generation_prompt=add_generation_prompt
            )
        except Exception as fault:  # a template can raise whatever Python can
            raise Error("INVALID_ARGUMENT", f"the chat template failed: {fault}") from fault

    def prompt(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Prompt:
        """For client.generate(**template.prompt(messages, tools=tools)).

        Unlike render's text alone, it tells the server which parts the template did not write, so
        that the text of control tokens stays text there.
        """
        plain = self.render(messages, **options)
        tokens = {n: v for n, v in options.items() if n in STANDARD_TOKENS or n in self._variables}
        disguise = tracing.Disguise(plain, self._variables | tokens)
        turns = [
            disguise.put_on(m, "assistant" if m.get("role") in ("assistant", "system") else "user")
            for m in messages
        ]
        outer = tracing.current.set(disguise)
        try:
            traced = self.render(turns, **disguise.put_on(options, "user") | tokens)
        finally:
            tracing.current.reset(outer)
        if traced.translate(disguise.originals) != plain:
            raise Error(
                "INVALID_ARGUMENT",
                "the chat template changes this conversation's brackets in a way that cannot be "
                "followed; if all of its text is trusted, send render()'s as the prompt",
            )
        prompt: Prompt = {"prompt": plain, "add_special_tokens": False}
        if spans := disguise.spans(traced, "user"):
            prompt["user_spans"] = spans
        if spans := disguise.spans(traced, "assistant"):
            prompt["assistant_spans"] = spans
        return prompt


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _unknown_tokens(config: dict[str, Any]) -> list[str]:
    """Where the files are silent, a model's own tokenizer class may have a default."""
    kind = config.get("tokenizer_class") or ""
    if "PreTrainedTokenizer" in kind or kind == "TokenizersBackend":
        return []
    return [name for name in STANDARD_TOKENS if name not in config]


class _GenerationTag(Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return tracing.restore_escapes(text) if ensure_ascii else text


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = tracing.TracingSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    functions = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return sandbox.from_string(sandbox.prepare(source), globals=functions)
