"""`embodia edit`, and what the commands that read a data set make of its edits."""

import json
import shutil

import numpy as np
import pytest

import embodia
from embodia import checkpoints
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, split
from embodia.datasets.picture_cache import PictureCache
from embodia.datasets.windows import WindowShape
from embodia.platform.storage.output import locked
from embodia.stages.ingest.summary import summarise
from tests import support, teleop
from tests.datasets.helpers import contents, number_in

ONE_FRAME = WindowShape(past=0, future=0, actions=1, padded=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Five episodes of 40 frames, of which the last rests for 25, and a sixth that was aborted after 5."""
    folder = tmp_path_factory.mktemp("arm")
    teleop.record(folder / "raw", range(4), frames=40)
    teleop.record(folder / "raw", [4], frames=40, idle=25)
    teleop.record(folder / "raw", [5], frames=5)
    return teleop.ingest(folder / "raw", folder / "data")


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def windows_of(data, shape=ONE_FRAME, **settings):
    return [half.spread(len(half)) for half in split(Dataset(data), DataSettings(**settings), shape)]


def episodes_in(windows):
    return sorted({teleop.place(window.actions[0])[0] for window in windows})


@pytest.mark.parametrize("trim", ["3:9", ":-35", "-4:", "38:99", ":"])
def test_a_trim_keeps_the_frames_of_a_slice(data, trim):
    embodia.edit(data, episodes=1, trim="10:20")  # a later trim counts the recorded frames all the same
    embodia.edit(data, episodes=1, trim=trim)
    expected = list(range(40)[slice(*(int(bound) if bound else None for bound in trim.split(":")))])
    windows = [window for window in windows_of(data)[0] if window.episode == 1]
    assert [teleop.place(window.actions[0]) for window in windows] == [(1, frame) for frame in expected]
    assert [number_in(window.pictures("front")[0]) for window in windows] == expected


def test_no_frame_that_is_cut_off_reaches_a_window_or_comes_from_a_cache(data):
    shape = WindowShape(past=2, future=2, actions=3, padded=True)

    def cached_numbers():
        window = windows_of(data, shape)[0][0]
        cache = PictureCache(window.dataset, "front", (32, 48), lambda picture: picture)
        return [number_in(picture) for picture in cache.pictures(window)]

    assert cached_numbers() == [0, 0, 0, 1, 2]
    embodia.edit(data, episodes=0, trim="5:7")
    assert cached_numbers() == [5, 5, 5, 6, 6]
    assert [teleop.place(row)[1] for row in windows_of(data, shape)[0][0].actions] == [5, 6, 6]


def test_edits_reach_training_and_leave_the_recordings_as_they_were(data, original):
    assert embodia.edit(data, episodes="0,2-3", drop=True)["episodes"] == 3
    assert embodia.edit(data, episodes=[2], restore=True)["dropped"] == [0, 3]
    embodia.edit(data, episodes=1, task="fold the towel")
    embodia.edit(data, episodes=2, outcome="failure")
    embodia.edit(data, episodes=4, hold_out=True)
    assert list(map(episodes_in, windows_of(data))) == [[1, 2, 5], [4]]
    assert episodes_in(windows_of(data, successful_only=True)[0]) == [1, 5]
    assert {(window.episode, window.task) for window in windows_of(data, tasks=["towel"])[0]} == {
        (1, "fold the towel")
    }
    opened = embodia.open_dataset(data)
    assert [episode.index for episode in opened] == [1, 2, 4, 5]
    assert (len(opened), opened[1].task, opened[2].success) == (4, "fold the towel", False)
    assert contents(data).items() > contents(original).items()

    embodia.edit(data, episodes="0-5", reset=True)
    assert Dataset(data).edits.digest is None


def test_episodes_are_chosen_by_a_finding_and_a_repeat_changes_nothing(data):
    assert embodia.edit(data, finding="aborted", drop=True)["changed"] == [5]
    assert embodia.edit(data, finding="aborted", drop=True)["changed"] == []
    assert episodes_in(windows_of(data, without=["idle"])[0]) == [0, 1, 2, 3]
    assert embodia.edit(data, finding="idle", trim_idle=True)["changed"] == [4]
    frames = [number_in(picture) for picture in embodia.open_dataset(data)[4].pictures("front")]
    assert 20 <= frames[0] <= 25 and frames[-1] == 39
    assert episodes_in(windows_of(data, without=["idle"])[0]) == [0, 1, 2, 3, 4]
    assert embodia.edit(data, episodes="0-4", trim_idle=True)["changed"] == []


def test_ingest_no_longer_reports_the_findings_that_edits_have_mended(data):
    assert summarise(data)["findings"] == {"idle": 1, "aborted": 1}
    embodia.edit(data, episodes="4", trim="25:")
    embodia.edit(data, episodes="5", drop=True)
    summary = summarise(data)
    assert "idle" not in summary["findings"]
    assert (summary["episodes"], summary["frames"]) == (5, 4 * 40 + 15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": "6", "drop": True}, "episodes 0 to 5"),
        ({"episodes": "0-99999999999", "drop": True}, "no episode 99999999999"),
        ({"episodes": "3-1", "drop": True}, "'3-1' is not"),
        ({"episodes": "", "drop": True}, "as in 2,5-7"),
        ({"finding": "idel", "drop": True}, "Did you mean 'idle'"),
        ({"drop": True}, "--episodes or --finding"),
        ({"episodes": 1}, "one change"),
        ({"episodes": 1, "drop": True, "restore": True}, "one change"),
        ({"episodes": "0-5", "trim": "10:"}, "nothing of episode 5, which has 5 frames"),
        ({"episodes": 1, "trim": "1.5:3"}, "START:END"),
        ({"episodes": 1, "task": " "}, "empty"),
        ({"episodes": 1, "task": "caf\udce9"}, "not valid text"),
        ({"episodes": 1, "outcome": "sucess"}, "Did you mean 'success'"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(data, original, arguments, message):
    with pytest.raises(embodia.InputError, match=message):
        embodia.edit(data, **arguments)
    assert contents(data) == contents(original)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"40": {"dropped": True}}, "made for other data"),
        ({"1": {"dropped": True, "trim": [50, 60]}}, "Undo the trim"),
        ({"2": {"task": "\ud800"}}, "not valid text"),
    ],
)
def test_stored_edits_that_do_not_fit_are_named(data, stored, message):
    (data / "meta/edits").mkdir()
    (data / "meta/edits/edits.json").write_text(json.dumps({"version": 1, "episodes": stored}))
    with pytest.raises(embodia.InputError, match=message):
        embodia.edit(data, episodes=1, restore=True)


def test_an_edit_waits_for_no_other_command(data):
    with locked(data), pytest.raises(embodia.InputError, match="Another command"):
        embodia.edit(data, episodes=0, drop=True)


def test_a_run_resumes_with_the_edits_that_it_began_with(one_rank, models, data, tmp_path):
    def train(run, steps):
        return support.train(support.job(tmp_path / run, models["qwen"], [data], steps=steps, batch=2))

    embodia.edit(data, episodes="0-3", drop=True)
    embodia.edit(data, episodes=4, trim="25:")
    undisturbed = support.metrics(train("whole", 2))
    train("resumed", 1)
    embodia.edit(data, episodes="0-5", reset=True)
    embodia.edit(data, episodes=4, drop=True)
    run = train("resumed", 2)
    np.testing.assert_allclose(support.metrics(run), undisturbed, rtol=1e-5)

    (record,) = checkpoints.find(run)[-1].manifest.training.data
    stored = json.loads((run / f"edits/{record.edits}.json").read_text())["episodes"]
    assert (stored["0"], stored["4"]["trim"]) == ({"dropped": True}, [25, 40])
