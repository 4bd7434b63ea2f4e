"""Folders of a tiny GR00T N1.5 in both layouts, and what the original code made of them.

originals.json has the results of LeRobot 0.5.1 under transformers 5.3.0, and of Isaac-GR00T's N1.5 of
November 2025 under 4.51.3. Both ran in fp32 with SDPA, on the values of inputs.py, one sample at a time. The
tensors' names and shapes, and LeRobot's files, are those that they saved.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from embodia.embodiment import Camera, Embodiment, Observation, Part, Situation
from tests.policies.groot import inputs

ORIGINALS = json.loads(Path(__file__).with_name("originals.json").read_text())
_ARM = (Part(name="joint", size=5, meaning="joint_position"), Part(name="gripper", size=1, meaning="gripper"))
# Its cameras are not in the order that the model takes them in.
ROBOT = Embodiment(
    robot="so101",
    fps=30,
    cameras=(Camera(name="wrist", view="wrist"), Camera(name="front")),
    state=_ARM,
    action=_ARM,
)
ARM_KEYS = ("single_arm", "gripper")


def write_json(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))


def edit_json(file, change):
    value = json.loads(file.read_text())
    change(value)
    write_json(file, value)


def tensors(layout):
    shapes = ORIGINALS[layout]["shapes"]
    return {name: inputs.weight(name.removeprefix("_groot_model."), shape) for name, shape in shapes.items()}


def write_nvidia(folder, metadata=None, weights=None):
    write_json(folder / "config.json", inputs.MODEL)
    metadata = metadata or inputs.metadata(("front", "wrist"), ARM_KEYS, ARM_KEYS)
    write_json(folder / "experiment_cfg/metadata.json", metadata)
    weights = weights or tensors("nvidia")
    files = {name: f"model-0000{1 + name.startswith('action_head')}-of-00002.safetensors" for name in weights}
    for file in set(files.values()):
        save_file(
            {name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"}
        )
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def write_lerobot(folder, base, eagle):
    files = ORIGINALS["lerobot"]["files"]
    for name, value in files.items():
        write_json(folder / name, value)
    paths = {"base_model_path": str(base), "tokenizer_assets_repo": str(eagle)}
    write_json(folder / "config.json", files["config.json"] | paths)
    statistics = {
        f"{key}.{name}": np.float32(values)
        for key in ("observation.state", "action")
        for name, values in inputs.statistics(key, 6).items()
    }
    for step in files["policy_preprocessor.json"]["steps"] + files["policy_postprocessor.json"]["steps"]:
        if "state_file" in step:
            save_file(statistics, folder / step["state_file"])
    save_file(tensors("lerobot"), folder / "model.safetensors")
    return folder


def describe(folder, robot=ROBOT, **keys):
    from embodia.policies.groot import GrootSettings

    return GrootSettings(**keys).describe_pretrained(folder, robot)


def acting(spec, trained=None):
    import torch

    policy = spec.build(torch.float32)
    policy.load_for_acting(torch.device("cpu"), trained, compiled=False)
    return policy


def situation(number):
    pictures = {camera.name: inputs.picture(f"{camera.name} {number}") for camera in ROBOT.cameras}
    observation = Observation(pictures, inputs.arm(f"state {number}", 1)[0])
    return Situation(inputs.TASKS[number], [observation], seed=number, step=0)


SITUATIONS = [situation(0), situation(1)]


def job(run, model, data, **keys):
    """In `keys`, __ stands for a dot."""
    from embodia.datasets.dataset import Dataset
    from embodia.platform.config import settings
    from embodia.stages.train.stage import plan_job
    from embodia.training.recipe import Recipe

    keys = {
        "model": str(model),
        "batch": 4,
        "steps": 2,
        "precision": "float32",
        "data": {"held_out": 0.25},
        "held_out_windows": 3,
        "optimizer": {"lr": 1e-3, "decay_steps": 10, "ema": False},
    } | keys
    overrides = {key.replace("__", "."): value for key, value in keys.items()}
    run.mkdir(parents=True, exist_ok=True)
    return plan_job(settings.load("recipe", "groot-n15", Recipe, overrides), [Dataset(data)], run)
