"""A tiny model in the authors' form, and what their code gave with it."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import SiglipVisionConfig, SiglipVisionModel, T5Config, T5EncoderModel, T5Tokenizer

from embodia.checkpoints.loading import PolicyCache
from embodia.datasets.dataset import Dataset
from embodia.embodiment import Camera, Embodiment, Observation, Part, Situation
from embodia.platform.config import settings
from embodia.stages.train.stage import plan_job
from embodia.training.recipe import Recipe
from tests.policies.rdt import formula

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())


def _arms(left_open, right_open):
    return tuple(
        part
        for side, opened in (("left", left_open), ("right", right_open))
        for part in (
            Part(name=f"{side}_joints", size=6, meaning="joint_position", unit="rad"),
            Part(name=f"{side}_gripper", size=1, meaning="gripper", open=opened, closed=0),
        )
    )


def aloha(cameras=("cam_high", "cam_left_wrist", "cam_right_wrist")):
    """The authors' robot, whose grippers have other ranges in the state and in the action."""
    return Embodiment(
        robot="aloha",
        fps=25,
        cameras=[Camera(name=name, view="wrist" if "wrist" in name else "exterior") for name in cameras],
        state=_arms(4.7908, 4.7888),
        action=_arms(11.8997, 13.9231),
    )


def situation(index):
    seed, step, task, _, cameras = formula.SITUATIONS[index]
    history = [
        Observation(
            {name: formula.picture(f"{seed} {name} {moment}", size) for name, size in cameras.items()},
            formula.normal(f"{seed} state", 14) * moment,
        )
        for moment in (0, 1)
    ]
    return Situation(task, history, seed, step)


def weights(shapes):
    return {name: torch.from_numpy(formula.weight(name, tuple(shape))) for name, shape in shapes.items()}


def write(folder):
    text, vision = folder / "text_encoder", folder / "vision_encoder"
    vision.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(EXPECTED["config"]))
    shapes = {name: tensor["shape"] for name, tensor in EXPECTED["tensors"].items()}
    torch.save(weights(shapes), folder / "pytorch_model.bin")

    # As in Google's, the SigLIP is one half of a larger model, and the T5 is a pickle.
    siglip = SiglipVisionModel(SiglipVisionConfig(**formula.SIGLIP))
    shapes = {
        f"vision_model.{n.removeprefix('vision_model.')}": p.shape for n, p in siglip.named_parameters()
    }
    save_file(weights(shapes | {"logit_bias": [1]}), vision / "model.safetensors")
    (vision / "config.json").write_text(json.dumps({"model_type": "siglip", "vision_config": formula.SIGLIP}))
    (vision / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "resample": 3}))
    T5Tokenizer(vocab=[(piece, -1.0) for piece in formula.PIECES], extra_ids=0).save_pretrained(text)
    T5Config(**formula.T5).save_pretrained(text)
    shapes = {name: p.shape for name, p in T5EncoderModel(T5Config(**formula.T5)).named_parameters()}
    torch.save(weights(shapes), text / "pytorch_model.bin")
    return folder


def job(run, model, data, /, **keys):
    """RDT-1B's recipe on another model. In `keys`, __ stands for a dot."""
    keys = {
        "model": str(model),
        "policy__chunk": formula.CHUNK,
        "policy__execute": 3,
        "policy__condition_dropout": 0.3,
        "data__held_out": 0.25,
        "optimizer__lr": 1e-3,
        "optimizer__warmup_steps": 0,
        "batch": 4,
        "steps": 2,
        "precision": "float32",
        "compile": False,
        "held_out_windows": 3,
    } | keys
    recipe = settings.load("recipe", "rdt-1b", Recipe, {key.replace("__", "."): v for key, v in keys.items()})
    run.mkdir(parents=True, exist_ok=True)
    return plan_job(recipe, [Dataset(path) for path in data], run)


def acting(stored, tasks=()):
    return PolicyCache(tasks).load(stored)
