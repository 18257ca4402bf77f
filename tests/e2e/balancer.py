"""A TCP balancer, which knows nothing of gRPC."""

import contextlib
import socket
import threading
import time


def endpoint(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


class Balancer:
    """Gives each connection to the first server that takes it. `rate` is in bytes a second, and
    holds for what clients send."""

    def __init__(self, *servers, rate=None):
        self._servers, self._rate = servers, rate
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _connect(self):
        for server in self._servers:
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection(endpoint(server.address))
        raise ConnectionRefusedError

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = self._listener.accept()[0], self._connect()
                self._sockets += pair
                for args in [(*pair, self._rate), (*reversed(pair), None)]:
                    threading.Thread(target=self._copy, args=args, daemon=True).start()

    @staticmethod
    def _copy(source, sink, rate):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(4096):
                sink.sendall(piece)
                time.sleep(len(piece) / rate if rate else 0)
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
