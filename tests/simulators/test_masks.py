"""ManiSkill's masks, and the sides that its replays take."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import embodia
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.datasets.held_out import split_for
from embodia.lineage import splits
from embodia.platform.storage import Source
from embodia.stages.augment.simulator_masks import SimulatorMasks
from embodia.stages.record import expert, replaying
from embodia.stages.train import data as run_data
from tests import robots, support
from tests.lineage.test_splits import trained_on

pytestmark = pytest.mark.slow

TASK = "maniskill:PushCube-v1"
CAMERA = "base_camera"
LIGHT = {"light_meshes": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`data` has two demonstrations. `replays` has the second under `light`, and the first under `camera`."""
    folder = tmp_path_factory.mktemp("masks")
    for name in ("raw", "replayed"):
        (folder / name).mkdir()
    assert expert.recorder(TASK, folder / "raw", LIGHT)((4, 5)) == (4, 2)
    schedule = replaying.make_schedule(TASK, Source(folder / "raw"), 0, LIGHT)
    assert replaying.recorder(TASK, schedule, folder / "replayed")((1, 0))[1] == 2
    embodia.ingest(folder / "raw", folder / "data")
    embodia.ingest(folder / "replayed", folder / "replays")
    return folder


def masks_of(root, episode):
    dataset = embodia.open_dataset(root)
    return np.stack(list(SimulatorMasks(dataset, LIGHT).load()(dataset[episode])[CAMERA]))


def test_the_masks_hold_the_robot_and_the_objects_and_not_the_table(folder, tmp_path):
    """Colour is the judge: the table is orange, the cube blue, and the robot and half the target grey."""
    data = shutil.copytree(folder / "data", tmp_path / "data")
    embodia.edit(data, episodes=1, trim="3:")
    for root in (data, folder / "replays"):  # its camera is shifted
        masks = masks_of(root, 1)
        pictures = embodia.open_dataset(root)[1].pictures(CAMERA).astype(int)
        red, green, blue = np.moveaxis(pictures, -1, 0)
        assert masks[(blue > red + 50)].mean() > 0.98
        assert masks[(np.ptp(pictures, axis=-1) < 10) & (red > 120)].mean() > 0.98
        assert masks[(red > green + 50) & (green > blue + 30)].mean() < 0.02


def test_an_episode_that_plays_out_otherwise_gets_no_masks(folder, tmp_path):
    recorded = embodia.open_dataset(folder / "data")[0]
    episode = robots.Episode(
        "push",
        {ACTION: recorded.actions, STATE: recorded.states},
        {CAMERA: recorded.pictures(CAMERA)},
        episode_id=f"{TASK}/nominal/4",
    )
    swerving = recorded.actions.copy()
    swerving[3, 1] += 0.3
    episodes = [
        replace(episode, episode_id=f"{TASK}/nominal/5"),
        replace(episode, columns=episode.columns | {ACTION: swerving}),
        replace(episode, episode_id=None),
    ]
    dataset = embodia.open_dataset(robots.write(tmp_path, recorded.dataset.embodiment, episodes))
    masker = SimulatorMasks(dataset, LIGHT).load()
    for number, reason in enumerate(["at frame 0", "at frame 4", "names no simulated scene"]):
        with pytest.raises(BadEpisode, match=reason):
            masker(dataset[number])


def test_a_replay_takes_the_side_of_its_original_and_counts_as_it(folder):
    data, replays = Dataset(folder / "data"), Dataset(folder / "replays")
    assert (split_for(data, 0.5).held_out, split_for(replays, 0.5).held_out) == ((1,), (0,))
    assert splits.unseen_episodes(trained_on(replays, 0.5), data) == ("held_out", [1])


def test_a_replay_of_the_first_release_follows_its_scene_and_its_run_keeps_its_split(folder, tmp_path):
    about = shutil.copytree(folder / "replayed", tmp_path / "replayed") / "trajectory_1.json"
    stored = json.loads(about.read_text())
    for episode in stored["episodes"]:
        del episode["reset_kwargs"]["options"]["embodia_variation"]["original"]
    about.write_text(json.dumps(stored))
    embodia.ingest(tmp_path / "replayed", tmp_path / "replays")
    data, replays = Dataset(folder / "data"), Dataset(tmp_path / "replays")
    assert split_for(replays, 0.5).held_out == (1,)
    assert [split.held_out for split in run_data.of_new_run([data, replays], 0.5, None, tmp_path)] == [
        (1,),
        (0,),
    ]

    released = trained_on(replays, 0.5, held_out=None, checksums=None).training
    expected = np.random.default_rng(0).permutation(2)[:1].tolist()  # as 0.1.0 drew it
    assert list(splits.split_of_resumed_run(released, 0, replays).held_out) == expected


def test_the_command_runs_on_ray_with_three_cameras(tmp_path):
    light = ["--set", "simulator.light_meshes=true"]
    support.embodia_json("record", "maniskill-droid:PushCube-v1", tmp_path / "raw", "--episodes", 2, *light)
    made = embodia.ingest(tmp_path / "raw", tmp_path / "data")
    words = ["augment", tmp_path / "data", tmp_path / "out", "--mode", "background", "--workers", 1, *light]
    summary = support.embodia_json(*words)
    assert (summary["episodes"], summary["frames"]) == (2, made["frames"])
    before, after = (embodia.open_dataset(tmp_path / name)[1] for name in ("data", "out"))
    for camera in before.dataset.embodiment.cameras:
        is_same = np.abs(after.pictures(camera.name).astype(int) - before.pictures(camera.name)).max(-1) < 12
        assert 0.02 < is_same.mean() < 0.7
    assert "2 episodes in mode background" in support.embodia("inspect", tmp_path / "out").stderr
