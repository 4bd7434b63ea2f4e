from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest

from embodia.eval import report, selection, statistics
from embodia.eval.judging import judge
from embodia.eval.verdict import short_names
from embodia.rollout import video
from tests.eval.toy import rows


def test_intervals_are_wilsons():
    """The values are from Newcombe (1998), Statistics in Medicine 17, table II."""
    scores = judge({"a": rows("a", [1] * 81 + [0] * 182), "b": rows("b", [0] * 20)}).scores
    assert [score.ci95 for score in scores] == [
        pytest.approx((0.2553, 0.3662), abs=1e-4),
        pytest.approx((0, 0.1611), abs=1e-4),
    ]


def test_variations_that_repeat_a_seeds_outcome_do_not_narrow_the_interval():
    copies = [row for name in "abcd" for row in rows("a", [1] * 81 + [0] * 182, variation=name)]
    assert judge({"a": copies}).ranking[0].ci95 == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_the_paired_test_is_mcnemars_and_counts_every_change_of_signs():
    assert statistics.paired_p([1] * 12 + [-1] * 3 + [0] * 35) == pytest.approx(binomtest(3, 15).pvalue)
    differences = [3, -1, 2, 0, 4, 1, -2]
    sums = np.array(list(product((-1, 1), repeat=7))) @ differences
    assert statistics.paired_p(differences) == pytest.approx(np.mean(abs(sums) >= 7))


def test_a_small_lead_is_a_tie_and_a_consistent_one_is_not():
    lead = [1] * 35 + [0] * 15
    played = {"lead": lead, "elsewhere": [0] * 25 + [1] * 25, "always behind": [1] * 25 + [0] * 25}
    ranking = judge({name: rows(name, outcomes) for name, outcomes in played.items()}).ranking
    assert {one.checkpoint: (one.verdict, one.difference) for one in ranking} == {
        "lead": ("best", None),
        "elsewhere": ("tie", -0.2),
        "always behind": ("worse", -0.2),
    }


def test_after_a_selection_the_counts_behind_a_difference_are_given():
    played = {"a": rows("a", [1, 1, 1, 0, 1, 1]), "b": rows("b", [1, 0, 0, 0])}
    loser = judge(played, ["a", "b"], fresh=rows("a", [0] * 9 + [1])).ranking[1]
    assert loser.paired.model_dump() == {"episodes": 4, "successes": 1, "best_successes": 3}
    assert loser.difference == -0.5


def test_a_video_shows_a_success_that_lasts_and_marks_its_moment():
    undone, lasting = rows("a", [1, 1])
    scored = {"a": [undone.model_copy(update={"success_at_end": False}), lasting]}
    assert report.episodes_to_show(judge(scored), scored, each=1) == [lasting]
    frames = list(np.zeros((5, 32, 32, 3), np.uint8))  # of the steps 0, 2, 4, 6 and 7
    video.mark_success(frames, stride=2, solved_at=3)
    assert [frame.any() for frame in frames] == [False, False, True, True, True]


def test_twenty_equal_checkpoints_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    fields = [{str(i): rows(str(i), rng.random(50) < 0.6) for i in range(20)} for _ in range(20)]
    assert np.mean([one.verdict == "worse" for field in fields for one in judge(field).ranking]) < 0.025


def test_of_equals_the_later_checkpoint_is_best():
    played = {"a": rows("a", [1, 0], 1), "b": rows("b", [0, 1], 2), "c": rows("c", [0, 0], 3)}
    assert judge(played).best == "b"


def test_missing_episodes_do_not_decide_the_ranking():
    assert judge({"whole": rows("whole", [1, 1, 1, 0, 0, 0]), "cut": rows("cut", [1, 1, 0])}).best == "whole"


def test_names_are_as_short_as_tells_them_apart():
    assert list(short_names(["/r/a/checkpoints/s1", "/r/a/checkpoints/s2"]).values()) == ["s1", "s2"]
    names = short_names(["/r/a/checkpoints/s1", "s3://r/b/checkpoints/s1", "ws://host:80"])
    assert list(names.values()) == ["a/s1", "b/s1", "ws://host:80"]


def test_the_report_shows_inference_settings_beside_their_policy_as_text(tmp_path):
    played = {"tuned": rows("tuned", [1, 1]), "plain": rows("plain", [1, 0])}

    def page(overrides):
        verdict = judge(played).model_copy(update={"overrides": overrides})
        return report.write(tmp_path, verdict, played, [], [], {}).read_text()

    text = page({"tuned": {"policy.sampling_steps": 2, "policy.prompt": "<script>"}})
    settings = "<code>policy.sampling_steps=2</code>, <code>policy.prompt=&lt;script&gt;</code>"
    headline, tuned_row, plain_row = text.split("<td title=")
    assert settings in headline and settings in tuned_row and "policy.prompt" not in plain_row
    assert "<script>" not in text
    assert "--set" in text and "--set" not in page({})


@pytest.mark.parametrize("shared", [0, 0.5])
def test_selection_on_half_the_episodes_picks_as_well_as_equal_shares(shared):
    from benchmarks.selection import simulate

    found = simulate(trials=400, episodes=50, shared=shared)
    assert found.episodes <= 20 * 50 / 2
    # Both methods pick from the same made-up episodes, so their true rates are compared trial by trial.
    gains = found.selected - found.equal
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    assert gains.mean() >= -3 * standard_error
    assert 0.92 <= found.covered <= 0.98


def test_a_clear_loser_is_dropped_after_its_first_turns():
    turns = []

    def play(now):
        turns.extend(now)
        return [[checkpoint > 0 and seed > 0 for seed in range(5)] for checkpoint, _ in now]

    assert selection.rank_checkpoints(10, 100, 5, play)[-1] == 0
    assert sum(checkpoint == 0 for checkpoint, _ in turns) <= 2
