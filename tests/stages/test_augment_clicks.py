"""New backgrounds behind clicked objects. tests/policies/test_sam2.py judges the tracking itself."""

import contextlib
import shutil
from unittest import mock

import numpy as np
import pytest

import embodia
from embodia.datasets.clicks import Clicks
from embodia.datasets.episode import BadEpisode
from embodia.errors import InputError
from embodia.platform import tracking
from embodia.policies import sam2
from embodia.stages.augment.lost_masks import checked_union
from tests import robots, teleop
from tests.datasets.helpers import number_in


class TopRows:
    """This tracker keeps more rows of a later frame, and notes the frames that it and its prompts show."""

    def __init__(self):
        self.calls, self.blind_at = [], None

    def track(self, pictures, objects):
        pictures = list(pictures)
        prompts = [[(number_in(prompt.picture), prompt.frame) for prompt in own] for own in objects]
        self.calls.append((number_in(pictures[0]), number_in(pictures[-1]), prompts))
        is_clicked = any(frame is not None for own in prompts for _, frame in own)
        for index, picture in enumerate(pictures):
            masks = np.zeros((len(objects), *picture.shape[:2]), bool)
            masks[:, : 4 + 2 * number_in(picture)] = is_clicked or number_in(picture) != self.blind_at
            for mask, own in zip(masks, prompts, strict=True):
                if any(frame is not None and index < frame for _, frame in own):
                    mask[:] = True  # an object's mask is useless until its clicked frame has come
            yield masks


@pytest.fixture(autouse=True)
def tracker(monkeypatch):
    made_up = TopRows()
    monkeypatch.setattr(sam2, "Tracker", lambda *_: made_up)
    monkeypatch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(mock.MagicMock()))
    return made_up


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    (folder / "config.json").write_text('{"model_type": "sam2_video"}')
    (folder / "model.safetensors").write_text("never loaded")
    return teleop.ingest(teleop.record(folder / "raw", range(3)), folder / "data")


@pytest.fixture
def data(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "data")


@pytest.fixture
def augment(recorded, data, tmp_path):
    def run(**keys):
        return embodia.augment(
            data, tmp_path / "out", mode="background", model=recorded.parent, overrides=keys
        )

    return run


def video(episode, *frames, name="robot", shared=True):
    clicks = [{"frame": frame, "x": 0.5, "y": 0.2, "object": name} for frame in frames]
    return {"episode": episode, "camera": "front", "clicks": clicks, "shared": shared}


def test_clicks_keep_their_pictures_through_trims_and_drops(data, augment, tracker, tmp_path):
    Clicks(videos=[video(0, 5), video(1, 1, 7, name="cube", shared=False)]).write(data)
    embodia.edit(data, episodes=0, drop=True)
    embodia.edit(data, episodes=1, trim="3:10")
    assert augment()["frames"] == 7 + 12
    robot = [(5, None)]
    assert tracker.calls == [
        (7, 3, [robot, [(1, None), (7, 0)]]),
        (3, 9, [robot, [(1, None), (7, 4)]]),
        (0, 11, [robot]),
    ]
    old, new = (
        embodia.open_dataset(root)[episode].pictures("front").astype(int)
        for root, episode in ((data, 1), (tmp_path / "out", 0))
    )
    rows_kept = (np.abs(new - old).mean(axis=(2, 3)) < 20).sum(axis=1)
    assert rows_kept.tolist() == [4 + 2 * frame for frame in range(3, 10)]


