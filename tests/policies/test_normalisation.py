"""A column that nearly rests cannot blow up any normalisation, and an ordinary one keeps its statistics."""

import numpy as np
import pytest

from embodia.datasets.convert import statistics
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.mix import DataSettings, split
from embodia.datasets.windows import WindowShape
from embodia.embodiment import Embodiment, Part
from embodia.policies.actions import ActionSpace, Range
from embodia.policies.cosmos3 import ranges
from embodia.policies.lerobot.statistics import of_data
from tests import robots

ROWS = 20_000
ARM = (Part(name="arm", size=2, meaning="joint_position", unit="rad"),)
POSE = (
    Part(name="hand", size=3, meaning="position", unit="m"),
    Part(name="turn", size=3, meaning="rotation", unit="rad", rotation="axis_angle"),
)


def beside_a_motion(noise, *moves):
    """Rows whose second column rests at 0.5, but for its noise and a few moves."""
    resting = 0.5 + np.random.default_rng(0).normal(0, noise, ROWS)
    resting[7777 : 7777 + len(moves)] += moves
    return np.c_[np.sin(np.arange(ROWS) / 50), resting].astype(np.float32)


RESTING = {
    "rare moves": beside_a_motion(1e-5, 0.4, -0.4),
    "rare moves in much noise": beside_a_motion(1e-3, 0.9),
    "one outlier": beside_a_motion(0.3, 1e5),
    "noise": beside_a_motion(1e-5),
    "constant": beside_a_motion(0),
}


def windows_of(root, parts, actions, states):
    robot = Embodiment(robot="arm", fps=10, cameras=(), state=parts, action=parts)
    robots.write(root, robot, [Episode("Rest", {ACTION: actions, STATE: states}, {})])
    return [split(Dataset(root), DataSettings(), WindowShape(0, 0, 2, padded=True))[0]]


def largest_in_lerobot(rows, stats):
    """The largest value under LeRobot's formulas for the mean and deviation, and for pairs of ends."""
    stats = {name: np.array(values) for name, values in stats.items()}
    normalised = [(rows - stats["mean"]) / (stats["std"] + 1e-8)]
    for low, high in (("q01", "q99"), ("min", "max")):
        span = stats[high] - stats[low]
        normalised.append(2 * (rows - stats[low]) / np.where(span == 0, 1e-8, span) - 1)
    return np.abs(normalised).max()


@pytest.mark.parametrize("kind", RESTING)
def test_a_resting_column_stays_small_also_when_it_moves_later_and_is_named(kind, tmp_path, capsys):
    rows = RESTING[kind]
    data = windows_of(tmp_path, ARM, rows, rows)
    robot = data[0].dataset.embodiment
    with_a_later_move = np.r_[rows, [[0, 1.5]]]
    capsys.readouterr()
    action_range, _ = ranges.measure(ActionSpace(robot, rot6d=False, relative=False), data, relative=False)
    assert np.abs(action_range.affine()(with_a_later_move)).max() <= 50
    [message] = capsys.readouterr().err.splitlines()
    assert "arm_1 of `action`" in message
    for stats in map(of_data(data, robot, {}).get, (ACTION, STATE)):
        assert largest_in_lerobot(with_a_later_move, stats) <= 50
    assert "arm_1 of `observation.state`" in capsys.readouterr().err
    written = statistics.safe_to_train_on(statistics.of_numbers([rows]), ACTION, ["a", "b"])
    assert largest_in_lerobot(rows, written) <= 50


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_ordinary_columns_keep_exactly_their_statistics(scale, tmp_path, capsys):
    rng = np.random.default_rng(0)
    fine_motion = 1e-4 * np.sin(np.arange(ROWS) / 50)
    rows = np.c_[scale * rng.standard_t(5, ROWS), fine_motion].astype(np.float32)
    found = Range.of(np.array_split(rows, 3))
    np.testing.assert_array_equal([found.low, found.high], np.quantile(rows, [0.01, 0.99], axis=0))
    data = windows_of(tmp_path, ARM, rows, rows)
    exact = statistics.of_numbers([rows])
    assert of_data(data, data[0].dataset.embodiment, {})[ACTION] | {"count": [ROWS]} == exact
    assert statistics.safe_to_train_on(exact, ACTION, ["a", "b"]) == exact
    assert not capsys.readouterr().err


def test_a_state_that_shares_the_range_of_a_resting_action_stays_small(tmp_path):
    states = beside_a_motion(0.2)
    data = windows_of(tmp_path, ARM, beside_a_motion(1e-3), states)
    space = ActionSpace(data[0].dataset.embodiment, rot6d=False, relative=False)
    assert np.abs(ranges.measure(space, data, relative=False)[1].affine()(states)).max() <= 50


def test_a_rare_relative_move_is_found_between_the_sampled_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_WINDOWS_SAMPLED", 100)
    rows = np.random.default_rng(0).normal(0, 1e-3, (ROWS, 6)).astype(np.float32)
    rows[7777:, 1] += 0.5
    data = windows_of(tmp_path, POSE, rows, rows)
    space = ActionSpace(data[0].dataset.embodiment, rot6d=True, relative=True)
    scale = ranges.measure(space, data, relative=True)[0].affine()
    assert np.abs(scale(space.actions(rows[7776:7778], rows[7776]))).max() <= 50
