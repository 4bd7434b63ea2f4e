"""The clicks for SAM 2 on the page of `embodia view`."""

import json
import shutil

import pytest

import embodia
from embodia.datasets.clicks import CLICKS, Clicks
from embodia.datasets.dataset import Dataset
from tests import teleop
from tests.browser import Tab, chromium
from tests.datasets.helpers import contents
from tests.tools.test_view import MARKUP, get, send, show_frame, viewing


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    return teleop.ingest(teleop.record(folder / "raw", range(5)), folder / "data")


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def change(page, episode, **values):
    return send(page, episode=episode, clicks={"camera": "front"} | values)


def click(name="robot", **values):
    return {"frame": 2, "x": 0.5, "y": 0.5, "object": name} | values


def sources(page):
    """For each episode, the episode whose clicks mark each object."""
    cameras = [json.loads(get(page, f"/episodes/{episode}")[1])["clicks"][0] for episode in range(5)]
    return [{marked["name"]: marked["episode"] for marked in camera["objects"]} for camera in cameras]


def test_the_first_clicks_serve_all_episodes_and_later_ones_correct_their_own(data):
    fingerprint = Dataset(data).fingerprint
    first = {"robot": 1, "cube": 1}
    with viewing(data) as page:
        change(page, 1, add=click())
        change(page, 1, add=click("cube"))
        change(page, 3, add=click())
        assert sources(page) == [first, first, first, {"robot": 3, "cube": 1}, first]
        change(page, 3, shared=True)
        assert sources(page) == [first, first, first, {"robot": 3}, {"robot": 3}]
        change(page, 3, remove=click())
        assert sources(page) == [first] * 5
    assert Dataset(data).fingerprint == fingerprint


def test_a_click_that_cannot_serve_is_refused(data):
    with viewing(data) as page:
        assert "a click on 'robot' before one off it" in change(page, 0, add=click(inside=False))["error"]
        assert "which has 12 frames" in change(page, 0, add=click(frame=12))["error"]
        assert "Did you mean 'front'" in change(page, 0, camera="fron", add=click())["error"]
        assert "not understood" in change(page, 0, add=click(x=1.5))["error"]
    assert not (data / CLICKS).exists()


def test_clicks_outlast_an_ingest_that_appends_and_do_not_count_as_damage(tmp_path):
    data = teleop.ingest(teleop.record(tmp_path / "monday", range(2)), tmp_path / "data")
    with viewing(data) as page:
        change(page, 0, add=click())
        teleop.ingest(teleop.record(tmp_path / "friday", [2]), data, append=True)
        change(page, 2, add=click())
    before = contents(data)
    teleop.ingest(tmp_path / "friday", data, append=True)
    assert contents(data) == before
    assert [video.episode for video in Clicks.read(data).videos] == [0, 2]


def test_clicks_land_on_the_picture_and_on_the_recorded_frame(data, tmp_path):
    embodia.edit(data, episodes=1, trim="4:10")

    def press(x, y, shift=False):
        """The video's element is wider than its 48 x 32 picture, which lies in its middle."""
        left, top, width, height = tab.run(
            "(box => [box.x, box.y, box.width, box.height].join())"
            "(document.querySelector('video').getBoundingClientRect())"
        ).split(",")
        left, top, width, height = map(float, (left, top, width, height))
        assert width > 1.6 * height
        tab.press(left + width / 2 + (x - 0.5) * 1.5 * height, top + y * height, shift)

    def wait_for_marks(count):
        tab.wait_until(f"document.querySelectorAll('.clicks g').length === {count}")

    with viewing(data) as page, chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, f"{page['url']}#1")
        tab.wait_for("Frames 4:10 of 12 are kept.")
        tab.tap("KeyM")
        tab.wait_for("No clicks, so its pictures stay as they are.")
        show_frame(tab, 7)
        press(-0.02, 0.5)
        press(0.25, 0.75)
        press(0.9, 0.1, shift=True)
        tab.type("#object", MARKUP[:30])
        press(0.5, 0.5)
        press(0.6, 0.2)
        wait_for_marks(4)
        press(0.5, 0.5)
        wait_for_marks(3)
        show_frame(tab, 8)
        wait_for_marks(0)
        tab.click("#next")
        tab.wait_for("from episode 1")
        assert MARKUP[:30] in tab.text and tab.run("document.querySelectorAll('img').length") == 0

    (video,) = Clicks.read(data).videos
    assert (video.episode, video.camera, video.shared) == (1, "front", True)
    assert [(click.frame, click.object, click.inside) for click in video.clicks] == [
        (7, "robot", True),
        (7, "robot", False),
        (7, MARKUP[:30], True),
    ]
    places = [value for click in video.clicks for value in (click.x, click.y)]
    assert places == pytest.approx([0.25, 0.75, 0.9, 0.1, 0.6, 0.2], abs=0.005)
