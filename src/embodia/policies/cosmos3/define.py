"""This module settles a Cosmos3 policy before training: its base model, and a transform for each robot."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from embodia.datasets import layout
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError, suggestion
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.folders import filling
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.actions import ActionSpace, poses
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3 import ranges, tiny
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

# A domain selects one set of action heads. NVIDIA gave these to its own data sets.
_UMI_DOMAIN = 6
_BRIDGE_DOMAIN = 7
DROID_DOMAIN = 8
_UNUSED_DOMAINS = (31, 29, 28, 27, 26, 25, 24, 19, 18, 14, 11, 10)  # by NVIDIA and by LeRobot
_DOMAINS = 32  # in the published models; domain 0 is for video without actions

_BLANK_VIEW = (32, 32)  # for a robot without a camera


def define(
    settings: Cosmos3Config, model: str | PolicySpec, data: Sequence[Windows], run: Path
) -> PolicySpec:
    """Fit the settings to a starting model and to the data, as `PolicySettings.define` describes."""
    base, earlier_robots = _starting_point(model)
    reset_heads = settings.reset_action_heads
    if reset_heads is None:
        reset_heads = not earlier_robots
    robots = _robots(settings, data, inherited=() if reset_heads else earlier_robots)
    transforms = {robot.embodiment.unoriented: Transform(robot, settings.chunk) for robot in robots}
    if base is None:
        with filling(run / "base") as folder:
            tiny.make(str(model), folder, data, transforms)
        base = BaseModelRef.find(str(run / "base"), MODEL_FILES)
    arch = check_model(base.folder())
    for robot in robots:
        _check_fit(robot.name, transforms[robot.embodiment.unoriented], arch)
    resolved = settings.model_copy(update={"reset_action_heads": reset_heads})
    return PolicySpec(type=settings.type, settings=stable_dump(resolved), base=base, robots=robots)


def _starting_point(model: str | PolicySpec) -> tuple[BaseModelRef | None, Sequence[Robot]]:
    """Return the base model, or None if it is yet to be made, and the robots that we trained it for."""
    if model in tiny.NAMES:
        return None, ()
    if isinstance(model, PolicySpec):
        return model.base, model.robots
    base = BaseModelRef.find(model, MODEL_FILES)
    side_file = base.folder() / Exported.FILE
    robots = read_stored(side_file, Exported).robots if side_file.exists() else ()
    return base, robots


def check_model(folder: Path) -> Architecture:
    """Check that a folder has every tensor and file that a policy needs, and return its architecture."""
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
    """Raise what `define` would raise about the data, without the model's files or the data's statistics."""
    for robot in _robots(settings, data, inherited=(), measure=False):
        if arch:
            _check_fit(robot.name, Transform(robot, settings.chunk), arch)


def _check_fit(name: str, transform: Transform, arch: Architecture) -> None:
    """Refuse a robot for which the model's action heads are too narrow or too few."""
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
    if transform.config.domain >= arch.num_embodiment_domains:
        raise InputError(f"The domain of {name} must be below the model's {arch.num_embodiment_domains}.")


def _robots(
    settings: Cosmos3Config, data: Sequence[Windows], inherited: Sequence[Robot], measure: bool = True
) -> tuple[Robot, ...]:
    """Return a robot for each embodiment in the data, which takes the name of its first data set.

    The `inherited` robots are those whose action heads the starting model keeps. Without `measure`, no
    robot is normalised.
    """
    _check_robot_names(settings, data)
    earlier = {robot.embodiment: TransformConfig(**robot.convention) for robot in inherited}
    earlier_domains = {config.domain for config in earlier.values()}
    # The stage compares orientations. What version 0.1.0 stored may state none, or mix them in one robot.
    groups: dict[Embodiment, list[Windows]] = {}
    for windows in data:
        groups.setdefault(windows.dataset.embodiment.unoriented, []).append(windows)
    embodiments = {
        max((windows.dataset.embodiment for windows in group), key=lambda one: len(one.orientations)): group
        for group in groups.values()
    }
    real = {embodiment for embodiment, group in embodiments.items() if any(map(_has_real_episodes, group))}

    robots: list[Robot] = []
    # Real embodiments come first, so that one of generated data can share the transform of a real one.
    for embodiment in sorted(embodiments, key=lambda embodiment: embodiment not in real):
        robot_data = embodiments[embodiment]
        name = robot_data[0].dataset.name
        unique_name = f"{name}-{len(robots) + 1}" if any(robot.name == name for robot in robots) else name
        if embodiment not in real and name not in settings.robots:
            alike = [robot for robot in robots if _looks_the_same(robot, embodiment)]
            if alike:
                robots.append(Robot(name=unique_name, embodiment=embodiment, convention=alike[0].convention))
                continue

        wanted = settings.robot_called(*(windows.dataset.name for windows in robot_data), embodiment.robot)
        if not measure:
            wanted = wanted.model_copy(update={"normalise": False})
        taken = {robot.convention["domain"]: robot.name for robot in robots}
        if wanted.domain in taken:
            raise InputError(
                f"{name} and {taken[wanted.domain]} are different embodiments, and the recipe gives both the "
                f"domain {wanted.domain}. Give one its own settings, as in --set 'policy.robots.{name}={{}}'."
            )
        free_domain = _free_domain(embodiment, {*taken, *earlier_domains})
        inherited_config = earlier.get(embodiment) or earlier.get(embodiment.unoriented)
        config = _transform_config(wanted, robot_data, free_domain, inherited_config)
        robots.append(Robot(name=unique_name, embodiment=embodiment, convention=stable_dump(config)))
    return tuple(robots)


