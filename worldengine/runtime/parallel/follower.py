"""The program of a member that is not the leader: it does what the leader asks, in order."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from threading import Lock

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The kernel's signal also ends a member that is stopped, or is stuck in the driver.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    from worldengine.runtime.parallel.member import Member, Reply  # takes seconds

    pipe, member, sending = Connection(int(sys.argv[1])), Member(int(sys.argv[2])), Lock()

    def send(number: int, reply: Reply) -> None:
        with sending:
            pipe.send((number, reply))

    with suppress(EOFError, OSError):
        while True:
            number, request = pipe.recv()
            member.serve(request, partial(send, number))
    os._exit(0)


if __name__ == "__main__":
    main()
