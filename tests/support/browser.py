"""Real Chromium, and a person who uses the page in it."""

import base64
import io
import shutil
import time
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from worldengine.samples import SAMPLES
from worldengine.tools.evaluation.metrics import psnr

PLAIN_HOST = "walk.test"
"""Leads to this machine, but browsers do not trust it as they trust localhost."""

SAME_PICTURE_DB = 28
"""Compression and scaling leave more than this; a view 0.3 m further up the street has 23 dB."""

PATIENCE_S = 60
FLAGS = (
    "--disable-quic",
    "--enable-unsafe-swiftshader",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
# Software WebGL pays for every pixel on screen.
SMALL = {"viewport": {"width": 700, "height": 504}}

_WIRETAP = """
const send = WebSocket.prototype.send;
WebSocket.prototype.send = function (text) {
  window.lastControl = JSON.parse(text).control ?? window.lastControl;
  window.sentAt = performance.now();
  send.call(this, text);
};
"""
_CARRY = """base64 => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "photo"));
  return transfer;
}"""
_SHOW_OVERLAYS = """visibility => {
  for (const element of document.querySelectorAll("#minimap, #status, #notice, .stick")) {
    element.style.visibility = visibility;
  }
}"""


@contextmanager
def chromium(*flags):
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome")
        browser = playwright.chromium.launch(executable_path=path, args=[*FLAGS, *flags])
        yield browser
        browser.close()


def start_street(server, **settings):
    street = SAMPLES["street"]
    return server.create(street.image, street.depth.read_bytes(), **settings)


def head_frame(server, session):
    """The frame at a session's committed pose, lossless."""
    return _pixels(server.get(server.session(session)["frame_url"]).content)


def _pixels(png, size=None):
    image = Image.open(io.BytesIO(png)).convert("RGB")
    return np.array(image.resize(size or image.size, Image.LANCZOS))


class Visitor:
    """One tab in a profile of its own. `faults` collects script errors and policy violations."""

    def __init__(self, browser, url, device=SMALL, script=""):
        self.context = browser.new_context(**device)
        self.context.set_default_timeout(PATIENCE_S * 1000)
        self.context.add_init_script(_WIRETAP + script)
        self.page = self.context.new_page()
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._note)
        self.page.goto(url)

    @property
    def session(self):
        return parse_qs(urlsplit(self.page.url).fragment).get("session", [None])[0]

    @property
    def control(self):
        return self.page.evaluate("window.lastControl")

    @property
    def view(self):
        """The pose of the page's own camera, as it last told the server."""
        return np.array(self.control["pose"]) if self.control else np.eye(4)

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def choose_sample(self, title="Rendered street"):
        with self.new_world():
            self.button(title).click()
        return self

    def upload(self, photo):
        with self.new_world():
            self.page.locator("#photo").set_input_files(photo)
        return self

    def carry(self, photo):
        """A photo as it is while being dragged or pasted."""
        return self.page.evaluate_handle(_CARRY, base64.b64encode(photo.read_bytes()).decode())

    @contextmanager
    def new_world(self):
        before = self.session
        yield
        self.until(lambda: self.session not in (None, before), "a new world")
        self.wait_for_picture()

    def wait_for_picture(self):
        expect(self.page.locator("#picture")).to_be_visible()

    @contextmanager
    def holding(self, *keys):
        for key in keys:
            self.page.keyboard.down(key)
        yield
        for key in keys:
            self.page.keyboard.up(key)

    def walk(self, metres, *keys):
        """Hold the keys until the view has come this far, then wait for the world."""
        start = self.view[:3, 3]
        with self.holding(*(keys or ["w"])):
            self.until(lambda: np.linalg.norm(self.view[:3, 3] - start) >= metres, "the walk")
        self.rest()

    def rest(self):
        """Wait until the page has stopped asking for steps."""
        self.until(lambda: self.page.evaluate("performance.now() - sentAt > 600"), "rest")

    def picture(self, like):
        """What is on screen, at the size of the frame `like`."""
        self.page.evaluate(_SHOW_OVERLAYS, "hidden")
        shot = self.page.screenshot(clip=self.page.locator("#picture").bounding_box())
        self.page.evaluate(_SHOW_OVERLAYS, "")
        return _pixels(shot, like.shape[1::-1])

    def likeness(self, frame):
        return psnr(self.picture(frame), frame)

    def wait_to_see(self, frame):
        self.until(lambda: self.likeness(frame) > SAME_PICTURE_DB, "the frame to show")

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}; faults: {self.faults}"
            self.page.wait_for_timeout(25)

    def _note(self, message):
        if "Content Security Policy" in message.text or "WebGL:" in message.text:
            self.faults.append(message.text)