def _check_robot_names(settings: Cosmos3Config, data: Sequence[Windows]) -> None:
    names = {name for windows in data for name in (windows.dataset.name, windows.dataset.embodiment.robot)}
    unknown = sorted(settings.robots.keys() - names)
    if unknown:
        hint = suggestion(unknown[0], names)
        raise InputError(f"policy.robots.{unknown[0]} is neither a data set's name nor its robot. {hint}")


def _has_real_episodes(windows: Windows) -> bool:
    return not all(layout.generated(windows.dataset.episodes))


def _looks_the_same(robot: Robot, generated: Embodiment) -> bool:
    """Tell whether generated data has all that `robot`'s transform reads, and so can train the same heads.

    Generated data lacks whatever nothing predicts, such as a camera or the state.
    """
    config = TransformConfig(**robot.convention)
    real = robot.embodiment
    cameras_read = {camera for camera in real.cameras if camera.name in config.cameras}
    return (
        (real.robot, real.fps, real.action) == (generated.robot, generated.fps, generated.action)
        and cameras_read <= set(generated.with_orientations(real.orientations).cameras)
        and (real.state == generated.state or not config.reads_state)
    )


def _free_domain(embodiment: Embodiment, taken: set[int]) -> int:
    """Choose NVIDIA's domain for such a robot, or else one that no library uses, or else any that is free.

    If all are taken, the result is out of range, which `_check_fit` reports.
    """
    nvidia_domains = {"widowx": _BRIDGE_DOMAIN} | dict.fromkeys(HAND_HELD, _UMI_DOMAIN)
    if embodiment.action[0].meaning == "joint_position":
        nvidia_domains["panda"] = DROID_DOMAIN
    candidates = [*_UNUSED_DOMAINS, *range(1, _DOMAINS)]
    if embodiment.robot in nvidia_domains:
        candidates.insert(0, nvidia_domains[embodiment.robot])
    return next((domain for domain in candidates if domain not in taken), _DOMAINS)


def _transform_config(
    wanted: RobotSettings, data: Sequence[Windows], free_domain: int, earlier: TransformConfig | None
) -> TransformConfig:
    """Complete one robot's settings from its data, and from its transform in the starting model."""
    dataset = data[0].dataset
    config = unnormalised_config(wanted, dataset.embodiment, dataset.picture_size, str(dataset.root))
    domain = free_domain
    action_range = state_range = None
    if earlier and (earlier.rot6d, earlier.relative_poses) == (config.rot6d, config.relative_poses):
        # The action heads that are kept learnt these.
        domain = earlier.domain
        action_range = earlier.action_range
        state_range = earlier.state_range
    elif wanted.normalise:
        space = ActionSpace(dataset.embodiment, rot6d=config.rot6d, relative=config.relative_poses)
        action_range, state_range = ranges.measure(space, data, config.relative_poses)
    if wanted.domain is not None:
        domain = wanted.domain
    return config.model_copy(
        update={"domain": domain, "action_range": action_range, "state_range": state_range}
    )


def unnormalised_config(
    wanted: RobotSettings, embodiment: Embodiment, picture_size: Callable[[str], Size], origin: str
) -> TransformConfig:
    """Return a transform's configuration without normalisation, which needs none of a data set's numbers.

    `picture_size` gives the size at which a camera was recorded. `origin` names the robot in messages.
    """
    views = {camera.name: camera.view for camera in embodiment.cameras}
    cameras = _camera_order(views) if wanted.cameras is None else wanted.cameras
    unknown = [camera for camera in cameras if camera not in views]
    if unknown:
        raise InputError(f"{origin} has no camera '{unknown[0]}'. {suggestion(unknown[0], views)}")
    view_size = wanted.view_size
    if view_size is None:
        view_size = picture_size(cameras[0]) if cameras else _BLANK_VIEW
    relative = wanted.relative_poses
    if relative is None:
        relative = embodiment.robot in HAND_HELD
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
    """Order cameras for the canvas. Of three, the odd one out goes on top; otherwise wrists come last."""
    kinds = list(views.values())
    if len(views) == 3:
        return tuple(sorted(views, key=lambda name: kinds.count(views[name])))
    return tuple(sorted(views, key=lambda name: views[name] == "wrist"))
