"""A client for Gramline, an inference server for n-gram language models and speech."""

from .aio import AsyncClient
from .chat import ChatTemplate
from .client import Client
from .connection import Tls
from .types import Error, Message, ModelInfo, Request, Result, Status, ToolCall

__all__ = [
    "AsyncClient",
    "ChatTemplate",
    "Client",
    "Error",
    "Message",
    "ModelInfo",
    "Request",
    "Result",
    "Status",
    "Tls",
    "ToolCall",
]
