"""Calls `serve --http` with the standard library's client, or with bare sockets."""

import contextlib
import http.client
import json
import re
from dataclasses import dataclass
from email.message import Message

from harness import TIME_LIMIT

HTTP = ["--http", "127.0.0.1:0"]
JSON = {"Content-Type": "application/json"}


def api_address(server):
    return re.search(r"HTTP on (\S+:\d+)\s", server.stderr)[1]


def connection_to(server, tls=None):
    if tls:
        return http.client.HTTPSConnection(api_address(server), timeout=TIME_LIMIT, context=tls)
    return http.client.HTTPConnection(api_address(server), timeout=TIME_LIMIT)


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    def error(self, status):
        """The message of an error object, which must have come with that status."""
        assert (self.status, self.headers["Content-Type"]) == (status, "application/json"), self
        error = json.loads(self.body)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error["message"]


def whole(response):
    return Reply(response.status, response.headers, response.read())


def send(connection, path, body=None, headers=None, method=None):
    """A body that is a dict goes as JSON, and one that is an iterator goes in chunks."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    all_headers = {**(JSON if body is not None else {}), **(headers or {})}
    connection.request(method or ("GET" if body is None else "POST"), path, data, all_headers)
    return connection


def ask(to, path, body=None, headers=None, method=None, tls=None):
    """Takes a server, or a connection, which stays open."""
    if isinstance(to, http.client.HTTPConnection):
        return whole(send(to, path, body, headers, method).getresponse())
    with contextlib.closing(connection_to(to, tls)) as connection:
        return ask(connection, path, body, headers, method)


def events(lines):
    """Yields the data of each server-sent event as it comes: an object, or the text "[DONE]"."""
    for line in lines:
        if line.startswith(b"data: "):
            data = line.removeprefix(b"data: ").strip()
            yield "[DONE]" if data == b"[DONE]" else json.loads(data)


def post_head(path, size, *more):
    lines = [f"POST {path} HTTP/1.1", "Host: test", "Content-Type: application/json"]
    return "\r\n".join([*lines, f"Content-Length: {size}", *more, "", ""]).encode()


def reply_on(sock):
    with contextlib.closing(http.client.HTTPResponse(sock)) as response:
        response.begin()
        return whole(response)
