"""A loopback link to a local server that can be slow, or go wrong."""

import random
import socket
import struct
import threading
import time
from contextlib import suppress

FAULTS = ("reset", "503", "429", "silent")


class Link:
    """`fault` hits each chunk that a client sends with probability `odds`. Both can be changed at any time."""

    def __init__(self, port, *, fault=None, odds=1.0, bytes_per_second=None, seed=0):
        self.fault, self.odds, self.faults_dealt = fault, odds, 0
        self.headers = ""  # Of a refusal.
        self._target, self._rate, self._random = port, bytes_per_second, random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        _spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _spawn(self._pump, server, client)
            self._pump(client, server, faulty=True)

    def _pump(self, source, sink, faulty=False):
        free_at = 0.0
        with suppress(OSError):
            while chunk := source.recv(1 << 18):
                if faulty and self.fault and self._random.random() < self.odds:
                    self._go_wrong(source)
                    break
                if self._rate:
                    free_at = max(free_at, time.monotonic() - 0.02) + len(chunk) / self._rate
                    time.sleep(max(0.0, free_at - time.monotonic()))
                sink.sendall(chunk)
        _hang_up(sink)

    def _go_wrong(self, client):
        self.faults_dealt += 1
        fault = self._random.choice(FAULTS[:3]) if self.fault == "any" else self.fault
        if fault == "reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif fault == "silent":
            while client.recv(1 << 18):
                pass
        else:
            client.sendall(
                f"HTTP/1.1 {fault} No\r\n{self.headers}Content-Length: 0\r\nConnection: close\r\n\r\n".encode()
            )


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()


def _spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
