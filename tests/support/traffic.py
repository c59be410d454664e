"""Counts the commands that all of a pool's processes send to Redis. A script counts as one."""

import math
import socket
import time
from itertools import takewhile

from tests.support.viewers import watch

CONTROLS_PER_S = 20
"""As the page sends them while it moves."""


def commands_during(redis, action):
    """How many commands were sent, and in how many seconds."""
    with socket.create_connection(("127.0.0.1", redis.port)) as link, link.makefile("rb") as lines:
        link.sendall(b"MONITOR\r\n")
        lines.readline()
        started = time.monotonic()
        action()
        seconds = time.monotonic() - started
        redis.client.echo("counted")
        seen = takewhile(lambda line: b'"ECHO" "counted"' not in line, lines)
        return sum(b" lua] " not in line[:40] for line in seen), seconds


def per_act(redis, server, session, acts=32):
    def act():
        for _ in range(acts):
            server.act(session, keys="w")

    return commands_during(redis, act)[0] / acts


def per_live_second(redis, server, session, seconds=3):
    def walk():
        for number in range(seconds * CONTROLS_PER_S):
            angle = 1.6 * number / CONTROLS_PER_S  # a circle, which meets no edge
            viewer.steer((math.sin(angle), 0, math.cos(angle)), number)
            time.sleep(1 / CONTROLS_PER_S)

    with watch(server, session) as viewer:
        with viewer.steering((1, 0, 0)):
            viewer.wait_for("step")
        commands, elapsed = commands_during(redis, walk)
        assert viewer.of("step")[-1]["control"] > CONTROLS_PER_S
    return commands / elapsed
