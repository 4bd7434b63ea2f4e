"""A headless Chromium, driven over its DevTools protocol."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from websockets.sync.client import connect

from tests import support

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--remote-debugging-port=0",
    "--window-size=1440,900",
]


@contextmanager
def chromium(profile):
    if not (program := next(filter(None, map(shutil.which, _NAMES)), None)):
        pytest.skip("chromium is not on PATH")
    command = [program, *_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    with subprocess.Popen([*command, "about:blank"], stderr=subprocess.DEVNULL) as process:
        try:
            note = profile / "DevToolsActivePort"
            support.wait_until(lambda: note.exists() and len(note.read_text().split()) == 2, process)
            address = "ws://127.0.0.1:{}{}".format(*note.read_text().split())
            with connect(address, proxy=None, max_size=None, max_queue=None, ping_timeout=None) as connection:
                yield Browser(process, connection)
        finally:
            process.terminate()


class Browser:
    def __init__(self, process, connection):
        self.process, self._connection, self._ids = process, connection, itertools.count()

    def ask(self, method, session=None, **parameters):
        message = {"id": (number := next(self._ids)), "method": method, "params": parameters}
        self._connection.send(json.dumps(message | ({"sessionId": session} if session else {})))
        while (answer := json.loads(self._connection.recv(120))).get("id") != number:
            pass
        assert "error" not in answer, answer
        return answer["result"]


class Tab:
    def __init__(self, browser, url):
        self._browser, self._target = browser, browser.ask("Target.createTarget", url=url)["targetId"]
        self._session = browser.ask("Target.attachToTarget", targetId=self._target, flatten=True)["sessionId"]

    def run(self, script):
        return self._browser.ask("Runtime.evaluate", self._session, expression=script)["result"].get("value")

    @property
    def text(self):
        return self.run("document.body?.innerText") or ""

    def wait_for(self, text):
        try:
            support.wait_until(lambda: text in self.text, self._browser.process)
        except AssertionError:
            pytest.fail(f"The page never showed {text!r}. It shows: {self.text}")

    def key(self, kind, code):
        """The character is never the code's own, as on a keyboard of another layout."""
        self._browser.ask("Input.dispatchKeyEvent", self._session, type=kind, code=code, key="ж")

    def tap(self, code):
        self.key("keyDown", code)
        self.key("keyUp", code)

    def click(self, selector):
        self.run(f"document.querySelector({json.dumps(selector)}).click()")

    def press(self, x, y, shift=False):
        """Click with the mouse, at a place in the window."""
        event = {"x": x, "y": y, "button": "left", "clickCount": 1, "modifiers": 8 * shift}
        for kind in ("mousePressed", "mouseReleased"):
            self._browser.ask("Input.dispatchMouseEvent", self._session, type=kind, **event)

    def type(self, selector, text):
        self.run(f"document.querySelector({json.dumps(selector)}).select()")
        self._browser.ask("Input.insertText", self._session, text=text)

    def wait_until(self, script):
        support.wait_until(lambda: self.run(script), self._browser.process)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self._browser.ask("Emulation.setDeviceMetricsOverride", self._session, **size)

    def screenshot(self, file):
        file.write_bytes(base64.b64decode(self._browser.ask("Page.captureScreenshot", self._session)["data"]))

    def close(self):
        self._browser.ask("Target.closeTarget", targetId=self._target)
