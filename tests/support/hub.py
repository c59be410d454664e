"""A Hugging Face hub on loopback that serves `FOLDER/owner/name/...` and can be made to fail.

    with Hub(folder) as hub:
        subprocess.run(command, env=os.environ | hub.environment(home))

Files are sent straight from the disk, so memory stays flat however large they are.
"""

import hashlib
import json
import re
from collections import deque
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Lock, Thread
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "1" * 40
_hashing = Lock()


class Hub(ThreadingHTTPServer):
    """Each request for a file's bytes takes the next of `faults`, and each other request the next
    of `listing_faults`: an HTTP status, None for no fault, or "cut" or "stall", which send half
    of the answer and then close or hang. While `status` is set, it answers every request.
    """

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.status, self.faults, self.listing_faults = None, deque(), deque()
        self.ranges = True
        self.requests, self.sent = [], []
        self.stalled, self.closing = Event(), Event()

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def environment(self, home):
        """For a child process that uses this hub, with its cache in `home/hub`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    @contextmanager
    def in_this_process(self, cache_folder):
        with patch.multiple(
            constants,
            ENDPOINT=self.url,
            HUGGINGFACE_CO_URL_TEMPLATE=self.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(cache_folder),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        ):
            yield

    def hash_files(self):
        """Call this first for files of gigabytes, whose hashing would outlast a request."""
        for path in self.folder.rglob("*"):
            if path.is_file():
                _etag(path)


def _etag(path):
    with _hashing:
        return _sha256(path, path.stat().st_mtime_ns, path.stat().st_size)


@cache
def _sha256(path, *_version):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(f"{self.command} {self.path}")
        path = unquote(urlsplit(self.path).path)
        words = path.removeprefix("/api/models").strip("/").split("/")
        listing = path.startswith("/api/")
        target = hub.folder.joinpath(*words[:2], *([] if listing else words[4:]))
        faults = hub.listing_faults if listing or self.command == "HEAD" else hub.faults
        fault = hub.status
        with suppress(IndexError):
            fault = fault or faults.popleft()
        with suppress(ConnectionError):
            if isinstance(fault, int) or not target.exists():
                self._begin(fault or 404, 0)
            elif listing:
                self._send_listing(target, fault)
            else:
                self._send_file(target, fault)
        if fault == "stall":
            hub.stalled.set()
            hub.closing.wait(60)

    do_HEAD = do_GET

    def _send_listing(self, folder, fault):
        names = sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())
        about = {"id": str(folder.relative_to(self.server.folder)), "sha": COMMIT}
        body = json.dumps(about | {"siblings": [{"rfilename": name} for name in names]}).encode()
        self._begin(200, len(body))
        self.wfile.write(body[: len(body) // 2] if fault else body)

    def _send_file(self, path, fault):
        size, headers = path.stat().st_size, {"ETag": f'"{_etag(path)}"'}
        status, start, stop = 200, 0, size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            status, start, stop = 206, int(asked[1]), min(int(asked[2] or size) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._begin(status, stop - start, headers)
        count = (stop - start) // 2 if fault else stop - start
        if self.command == "GET" and count:
            self.server.sent.append(count)
            with path.open("rb") as file:
                self.connection.sendfile(file, start, count)

    def _begin(self, status, length, headers=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": length}.items():
            self.send_header(name, value)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
