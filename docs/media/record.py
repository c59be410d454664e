"""Remake the recording and the screenshots in this folder, with `preview` on a shipped sample.

The recording runs in real time, so give it a quiet machine.
"""

import base64
import io
import sys
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))

from tests.support.browser import DESKTOP, PHONE, Visitor, chromium  # noqa: E402
from tests.support.servers import serve  # noqa: E402

WINDOW = {"viewport": {"width": 800, "height": 562}}
ROUTE = [("w", 1.6), ("wd", 0.3), ("w", 0.7), ("a", 0.6), ("w", 0.8), ("d", 0.3), ("w", 0.6)]
MAX_FPS = 12


def record(visitor: Visitor) -> None:
    page, shots = visitor.page, []
    tools = visitor.context.new_cdp_session(page)

    def keep(event: dict) -> None:
        shots.append((event["metadata"]["timestamp"], event["data"]))
        tools.send("Page.screencastFrameAck", {"sessionId": event["sessionId"]})

    tools.on("Page.screencastFrame", keep)
    tools.send("Page.startScreencast", {"format": "jpeg", "quality": 90})
    page.wait_for_timeout(500)
    for keys, seconds in ROUTE:
        with visitor.holding(*keys):
            page.wait_for_timeout(1000 * seconds)
    visitor.rest()
    tools.send("Page.stopScreencast")

    kept = list({int(time * MAX_FPS): (time, data) for time, data in sorted(shots)}.values())
    durations = [round(1000 * (b - a)) for (a, _), (b, _) in pairwise(kept)] + [1000]
    first, *rest = (Image.open(io.BytesIO(base64.b64decode(data))) for _, data in kept)
    first.save(
        HERE / "walk.webp", save_all=True, append_images=rest, duration=durations, quality=45
    )


def photograph(visitor: Visitor, name: str) -> None:
    Image.open(io.BytesIO(visitor.page.screenshot())).save(HERE / name, quality=80)
    visitor.context.close()


def main() -> None:
    with (
        TemporaryDirectory() as folder,
        serve(folder, models=["preview"]) as server,
        chromium() as browser,
    ):
        desktop = Visitor(browser, server.url, DESKTOP).choose_sample()
        desktop.page.keyboard.press("g")
        desktop.walk(3)
        photograph(desktop, "desktop.webp")

        phone = Visitor(browser, server.url, PHONE).choose_sample("Mountain trail")
        phone.walk(1.5)
        photograph(phone, "phone.webp")

        record(Visitor(browser, server.url, WINDOW).choose_sample())


if __name__ == "__main__":
    main()
