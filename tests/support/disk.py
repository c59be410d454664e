"""A small file system in a private mount namespace, which a test can fill or make read-only."""

import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Disk:
    folder: Path
    pid: int

    @property
    def enter(self):
        """The start of a command that sees the disk."""
        return ["nsenter", f"--target={self.pid}", "--user", "--mount", "--preserve-credentials"]

    @property
    def seen(self):
        """The disk's folder, as other processes reach it."""
        return Path(f"/proc/{self.pid}/root{self.folder}")

    def fill(self):
        with suppress(OSError), (self.seen / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))

    def free(self):
        (self.seen / "filler").unlink()

    def remount(self, mode):
        subprocess.run([*self.enter, "mount", "-o", f"remount,{mode}", self.folder], check=True)


@contextmanager
def small_disk(folder, megabytes=48):
    folder.mkdir(parents=True)
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no private mount namespace")
        yield Disk(folder, holder.pid)
