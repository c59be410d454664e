"""A model with long steps is live once it makes them faster than they play."""

import numpy as np
import pytest

from tests.support.browser import start_street
from tests.support.servers import serve
from tests.support.stand_ins import LIVE_CHUNKS

PLAY_S = 30
WATCH = """() => {
  const video = document.querySelector("#picture video");
  window.breaks = [];
  window.shown = [];
  for (const type of ["waiting", "seeking", "pause"]) {
    video.addEventListener(type, () => {
      if (video.currentTime > 1) breaks.push([type, video.currentTime]);
    });
  }
  const note = (now, { mediaTime }) => {
    shown.push([now / 1000, mediaTime]);
    video.requestVideoFrameCallback(note);
  };
  video.requestVideoFrameCallback(note);
}"""


def test_a_held_key_asks_for_the_next_long_step_ahead_and_stops_where_it_is_let_go(server, enter):
    visitor = enter(settings={"model": "long-steps"})
    with visitor.holding("w"):
        visitor.until(lambda: visitor.control and visitor.control["velocity"][2], "a velocity")
        assert visitor.control["velocity"] == pytest.approx([0, 0, 1.6])
    visitor.rest()
    visitor.until(
        lambda: np.allclose(server.session(visitor.session)["pose"], visitor.view, atol=1e-3),
        "the world to come to the view",
    )


@pytest.mark.soak
def test_held_keys_play_without_a_stall(tmp_path, visit):
    """Two-second steps take 1.5 s each. The first world is also the first that is measured."""
    with serve(tmp_path, "--size=160x96", models=[LIVE_CHUNKS]) as server:
        for keys in (["w"], ["w", "d", "Shift"]):
            visitor = visit(f"{server.url}/#session={start_street(server)}")
            visitor.wait_for_picture()
            visitor.page.evaluate(WATCH)
            with visitor.holding(*keys):
                visitor.page.wait_for_function(f"() => shown.at(-1)?.[1] >= {PLAY_S}")
                breaks, shown = visitor.page.evaluate("[breaks, shown]")
            visitor.page.close()

            wall_s, video_s = np.transpose(shown)
            longest_s, speed = np.diff(wall_s).max(), np.ptp(video_s) / np.ptp(wall_s)
            print(f"\n{keys}: longest frame {1000 * longest_s:.0f} ms, speed {speed:.3f}, {breaks}")
            assert breaks == []
            assert longest_s < 0.3
            assert speed == pytest.approx(1, abs=0.02)
