import math

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.transform import Rotation

from embodia.datasets import findings
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.findings import jumps
from embodia.embodiment import Embodiment, Part

FPS = 30


def episode_of(values, action=None, **part):
    """Without the keys of a part, the episode has no embodiment."""
    parts = (Part(name="arm", size=values.shape[1], **part),) if part else ()
    robot = Embodiment(robot="arm", fps=FPS, cameras=(), state=parts, action=parts) if part else None
    return Episode(
        "Wave", {ACTION: values if action is None else action, STATE: values}, {}, embodiment=robot
    )


def found(episode, name):
    return [finding for finding in findings.locate(episode, FPS) if finding.name == name]


def waving(frames, width=6):
    return np.sin(np.linspace(0, 2, frames)[:, None] + np.arange(width))


def with_rests(before, after):
    return np.pad(waving(90), [(before, after), (0, 0)], "edge")


@pytest.mark.parametrize("scale", [1, math.degrees(1)])
def test_an_idle_episode_differs_from_an_idle_lead_in_despite_noise(scale):
    noise = np.random.default_rng(0).normal(0, 7e-4, (180, 6))
    resting = episode_of(scale * (waving(1) + noise))
    late = episode_of(scale * (with_rests(90, 0) + noise))
    assert list(findings.find(resting, {}, FPS)) == ["idle", "motionless"]
    assert list(findings.find(late, {}, FPS)) == ["idle"]
    [lead_in] = found(late, "idle")
    assert "lead-in" in lead_in.detail and lead_in.frames in (range(90), range(91), range(92))
    assert not findings.active_frames(resting, FPS)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (30, 0), (0, 100), (75, 45)])
def test_trimming_idle_ends_keeps_all_movement_and_little_else(before, after):
    kept = findings.active_frames(episode_of(with_rests(before, after)), FPS)
    assert before - 4 <= kept.start <= before
    assert before + 90 <= kept.stop <= before + 94


@pytest.mark.parametrize("frames", [5, 8, 10, 12, 20, 200])
@pytest.mark.parametrize("part", [{}, {"meaning": "joint_position"}])
@pytest.mark.parametrize("scale", [1, math.degrees(1)])
def test_a_spike_is_a_jump_at_any_length_and_in_any_unit(frames, part, scale):
    values = scale * (1 + 0.1 * waving(frames))
    assert not found(episode_of(values, **part), "jump")
    values[2, 1] += scale * 1.5
    in_state, in_action = found(episode_of(values, **part), "jump")
    assert 2 in in_state.frames and 2 in in_action.frames
    [in_raw_stream] = jumps.in_stream("table", values, list("abcdef"))
    assert "(b)" in in_raw_stream.detail


def test_a_lasting_step_is_a_jump_among_the_large_steps_of_a_low_rate():
    values = np.sin(np.arange(40)[:, None] / 4 + np.arange(6))
    values[25:, 0] += 1.5
    assert [finding.frames for finding in found(episode_of(values), "jump")] == [range(24, 26)] * 2


@pytest.mark.parametrize("path", [[0, 0.01, 0.012, 0.013, 0.14], [0, 0, 0, 0.001, 0.4, 0.8]])
def test_a_short_episode_that_ends_as_the_arm_starts_has_no_jump(path):
    assert not found(episode_of(np.array(path)[:, None] + [0, -2.2], meaning="joint_position"), "jump")


@pytest.mark.parametrize("turn", [math.tau, 360])
@pytest.mark.parametrize("part", [{}, {"meaning": "joint_position"}])
@pytest.mark.parametrize("lowest", [0, -0.5])
def test_an_angle_that_wraps_is_no_jump(turn, part, lowest):
    angles = turn * ((np.linspace(0.8, 1.2, 60)[:, None] + np.zeros(2)) % 1 + lowest)
    assert not found(episode_of(angles, **part), "jump")
    assert not list(jumps.in_stream("joints", angles))


@pytest.mark.parametrize("form", ["quaternion", "axis_angle"])
def test_an_unlabelled_rotation_that_changes_sign_is_no_jump(form):
    turning = Rotation.from_rotvec(np.linspace(3, 3.3, 60)[:, None] * [0.6, 0.8, 0])
    values = turning.as_quat(canonical=True) if form == "quaternion" else turning.as_rotvec()
    assert np.abs(np.diff(values, axis=0)).max() > 1
    assert not found(episode_of(np.hstack([0.1 * waving(60, 3), values])), "jump")


def test_euler_angles_in_degrees_are_not_taken_for_radians():
    angles = np.pad(np.linspace(0, 15, 6)[:, None] + np.zeros(3), [(100, 0), (0, 0)])
    assert not found(episode_of(angles, meaning="rotation", rotation="euler_xyz", unit="deg"), "jump")


def test_a_velocity_command_of_unknown_meaning_may_leap():
    keys = np.repeat([0.0, 1, 0, -1, 0.5, 0], 30)[:, None] + np.zeros(3)
    assert not found(episode_of(5 + keys.cumsum(axis=0) / 100, action=keys), "jump")


def names(lengths, tasks):
    compared = findings.compare(dict(enumerate(lengths)), dict(enumerate(tasks)))
    return {episode: [finding.name for finding in found] for episode, found in compared.items()}


def test_aborted_episodes_and_one_off_tasks_stand_out():
    assert names([300, 20, 280, 350, 310], ["Pick"] * 4 + ["Pikc"]) == {1: ["aborted"], 4: ["one_off_task"]}


def test_a_short_task_and_a_text_for_each_episode_are_no_findings():
    assert names([900] * 20 + [90] * 3, ["Fold"] * 20 + ["Press"] * 3) == {}
    assert names([100] * 8, list("abcdefgh")) == {}


def test_a_table_gives_the_findings_that_compare_its_episodes():
    table = pa.table({"length": [100] * 6, "tasks": [["Pick"]] * 4 + [["Place"]] * 2})
    assert findings.of_table(table) == [[]] * 6
    assert findings.of_table(table.slice(0, 5)) == [[], [], [], [], ["one_off_task"]]


def test_an_episode_that_was_given_a_task_has_no_empty_one():
    table = pa.table({"length": [9, 9], "tasks": [[""], ["Wave"]], "findings": [["jump", "empty_task"]] * 2})
    assert findings.of_table(table) == [["jump", "empty_task"], ["jump"]]
