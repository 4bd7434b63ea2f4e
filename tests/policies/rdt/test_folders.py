"""The authors' folders open as they are, and bad ones are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from embodia.checkpoints.resolve import resolve
from embodia.errors import InputError
from embodia.policies.rdt import RdtSettings
from tests.policies.rdt import formula, published


def test_an_output_of_the_authors_trainer_gives_its_checkpoints_in_their_precision(theirs, tmp_path):
    for name in ("checkpoint-1000", "checkpoint-200"):
        shutil.copytree(theirs, tmp_path / name)
    tensors = torch.load(theirs / "pytorch_model.bin", weights_only=True)
    save_file(
        {n: value.bfloat16() for n, value in tensors.items()}, tmp_path / "checkpoint-200/model.safetensors"
    )
    with pytest.raises(InputError, match="does not say which robot it drives"):
        resolve(str(tmp_path))
    found = resolve(str(tmp_path), card="aloha-sim")
    assert [(one.step, one.precision) for one in found] == [(200, "bfloat16"), (1000, "float32")]
    situation = published.situation(0)
    history = [replace(seen, pictures={"top": seen.pictures["cam_high"]}) for seen in situation.history]
    rounded, exact = (published.acting(one).act(0, [replace(situation, history=history)]) for one in found)
    assert 0 < np.abs(rounded - exact).max() < 0.15


def test_the_user_says_where_the_authors_trainer_had_the_parts_and_the_cameras(theirs):
    with pytest.raises(InputError, match=r"policy\.state_slots\.fingers=null"):
        resolve(str(theirs), card="libero")
    keys = {"policy.state_slots.fingers": None, "policy.action_slots": {"gripper": 103}, "policy.execute": 2}
    [found] = resolve(str(theirs), card="libero", overrides=keys | {"policy.cameras": [None, "eye_in_hand"]})
    [robot] = found.spec.robots
    assert list(robot.convention["cameras"]) == [None, "eye_in_hand"]
    assert [robot.convention[vector][-1]["slot"] for vector in ("state", "action")] == [None, 103]
    assert found.spec.kind.state_slots == {"fingers": None}
    with pytest.raises(InputError, match="names the part finger,"):
        resolve(str(theirs), card="libero", overrides={"policy.state_slots.finger": None})


class _MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def _changed_tensors(change):
    def damage(folder):
        file = folder / "pytorch_model.bin"
        torch.save(change(torch.load(file, weights_only=True), folder), file)

    return damage


def _changed_config(file, **values):
    return lambda folder: (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text()) | values)
    )


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (
            _changed_tensors(lambda all_, at: all_ | {"x": _MakesFolder(at / "ran")}),
            "other objects than tensors",
        ),
        (_changed_tensors(lambda all_, _: {"module": all_}), "does not hold tensors by name"),
        (
            _changed_tensors(lambda all_, _: dict(list(all_.items())[1:])),
            "lacks the tensor model.x_pos_embed",
        ),
        (
            _changed_tensors(lambda all_, _: all_ | {"depth.weight": torch.ones(1)}),
            "has the tensor depth.weight",
        ),
        (lambda folder: (folder / "pytorch_model.bin").write_bytes(b"PK\3\4 cut"), "is damaged"),
        (lambda folder: (folder / "pytorch_model.bin").unlink(), "has neither pytorch_model.bin"),
        (lambda folder: (folder / "config.json").write_text("{}"), "is not an RDT model"),
        (lambda folder: (folder / "text_encoder/tokenizer.json").unlink(), "has no tokenizer"),
        (_changed_config("config.json", action_dim=20), "action_dim"),
        (_changed_config("config.json", max_lang_cond_len=50), r"has the shape \(40, 32\)"),
        (_changed_config("config.json", pred_horizon=8), "Set policy.chunk=8"),
        (_changed_config("text_encoder/config.json", d_model=24), "width 24, and the model takes 20"),
        (_changed_config("vision_encoder/config.json", model_type="clip"), "is a clip model"),
    ],
)
def test_a_bad_model_is_refused_before_training(theirs, droid, tmp_path, damage, said):
    folder = shutil.copytree(theirs, tmp_path / "model")
    damage(folder)
    with pytest.raises(InputError, match=said):
        published.job(tmp_path / "run", folder, [droid])
    assert not (folder / "ran").exists()


def test_an_encoder_that_would_stay_partly_random_is_refused(theirs, tmp_path):
    folder = shutil.copytree(theirs, tmp_path / "model")
    _changed_config("vision_encoder/config.json", vision_config=formula.SIGLIP | {"num_hidden_layers": 2})(
        folder
    )
    policy = RdtSettings().describe_pretrained(folder, published.aloha()).build(torch.float32)
    with pytest.raises(InputError, match=r"vision_encoder lacks the tensor .*layers\.1"):
        policy.load_for_acting(torch.device("cpu"), None, compiled=False)
