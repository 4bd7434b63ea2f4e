import json
import shutil

import h5py
import numpy as np
import pytest

from embodia import simulators
from embodia.datasets.convert.sources import open_source
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, Episode
from embodia.datasets.origin import Origin
from embodia.datasets.readers.maniskill import DROID
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.stages.record import RecordReplays, expert, replaying
from tests import robots, support

TASK = "maniskill:PushCube-v1"
PICTURES = "obs/sensor_data/base_camera/rgb"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    assert expert.recorder(TASK, folder)((4, 5)) == (4, 2)
    return folder


def replayed(source, out, numbers, task=TASK):
    schedule = replaying.make_schedule(task, Source(source), seed=0)
    return replaying.recorder(task, schedule, out)(numbers)[1]


def ids(folder):
    return [recording.episode_id for recording in open_source(Source(folder)).survey()]


def stream(folder, episode, name):
    with h5py.File(min(folder.glob("*.h5"))) as file:
        return file[f"traj_{episode}/{name}"][:]


def test_a_replay_moves_as_its_source_and_looks_like_no_evaluation(recorded, tmp_path):
    assert replayed(recorded, tmp_path, (0, 6)) == 2
    assert ids(tmp_path) == [f"{TASK}/camera/4#0", f"{TASK}/camera/4#1"]
    assert open_source(Source(tmp_path)).card.embodiment == open_source(Source(recorded)).card.embodiment
    np.testing.assert_array_equal(stream(tmp_path, 0, "actions"), stream(recorded, 0, "actions"))
    np.testing.assert_allclose(*(stream(f, 0, "obs/agent/qpos") for f in (tmp_path, recorded)), atol=1e-4)
    evaluated = simulators.create(TASK, {"gpu_physics": False}).start([4], "camera").observe([0])[0]
    first, second, source = (stream(f, n, PICTURES) for f, n in ((tmp_path, 0), (tmp_path, 1), (recorded, 0)))
    for other in (second[0], source[0], evaluated.pictures["base_camera"]):
        assert np.abs(first[0].astype(int) - other).mean() > 3
    assert (
        np.abs(first[0, -20:].astype(int) - first[1, -20:]).mean() < 1
    )  # the table, from the first frame on


def test_all_demonstrations_come_before_any_comes_again_and_no_try_repeats(recorded):
    schedule = replaying.make_schedule("maniskill:PushCube", Source(recorded), seed=7)
    tries = [(o.seed, o.variation, o.draw) for o in (schedule[n].origin for n in range(12))]
    assert [seed for seed, *_ in tries] == [4, 5] * 6
    every = {(s, v, d) for s in (4, 5) for v in ("camera", "light", "colour") for d in (7, 8)}
    assert set(tries) == every
    assert Origin.parse(str(schedule[0].origin)) == Origin(TASK, "camera", 4, 7)


def test_the_stored_scene_goes_before_the_seed_and_a_failed_replay_is_dropped(recorded, tmp_path):
    source = shutil.copytree(recorded, tmp_path / "source")
    about = json.loads((source / "trajectory_4.json").read_text())
    about["episodes"][0]["episode_seed"] = 99  # as from a GPU, where a seed gives another scene
    (source / "trajectory_4.json").write_text(json.dumps(about))
    with h5py.File(source / "trajectory_4.h5", "r+") as file:
        file["traj_1/actions"][:] = 0
    assert replayed(source, tmp_path / "out", (0, 1)) == 1
    assert ids(tmp_path / "out") == [f"{TASK}/camera/99#0"]
    cubes = (stream(folder, 0, "env_states/actors/cube")[0] for folder in (tmp_path / "out", recorded))
    np.testing.assert_allclose(*cubes, atol=1e-6)