def test_a_lost_episode_is_named_and_its_own_clicks_redo_it_alone(data, augment, tracker, tmp_path):
    Clicks(videos=[video(0, 0)]).write(data)
    embodia.edit(data, episodes=1, trim="2:")
    embodia.edit(data, episodes=2, trim=":6")
    tracker.blind_at = 9
    summary = augment()
    (rejected,) = summary["rejected"]
    assert summary["episodes"] == 2 and rejected["source"].endswith("episode 1")
    assert "at frame 9 of camera front" in rejected["reason"]
    assert "at frame 9 of camera front" in (tmp_path / "out/report.html").read_text()

    tracker.calls.clear()
    Clicks(videos=[video(0, 0), video(1, 9, shared=False)]).write(data)
    summary = augment()
    assert (summary["episodes"], summary["rejected"]) == (3, [])
    assert tracker.calls == [(9, 2, [[(9, 0)]]), (9, 11, [[(9, 0)]])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "has no clicks to show SAM 2"),
        (
            "[{episode: 0, camera: front, clicks: [{frame: 0, x: 320, y: 0.5}]}]",
            r"line 1: videos.0.clicks.0.x",
        ),
        ("[{episode: 0, camera: frnt, clicks: []}]", "Did you mean 'front'"),
        ("[{episode: 3, camera: front, clicks: []}]", "has episodes 0 to 2"),
        ("[&one {episode: 0, camera: front, clicks: []}, *one]", "given twice"),
        ("[{episode: 0, camera: front, clicks: [{frame: 0, x: 0.5, y: 0.5}]}]", "no clicked object 'cube'"),
    ],
)
def test_a_bad_file_of_clicks_is_refused_before_any_work(augment, tmp_path, text, message):
    (tmp_path / "clicks.yaml").write_text(f"videos: {text}")
    with pytest.raises(InputError, match=message):
        augment(clicks=str(tmp_path / "clicks.yaml"), may_vanish=["cube"])
    assert not (tmp_path / "out").exists()


def test_a_camera_without_clicks_stays_as_it_is(recorded, tmp_path):
    data = robots.make_dataset(tmp_path / "two", robots.LIBERO, 1, 2, (32, 48))
    Clicks(videos=[video(0, 0)]).write(data)
    with mock.patch.object(TopRows, "track", return_value=[np.eye(32, 48, dtype=bool)[None]] * 2):
        summary = embodia.augment(data, tmp_path / "out", mode="background", model=recorded.parent)
    assert summary["notes"] == ["Camera wrist has no clicks, so its pictures stay as they are."]
    old, new = (embodia.open_dataset(root)[0].pictures("wrist") for root in (data, tmp_path / "out"))
    np.testing.assert_array_equal(new, old)


def test_a_real_recording_without_clicks_is_told_where_to_click(data, tmp_path):
    with pytest.raises(InputError, match=r"Run `embodia view .*press M"):
        embodia.augment(data, tmp_path / "out", mode="background")


def followed(columns, may_vanish=()):
    """The arm covers these columns of some rows in each frame, from frame 10 on. A cube is always there."""
    masks = np.zeros((len(columns), 2, 20, 100), bool)
    masks[:, 1, 16:18, 50:52] = True
    for own, (start, stop) in zip(masks, columns, strict=True):
        own[0, 5:15, start:stop] = True
    return list(checked_union(masks, ["arm", "cube"], may_vanish, "front", range(10, 10 + len(columns))))


def test_an_arm_may_leave_over_the_edge_and_come_back():
    unions = followed([(0, 0), (0, 5), (0, 40), (0, 8), (0, 0), (0, 0), (0, 4)])
    assert [int(union.sum()) for union in unions] == [4, 54, 404, 84, 4, 4, 44]


@pytest.mark.parametrize(
    ("columns", "frame"),
    [
        ([(0, 40), (0, 40), (0, 0)], 12),  # at once
        ([(0, 0), (0, 0), (0, 40)], 11),  # found late
        ([(20, 60), (20, 24), (0, 0)], 12),  # dwindling, away from the edge
        ([(0, 0), (0, 0)], 10),  # never found
    ],
)
def test_any_other_absence_is_a_loss_unless_the_user_allows_it(columns, frame):
    with pytest.raises(BadEpisode, match=f"does not find 'arm' at frame {frame} of camera front"):
        followed(columns)
    assert len(followed(columns, may_vanish=["arm"])) == len(columns)


def test_a_mask_of_the_whole_picture_is_a_loss():
    with pytest.raises(BadEpisode, match="cover 100% of frame 4"):
        list(checked_union(np.ones((1, 1, 8, 8), bool), ["arm"], ["arm"], "front", range(4, 5)))
