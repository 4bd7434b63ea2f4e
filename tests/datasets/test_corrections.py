"""Training on the frames in which a person took over. A frame's picture and numbers hold its place."""

from types import SimpleNamespace

import numpy as np
import pytest

from embodia.datasets import mix
from embodia.datasets.dataset import Dataset
from embodia.datasets.editing import Editor
from embodia.datasets.edits import Edits
from embodia.datasets.mix import DataSettings
from embodia.datasets.windows import WindowShape
from embodia.errors import InputError
from embodia.stages.train.data import say_who_drove
from embodia.tools.view import episode as episode_page
from tests.datasets import lerobot_sets
from tests.datasets.helpers import convert, number_in

CORRECTIONS = DataSettings(corrections=True)
PADDED = WindowShape(past=1, future=3, actions=3, padded=True)
WHOLE = WindowShape(past=0, future=3, actions=3, padded=False)
BY_PERSON = [3, 4, 5, 6, 7, 10, 11, 12, 13]  # the second episode starts at 12, and the third at 18


def rollout(root, by_person=BY_PERSON):
    """The column is the one that LeRobot declares for its DAgger strategy."""
    lerobot_sets.write_set(root, lengths=(12, 6, 6))
    lerobot_sets.edit_table(root / lerobot_sets.DATA, {"intervention": np.isin(range(24), by_person)})
    lerobot_sets.declare(root, "intervention", dtype="bool", shape=[1], names=None)
    return root


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    return rollout(tmp_path_factory.mktemp("data") / "drive")


def windows_of(dataset, shape=PADDED, settings=CORRECTIONS):
    windows = mix.split(dataset, settings, shape)[0]
    return windows.take(range(len(windows)))


def actions(windows):
    return [window.actions[:, 0].tolist() for window in windows]


@pytest.mark.parametrize("ingested", [False, True])
def test_no_window_holds_anything_that_the_policy_did(drive, tmp_path, ingested):
    windows = windows_of(Dataset(convert(drive, tmp_path / "data").out if ingested else drive))
    assert actions(windows) == [
        *([3, 4, 5], [4, 5, 6], [5, 6, 7], [6, 7, 7], [7, 7, 7]),
        *([10, 11, 11], [11, 11, 11], [12, 13, 13], [13, 13, 13]),
    ]
    assert list(map(number_in, windows[0].pictures("front"))) == [3, 3, 4, 5, 6]
    assert list(map(number_in, windows[3].pictures("front"))) == [5, 6, 7, 7, 7]
    assert list(map(number_in, windows[0].until_now().pictures("front"))) == [3, 3]


def test_lerobots_policies_are_told_which_steps_lie_outside_the_correction(drive):
    from embodia.policies.lerobot.transform import Transform

    # Diffusion Policy also learns the action before the present one.
    config = SimpleNamespace(
        action_delta_indices=[-1, 0, 1, 2], observation_delta_indices=[-1, 0], reward_delta_indices=None
    )
    dataset = Dataset(drive)
    transform = Transform(config, dataset.embodiment, {})
    sample = transform.of_window(windows_of(dataset, transform.offsets.window)[5], seed=0)
    assert sample.numbers["action"][:, 0].tolist() == [10, 10, 11, 11]
    assert sample.padding["action_is_pad"].tolist() == [True, False, False, True]


def test_a_trim_cuts_the_corrections_too(drive):
    edits = Edits().changed({0: {"trim": (6, 11)}, 1: {"dropped": True}})
    assert actions(windows_of(Dataset(drive, edits=edits))) == [[6, 7, 7], [7, 7, 7], [10, 10, 10]]


def test_demonstrations_stay_whole_beside_corrections_and_among_them(tmp_path):
    demos = lerobot_sets.write_set(tmp_path / "raw/demos", lengths=(5,))
    assert len(windows_of(Dataset(demos))) == 5
    rollout(tmp_path / "raw/drive")
    together = Dataset(convert(tmp_path / "raw", tmp_path / "data").out)
    assert [first for first, *_ in actions(windows_of(together))] == [0, 1, 2, 3, 4, *BY_PERSON]


def test_corrections_that_are_shorter_than_a_window_are_named(drive, capsys):
    assert actions(windows_of(Dataset(drive), WHOLE)) == [[3, 4, 5], [4, 5, 6]]
    say_who_drove([mix.split(Dataset(drive), CORRECTIONS, WHOLE)[0]], CORRECTIONS)
    assert "2 of the 3 corrections in drive are shorter than a window of 4" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"no correction long enough .*pad_windows"):
        windows_of(Dataset(drive), WindowShape(0, 5, 5, padded=False))


def test_a_drive_without_a_takeover_is_refused(tmp_path):
    with pytest.raises(InputError, match="Nobody took over"):
        windows_of(Dataset(rollout(tmp_path / "drive", by_person=[])))


def test_without_the_key_every_frame_trains_and_the_user_is_warned(drive, capsys):
    windows = mix.split(Dataset(drive), DataSettings(), PADDED)[0]
    assert len(windows) == 24
    say_who_drove([windows], DataSettings())
    assert "A policy drove 15 of the 24 frames" in capsys.readouterr().err


def test_the_viewer_gets_the_marked_frames(drive):
    described = episode_page.describe(Editor(Dataset(drive)), {"episode": 0, "task": "pick", "findings": []})
    assert described["corrections"] == [(3, 8), (10, 12)]
