"""A private S3-compatible server on loopback: SeaweedFS, with dummy credentials."""

import json
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.support.redis import free_port, wait_until

KEY, SECRET = "dummy", "dummy-secret"
BUCKET = "worlds"


class S3Server:
    """Keeps its objects in `folder`, so it can be killed and started again."""

    def __init__(self, folder):
        if not shutil.which("weed"):
            pytest.skip("needs SeaweedFS's `weed` on PATH; conda-forge has it as `seaweedfs`")
        s3fs = pytest.importorskip("s3fs")
        folder.mkdir(parents=True)
        identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        config = {"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (folder / "s3.json").write_text(json.dumps(config))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self._folder = folder
        self._command = [
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        self.files = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )

    def start(self):
        with (self._folder / "weed.log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._stores, "SeaweedFS")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _stores(self):
        assert self.process.poll() is None, (self._folder / "weed.log").read_text()
        with suppress(Exception):
            self.files.makedirs(BUCKET, exist_ok=True)
            self.files.pipe_file(f"{BUCKET}/ready", b"ready")
            return True

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
