"""The blocking client."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, Self, Unpack, cast

import grpc

from . import wire
from .chat import ChatTemplate
from .connection import SERVICE, RetryBudget, Tls, channel_options, error_of, headers
from .run import Run, checked
from .types import ModelInfo, Request, Result, Status


class Client:
    """A connection to one server, which any number of threads may share.

    A call that finds the server busy or away is tried again, up to `retries` times in a row.
    `timeout` is in seconds, for a whole call with its retries.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: Tls | None = None,
        retries: int = 5,
    ) -> None:
        self._headers = headers(token)
        self._retries = retries
        if tls:
            self._channel = grpc.secure_channel(address, tls.credentials(), channel_options(tls))
        else:
            self._channel = grpc.insecure_channel(address, channel_options(tls))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are open."""
        self._channel.close()

    def generate(self, *, timeout: float | None = None, **request: Unpack[Request]) -> Result:
        """Runs one request, and raises Error if it fails."""
        return checked(self.batch([request], timeout=timeout)[0])

    def stream(
        self, *, timeout: float | None = None, **request: Unpack[Request]
    ) -> Generator[Result, None, None]:
        """Yields one request's result in pieces. Closing the generator cancels it."""
        with closing(self.stream_batch([request], timeout=timeout)) as pieces:
            yield from map(checked, pieces)

    def batch(self, requests: Iterable[Request], *, timeout: float | None = None) -> list[Result]:
        """Returns results in the order of the requests. One that failed has its `error` set."""
        run = Run(requests, RetryBudget(self._retries, timeout), streams=False)
        return sorted(self._drive(run), key=lambda result: result.index)

    def stream_batch(
        self, requests: Iterable[Request], *, timeout: float | None = None
    ) -> Generator[Result, None, None]:
        """Yields the pieces of all results as they come. `index` says whose each is."""
        return self._drive(Run(requests, RetryBudget(self._retries, timeout), streams=True))

    def status(self, *, with_requests: bool = False, timeout: float | None = None) -> Status:
        return cast(Status, self._ask("Status", timeout, with_requests=with_requests))

    def model_info(self, *, with_tokens: bool = False, timeout: float | None = None) -> ModelInfo:
        return cast(ModelInfo, self._ask("ModelInfo", timeout, with_tokens=with_tokens))

    def chat_template(self, *, timeout: float | None = None) -> ChatTemplate:
        """The template of the server's checkpoint, to render here."""
        return ChatTemplate.from_model_info(self.model_info(timeout=timeout))

    def _drive(self, run: Run) -> Generator[Result, None, None]:
        method: Any = self._channel.unary_stream(SERVICE + "Generate")
        while message := run.next_call():
            call = method(message, timeout=run.budget.time_left(), metadata=self._headers)
            error = None
            try:
                for response in call:
                    run.receive(response)
                    yield from run.take()
            except grpc.RpcError as fault:
                error = error_of(fault)
            finally:
                call.cancel()
            time.sleep(run.end_call(error))
        yield from run.take()

    def _ask(self, subject: str, timeout: float | None, **fields: Any) -> Any:
        method: Any = self._channel.unary_unary(f"{SERVICE}Get{subject}")
        question = wire.message_class(f"Get{subject}Request")(**fields).SerializeToString()
        budget = RetryBudget(self._retries, timeout)
        while True:
            try:
                reply = method(question, timeout=budget.time_left(), metadata=self._headers)
                return wire.decode(wire.message_class(subject).FromString(reply))
            except grpc.RpcError as fault:
                time.sleep(budget.pause_after(error_of(fault)))
