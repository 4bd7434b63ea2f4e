"""LeRobot writes a data set, and LeRobot's reader says what its windows hold."""

import shutil

import numpy as np
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from embodia.datasets.card import Card
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, split
from embodia.datasets.video import decoding
from embodia.datasets.windows import WindowShape
from embodia.errors import InputError
from tests import robots, support
from tests.datasets.helpers import number_in, numbered, write_video

CAMERA, LENGTHS = "observation.image.top", (9, 14, 6)
JOINTS = {"name": "joint", "meaning": "joint_position", "size": 2, "unit": "rad"}
CARD = Card(
    format="lerobot",
    robot="arm",
    fps=10,
    cameras=[{"name": "top", "source": CAMERA}],
    state=[JOINTS | {"source": "observation.joints"}],
    action=[
        JOINTS | {"source": "action.joints", "start": 1},
        {"name": "g", "meaning": "gripper", "size": 1, "source": "action.grip"},
    ],
)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """All its episodes share one AV1 file, and it has no column called `action`."""
    root, rng = tmp_path_factory.mktemp("foreign") / "data", np.random.default_rng(0)
    widths = {"observation.joints": 2, "action.joints": 3, "action.grip": 1}
    features = {key: {"dtype": "float32", "shape": (n,), "names": None} for key, n in widths.items()}
    features[CAMERA] = {"dtype": "video", "shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create("local/foreign", 10, features, root=root)
    for length, task in zip(LENGTHS, robots.TASKS, strict=True):
        for picture in robots.footage(length, (64, 96), rng):
            dataset.add_frame(
                {key: rng.random(n, np.float32) for key, n in widths.items()}
                | {CAMERA: picture, "task": task}
            )
        dataset.save_episode()
    dataset.finalize()
    return root


def test_every_window_holds_what_lerobot_reads(foreign):
    deltas = {
        CAMERA: range(-1, 5),
        "observation.joints": range(-1, 1),
        "action.joints": range(4),
        "action.grip": range(4),
    }
    timestamps = {key: [step / 10 for step in steps] for key, steps in deltas.items()}
    theirs = LeRobotDataset(
        "local/foreign", foreign, delta_timestamps=timestamps, video_backend="pyav", return_uint8=True
    )
    windows, _ = split(
        Dataset(foreign, CARD), DataSettings(), WindowShape(past=1, future=4, actions=4, padded=True)
    )
    assert len(windows) == sum(LENGTHS)
    for number, in_a_span in enumerate(windows.take(range(len(windows)))):
        expected = theirs[number]
        for window in (in_a_span, *windows.take([number])):
            assert window.task == expected["task"]
            np.testing.assert_array_equal(window.pictures("top"), expected[CAMERA].permute(0, 2, 3, 1))
            np.testing.assert_array_equal(window.states, expected["observation.joints"])
            np.testing.assert_array_equal(
                window.actions, np.c_[expected["action.joints"][:, 1:], expected["action.grip"]]
            )


def test_unpadded_windows_end_inside_their_episode_and_a_span_is_decoded_once(foreign, monkeypatch):
    decoded = []
    monkeypatch.setattr(decoding, "decode", lambda path, start, fps, out: decoded.append(len(out)))
    windows, _ = split(
        Dataset(foreign, CARD), DataSettings(), WindowShape(past=0, future=8, actions=8, padded=False)
    )
    taken = windows.take(range(len(windows)))
    assert [(w.episode, w.frame) for w in taken] == [(0, 0), *((1, frame) for frame in range(6))]
    assert all(len(w.actions) == 8 for w in taken)
    assert decoded == []
    assert all(len(w.pictures("top")) == 9 for w in taken)
    assert decoded == [9, 14]


def test_pictures_stay_while_a_view_of_them_lives(foreign):
    windows, _ = split(Dataset(foreign, CARD), DataSettings(), WindowShape(0, 4, 4, padded=False))
    held = windows.take([0])[0].pictures("top")[1:]
    expected = held.copy()
    for number in range(1, len(windows)):
        windows.take([number])[0].pictures("top")
    np.testing.assert_array_equal(held, expected)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_frames_that_are_stored_out_of_order_are_decoded_in_order(tmp_path, codec):
    write_video(
        tmp_path / "a.mp4", [numbered(step, 64, 96) for step in range(40)], codec=codec, g="16", bf="3"
    )
    for first in range(35):
        decoding.decode(tmp_path / "a.mp4", first / 10, 10, out := decoding.frame_buffer(6, 64, 96))
        assert list(map(number_in, out)) == list(range(first, first + 6))


def test_it_trains_where_it_lies(one_rank, models, foreign, tmp_path):
    before = sorted(foreign.rglob("*"))
    losses = support.metrics(support.train(support.job(tmp_path, models["qwen"], [foreign], CARD, steps=12)))
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
    assert sorted(foreign.rglob("*")) == before


def test_a_missing_or_wrong_card_is_refused(foreign):
    with pytest.raises(InputError, match="--card"):
        Dataset(foreign)
    with pytest.raises(InputError, match="10 Hz, and the card says 30"):
        Dataset(foreign, CARD.model_copy(update={"fps": 30}))
    with pytest.raises(InputError, match=r"Did you mean 'observation.joints'"):
        Dataset(
            foreign,
            CARD.model_copy(
                update={"state": (CARD.state[0].model_copy(update={"source": "observation.joint"}),)}
            ),
        )


@pytest.mark.parametrize("pattern", ["data/*/*.parquet", "videos/*/*/*.mp4", "meta/info.json"])
def test_a_truncated_file_is_named(foreign, tmp_path, pattern):
    root = shutil.copytree(foreign, tmp_path / "copy")
    file = next(root.glob(pattern))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=file.name):
        (window,) = split(Dataset(root, CARD), DataSettings(), WindowShape(0, 4, 4, padded=False))[0].take(
            [0]
        )
        _ = window.actions, window.pictures("top")
