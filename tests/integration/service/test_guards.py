"""What one caller can make the API hold or wait for, and how a waiting call ends."""

import io
import json
import re
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from select import select

import httpx
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.puppet import PUPPET, Gate
from tests.support.servers import Server, problem, serve, wait_until
from worldengine.io.photo import MAX_BYTES

ALICE, BOB = "alice-key-0123456789", "bob-key-0123456789"
IMPATIENT = """
import dataclasses, runpy, sys
from worldengine_server.api import app, bodies
app.SHUTDOWN_S, bodies.LARGEST_AT_ONCE = 0.2, 2
bodies.KEYLESS = dataclasses.replace(bodies.KEYLESS, wait_s=0.3)
bodies.UPLOAD = dataclasses.replace(bodies.UPLOAD, wait_s=1)
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


class Impatient(Server):
    """The real server, with its waits cut short."""

    def start(self):
        self._command[1:2] = "-c", IMPATIENT
        super().start()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    server = Impatient(folder, "--api-key", BOB, key=ALICE, models=[PUPPET])
    try:
        yield server.wait_ready()
    finally:
        server.http.close()
        server.kill()


@pytest.fixture(scope="module")
def session(server):
    return server.create()


def begun(server, path, length, content_type="application/json"):
    """A connection that has sent a request's head, and nothing of its body."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ALICE}\r\n"
    head += f"Content-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)["code"]


@pytest.mark.parametrize("wrap", [bytes, lambda data: iter([data])], ids=["sized", "chunked"])
def test_signing_in_takes_only_a_small_body(server, wrap):
    body = json.dumps({"key": ALICE}).encode().ljust(4097)
    headers = {"Content-Type": "application/json"}
    refused = server.http.post("/login", content=wrap(body), headers=headers)
    assert problem(refused) == (413, "too_large")


def test_a_sign_in_that_trickles_is_cut_off(server):
    with begun(server, "/login", 4000) as connection:
        while not select([connection], [], [], 0.02)[0]:
            connection.sendall(b" ")
        assert answer(connection) == (408, "request_timeout")


def test_an_upload_that_stalls_is_cut_off(server):
    with begun(server, "/sessions", 4000, "multipart/form-data; boundary=b") as connection:
        assert answer(connection) == (408, "request_timeout")
        assert connection.recv(1) == b""


def test_signing_in_has_a_rate_for_each_address(server):
    def sign_in(address):
        return httpx.Request(
            "POST", f"{server.url}/login", json={"key": "x"}, headers={"X-Forwarded-For": address}
        )

    statuses = [server.http.send(sign_in("192.0.2.1")).status_code for _ in range(60)]
    assert statuses[:20] == [401] * 20
    assert 429 in statuses
    assert 401 in {server.http.send(sign_in(f"192.0.2.{n}")).status_code for n in (2, 3)}


def test_a_header_without_end_is_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        said = b"400"
        with suppress(ConnectionError):
            connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 1_000_000)
            said = connection.recv(100)
        assert b"400" in said


@pytest.mark.parametrize(
    "body",
    [dict.fromkeys(map(str, range(20_000)), 0), {"poses": [0] * 70_000}],
    ids=["fields", "values"],
)
def test_json_of_countless_parts_is_refused_unparsed(server, session, body):
    refused = server.http.post(f"/sessions/{session}/act", json=body)
    assert problem(refused) == (413, "too_large")


def test_the_longest_act_is_within_those_bounds(server):
    body = {"poses": [np.eye(4).tolist()] * 2000, "prompt": "," * 4000}
    assert problem(server.http.post("/sessions/none/act", json=body)) == (404, "not_found")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"files": [("image", b"x")] * 5}, "files"),
        ({"files": {"image": b"x"}, "data": {"prompt": ["x"] * 51}}, "fields"),
        ({"files": {"image": b"x"}, "data": {"prompt": "x" * 60_000}}, "size"),
    ],
)
def test_a_form_of_countless_or_vast_fields_is_refused(server, parts, cause):
    refused = server.http.post("/sessions", **parts)
    assert problem(refused) == (422, "invalid_input")
    assert cause in refused.json()["detail"]


