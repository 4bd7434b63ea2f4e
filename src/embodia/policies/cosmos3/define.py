"""Settles a Cosmos3 policy before training: its base model, and a convention for each embodiment."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from embodia.datasets import layout
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError, suggestion
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.folders import filling
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.actions import ActionSpace, Range, poses
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3 import tiny
from embodia.policies.cosmos3.config import MODEL_FILES, Cosmos3Config, RobotSettings
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.generator import Generator
from embodia.policies.cosmos3.model.reasoner import Reasoner
from embodia.policies.cosmos3.model.weights import Weights
from embodia.policies.cosmos3.transforms import prompt
from embodia.policies.cosmos3.transforms.canvas import Size, composite_size, nearest_canvas
from embodia.policies.cosmos3.transforms.transform import Transform, TransformConfig
from embodia.schema import stable_dump

HAND_HELD = ("umi", "genrobot_grippers")  # robots that are a person holding grippers

_UMI, _BRIDGE, _DROID = 6, 7, 8
_UNUSED_DOMAINS = (31, 29, 28, 27, 26, 25, 24, 19, 18, 14, 11, 10)  # by NVIDIA and by LeRobot
_WINDOWS_FOR_RANGES = 4096
_BLANK_VIEW = (32, 32)


def define(
    settings: Cosmos3Config, model: str | PolicySpec, data: Sequence[Windows], run: Path
) -> PolicySpec:
    earlier: Sequence[Robot]
    if model == tiny.NAME:
        base, earlier = None, ()
    elif isinstance(model, PolicySpec):
        base, earlier = model.base, model.robots
    else:
        base = BaseModelRef.find(model, MODEL_FILES)
        side_file = base.folder() / Exported.FILE
        earlier = read_stored(side_file, Exported).robots if side_file.exists() else ()
    reset = not earlier if settings.reset_action_heads is None else settings.reset_action_heads
    robots = _robots(settings, data, () if reset else earlier)
    transforms = {robot.embodiment: Transform(robot, settings.chunk) for robot in robots}
    if base is None:
        with filling(run / "base") as folder:
            tiny.make(folder, data, transforms)
        base = BaseModelRef.find(str(run / "base"), MODEL_FILES)
    arch = check_model(base.folder())
    for robot in robots:
        _check_fit(robot.name, transforms[robot.embodiment], arch)
    resolved = settings.model_copy(update={"reset_action_heads": reset})
    return PolicySpec(type=settings.type, settings=stable_dump(resolved), base=base, robots=robots)


def check_model(folder: Path) -> Architecture:
    arch = Architecture.read(folder)
    weights = Weights(folder)
    with torch.device("meta"):
        weights.check(Reasoner(arch))
        weights.check(Generator(arch))
    for part in ("vae/config.json", "text_tokenizer/tokenizer_config.json"):
        if not (folder / part).is_file():
            raise InputError(f"{folder} has no {part}. Download the whole model.")
    return arch


def check_robots(settings: Cosmos3Config, data: Sequence[Windows], arch: Architecture | None) -> None:
    """What `define` would refuse about the data, without the model's files."""
    for robot in _robots(settings, data, ()):
        if arch:
            _check_fit(robot.name, Transform(robot, settings.chunk), arch)


def _check_fit(name: str, transform: Transform, arch: Architecture) -> None:
    if transform.width > arch.action_dim:
        raise InputError(
            f"The actions of {name} have {transform.width} values, and the model takes {arch.action_dim}. "
            "Name fewer in the data set's card."
        )
    if transform.channels_needed > arch.action_dim:
        raise InputError(
            f"The state of {name} has {transform.channels_needed} values; the model takes {arch.action_dim}. "
            "Name fewer in the data set's card, or set policy.robot.state_row=false."
        )
    if transform.convention.domain >= arch.num_embodiment_domains:
        raise InputError(f"The domain of {name} must be below the model's {arch.num_embodiment_domains}.")


def _robots(
    settings: Cosmos3Config, data: Sequence[Windows], inherited: Sequence[Robot]
) -> tuple[Robot, ...]:
    """Data sets with one embodiment share a robot, which takes the name of the first."""
    names = {name for windows in data for name in (windows.dataset.name, windows.dataset.embodiment.robot)}
    if unknown := sorted(settings.robots.keys() - names):
        hint = suggestion(unknown[0], names)
        raise InputError(f"policy.robots.{unknown[0]} is neither a data set's name nor its robot. {hint}")
    earlier = {robot.embodiment: TransformConfig(**robot.convention) for robot in inherited}
    robots: list[Robot] = []
    generated = {w.dataset.embodiment for w in data} - {w.dataset.embodiment for w in data if _is_real(w)}
    embodiments = dict.fromkeys(windows.dataset.embodiment for windows in data)
    for embodiment in sorted(embodiments, key=generated.__contains__):
        its_data = [windows for windows in data if windows.dataset.embodiment == embodiment]
        name = its_data[0].dataset.name
        unique = name + (f"-{len(robots) + 1}" if any(robot.name == name for robot in robots) else "")
        twins = [robot for robot in robots if embodiment in generated and _looks_the_same(robot, embodiment)]
        if twins and name not in settings.robots:
            robots.append(Robot(name=unique, embodiment=embodiment, convention=twins[0].convention))
            continue
        wanted = settings.robot_called(*(windows.dataset.name for windows in its_data), embodiment.robot)
        taken = {robot.convention["domain"]: robot.name for robot in robots}
        if wanted.domain in taken:
            raise InputError(
                f"{name} and {taken[wanted.domain]} are different embodiments, and the recipe gives both the "
                f"domain {wanted.domain}. Give one its own settings, as in --set 'policy.robots.{name}={{}}'."
            )
        free = _free_domain(embodiment, {*taken, *(convention.domain for convention in earlier.values())})
        convention = _convention(wanted, its_data, free, earlier.get(embodiment))
        robots.append(Robot(name=unique, embodiment=embodiment, convention=stable_dump(convention)))
    return tuple(robots)


