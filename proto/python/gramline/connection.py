"""What both clients know of a server: where it is, how to get in, and when to try again."""

import os
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from .types import Error

SERVICE = "/gramline.v1.Inference/"
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Without `ca`, gRPC's list of public authorities is used."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    name: str | None = None  # in the server's certificate, if it is not the address's host

    def credentials(self) -> grpc.ChannelCredentials:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both cert and key")
        files = (self.ca, self.key, self.cert)
        pems = [None if path is None else Path(path).read_bytes() for path in files]
        for path, pem in zip(files, pems, strict=True):
            if pem is not None and b"-----BEGIN" not in pem:
                raise ValueError(f"{path} is not a PEM file")
        return grpc.ssl_channel_credentials(*pems)


def channel_options(tls: Tls | None) -> list[tuple[str, Any]]:
    options: list[tuple[str, Any]] = [
        ("grpc.max_receive_message_length", -1),
        # http_proxy is set for the way out of a cluster, and its servers are inside.
        ("grpc.enable_http_proxy", 0),
        # A server that has dropped off the network is noticed, however long a call may be silent.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 60_000),
        ("grpc.http2.max_pings_without_data", 0),
        # A draining server turns calls away unseen, and gRPC sends again those that it has kept.
        ("grpc.per_rpc_retry_buffer_size", 2**31 - 1),
        # Otherwise a retry could fail only because the channel had not tried to connect again.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
    ]
    if tls and tls.name:
        options.append(("grpc.ssl_target_name_override", tls.name))
    return options


def headers(token: str | None) -> tuple[tuple[str, str], ...]:
    if token is None:
        return ()
    token = token.strip()  # it may have been read from a file
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("a token must be one line of printable ASCII")
    return (("authorization", f"Bearer {token}"),)


def error_of(fault: grpc.RpcError) -> Error:
    return Error(fault.code().name, fault.details() or "")


def is_transient(error: Error) -> bool:
    busy = error.code == "RESOURCE_EXHAUSTED" and error.message.startswith("the server is busy")
    return busy or error.code == "UNAVAILABLE"


class RetryBudget:
    """The retries and the time that one call of a client's method has left."""

    def __init__(self, retries: int, timeout: float | None) -> None:
        self.retries = retries
        self.failures = 0  # in a row
        self.deadline = None if timeout is None else time.monotonic() + timeout

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)

    def pause_after(self, error: Error) -> float:
        """Seconds until the next try. Raises the error if there is to be none."""
        pause = min(FIRST_PAUSE * 2.0 ** min(self.failures, 16), LONGEST_PAUSE)
        pause *= random.SystemRandom().uniform(0.75, 1.25)  # leaves the user's generator alone
        left = self.time_left()
        if not is_transient(error) or self.failures >= self.retries:
            raise error from None
        if left is not None and pause >= left:
            raise error from None
        self.failures += 1
        return pause
