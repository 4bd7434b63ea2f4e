"""What is settled, and what is refused, before training starts."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from embodia import checkpoints
from embodia.embodiment import Camera, Embodiment, Part
from embodia.errors import InputError
from tests import robots, support
from tests.policies.test_actions import TWO_HANDS


@pytest.fixture
def model(models, tmp_path):
    return shutil.copytree(models["qwen"], tmp_path / "model")


@pytest.mark.parametrize(
    "change",
    [
        {"video_temporal_causal": True},
        {"joint_attn_implementation": "three_way"},
        {"quantization_config": {"bits": 8}},
        {"action_gen": False},
    ],
    ids=str,
)
def test_an_unsupported_variant_is_refused_by_name(model, droid, tmp_path, change):
    config = model / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=f"config.json has {next(iter(change))}"):
        support.job(tmp_path / "run", model, [droid])


@pytest.mark.parametrize("name", ["action_proj_out.fc.weight", "layers.1.self_attn.to_k.weight"])
def test_a_missing_tensor_is_refused_by_name(model, droid, tmp_path, name):
    for file in (model / "transformer").glob("*.safetensors"):
        save_file({key: tensor.clone() for key, tensor in load_file(file).items() if key != name}, file)
    with pytest.raises(InputError, match=f"lacks the tensor {name}"):
        support.job(tmp_path / "run", model, [droid])


def test_a_base_models_action_heads_start_afresh_as_nvidias_do(models, droid, tmp_path):
    policy, _ = support.unsharded_policy(support.job(tmp_path, models["qwen"], [droid]))
    found = policy.generator.state_dict()
    for name, std in (("action_proj_in", 1 / 8), ("action_proj_out", 48**-0.5)):
        assert found[f"{name}.fc.weight"].std() == pytest.approx(
            0.9866 * std, rel=0.01
        )  # cut at 3 deviations
        assert found[f"{name}.fc.weight"].abs().max() <= 3 * std
        assert not found[f"{name}.bias.weight"].any()
    assert [(factor, len(group)) for factor, group in policy.parameter_groups()] == [(1, 42), (3, 5)]


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_a_checkpoint_is_the_base_of_the_next_run(trained, droid, tmp_path, lora_rank):
    earlier = checkpoints.find(trained)[-1]
    job = support.job(tmp_path, earlier.path, [droid], policy__lora_rank=lora_rank, steps=1)
    start, expected = (
        support.unsharded_policy(job)[0].generator.state_dict(),
        support.tensors(earlier.path / "policy/ema"),
    )
    torch.testing.assert_close({name: start[name] for name in expected}, expected, atol=0, rtol=0)
    assert job.spec.robots == earlier.spec.robots

    acting = support.acting_policy(checkpoints.find(support.train(job))[-1]).generator.state_dict()
    assert torch.equal(acting["proj_in.weight"], expected["proj_in.weight"]) == bool(lora_rank)
    name = "layers.0.self_attn.add_q_proj.weight"
    assert 0 < (acting[name] - expected[name]).abs().max() < 0.01


def test_hand_held_data_is_relative_in_the_umi_domain_beside_a_robots(one_rank, models, droid, tmp_path):
    embodiment = TWO_HANDS.model_copy(update={"cameras": tuple(Camera(name=n, view="wrist") for n in "lr")})
    hands = robots.make_dataset(tmp_path / "hands", embodiment, 2, 12, (32, 32))
    job = support.job(tmp_path / "run", models["qwen"], [droid, hands], steps=1)
    seen = [
        (
            r.name,
            r.convention["domain"],
            r.convention["relative_poses"],
            len(r.convention["action_range"]["low"]),
        )
        for r in job.spec.robots
    ]
    assert seen == [("droid", 8, False, 8), ("hands", 6, True, 20)]
    assert np.isfinite(support.metrics(support.train(job))).all()


def test_two_embodiments_cannot_share_a_domain(models, droid, libero, tmp_path):
    with pytest.raises(InputError, match=r"policy.robots.libero"):
        support.job(tmp_path, models["qwen"], [droid, libero], policy__robot={"domain": 8})
    job = support.job(
        tmp_path, models["qwen"], [droid, libero], policy__robot={"domain": 8}, policy__robots={"libero": {}}
    )
    assert [robot.convention["domain"] for robot in job.spec.robots] == [8, 31]


@pytest.mark.parametrize(("cameras", "size", "width"), [(0, (8, 8), 1), (1, (9, 131), 70), (5, (30, 40), 14)])
def test_tiny_takes_any_cameras_and_any_width(one_rank, tmp_path, cameras, size, width):
    parts = (Part(name="joint", size=width, meaning="joint_position"),)
    embodiment = Embodiment(
        robot="arm",
        fps=12.5,
        cameras=[Camera(name=f"c{i}") for i in range(cameras)],
        state=parts,
        action=parts,
    )
    data = robots.make_dataset(tmp_path / "data", embodiment, 2, 5, size)
    job = support.job(
        tmp_path / "run", "tiny", [data], steps=1, policy__robot={"canvas": [64, 64]}, data={"held_out": 0.5}
    )
    assert np.isfinite(support.metrics(support.train(job), "action_error")[0])
