"""A proxy on 127.0.0.1 in front of the store, which can be made to stall or to crawl."""

import contextlib
import math
import socket
import threading


class Proxy:
    """A connection takes no more once it has passed on ``allowance`` bytes without an answer between them."""

    def __init__(self, port):
        self.allowance, self.pause = math.inf, 0.0
        self.stalled, self._closed = threading.Event(), threading.Event()
        self._port, self._sockets = port, [listener := socket.create_server(("127.0.0.1", 0))]
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._spawn(self._accept, listener)

    def close(self):
        self._closed.set()
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _spawn(self, target, *arguments):
        def run():
            with contextlib.suppress(OSError):
                target(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self, listener):
        while True:
            client, server, sent = listener.accept()[0], socket.create_connection(("127.0.0.1", self._port)), [0]
            self._sockets += [client, server]
            self._spawn(self._send, client, server, sent)
            self._spawn(self._answer, client, server, sent)

    def _send(self, client, server, sent):
        while (data := client.recv(1 << 16)) and not self._closed.wait(self.pause):
            sent[0] += len(data)
            if sent[0] > self.allowance:
                self.stalled.set()
                return
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)

    def _answer(self, client, server, sent):
        while data := server.recv(1 << 16):
            sent[0] = 0
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)
