"""The stage, with masks that the tests make up. tests/simulators/test_masks.py has a simulator's."""

import contextlib
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import embodia
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.datasets.held_out import split_for
from embodia.datasets.subtasks import Subtask
from embodia.errors import InputError
from embodia.lineage import splits, tracing
from embodia.platform import tracking
from embodia.stages.augment import Augment
from embodia.stages.augment.background import BackgroundSettings
from embodia.stages.augment.protocols import Method
from embodia.stages.train import data as run_data
from tests import robots
from tests.lineage.test_splits import trained_on

EPISODES, FRAMES, SIZE = 6, 10, (32, 48)
KEPT, REPLACED = np.s_[:, :, :20], np.s_[:, :, 28:]  # away from the masks' edge, which the codec blurs


class LeftHalf(Method):
    """Masks for one camera. `trouble` holds an error to raise for an episode, and `clicks` a hash."""

    def __init__(self, camera):
        self.camera = camera
        self.asked, self.trouble, self.clicks = [], {}, {}

    def episode_inputs(self, episode):
        return self.clicks.get(episode, "")

    def load(self):
        def masks(episode):
            self.asked.append(episode.index)
            if episode.index in self.trouble:
                raise self.trouble[episode.index]
            size = episode.dataset.picture_size(self.camera)
            return {self.camera: [np.indices(size)[1] < size[1] // 2] * len(episode)}

        return masks


@pytest.fixture(autouse=True)
def masks(monkeypatch):
    made_up = LeftHalf("front")
    monkeypatch.setattr(BackgroundSettings, "_masks", lambda *_: made_up)
    monkeypatch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(mock.MagicMock()))
    return made_up


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    robot = robots.DROID.model_copy(update={"cameras": robots.LIBERO.cameras})
    rng = np.random.default_rng(0)
    episodes = []
    for number in range(EPISODES):
        episode = robots.episode(robot, FRAMES, SIZE, "<b>fold</b>", rng)
        episodes.append(
            replace(
                episode,
                columns=episode.columns | {"extra.force": rng.random((FRAMES, 2))},
                success=[True, False, None][number % 3],
                later_tasks={6: "let go"} if number == 1 else {},
                subtasks=(
                    Subtask(start=0, text="reach", by="person"),
                    Subtask(start=4, text="pull", by="model"),
                ),
                keep_ranges=[(1, 8)] if number == 2 else None,
            )
        )
    return robots.write(tmp_path_factory.mktemp("recorded") / "data", robot, episodes)


@pytest.fixture
def data(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "data")


def pictures(root, episode, camera="front"):
    return embodia.open_dataset(root)[episode].pictures(camera).astype(int)


def originals(root):
    return [record["episode"] for record in Dataset(root).episodes["copy_of"].to_pylist()]


def test_only_the_pictures_differ(data, tmp_path):
    out = tmp_path / "out"
    summary = embodia.augment(data, out, mode="background")
    assert (summary["episodes"], summary["frames"]) == (EPISODES, EPISODES * FRAMES)
    for table in ("data/chunk-000/file-000.parquet", "meta/tasks.parquet"):
        assert pq.read_table(out / table).equals(pq.read_table(data / table))
    before, after = Dataset(data), Dataset(out)
    assert after.embodiment == before.embodiment
    for column in ("success", "keep_ranges", "tasks", "length"):
        assert after.episodes[column].to_pylist() == before.episodes[column].to_pylist()
    assert [subtask.text for subtask in after.subtasks(0)] == ["reach", "pull"]
    assert all(after.subtasks(episode) == before.subtasks(episode) for episode in range(EPISODES))

    old, new = pictures(data, 0), pictures(out, 0)
    assert np.abs(new - old)[KEPT].mean() < 4 < 20 < np.abs(new - old)[REPLACED].mean()
    assert np.abs(new - new[0])[REPLACED].mean() < 2 < np.abs(old - old[0])[REPLACED].mean()  # it is steady
    assert np.abs(new - pictures(out, 1))[REPLACED].mean() > 20
    np.testing.assert_array_equal(pictures(out, 0, "wrist"), pictures(data, 0, "wrist"))
    page = (out / "report.html").read_text()
    assert "front, before" in page and "front, copy 1" in page and "&lt;b&gt;fold" in page


def test_edits_are_applied_and_lineage_survives_an_export(data, tmp_path):
    embodia.edit(data, episodes=0, drop=True)
    embodia.edit(data, episodes=1, trim="2:9")
    embodia.edit(data, episodes=2, task="unfold")
    embodia.augment(data, tmp_path / "out", mode="background", limit=2, copies=2)
    embodia.export(tmp_path / "out", tmp_path / "exported")
    copy = Dataset(tmp_path / "exported")
    assert originals(copy.root) == [1, 2, 1, 2] and copy.task_at(3) == "unfold"
    for key in (ACTION, STATE):
        np.testing.assert_array_equal(copy.episode_rows(key, 2), Dataset(data).rows[key][12:19])
    assert np.abs(pictures(copy.root, 2) - pictures(data, 1))[KEPT].mean() < 4
    assert np.abs(pictures(copy.root, 2) - pictures(copy.root, 0))[REPLACED].mean() > 20
    assert not any("duplicate" in found for found in copy.episodes["findings"].to_pylist())

    [link] = tracing.of_dataset(copy.root)["augmented"]
    assert (link["location"], link["state"], link["episodes"]) == (str(data), "ok", 4)
    shutil.rmtree(data)
    assert tracing.of_dataset(copy.root)["augmented"][0]["state"] == "gone"


def test_a_copy_takes_the_side_of_its_original(data, tmp_path):
    embodia.edit(data, episodes=0, drop=True)  # so that no copy has its original's number
    embodia.edit(data, episodes=4, hold_out=True)
    out = tmp_path / "out"
    embodia.augment(data, out, mode="background", copies=2)

    def copies_of(held_out):
        return tuple(number for number, original in enumerate(originals(out)) if original in held_out)

    drawn = split_for(Dataset(data), 0.2).held_out
    assert len(drawn) == 2 and split_for(Dataset(out), 0.2).held_out == copies_of(drawn)

    # Together, they also follow a later mark, and an original that has been given another number.
    embodia.edit(data, episodes=5, hold_out=True)
    embodia.export(data, tmp_path / "renumbered")
    datasets = [Dataset(out), Dataset(tmp_path / "renumbered")]
    of_copies, of_originals = run_data.of_new_run(datasets, 0.4, None, tmp_path / "run")
    assert of_originals.held_out == (1, 3, 4)
    assert of_copies.held_out == copies_of({2, 4, 5})


def test_copies_of_copies_follow_the_first_original_and_are_no_duplicates(data, tmp_path):
    embodia.edit(data, episodes=0, drop=True)
    embodia.augment(data, tmp_path / "once", mode="background", limit=2, copies=2)
    embodia.augment(tmp_path / "once", tmp_path / "twice", mode="background")
    twice = Dataset(tmp_path / "twice")
    assert originals(twice.root) == [1, 2, 1, 2]
    assert (split_for(Dataset(data), 0.4).held_out, split_for(twice, 0.4).held_out) == ((1, 3), (0, 2))
    assert not any("duplicate" in found for found in twice.episodes["findings"].to_pylist())


def test_a_policy_has_seen_the_original_of_any_copy_that_it_trained_on(data, tmp_path):
    out = tmp_path / "out"
    embodia.augment(data, out, mode="background", limit=2, copies=2)
    embodia.edit(out, episodes=1, hold_out=True)  # the other copy of episode 1 trains
    assert splits.unseen_episodes(trained_on(Dataset(out), 0), Dataset(data)) == ("held_out", [2, 3, 4, 5])

    # A run of version 0.1.0 stored no checksums.
    released = trained_on(Dataset(data), 0, held_out=None, checksums=None)
    assert splits.unseen_episodes(released, Dataset(out)) == ("held_out", [])


def test_a_repeat_goes_on_after_a_fault_and_gives_the_same(data, tmp_path, masks):
    Augment(data, "background", limit=3).run(tmp_path / "whole")
    masks.trouble = {1: MemoryError()}
    with pytest.raises(MemoryError):
        Augment(data, "background", limit=2).run(tmp_path / "out")
    masks.trouble, masks.asked = {}, []
    assert not Augment(data, "background", limit=3).run(tmp_path / "out").reused
    assert Augment(data, "background", limit=3).run(tmp_path / "out").reused
    assert masks.asked == [1, 2]
    for episode in range(3):
        np.testing.assert_array_equal(*(pictures(tmp_path / name, episode) for name in ("out", "whole")))
    with pytest.raises(InputError, match=r"other work.*seed"):
        Augment(data, "background", seed=1).run(tmp_path / "out")


def test_an_episode_is_redone_alone_and_no_copy_changes_its_number(data, tmp_path, masks):
    out = tmp_path / "out"

    def augment(trouble, clicks):
        masks.trouble, masks.clicks, masks.asked = trouble, clicks, []
        return Augment(data, "background", limit=3).run(out).summary

    [rejection] = augment({1: BadEpisode("its mask was lost.")}, {})["rejected"]
    assert rejection == {"source": f"{data} episode 1", "reason": "its mask was lost."}
    assert "its mask was lost." in (out / "report.html").read_text()
    assert augment({0: BadEpisode("so was this.")}, {0: "new", 1: "new"})["episodes"] == 2
    assert (masks.asked, originals(out), Dataset(out).kept.tolist()) == ([0, 1], [0, 2, 1], [1, 2])
    assert augment({}, {0: "newer", 1: "new"})["episodes"] == 3
    assert (masks.asked, Dataset(out).kept.tolist()) == ([0], [0, 1, 2])
    for number, original in enumerate([0, 2, 1]):
        assert np.abs(pictures(out, number) - pictures(data, original))[KEPT].mean() < 4


def test_backgrounds_come_from_the_users_pictures(data, tmp_path):
    (tmp_path / "walls").mkdir()
    stage = Augment(data, "background", limit=1, overrides={"pictures": str(tmp_path / "walls")})
    with pytest.raises(InputError, match="no JPEG or PNG"):
        stage.check()
    Image.new("RGB", (50, 300), (20, 160, 220)).save(tmp_path / "walls/blue.PNG")
    stage.run(tmp_path / "out")
    assert np.abs(pictures(tmp_path / "out", 0)[REPLACED] - (20, 160, 220)).mean() < 3
    (tmp_path / "walls/blue.PNG").write_text("not a picture")
    with pytest.raises(InputError, match=r"blue\.PNG cannot be a background"):
        replace(stage).run(tmp_path / "other")


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out", {"mode": "backgroud"}, "Did you mean 'background'"),
        ("out", {"overrides": {"picture": "."}}, "Did you mean 'pictures'"),
        ("out", {"copies": 0}, "`copies` is 0"),
        ("data/out", {}, "lies inside"),
    ],
)
def test_bad_input_is_refused(data, tmp_path, out, options, message):
    with pytest.raises(InputError, match=message):
        embodia.augment(data, tmp_path / out, **{"mode": "background"} | options)
    assert not (tmp_path / out).exists()
