"""Converts between the types that users see and protobuf's messages."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from . import types
from .types import Error, Message, Request, ToolCall

_descriptors = resources.files(__package__).joinpath("inference.binpb").read_bytes()
_classes = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(_descriptors).file
)


def message_class(name: str) -> Any:
    return _classes[f"gramline.v1.{name}"]


def _json_text(value: Any) -> str:
    """The .proto has no type for any JSON value, so such a field crosses the wire as text."""
    if isinstance(value, str):
        return value
    return json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _plain_call(given: ToolCall | Mapping[str, Any]) -> dict[str, Any]:
    call = asdict(given) if isinstance(given, ToolCall) else given
    name, arguments = call["function"]["name"], _json_text(call["function"]["arguments"])
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id"), "type": call.get("type"), "function": function}


def _plain_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """A reply that OpenAI's client saved has such keys as "refusal": None."""
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain.pop("reasoning"))
    if unknown := plain.keys() - Message.__annotations__:
        raise ValueError(f'the server takes no "{min(unknown)}"; render it with chat_template()')
    content = plain.get("content", "") if message["role"] == "assistant" else message["content"]
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content)
    calls = [_plain_call(call) for call in plain.get("tool_calls", ())]
    return plain | {"content": content, "tool_calls": calls}


def _to_wire(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value]
    if name == "messages":
        return [_plain_message(message) for message in value]
    if name == "chat_template_kwargs":
        return json.dumps(dict(value))
    if name in ("tools", "tool_choice", "response_format", "structured_outputs"):
        return _json_text(value)
    if name == "logit_bias":
        return {int(token): bias for token, bias in value.items()}
    if name == "audio":
        is_data = isinstance(value, bytes | bytearray | memoryview)
        return bytes(value) if is_data else Path(value).read_bytes()
    return value


def _is_typo(word: str, known: str) -> bool:
    """Short words must match exactly: top_a is not top_p, and speed is not seed."""
    if min(len(word), len(known)) < 5:
        return word == known
    forms = (
        {text, *(text[:i] + text[i + 1 :] for i in range(len(text)))} for text in (word, known)
    )
    return bool(set.intersection(*forms))


def _hint(name: str, fields: Iterable[str]) -> str:
    words = name.lower().split("_")
    for field in fields:
        known = field.split("_")
        is_typo = len(words) == len(known) and all(map(_is_typo, words, known))
        if is_typo or "".join(words) == "".join(known):
            return f'; did you mean "{field}"?'
    return ""


def encode(request: Request) -> Any:
    """Results are matched by position, so the id stays here."""
    kind = message_class("Request")
    if not isinstance(request, Mapping):
        raise Error("INVALID_ARGUMENT", 'a request must be a dict, such as {"prompt": "Hello"}')
    message = kind()
    for name, value in request.items():
        if name not in kind.DESCRIPTOR.fields_by_name:
            hint = _hint(str(name), kind.DESCRIPTOR.fields_by_name)
            raise Error("INVALID_ARGUMENT", f'unknown field "{name}"{hint}')
        try:
            if name != "id" and value is not None:
                message.MergeFrom(kind(**{name: _to_wire(name, value)}))
        except KeyError as fault:
            raise Error("INVALID_ARGUMENT", f"{name}: {fault} is missing") from None
        except (AttributeError, OSError, OverflowError, TypeError, ValueError) as fault:
            raise Error("INVALID_ARGUMENT", f"{name}: {fault}") from None
    return message


def _from_wire(value: Any) -> Any:
    if isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    return decode(value) if hasattr(value, "ListFields") else [_from_wire(item) for item in value]


def decode(message: Any) -> Any:
    name = message.DESCRIPTOR.name
    if name == "Error":
        return Error(message.code, message.message)
    fields = {field.name: _from_wire(value) for field, value in message.ListFields()}
    if name == "Request":
        return fields
    decoded = getattr(types, "Result" if name == "Update" else name, SimpleNamespace)()
    vars(decoded).update(fields)
    return decoded