def test_unfinished_bodies_count_against_their_own_key_only(server, session):
    path, body = f"/sessions/{session}/act", {"keys": "x" * 100_000}
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(begun(server, path, 4_000_000)).sendall(b" " * 3_990_000)
        wait_until(lambda: server.http.post(path, json=body).status_code == 429)
        as_bob = {"Authorization": f"Bearer {BOB}"}
        assert server.http.post(path, json=body, headers=as_bob).status_code == 404
    wait_until(lambda: server.http.post(path, json=body).status_code == 422)


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def test_a_large_upload_opens_and_one_too_costly_is_refused(server):
    size = 4000, 3000
    files = {"image": Image.new("1", size), "depth": Image.new("I;16", size, 3000)}
    files = {name: saved(image, "PNG", compress_level=1) for name, image in files.items()}
    assert server.http.post("/sessions", files=files).json()["depth_source"] == "given"

    jpeg = bytearray(saved(Image.new("CMYK", (8, 8)), "JPEG", progressive=True))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc2") + 5, 10_000, 12_000)
    refused = server.http.post("/sessions", files={"image": bytes(jpeg)})
    assert problem(refused) == (413, "too_large")
    assert "MB to open" in refused.json()["detail"]


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_twenty_of_the_largest_uploads_at_once_take_under_a_gigabyte(tmp_path):
    """Of each costly format, the most pixels that it may have, padded to the largest file."""

    def largest(mode, size, format, **options):
        colour = 3000 if mode == "I;16" else (9, 99, 199, 128)[: len(mode)]
        return saved(Image.new(mode, size, colour), format, **options).ljust(MAX_BYTES, b"\0")

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    kinds = [
        {
            "image": largest("RGBA", (10_000, 12_000), "PNG", compress_level=1, exif=turned),
            "depth": largest("I;16", (12_000, 10_000), "PNG", compress_level=1),
        },
        {"image": largest("RGB", (12_000, 7030), "JPEG", progressive=True, subsampling=0)},
        {"image": largest("RGBA", (8000, 5500), "WEBP", lossless=True, method=0, quality=0)},
        {"image": largest("RGBA", (7000, 5030), "AVIF", speed=10, subsampling="4:4:4")},
        {
            "image": largest(
                "RGBA", (8000, 5500), "TIFF", compression="tiff_lzw", strip_size=2**30, exif=turned
            )
        },
    ]
    with serve(tmp_path, models=["preview"]) as server, ThreadPoolExecutor(20) as pool:
        send = partial(server.http.post, "/sessions", timeout=600)
        uploads = [pool.submit(send, files=files) for files in kinds * 4]
        ordinary_s = []
        while not all(upload.done() for upload in uploads):
            started = time.monotonic()
            server.create()
            ordinary_s.append(time.monotonic() - started)
            wait(uploads, timeout=2)
        status = Path(f"/proc/{server.pid}/status").read_text()
    assert [upload.result().status_code for upload in uploads] == [201] * 20
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
    print(f"\nPeak {peak / 1e6:.0f} MB; an ordinary photo meanwhile: {np.median(ordinary_s):.2f} s")
    assert peak < 1e9


def test_an_act_that_outlasts_the_shutdown_is_told_to_retry(server, session, tmp_path):
    gate = Gate(tmp_path).shut()
    with ThreadPoolExecutor() as pool:
        action = {"keys": "w", "prompt": gate.prompt}
        waiting = pool.submit(server.http.post, f"/sessions/{session}/act", json=action)
        gate.wait_reached()
        server.process.terminate()
        assert problem(waiting.result()) == (503, "shutting_down")
    assert waiting.result().headers["Retry-After"]
