"""`embodia eval --data`, against a user's own script, SciPy and arithmetic."""

import re
import shutil

import numpy as np
import pytest
from scipy import stats

import embodia
from embodia import checkpoints
from embodia.embodiment import Part
from embodia.eval import open_loop
from embodia.eval.error_verdict import Measured, rank
from embodia.stages.evaluate import EvaluateOnData
from tests import support, teleop

HELD_OUT = [2, 7]
MARKUP = "<script>alert(1)</script> $x$"


@pytest.fixture(scope="module")
def week(one_rank, models, tmp_path_factory):
    """Eight episodes, and a run that holds out a quarter of them."""
    folder = tmp_path_factory.mktemp("week")
    data = teleop.ingest(teleop.record(folder / "raw", range(8), frames=11, task=MARKUP), folder / "data")
    keys = {
        "steps": 2,
        "save_every": 1,
        "policy__chunk": 4,
        "held_out_windows": 1,
        "data": {"held_out": 0.25},
    }
    return data, support.train(support.job(folder / "run", models["qwen"], [data], batch=2, **keys))


def joint_errors_by_script(checkpoint, data, numbers):
    policy = embodia.load_policy(checkpoint)
    errors = []
    for episode in map(embodia.open_dataset(data).__getitem__, numbers):
        predicted = []
        while len(predicted) < len(episode):
            frame = len(predicted)
            predicted.extend(
                policy.act(episode.observation(frame), episode.task, seed=episode.index, step=frame)
            )
        errors.append(np.abs(predicted[: len(episode)] - episode.actions).mean(axis=0))
    return np.mean(errors, axis=0)


def test_errors_are_those_of_a_script_and_the_report_shows_them(week, tmp_path):
    data, run = week
    summary = embodia.evaluate(run, data=data, out=tmp_path)
    assert (summary["episodes"], summary["joints"]) == (HELD_OUT, ["pan_goal", "lift_goal"])
    assert {score["checkpoint"] for score in summary["scores"]} == {
        str(one.path) for one in checkpoints.find(run)
    }
    for score in summary["scores"]:
        expected = joint_errors_by_script(score["checkpoint"], data, HELD_OUT)
        np.testing.assert_allclose(score["joint_errors"], expected, rtol=1e-5)
        assert (score["action_error"], score["episodes"]) == (pytest.approx(expected.mean(), rel=1e-5), 2)
    assert summary["best"] == min(summary["scores"], key=lambda score: score["action_error"])["checkpoint"]
    # The second joint rises by 0.1 a frame, from 0 to 1, and the first rests at 1 + episode / 1000.
    assert summary["scores"][0]["horizon"] == 2
    lags = [0, 1, 1, 2, 1, 2, 1, 2, 1, 2, 1]
    baselines = {name: rule["joint_errors"] for name, rule in summary["baselines"].items()}
    np.testing.assert_allclose(baselines["standing_still"], [0, np.mean(lags) / 10], atol=1e-6)
    np.testing.assert_allclose(baselines["mean_action"], [0.0025, 3 / 11], atol=1e-6)

    page = (tmp_path / "report.html").read_text()
    assert "only a proxy for success" in page and "<script" not in page
    assert len(re.findall(r'<img [^>]*alt="lift_goal"', page)) == len(HELD_OUT)
    assert embodia.inspect(tmp_path)["best"] == summary["best"]


def test_new_data_brings_no_seen_episode_in_and_only_what_changed_is_predicted_again(week, tmp_path):
    data = shutil.copytree(week[0], tmp_path / "data")
    checkpoint = checkpoints.find(week[1])[-1].path

    def evaluate():
        result = EvaluateOnData([checkpoint], data).run(tmp_path / "out")
        return result.reused, result.summary["episodes"], len(list(tmp_path.glob("out/predictions/*/*")))

    assert evaluate() == (False, HELD_OUT, 2)
    assert evaluate() == (True, HELD_OUT, 2)
    teleop.ingest(teleop.record(tmp_path / "more", range(8, 11), frames=5), data, append=True)
    embodia.edit(data, episodes="0,8", hold_out=True)  # the run trained on the first
    embodia.edit(data, episodes=2, trim="2:")
    embodia.edit(data, episodes=7, outcome="failure")
    assert evaluate() == (False, [2, 8, 9], 5)


def test_what_cannot_be_scored_is_refused_before_any_work(week, trained, droid, tmp_path):
    with pytest.raises(embodia.InputError, match="trained on each"):
        embodia.evaluate(trained, data=droid, out=tmp_path / "out")
    with pytest.raises(embodia.InputError, match="the robot is panda against arm"):
        embodia.evaluate(trained, data=week[0], out=tmp_path / "out")
    with pytest.raises(embodia.InputError, match="without --suite"):
        embodia.evaluate(trained, "pushcube", tmp_path / "out", data=droid)
    assert not (tmp_path / "out").exists()


def test_differences_are_paired_as_in_scipy_and_nan_is_last():
    rng = np.random.default_rng(0)
    difficulty = rng.uniform(1, 9, (12, 1))
    errors = {"nan": difficulty * np.nan, "best": difficulty + rng.normal(0, 0.01, (12, 1))}
    errors["worse"] = difficulty + 0.1
    errors["tie"] = errors["best"] + 0.01 + np.resize([0.3, -0.3], (12, 1))
    scores = rank({name: Measured(0, 1, values, difficulty) for name, values in errors.items()})
    assert [(score.checkpoint, score.verdict) for score in scores] == [
        *((name, name) for name in ("best", "tie", "worse")),
        ("nan", "worse"),
    ]
    expected = stats.ttest_rel(errors["worse"][:, 0], errors["best"][:, 0]).confidence_interval(1 - 0.05 / 3)
    assert scores[2].difference_ci95 == pytest.approx(tuple(expected))


def test_two_spellings_of_a_rotation_do_not_differ_and_standing_still_makes_no_step():
    euler = Part(name="e", size=3, meaning="rotation", rotation="euler_xyz", unit="rad")
    quaternion = Part(name="q", size=4, meaning="rotation_delta", rotation="quat_wxyz")
    recorded = np.array([[3.14, 0, 0, 0.6, 0.8, 0, 0]], np.float32)
    errors = open_loop.column_errors(-recorded, recorded, (euler, quaternion))
    np.testing.assert_allclose(errors, [2 * np.pi - 6.28, 0, 0, 0, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(
        open_loop.standing_still(recorded, (euler, quaternion), 1), [[3.14, 0, 0, 1, 0, 0, 0]]
    )
