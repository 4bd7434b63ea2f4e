"""The page of `embodia view`, in Chromium and by plain requests."""

import http.client
import json
import queue
import shutil
import threading
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import embodia
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, split
from embodia.datasets.windows import WindowShape
from tests import teleop
from tests.browser import Tab, chromium
from tests.datasets.helpers import number_in, numbers_shown, open_in_lerobot, video_of

MARKUP = """<img src=x onerror="document.title='run'"> & </script><b>bold</b>"""


@contextmanager
def viewing(data):
    summaries = queue.Queue()
    stop = threading.Event()
    options = {"port": 0, "ready": summaries.put, "stop": stop}
    thread = threading.Thread(target=embodia.view, args=[data], kwargs=options, daemon=True)
    thread.start()
    try:
        yield summaries.get(timeout=60)
    finally:
        stop.set()
        thread.join()


def get(page, path, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", page["port"])) as client:
        client.request(
            "GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()}
        )
        response = client.getresponse()
        return response.status, response.read()


def listed(page, query=""):
    return [row["episode"] for row in json.loads(get(page, f"/episodes?{query}")[1])["rows"]]


def send(page, **message):
    with connect(f"ws://127.0.0.1:{page['port']}/edit", proxy=None) as connection:
        connection.send(json.dumps(message))
        return json.loads(connection.recv())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    teleop.record(folder / "raw", range(4), frames=30)
    teleop.record(folder / "raw", [4], frames=40, idle=25)
    teleop.record(folder / "raw", [5], frames=35, task=MARKUP)
    return teleop.ingest(folder / "raw", folder / "data")


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def test_the_table_is_searched_sorted_and_filtered(data):
    with viewing(data) as page:
        embodia.edit(data, episodes="1,2", outcome="failure")  # by another command, while the page is open
        assert listed(page, "search=ONERROR") == listed(page, "finding=one_off_task") == [5]
        assert listed(page, "search=1,4-99,") == [1, 4, 5]
        assert listed(page, "search=.*") == []
        assert listed(page, "sort=seconds&descending=true") == [4, 5, 0, 1, 2, 3]
        assert listed(page, "outcome=failure") == [1, 2]
        assert listed(page, "finding=any&task=put+the+cube+in+the+bowl") == [4]
        assert get(page, "/episodes?sort=__class__")[0] == 400


def test_an_episode_has_named_plots_of_actions_over_states_and_its_findings_in_place(data):
    with viewing(data) as page:
        episode = json.loads(get(page, "/episodes/4")[1])
        assert get(page, "/episodes/6")[0] == get(page, "/episodes/4/stored/1")[0] == 404
        assert get(page, "/episodes/4/stored/0", Range="bytes=5-9") == (
            206,
            video_of(data, "front", 4).read_bytes()[5:10],
        )
        assert get(page, "/episodes/4/stored/0", Range="bytes=9999999-")[0] == 416
    assert [plot["name"] for plot in episode["plots"]] == ["pan_goal", "lift_goal"]
    lines = episode["plots"][1]["lines"]
    np.testing.assert_allclose([lines["action"][-1], lines["state"][-1]], [3.9, 3.85], rtol=1e-6)
    (mark,) = episode["marks"]
    assert mark["name"] == "idle" and mark["frames"][0] == 0 and 24 <= mark["frames"][1] <= 26


def test_an_edit_of_all_listed_episodes_is_undone_at_once_but_not_over_a_later_edit(data):
    with viewing(data) as page:
        assert send(page, query={"search": "0-2"}, change={"task": "stack"})["changed"] == [0, 1, 2]
        embodia.edit(data, episodes=2, task="pour")
        assert send(page, undo=True)["changed"] == [0, 1]
        assert "nothing to undo" in send(page, undo=True)["error"]
        assert "no episode 6" in send(page, episode=6, change={"dropped": True})["error"]
    assert [episode.task for episode in embodia.open_dataset(data)][:3] == [teleop.TASK, teleop.TASK, "pour"]


def test_other_sites_can_neither_read_nor_edit(data):
    with viewing(data) as page:
        assert get(page, "/episodes", Host="example.com")[0] == 403
        assert get(page, "/episodes", Origin="http://example.com")[0] == 403
        assert get(page, "/episodes/0/stored/0", Sec_Fetch_Site="cross-site")[0] == 403
        assert get(page, "/../meta/info.json")[0] == 404
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws://127.0.0.1:{page['port']}/edit", origin="http://example.com", proxy=None).ping()


def test_the_first_view_of_50000_episodes_needs_no_video_and_no_rows(data, tmp_path):
    (file,) = data.glob("meta/episodes/*/*.parquet")
    table = pq.read_table(file).take(np.arange(50_000) % 6)
    column = table.column_names.index("episode_index")
    pq.write_table(table.set_column(column, "episode_index", pa.array(range(50_000))), file)
    shutil.rmtree(data / "data")
    shutil.rmtree(data / "videos")
    with viewing(data) as page, chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, page["url"])
        tab.wait_for("1 to 50 of 50,000")
        assert MARKUP in tab.text and tab.run("document.querySelectorAll('img, b, video').length") == 0
        assert tab.run("document.title") == "Embodia: data"


