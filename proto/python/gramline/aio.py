"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from functools import cached_property
from typing import Any, Self, Unpack, cast

import grpc

from . import wire
from .chat import ChatTemplate
from .connection import SERVICE, RetryBudget, Tls, channel_options, error_of, headers
from .run import Run, checked
from .types import ModelInfo, Request, Result, Status


class AsyncClient:
    """Client's methods as coroutines, for one event loop. Cancelling a task cancels its call."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: Tls | None = None,
        retries: int = 5,
    ) -> None:
        self._address = address
        self._headers = headers(token)
        self._retries = retries
        self._options = channel_options(tls)
        self._credentials = tls.credentials() if tls else None

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        """Made on first use, since it belongs to the loop that is running."""
        if self._credentials:
            return grpc.aio.secure_channel(self._address, self._credentials, self._options)
        return grpc.aio.insecure_channel(self._address, self._options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(None)

    async def generate(self, *, timeout: float | None = None, **request: Unpack[Request]) -> Result:
        return checked((await self.batch([request], timeout=timeout))[0])

    async def stream(
        self, *, timeout: float | None = None, **request: Unpack[Request]
    ) -> AsyncGenerator[Result, None]:
        async with aclosing(self.stream_batch([request], timeout=timeout)) as pieces:
            async for piece in pieces:
                yield checked(piece)

    async def batch(
        self, requests: Iterable[Request], *, timeout: float | None = None
    ) -> list[Result]:
        run = Run(requests, RetryBudget(self._retries, timeout), streams=False)
        results = [result async for result in self._drive(run)]
        return sorted(results, key=lambda result: result.index)

    def stream_batch(
        self, requests: Iterable[Request], *, timeout: float | None = None
    ) -> AsyncGenerator[Result, None]:
        return self._drive(Run(requests, RetryBudget(self._retries, timeout), streams=True))

    async def status(self, *, with_requests: bool = False, timeout: float | None = None) -> Status:
        return cast(Status, await self._ask("Status", timeout, with_requests=with_requests))

    async def model_info(
        self, *, with_tokens: bool = False, timeout: float | None = None
    ) -> ModelInfo:
        return cast(ModelInfo, await self._ask("ModelInfo", timeout, with_tokens=with_tokens))

    async def chat_template(self, *, timeout: float | None = None) -> ChatTemplate:
        return ChatTemplate.from_model_info(await self.model_info(timeout=timeout))

    async def _drive(self, run: Run) -> AsyncGenerator[Result, None]:
        method: Any = self._channel.unary_stream(SERVICE + "Generate")
        while message := run.next_call():
            call = method(message, timeout=run.budget.time_left(), metadata=self._headers)
            error = None
            try:
                async for response in call:
                    run.receive(response)
                    for result in run.take():
                        yield result
            except grpc.RpcError as fault:
                error = error_of(fault)
            finally:
                call.cancel()
            await asyncio.sleep(run.end_call(error))
        for result in run.take():
            yield result

    async def _ask(self, subject: str, timeout: float | None, **fields: Any) -> Any:
        method: Any = self._channel.unary_unary(f"{SERVICE}Get{subject}")
        question = wire.message_class(f"Get{subject}Request")(**fields).SerializeToString()
        budget = RetryBudget(self._retries, timeout)
        while True:
            try:
                reply = await method(question, timeout=budget.time_left(), metadata=self._headers)
                return wire.decode(wire.message_class(subject).FromString(reply))
            except grpc.RpcError as fault:
                await asyncio.sleep(budget.pause_after(error_of(fault)))
