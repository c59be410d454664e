"""A client of the live stream that keeps all that it is sent."""

import json
import time
from contextlib import contextmanager, suppress
from threading import Event, Thread

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.redis import PATIENCE_S, wait_until
from worldengine.camera import make_pose


def open_stream(server, session, token=None, headers=None, **options):
    return connect(
        f"ws://127.0.0.1:{server.port}/sessions/{session}/stream",
        subprotocols=["worldengine", f"share.{token}"] if token else None,
        additional_headers=server.headers if headers is None else headers,
        open_timeout=PATIENCE_S,
        ping_interval=None,
        max_size=None,
        proxy=None,
        **options,
    )


def unpack(data):
    """A binary message, read as docs/stream.md describes it."""
    start = 4 + int.from_bytes(data[:4], "little")
    header = json.loads(data[4:start])
    places = header.pop("parts").items()
    return header, {name: data[start + at : start + at + size] for name, (at, size) in places}


class Viewer:
    """Each message is its header, with `parts` and the monotonic time that it came `at`."""

    def __init__(self, socket, keep_parts):
        self.socket, self._keep_parts = socket, keep_parts
        self.received = []
        self._reader = Thread(target=self._read, daemon=True)
        self._reader.start()

    def of(self, kind, **fields):
        return [m for m in self.received if m["type"] == kind and fields.items() <= m.items()]

    def wait_for(self, kind, **fields):
        return wait_until(lambda: self.of(kind, **fields), f"{kind} {fields}")[0]

    def close_code(self):
        self._reader.join(PATIENCE_S)
        return self.socket.close_code

    def send(self, **message):
        self.socket.send(json.dumps(message))

    def steer(self, position, number=1, epoch=0, prompt=None, **motion):
        control = {"number": number, "pose": make_pose(position).tolist(), **motion}
        self.send(type="control", epoch=epoch, prompt=prompt, control=control)

    @contextmanager
    def steering(self, position=(0, 0, 9000), to_and_fro=False, **fields):
        """Repeat a control, as the page does. Going `to_and_fro` never ends at the world's edge."""
        done = Event()

        def repeat():
            with suppress(ConnectionClosed):
                self.steer(position, **fields)
                while not done.wait(0.1):
                    back = to_and_fro and time.monotonic() % 3 < 1.5
                    self.steer([-x for x in position] if back else position, **fields)

        thread = Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def assert_unbroken(self):
        """Every step follows the picture before it: none is lost, doubled or stale."""
        shown = None
        for message in self.received:
            if message["type"] == "step":
                assert (message["parent"], message["epoch"]) == (shown["id"], shown["epoch"])
            if message["type"] in ("step", "reset"):
                shown = message

    def _read(self):
        with suppress(ConnectionClosed):
            for data in self.socket:
                header, parts = (json.loads(data), {}) if type(data) is str else unpack(data)
                self.received.append(
                    header | {"parts": self._keep_parts and parts, "at": time.monotonic()}
                )


@contextmanager
def watch(server, session, keep_parts=True, **options):
    with open_stream(server, session, **options) as socket:
        viewer = Viewer(socket, keep_parts)
        wait_until(lambda: viewer.of("map") or viewer.of("error"), "the stream to open")
        yield viewer
