"""Keyboard, mouse, touch and gamepad. The network is stalled where only the view matters."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from worldengine.camera import heading

GAMEPAD = """
window.pad = { mapping: "standard", axes: [0.05, 0, 0, 0], buttons: Array(17).fill({ value: 0 }) };
navigator.getGamepads = () => [null, pad];
"""
AXES = ("right", "down", "forward", "yaw", "pitch")


def motion(visitor):
    """Which ways the page last said that it is moving."""
    control = visitor.control or {"velocity": [0, 0, 0], "turn": [0, 0]}
    rates = zip(AXES, control["velocity"] + control["turn"], strict=True)
    return {f"{'+' if rate > 0 else '-'}{axis}" for axis, rate in rates if abs(rate) > 0.2}


def wait_for(visitor, *ways):
    visitor.until(lambda: motion(visitor) == set(ways), f"motion {ways}")


def test_each_key_moves_the_right_way(enter):
    visitor = enter()
    for keys, way in [
        (["w", "ArrowUp"], "+forward"),
        (["s", "ArrowDown"], "-forward"),
        (["e"], "+right"),
        (["q"], "-right"),
        (["f"], "+down"),
        (["r"], "-down"),
        (["i"], "+pitch"),
        (["k"], "-pitch"),
        (["d", "ArrowRight"], "+yaw"),
        (["a", "ArrowLeft"], "-yaw"),
    ]:
        for key in keys:
            with visitor.holding(key):
                wait_for(visitor, way)
            wait_for(visitor)


def test_keys_go_by_position_and_shift_runs(enter):
    visitor = enter()
    azerty_z = {"code": "KeyW", "key": "z"}

    visitor.page.dispatch_event("body", "keydown", azerty_z)
    visitor.until(lambda: visitor.control and visitor.control["velocity"][2] == 1.6, "walking")
    visitor.page.keyboard.down("Shift")
    visitor.until(lambda: visitor.control["velocity"][2] == 4, "running")

    expect(visitor.page.locator("#notice")).to_be_hidden()  # that Z was not taken for Undo


def test_losing_focus_releases_every_key(enter):
    visitor = enter()
    with visitor.holding("w", "i"):
        wait_for(visitor, "+forward", "+pitch")
        visitor.page.evaluate("dispatchEvent(new Event('blur'))")
        wait_for(visitor)


def test_typing_a_prompt_moves_nothing_and_applies_it(server, enter):
    visitor = enter(settings={"model": "prompted"})
    prompt = "wasd <img src=x> zmg"

    visitor.page.locator("#walk-prompt").press_sequentially(prompt)
    visitor.page.keyboard.press("Enter")

    expect(visitor.page.locator("#world-step")).to_have_text("step 1")
    assert visitor.control is None
    assert server.session(visitor.session)["prompt"] == prompt
    visitor.walk(0.1)


def test_the_mouse_looks_and_makes_d_step_sideways(enter):
    visitor = enter()
    visitor.page.locator("#picture").click()
    visitor.until(lambda: visitor.page.evaluate("!!document.pointerLockElement"), "pointer lock")
    before = heading(visitor.view)

    visitor.page.dispatch_event("body", "mousemove", {"movementX": 50, "movementY": -25})
    visitor.until(lambda: heading(visitor.view) != before, "the view to turn")

    assert np.subtract(heading(visitor.view), before) == pytest.approx((4, 2))
    with visitor.holding("d"):
        wait_for(visitor, "+right")


def test_two_thumbs_move_and_look_at_once(enter):
    visitor = enter(device=PHONE)
    left, right = (visitor.page.locator(f"#{s}-stick").bounding_box() for s in ("move", "look"))
    thumbs = [
        {"id": 0, "x": left["x"] + left["width"] / 2, "y": left["y"] + 5},
        {"id": 1, "x": right["x"] + right["width"] / 2, "y": right["y"] + 5},
    ]
    screen = visitor.context.new_cdp_session(visitor.page)

    screen.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": thumbs})
    wait_for(visitor, "+forward", "+pitch")
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_for(visitor)

    assert visitor.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_gamepad_steers_and_its_drift_does_not(enter):
    visitor = enter(script=GAMEPAD)
    visitor.page.wait_for_timeout(200)
    assert visitor.control is None

    visitor.page.evaluate("pad.axes = [0.05, -1, 0, 0.5]")

    wait_for(visitor, "+forward", "-pitch")