def test_a_video_that_the_browser_cannot_play_is_converted(data, tmp_path):
    teleop.write_video(
        video_of(data, "front", 0), list(map(teleop.numbered, range(30))), teleop.FPS, codec="mpeg4"
    )
    with viewing(data) as page, chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, f"{page['url']}#0")
        tab.wait_until("document.querySelector('video')?.videoWidth === 48")
        show_frame(tab, 17)


def show_frame(tab, frame):
    """Drag the timeline to a frame, and wait until the video shows the picture with that number."""
    tab.run(f"seek.value = {frame}; seek.dispatchEvent(new Event('input'))")
    tab.wait_until(
        "!document.querySelector('video').seeking && document.querySelector('video').readyState > 1"
    )
    pixels = tab.run(
        """(() => {
          const context = new OffscreenCanvas(48, 32).getContext("2d");
          context.drawImage(document.querySelector("video"), 0, 0);
          return context.getImageData(0, 0, 48, 32).data.join();
        })()"""
    )
    assert number_in(np.array(pixels.split(","), int).reshape(32, 48, 4)[..., :3]) == frame


def test_a_week_of_curating(tmp_path):
    data = teleop.ingest(teleop.record(tmp_path / "monday", range(200)), tmp_path / "data")
    with viewing(data) as page, chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, page["url"])
        tab.wait_for("1 to 50 of 200")
        tab.type("#search", "37")
        tab.wait_for("1 to 1 of 1")
        tab.tap("Enter")
        tab.wait_for("Episode 37")
        tab.wait_for("frame 11")  # it has played to its end
        tab.wait_until("document.querySelectorAll('.scatterlayer .trace').length === 4")
        show_frame(tab, 3)
        tab.tap("KeyI")
        show_frame(tab, 8)
        tab.click("#trim-end")
        tab.wait_for("Frames 3:9 of 12 are kept.")

        tab.type("#search", "120-121")
        tab.wait_for("1 to 2 of 2")
        tab.tap("Enter")
        for key in ("KeyD", "KeyJ", "KeyD", "KeyU"):
            tab.tap(key)
        tab.wait_for("Undid the last edit, of episode 121.")

    teleop.ingest(teleop.record(tmp_path / "friday", range(200, 203)), data, append=True)
    expected = [
        (episode, frame)
        for episode in range(203)
        for frame in (range(3, 9) if episode == 37 else range(12))
        if episode != 120
    ]
    training, _ = split(Dataset(data), DataSettings(), WindowShape(0, 0, 1, padded=False))
    windows = training.spread(len(training))
    assert [teleop.place(window.actions[0]) for window in windows] == expected
    assert [number_in(window.pictures("front")[0]) for window in windows] == [frame for _, frame in expected]

    summary = embodia.export(data, tmp_path / "plain")
    assert (summary["episodes"], summary["frames"]) == (202, len(expected))
    exported = open_in_lerobot(tmp_path / "plain")
    assert [teleop.place(action) for action in exported.hf_dataset["action"]] == expected
    around_the_trim = range(37 * 12 - 1, 37 * 12 + 7)
    assert numbers_shown(exported, "front", around_the_trim) == [11, 3, 4, 5, 6, 7, 8, 0]
