"""For tests of groups: their processes, and calls for their members to make."""

import os
import threading

import psutil
import torch

from worldengine.errors import InvalidInput
from worldengine.runtime.parallel.group import open_communicator


def followers_of(pid):
    children = psutil.Process(pid).children(recursive=True)
    return [p for p in children if not gone(p) and "parallel.follower" in " ".join(p.cmdline())]


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def fail_on(runtime, ranks):
    """The other members go on to an exchange."""
    members = open_communicator(runtime)
    if members.rank in ranks:
        raise InvalidInput("Failing as planned.")
    members.gather(torch.ones(1), [1] * members.size, 0)


def note_thread(folder):
    with (folder / str(os.getpid())).open("a") as file:
        print(threading.get_native_id(), file=file)