def test_maniskills_own_file_keeps_its_control_mode_and_gains_pictures(recorded, tmp_path):
    import gymnasium
    from mani_skill.utils.wrappers.record import RecordEpisode

    env = gymnasium.make(
        "PushCube-v1", control_mode="pd_ee_delta_pose", obs_mode="none", render_backend="cpu"
    )
    env = RecordEpisode(env, str(tmp_path / "own"), save_video=False)
    env.reset(seed=4)
    for action in stream(recorded, 0, "actions"):
        env.step(np.insert(action, 3, [0, 0, 0]))
    for _ in range(2):
        env.step(np.array([0.3, 0, 0, 0, 0, 0, -1]))
    env.close()
    assert replayed(tmp_path / "own", tmp_path / "out", (1,)) == 1
    robot = open_source(Source(tmp_path / "out")).card.embodiment
    assert robot == simulators.create(TASK, {"control_mode": "pd_ee_delta_pose"}).embodiment
    assert [part.name for part in robot.action] == ["position", "rotation", "gripper"]


def test_droids_gripper_is_converted_back(tmp_path):
    task = "maniskill-droid:PickCube-v1"
    simulator = simulators.create(task)
    env, actions = simulator._make(), []
    env.reset(seed=2)
    for action in simulator._expert(env, 2):
        actions.append(np.append(action[:7], action[7] < 0))
        if env.step(action)[-1]["success"]:
            break
    data = made_up(tmp_path / "data", DROID.embodiment, np.array(actions), f"{task}/nominal/2")
    assert replayed(data, tmp_path / "out", (1,), task) == 1
    assert ids(tmp_path / "out") == [f"{task}/light/2#0"]


def made_up(root, embodiment, actions, episode_id):
    episode = robots.episode(embodiment, len(actions), (32, 32), "task", np.random.default_rng(0))
    columns = episode.columns | {ACTION: actions.astype(np.float32)}
    return robots.write(root, embodiment, [Episode("task", columns, episode.cameras, episode_id=episode_id)])


def test_what_cannot_be_replayed_is_refused_before_anything_is_written(recorded, libero, tmp_path):
    slower = simulators.create(TASK).embodiment.model_copy(update={"fps": 10})
    resampled = made_up(tmp_path / "resampled", slower, np.zeros((5, 4)), f"{TASK}/nominal/1")
    for task, source, out, message in [
        ("maniskill:PullCube-v1", recorded, tmp_path / "out", f"was recorded in {TASK}"),
        (TASK, libero, tmp_path / "out", "no successful episode from a simulator"),
        (TASK, resampled, tmp_path / "out", "the rate is 10 Hz against 20 Hz"),
        (TASK, tmp_path / "none", tmp_path / "out", "does not exist"),
        (TASK, recorded, recorded / "out", "which it is made from"),
    ]:
        with pytest.raises(InputError, match=message):
            RecordReplays(task, source).run(out)
        assert not out.exists()


@pytest.mark.slow
def test_the_command_resumes_finds_itself_done_and_ingests(recorded, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    support.embodia_json("ingest", recorded, data)
    command = ["record", TASK, out, "--from", data, "--episodes", 11]
    assert support.embodia_json(*command) == {"episodes": 11, "tried": 11}
    journal, whole = out / ".embodia/blocks.jsonl", ids(out)
    journal.write_text('{"first_seed": 0, "episodes": 10}\n{"first_s')  # as a kill would leave it
    (out / "trajectory_10.json").unlink()
    written = (out / "trajectory_0.h5").stat().st_mtime_ns
    assert support.embodia_json(*command)["episodes"] == 11
    assert (ids(out), (out / "trajectory_0.h5").stat().st_mtime_ns) == (whole, written)
    assert RecordReplays(TASK, recorded, episodes=11).run(out).reused  # the same demonstrations
    with pytest.raises(InputError, match="its seed was 0"):
        RecordReplays(TASK, data, episodes=11, seed=1).run(out)
    assert support.embodia_json("ingest", out, tmp_path / "more")["rejected"] == []
    more = Dataset(tmp_path / "more")
    assert more.embodiment == Dataset(data).embodiment
    assert len(set(more.episodes["episode_id"].to_pylist())) == 11
