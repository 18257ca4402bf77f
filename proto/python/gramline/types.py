"""The messages of inference.proto as plain Python, under the same names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NotRequired, TypedDict


class Error(Exception):
    """`code` is the name of a gRPC status, such as "INVALID_ARGUMENT"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass
class FunctionCall:
    """`arguments` is the text of a JSON object."""

    name: str = ""
    arguments: str = ""


@dataclass
class ToolCall:
    id: str = ""
    type: str = "function"
    function: FunctionCall = field(default_factory=FunctionCall)
    index: int = 0


class Message(TypedDict):
    role: str
    content: NotRequired[str | Sequence[Mapping[str, str]] | None]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[Sequence[ToolCall | Mapping[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


class Request(TypedDict, total=False):
    """The fields of a line in a batch file. `audio` is a path, or the bytes of a file."""

    id: str | int
    prompt: str
    prompt_ids: Sequence[int]
    messages: Sequence[Message]
    chat_template_kwargs: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any]
    parallel_tool_calls: bool
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    separate_reasoning: bool
    truncate_prompt_tokens: int
    add_special_tokens: bool
    user_spans: Sequence[int]
    assistant_spans: Sequence[int]
    audio: bytes | str | os.PathLike[str]
    attention: str
    max_tokens: int
    fill_context: bool
    ignore_eos: bool
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    min_tokens: int
    min_length: int
    max_length: int
    skip_special_tokens: bool
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | Mapping[str, float]
    suppress_tokens: Sequence[int]
    begin_suppress_tokens: Sequence[int]
    logprobs: int
    prompt_logprobs: int
    return_prompt_token_ids: bool
    adapter: str
    cache_salt: str


@dataclass
class Alternatives:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass
class Word:
    word: str = ""
    start: float = 0.0
    end: float = 0.0


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass
class Result:
    """A request's result, or the next piece of it. The prompt's lists start at its second token."""

    index: int = 0
    id: str | int = ""
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[Alternatives] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[Alternatives] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    # These come with the last piece.
    finish_reason: str = ""
    usage: Usage = field(default_factory=Usage)
    error: Error | None = None
    attention: str = ""
    duration: float = 0.0
    system_fingerprint: str = ""
    prompt_token_ids: list[int] = field(default_factory=list)
    # These are taken out of `text`, and come in any piece. Each call comes whole.
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def as_message(self) -> Message:
        """A whole result as the assistant's turn, to add to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": call.type, "function": asdict(call.function)}
                for call in self.tool_calls
            ]
        return message


@dataclass
class Worker:
    rank: int = 0
    stage: int = 0
    lane: int = 0
    layers: list[int] = field(default_factory=list)
    experts: int = 0
    table_rows: int = 0
    bytes: int = 0
    pid: int = 0
    host: str = ""
    device: str = ""
    tp_rank: int = 0


@dataclass
class Queue:
    waiting: int = 0
    running: int = 0


@dataclass
class States:
    total: int = 0
    used: int = 0
    cached: int = 0
    free: int = 0


@dataclass
class Pages(States):
    tokens_per_page: int = 0


@dataclass
class Counters:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Quota:
    total: int = 0
    used: int = 0


@dataclass
class OpenRequest:
    number: int = 0
    state: str = ""
    lane: int = 0
    age_seconds: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass
class Status:
    workers: list[Worker] = field(default_factory=list)
    queue: Queue = field(default_factory=Queue)
    pages: Pages = field(default_factory=Pages)
    counters: Counters = field(default_factory=Counters)
    states: States = field(default_factory=States)
    state: str = ""
    places: Quota = field(default_factory=Quota)
    memory: Quota = field(default_factory=Quota)
    system_fingerprint: str = ""
    requests: list[OpenRequest] = field(default_factory=list)


@dataclass
class ModelInfo:
    path: str = ""
    architecture: str = ""
    vocab_size: int = 0
    max_context: int = 0
    has_tokenizer: bool = False
    eos_token_ids: list[int] = field(default_factory=list)
    defaults: Request = field(default_factory=lambda: Request())
    version: str = ""
    adapters: list[str] = field(default_factory=list)
    tokens: list[bytes] = field(default_factory=list, repr=False)
    max_audio_seconds: float = 0.0
    chat_config: str = field(default="", repr=False)
    system_fingerprint: str = ""
    identity: str = field(default="", repr=False)
    name: str = ""
