"""Key press to picture in Chromium, and recovery from a stall."""

import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.browser import Visitor, chromium, start_street
from tests.support.relay import Relay
from tests.support.servers import serve
from tests.support.stand_ins import SLOW

PRESSES = {"preview": 24, "slow": 15}
NATIVE_SIZE = {"viewport": {"width": 832, "height": 580}}

# After a key goes down, each draw is read back, which waits for the renderer, and compared with
# the picture before. Motion counts once 1% of a row's values have changed by more than 8/255.
PROBE = """
const gl2 = WebGL2RenderingContext.prototype;
const { drawElements, texImage2D } = gl2;
let before, pressedAt, newFrame;
window.trial = null;
window.framesAt = [];
addEventListener("keydown", (event) => ([pressedAt, window.trial] = [event.timeStamp, {}]));
gl2.texImage2D = function (...args) {
  newFrame ||= args.at(-1) instanceof HTMLVideoElement;
  texImage2D.apply(this, args);
};
gl2.drawElements = function (...args) {
  drawElements.apply(this, args);
  const { width, height } = this.canvas;
  const row = new Uint8Array(4 * width);
  this.readPixels(0, height / 2, width, 1, this.RGBA, this.UNSIGNED_BYTE, row);
  const elapsed = performance.now() - pressedAt;
  if (trial && newFrame) trial.generated ??= elapsed;
  newFrame = false;
  if (!trial) before = row;
  else if (row.filter((value, i) => Math.abs(value - before[i]) > 8).length > 0.03 * width) {
    trial.motion ??= elapsed;
  }
  window.rearm = () => ([before, window.trial] = [row, null]);
};
"""
LAG = """() => {
  const video = document.querySelector("video");
  return video.buffered.end(video.buffered.length - 1) - video.currentTime;
}"""


def key_latency(visitor: Visitor, presses: int) -> dict[str, list[float]]:
    """Milliseconds from rest, for keys in turn that walk, turn and step sideways."""
    page, trials = visitor.page, []
    for key in ("wdesaq" * presses)[:presses]:
        with visitor.holding(key):
            page.wait_for_timeout(150)
        visitor.until(lambda: page.evaluate("trial.generated"), "a generated frame")
        visitor.rest()
        trials.append(page.evaluate("() => { const done = trial; rearm(); return done; }"))
    return {what: [trial[what] for trial in trials[1:]] for what in ("motion", "generated")}


def stall_recovery(visitor: Visitor, relay: Relay, watcher: Visitor) -> float:
    """Seconds after a 2 s stall until a watcher's video is within two steps of the walker's."""
    page = watcher.page
    now = "performance.now() / 1000"
    step = "Number(document.querySelector('#world-step').textContent.split(' ')[1])"
    with visitor.holding("w"):
        page.wait_for_timeout(1000)
        with relay.stalled():
            page.wait_for_timeout(2000)
            missed = visitor.page.evaluate(step)
        resumed = page.evaluate(now)
        watcher.until(lambda: page.evaluate(step) >= missed and page.evaluate(LAG) < 0.5, "video")
        return float(page.evaluate(now) - resumed)


def main() -> None:
    with (
        TemporaryDirectory() as folder,
        serve(folder, models=["preview", SLOW]) as server,
        closing(Relay(server.url)) as relay,
        chromium() as browser,
    ):

        def enter(url: str, session: str, script: str = "") -> Visitor:
            visitor = Visitor(browser, f"{url}/#session={session}", NATIVE_SIZE, script)
            visitor.wait_for_picture()
            return visitor

        for model, presses in PRESSES.items():
            visitor = enter(server.url, start_street(server, model=model), PROBE)
            for what, times in key_latency(visitor, presses + 1).items():
                median, p95 = np.percentile(times, [50, 95])
                print(f"{model}: key to {what}: median {median:.0f} ms, p95 {p95:.0f} ms")
            visitor.context.close()

        session = start_street(server, model="preview")
        seconds = stall_recovery(enter(server.url, session), relay, enter(relay.url, session))
        print(f"lag recovered {seconds:.2f} s after a 2 s stall")


if __name__ == "__main__":
    main()
