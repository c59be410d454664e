"""A loopback TCP relay that a test can stall or cut, as a bad network would."""

import socket
from contextlib import contextmanager, suppress
from threading import Event, Thread
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url):
        self._target = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._flowing = Event()
        self._flowing.set()
        self._refusing = False
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def stalled(self):
        """Nothing gets through, and nothing is lost."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    @contextmanager
    def cut(self):
        """Every connection breaks, and new ones fail."""
        self._refusing = True
        _hang_up(*self._sockets)
        try:
            yield
        finally:
            self._refusing = False

    def close(self):
        _hang_up(self._listener, *self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self._refusing:
                    _hang_up(near)
                    continue
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for one in sockets:
        with suppress(OSError), one:
            one.shutdown(socket.SHUT_RDWR)
