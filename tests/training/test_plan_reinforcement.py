"""`plan` for reinforcement learning, and each command's refusal of the other's recipe."""

import pytest
from typer.testing import CliRunner

import embodia
from embodia.cli import app
from embodia.errors import InputError


def planned(recipe="edge-libero-ppo", overrides=None, **options):
    return embodia.plan(recipe, overrides=overrides, **options)


@pytest.mark.parametrize("recipe", ["edge-libero-ppo", "nano-libero-ppo", "tiny-ppo", "tiny-grpo"])
def test_the_built_in_recipes_fit(recipe):
    result = CliRunner().invoke(app, ["plan", recipe])
    assert (result.exit_code, result.stdout.split()[-2:]) == (0, ["Fits", "yes"])


def test_a_round_holds_the_latents_and_rows_of_each_decision():
    found = planned(nodes=1, gpus_per_node=4, episode_steps=100)
    decisions = 512 * 7  # of 16 actions
    # Two views of 256x256 fill 160x320 of the canvas. 17 frames of that give 5 x 48 x 10 x 20 latents.
    each = 4 * (5 * 48 * 10 * 20 + 16 * 64)
    assert (found["round"]["decisions"], found["round"]["steps"]) == (decisions, round(2 * decisions / 2048))
    assert (found["round"]["bytes"], found["round"]["bytes_per_rank"]) == (decisions * each, 896 * each)
    assert (found["rollout"]["gpus"], found["rollout"]["workers"]) == (4, 8)
    assert found["round"]["weight_bytes"] == 2 * 1_423_383_232


def test_a_critic_and_an_anchor_take_their_memory():
    with_both = planned(overrides={"objective.anchor": "policy"}, nodes=1, gpus_per_node=4)
    features = 2 * 2048
    critic = 2 * features + (features + 1) * 256 + 257 * 256 + 257
    assert (with_both["critic_parameters"], with_both["peak_bytes_by_part"]["critic"]) == (
        critic,
        16 * critic,
    )
    assert with_both["peak_bytes_by_part"]["anchor"] == pytest.approx(4 * 1_423_383_232 / 4, rel=1e-3)
    assert planned("tiny-grpo")["peak_bytes_by_part"].keys().isdisjoint({"critic", "anchor"})


def test_one_gpu_does_both_if_it_has_the_room():
    shared = planned()
    assert (shared["gpus_per_node"], shared["rollout"]["gpus"]) == (1, 0)
    assert shared["peak_bytes_per_gpu"] + shared["rollout"]["bytes_per_gpu"] < 80 * 2**30
    too_small = planned("nano-libero-ppo", gpu="4090")
    assert not too_small["fits"]
    assert "holds the whole policy" in too_small["refusal"]


def test_a_checkpoint_brings_its_own_sizes(trained):
    found = planned("tiny-ppo", model=trained, episode_steps=2)
    # It has a canvas of 96x96, and the state's row before a chunk of 8.
    assert (found["assumed_card"], found["round"]["bytes"]) == (None, 32 * 4 * (48 * 6 * 6 + 9 * 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: embodia.train("tiny-ppo", out, out), "Give it to `embodia reinforce`"),
        (lambda out: embodia.train("tiny", out, out, overrides={"objective.type": "grpo"}), "reinforce`"),
        (lambda out: embodia.reinforce("tiny", out, "pushcube", out), "`embodia train`.* tiny-ppo"),
        (lambda out: embodia.reinforce("tiny-pop", out, "pushcube", out), "Did you mean 'tiny-ppo'"),
        (lambda out: embodia.reinforce("tiny-ppo", out, "pushcube", out, rollout_workers=-1), "is -1"),
        (lambda out: embodia.plan("tiny-ppo", out), "Leave out --data"),
        (lambda out: embodia.plan("tiny-ppo", model=out), "does not exist"),
        (lambda out: embodia.plan("tiny-ppo", overrides={"plan_recipe": None}), "with --model"),
        (lambda out: embodia.plan("tiny", episode_steps=5), "plays no episodes"),
    ],
)
def test_what_does_not_go_with_a_recipe_is_refused(call, message, tmp_path):
    with pytest.raises(InputError, match=message):
        call(tmp_path / "out")
    assert not (tmp_path / "out").exists()
