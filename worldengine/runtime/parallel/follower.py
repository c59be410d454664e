"""The program of a member that is not the leader: it does what the leader asks, in order."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from threading import Lock, Thread

from worldengine.runtime.parallel.processes import BEAT_S

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The kernel's signal also ends a member that is stopped, or is stuck in the driver.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    pipe, sending = Connection(int(sys.argv[1])), Lock()

    def send(message: object) -> None:
        with sending, suppress(OSError):
            pipe.send(message)

    def answer(number: int, reply: object) -> None:
        send((number, reply))

    def beat() -> None:
        while True:
            send(None)
            time.sleep(BEAT_S)

    Thread(target=beat, daemon=True).start()
    from worldengine.runtime.parallel.member import Member  # slow, so after the first beat

    member = Member(int(sys.argv[2]))
    with suppress(EOFError, OSError):
        while True:
            number, request = pipe.recv()
            member.serve(request, partial(answer, number))
    os._exit(0)


if __name__ == "__main__":
    main()