def _is_real(windows: Windows) -> bool:
    return not all(layout.generated(windows.dataset.episodes))


def _looks_the_same(robot: Robot, generated: Embodiment) -> bool:
    """Generated data lacks what nothing predicts. If that is never read, it trains `robot`'s own heads."""
    convention, real = TransformConfig(**robot.convention), robot.embodiment
    return (
        (real.robot, real.fps, real.action) == (generated.robot, generated.fps, generated.action)
        and {camera for camera in real.cameras if camera.name in convention.cameras} <= set(generated.cameras)
        and (real.state == generated.state or not convention.reads_state)
    )


def _free_domain(embodiment: Embodiment, taken: set[int]) -> int:
    known = {"widowx": _BRIDGE} | dict.fromkeys(HAND_HELD, _UMI)
    if embodiment.action[0].meaning == "joint_position":
        known["panda"] = _DROID
    liked = [known[embodiment.robot]] if embodiment.robot in known else []
    return next((domain for domain in (*liked, *_UNUSED_DOMAINS, *range(1, 32)) if domain not in taken), 32)


def _convention(
    wanted: RobotSettings, data: Sequence[Windows], domain: int, earlier: TransformConfig | None
) -> TransformConfig:
    dataset = data[0].dataset
    new = unscaled_convention(wanted, dataset.embodiment, dataset.picture_size, str(dataset.root))
    if earlier and (earlier.rot6d, earlier.relative_poses) == (new.rot6d, new.relative_poses):
        # The action heads that are kept learnt these.
        domain, ranges = earlier.domain, (earlier.action_range, earlier.state_range)
    else:
        space = ActionSpace(dataset.embodiment, rot6d=new.rot6d, relative=new.relative_poses)
        ranges = _ranges(space, data, new.relative_poses) if wanted.normalise else (None, None)
    domain = domain if wanted.domain is None else wanted.domain
    return new.model_copy(update={"domain": domain, "action_range": ranges[0], "state_range": ranges[1]})


def unscaled_convention(
    wanted: RobotSettings, embodiment: Embodiment, picture_size: Callable[[str], Size], origin: str
) -> TransformConfig:
    """All that follows without reading a data set's numbers."""
    views = {camera.name: camera.view for camera in embodiment.cameras}
    cameras = wanted.cameras if wanted.cameras is not None else _camera_order(views)
    if unknown := [camera for camera in cameras if camera not in views]:
        raise InputError(f"{origin} has no camera '{unknown[0]}'. {suggestion(unknown[0], views)}")
    view_size = wanted.view_size or (picture_size(cameras[0]) if cameras else _BLANK_VIEW)
    relative = embodiment.robot in HAND_HELD if wanted.relative_poses is None else wanted.relative_poses
    if relative and not 0 < len(poses(embodiment.action)) == len(poses(embodiment.state)):
        raise InputError(
            f"{origin}: relative poses need a position followed by a rotation for each hand, in "
            "both the state and the action. Mend the card, or set policy.robot.relative_poses=false."
        )
    return TransformConfig(
        domain=wanted.domain or 0,
        cameras=cameras,
        view_size=view_size,
        canvas=wanted.canvas or nearest_canvas(composite_size(len(cameras), view_size)),
        framing=wanted.framing or prompt.framing([views[camera] for camera in cameras]),
        prompt=wanted.prompt,
        state_row=wanted.state_row and bool(embodiment.state),
        rot6d=relative if wanted.rot6d is None else wanted.rot6d,
        relative_poses=relative,
        action_range=None,
        state_range=None,
    )


def _camera_order[View](views: dict[str, View]) -> tuple[str, ...]:
    """Of three cameras, the odd one out goes on top. Otherwise wrist cameras come last."""
    kinds = list(views.values())
    if len(views) == 3:
        return tuple(sorted(views, key=lambda name: kinds.count(views[name])))
    return tuple(sorted(views, key=lambda name: views[name] == "wrist"))


def _ranges(space: ActionSpace, data: Sequence[Windows], relative: bool) -> tuple[Range, Range]:
    if relative:  # the values depend on the window, so they come from an even sample of windows
        windows = [window for source in data for window in source.spread(_WINDOWS_FOR_RANGES)]
        pieces = [(window.actions, window.states) for window in windows]
    else:
        pieces = [(source.dataset.rows[ACTION], source.dataset.rows[STATE]) for source in data]
    actions = Range.of(np.concatenate([space.actions(rows, states[-1]) for rows, states in pieces]))
    if space.state_is_an_action:
        return actions, actions
    return actions, Range.of(np.concatenate([space.states(states, states[-1]) for _, states in pieces]))
