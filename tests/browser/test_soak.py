"""Long use leaks nothing."""

import time
from itertools import cycle

import pytest

from tests.support.servers import PHOTO

pytestmark = pytest.mark.soak

# Counts what the garbage collector cannot take back.
LEDGER = """
window.held = { urls: new Set(), sockets: new Set(), textures: 0 };
const { createObjectURL, revokeObjectURL } = URL;
URL.createObjectURL = (object) => {
  const url = createObjectURL(object);
  held.urls.add(url);
  return url;
};
URL.revokeObjectURL = (url) => (held.urls.delete(url), revokeObjectURL(url));
window.WebSocket = class extends WebSocket {
  constructor(...args) {
    super(...args);
    held.sockets.add(this);
    this.addEventListener("close", () => held.sockets.delete(this));
  }
};
const { createTexture } = WebGL2RenderingContext.prototype;
WebGL2RenderingContext.prototype.createTexture = function () {
  held.textures++;
  return createTexture.call(this);
};
"""
HELD = """() => {
  const { buffered } = document.querySelector("video");
  const video_s = buffered.length ? buffered.end(0) - buffered.start(0) : 0;
  return { urls: held.urls.size, sockets: held.sockets.size, textures: held.textures, video_s };
}"""


def holdings(visitor):
    tools = visitor.context.new_cdp_session(visitor.page)
    visitor.page.wait_for_timeout(1000)
    for _ in range(3):
        tools.send("HeapProfiler.collectGarbage")
    heap, dom = tools.send("Runtime.getHeapUsage"), tools.send("Memory.getDOMCounters")
    return visitor.page.evaluate(HELD) | {
        "heap_mb": round((heap["usedSize"] + heap["backingStorageSize"]) / 1e6, 2),
        "nodes": dom["nodes"],
        "listeners": dom["jsEventListeners"],
    }


def assert_flat(before, after):
    print(f"\nbefore {before}\nafter  {after}")
    for count in ("urls", "sockets", "textures", "listeners"):
        assert after[count] <= before[count], count
    assert after["nodes"] <= before["nodes"] + 10
    assert after["heap_mb"] < before["heap_mb"] + 1.5
    assert after["video_s"] < 12


def test_twenty_photo_swaps_leak_nothing(enter):
    visitor = enter(script=LEDGER)
    visitor.page.keyboard.press("g")

    def swap(times):
        for _ in range(times):
            visitor.upload(PHOTO)
            visitor.page.wait_for_timeout(500)
            visitor.page.evaluate("window.lastControl = undefined")
            visitor.walk(0.5)
        return holdings(visitor)

    assert_flat(swap(3), swap(20))


def test_a_ten_minute_walk_leaks_nothing(server, enter):
    visitor = enter(script=LEDGER)
    visitor.page.keyboard.press("g")

    def wander(seconds):
        end = time.monotonic() + seconds
        for keys in cycle(["w", "wd", "s", "a", "wa", "e", "d"]):
            if time.monotonic() > end:
                break
            with visitor.holding(*keys):
                visitor.page.wait_for_timeout(3000)
        visitor.rest()
        return holdings(visitor)

    assert_flat(wander(60), wander(540))
    steps = server.session(visitor.session)["step"]
    print(f"{steps} steps")
    assert steps > 600
