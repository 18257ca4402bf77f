"""A batch on its way through calls and retries. It does no I/O, so both clients drive it.

A request that is cut short is sent again with the same seed, so the server makes the same tokens.
What the user has been given already is checked against them, and passed over.
"""

import itertools
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from . import wire
from .connection import RetryBudget, is_transient
from .types import Error, Request, Result

# One call takes at most this much, unless a single request is larger.
CALL_REQUESTS, CALL_BYTES = 16_384, 32 << 20
JOINED = (
    *("text", "reasoning_content", "tool_calls", "token_ids", "logprobs", "top_logprobs"),
    *("prompt_logprobs", "prompt_top_logprobs", "frames", "words"),
)


@dataclass
class Open:
    message: Any
    so_far: Result
    received: Counter[str] = field(default_factory=Counter)  # of each field, in this call

    def add_new_part(self, piece: Result) -> bool:
        """Cuts what is old from the piece, and adds the rest. Returns whether the old agreed."""
        for name in JOINED:
            if not (values := getattr(piece, name)):
                continue
            known, start = getattr(self.so_far, name), self.received[name]
            old = known[start : start + len(values)]
            if name in ("text", "reasoning_content", "token_ids") and old != values[: len(old)]:
                return False
            self.received[name] += len(values)
            setattr(piece, name, values[len(old) :])
            known += values[len(old) :]
            setattr(self.so_far, name, known)
        ends_early = self.received["token_ids"] < len(self.so_far.token_ids)
        return not (piece.finish_reason and ends_early)


class Run:
    """While next_call() gives a message: send it, receive() each response, and end_call().

    After each step, take() has what is ready: pieces if `streams`, and otherwise whole results.
    """

    def __init__(self, requests: Iterable[Request], budget: RetryBudget, streams: bool) -> None:
        if isinstance(requests, Mapping | str):
            raise TypeError("a batch is a list of requests; for one, use generate or stream")
        self.budget = budget
        self._streams = streams
        self._unread = enumerate(requests)
        self._open: dict[int, Open] = {}
        self._sent: list[Open] = []
        self._ready: list[Result] = []
        self._call_requests = CALL_REQUESTS
        self._transient_error: Error | None = None
        self._has_begun = False
        self._fingerprint = ""  # of the model whose answers the user has, which later calls demand

    def take(self) -> list[Result]:
        ready, self._ready = self._ready, []
        return ready

    def _read(self) -> None:
        size = 0
        for index, request in self._unread:
            result = _blank(index, request)
            try:
                message = wire.encode(request)
            except Error as error:
                self._ready.append(replace(result, error=error))
                continue
            if not message.HasField("seed") and not message.HasField("audio"):
                message.seed = secrets.randbits(63)
            self._open[index] = Open(message, result)
            size += message.ByteSize()
            if len(self._open) >= self._call_requests or size >= CALL_BYTES:
                return

    def next_call(self) -> bytes | None:
        if not self._open:
            self._read()
        self._sent = list(itertools.islice(self._open.values(), self._call_requests))
        self._transient_error = None
        batch = wire.message_class("GenerateRequest")(system_fingerprint=self._fingerprint)
        for entry in self._sent:
            entry.received.clear()
            if not self._streams:  # nobody has seen it, so another answer is as good
                entry.so_far = Result(entry.so_far.index, entry.so_far.id)
            batch.requests.append(entry.message)
        return bytes(batch.SerializeToString()) if self._sent else None

    def _end(self, entry: Open, last: Result) -> None:
        del self._open[entry.so_far.index]
        last = replace(last, index=entry.so_far.index, id=entry.so_far.id)
        if not self._streams and not last.error:
            last = replace(last, **{name: getattr(entry.so_far, name) for name in JOINED})
        self._ready.append(last)

    def _add(self, entry: Open, piece: Result) -> None:
        if piece.error and is_transient(piece.error):
            self._transient_error = piece.error
            return
        if not entry.add_new_part(piece):
            cause = "after a retry the server gave other tokens; on CUDA, use --deterministic"
            piece = Result(error=Error("ABORTED", cause))
        if piece.finish_reason or piece.error:
            self._end(entry, piece)
        elif self._streams and any(getattr(piece, name) for name in JOINED):
            piece.index, piece.id = entry.so_far.index, entry.so_far.id
            self._ready.append(piece)
        else:
            return
        self.budget.failures = 0
        self._has_begun = True
        self._fingerprint = self._fingerprint or piece.system_fingerprint

    def receive(self, response: bytes) -> None:
        message = wire.message_class("GenerateResponse").FromString(response)
        for update in message.updates:
            entry = self._sent[update.index]
            if entry.so_far.index in self._open:
                piece = wire.decode(update)
                piece.system_fingerprint = message.system_fingerprint
                self._add(entry, piece)

    def end_call(self, error: Error | None) -> float:
        """Returns the seconds to wait. Raises only if the server has given no result at all."""
        left = [entry for entry in self._sent if entry.so_far.index in self._open]
        if not left:
            return 0
        error = (
            error
            or self._transient_error
            or Error("INTERNAL", "the call ended before its requests")
        )
        if error.code == "RESOURCE_EXHAUSTED" and not is_transient(
            error
        ):  # the message is too large
            if len(left) > 1:
                self._call_requests = len(left) // 2
            else:
                self._end(left[0], Result(error=error))
                self._call_requests = CALL_REQUESTS
            return 0
        try:
            return self.budget.pause_after(error)
        except Error:
            if not self._has_begun:
                raise
        for entry in list(self._open.values()):
            self._end(entry, Result(error=error))
        self._ready += [replace(_blank(*unread), error=error) for unread in self._unread]
        return 0


def _blank(index: int, request: Request) -> Result:
    given = request.get("id") if isinstance(request, Mapping) else None
    return Result(index, str(index + 1) if given is None else given)


def checked(result: Result) -> Result:
    if result.error:
        raise result.error
    return result
