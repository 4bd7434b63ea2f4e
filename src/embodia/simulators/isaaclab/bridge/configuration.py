"""This module loads a task's configuration, and prepares it for evaluation."""

import sys
from typing import Any

POLICY_GROUP = "policy"  # the group of observations that Isaac Lab's recorder stores

_NEWTON_PRESET = "newton_mjwarp"
_PRESET_KEYS = ("physics=", "renderer=", "presets=")
_VIEWER = "viewer"  # the camera that a task without one gets. `cards.VIEWER` is the same
_VIEWER_PIXELS = 128


def load(task: str, overrides: list[str]) -> Any:
    """Return the task's configuration as Isaac Lab's own `play` uses it, without the noise of training."""
    from isaaclab.envs import ManagerBasedRLEnvCfg
    from isaaclab_physx.app import KitLauncher
    from isaaclab_tasks.utils.hydra import resolve_task_config

    has_isaac_sim = KitLauncher.is_available()
    if not has_isaac_sim:
        overrides = _with_newton_preset(task, overrides)
    _check_keys(task, overrides)
    cfg, _ = resolve_task_config(task, None, play_mode=True, overrides=overrides)
    if not isinstance(cfg, ManagerBasedRLEnvCfg):
        sys.exit(
            f"{task} has no action and termination terms, so it cannot be scored. "
            "Choose a manager-based task, whose configuration is a ManagerBasedRLEnvCfg."
        )
    if not has_isaac_sim:
        _do_without_isaac_sim(task, cfg)
    cfg.env_name = task
    cfg.seed = 0  # for what is drawn while the scenes are built
    cfg.recorders = None
    return cfg


def _with_newton_preset(task: str, overrides: list[str]) -> list[str]:
    """Add the preset for Newton's physics, if the task has one and the user has not chosen."""
    from isaaclab_tasks.utils.hydra import collect_presets
    from isaaclab_tasks.utils.parse_cfg import load_cfg_from_registry

    presets = collect_presets(load_cfg_from_registry(task, "env_cfg_entry_point"))
    offers_newton = any(_NEWTON_PRESET in choices for choices in presets.values())
    has_chosen = any(word.startswith(("physics=", "env.sim.physics=")) for word in overrides)
    return [f"physics={_NEWTON_PRESET}", *overrides] if offers_newton and not has_chosen else overrides


def _check_keys(task: str, overrides: list[str]) -> None:
    """Refuse an override of a key that does not exist. Isaac Lab would add it, and change nothing."""
    from isaaclab_tasks.utils.hydra import resolve_task_config

    presets = [word for word in overrides if word.startswith(_PRESET_KEYS)]
    cfg, _ = resolve_task_config(task, None, overrides=presets)
    for key in (word.partition("=")[0] for word in overrides if word not in presets):
        names = {"env": cfg}
        for name in key.split("."):
            if name not in names:
                sys.exit(
                    f"{task} has no key '{key}' to override. For '{name}', choose from: {', '.join(names)}."
                )
            names = names[name] if isinstance(names[name], dict) else getattr(names[name], "__dict__", {})


def _do_without_isaac_sim(task: str, cfg: Any) -> None:
    """Give Newton's renderer to the cameras that have Isaac Sim's, and refuse a task that still needs it."""
    from isaaclab.app.sim_launcher import scan
    from isaaclab_newton.renderers import NewtonWarpRendererCfg

    for camera in cameras(cfg).values():
        if camera.renderer_cfg.renderer_type == "isaac_rtx":
            camera.renderer_cfg = NewtonWarpRendererCfg()
    if scan(cfg).needs_kit:
        sys.exit(
            f"The physics of {task} needs Isaac Sim, which {sys.executable} lacks. "
            "Install it there, or choose a task or a preset with Newton's physics."
        )


def members(cfg: Any) -> dict[str, Any]:
    """Return the parts of a configuration by name. A task may give a class, a dict or None."""
    members = cfg if isinstance(cfg, dict) else getattr(cfg, "__dict__", {})
    return {name: member for name, member in members.items() if hasattr(member, "__dataclass_fields__")}


def cameras(cfg: Any) -> dict[str, Any]:
    """Return the configuration of each camera in the scene, by name."""
    from isaaclab.sensors import CameraCfg

    return {name: member for name, member in members(cfg.scene).items() if isinstance(member, CameraCfg)}


def draws_outside_resets(cfg: Any) -> bool:
    """Tell whether an episode would depend on its place in a batch, however each scene is reset."""
    spawners = [getattr(member, "spawn", None) for member in members(cfg.scene).values()]
    commands = members(cfg.commands).values()
    return (
        any(event.mode != "reset" for event in members(cfg.events).values())
        or any(command.resampling_time_range[0] < cfg.episode_length_s for command in commands)
        or any(group.enable_corruption for group in members(cfg.observations).values())
        or any(hasattr(spawner, "random_choice") for spawner in spawners)  # it has several assets
    )


def take_over_cameras(cfg: Any) -> dict[str, str]:
    """Remove the observation terms that would render at every step. Return the RGB sensors by stream."""
    sensors = cameras(cfg)
    streams = {name: f"cameras/{name}" for name, sensor in sensors.items() if "rgb" in sensor.data_types}
    for group_name, group in members(cfg.observations).items():
        terms = members(group)
        shown = {name: getattr(term.params.get("sensor_cfg"), "name", "") for name, term in terms.items()}
        picture_terms = [name for name in terms if shown[name] in sensors]
        if len(picture_terms) == len(terms):
            setattr(cfg.observations, group_name, None)
        if group.concatenate_terms:  # without one term, the others would move to other columns
            continue
        for name in picture_terms:
            setattr(group, name, None)
            if group_name == POLICY_GROUP and shown[name] in streams and _is_rgb(terms[name]):
                streams[shown[name]] = f"obs/{name}"
    if not streams:
        setattr(cfg.scene, _VIEWER, _viewer_camera(cfg))
        streams[_VIEWER] = _VIEWER
    return {stream: name for name, stream in streams.items()}


def _is_rgb(term: Any) -> bool:
    return function_name(term) == "image_rgb" and term.params.get("data_type", "rgb") == "rgb"


def _viewer_camera(cfg: Any) -> Any:
    """Return a camera that stands where the task's window would look from."""
    import torch
    from isaaclab.sensors import CameraCfg
    from isaaclab.sim import PinholeCameraCfg
    from isaaclab.utils.math import create_rotation_matrix_from_view, quat_from_matrix
    from isaaclab_newton.renderers import NewtonWarpRendererCfg

    view = cfg.sim.default_visualizer_cfg or cfg.viewer
    eye = torch.tensor([view.eye], dtype=torch.float32)
    rotation = quat_from_matrix(create_rotation_matrix_from_view(eye, eye.new_tensor([view.lookat])))
    return CameraCfg(
        prim_path="{ENV_REGEX_NS}/EmbodiaViewer",
        offset=CameraCfg.OffsetCfg(pos=view.eye, rot=tuple(rotation[0].tolist()), convention="opengl"),
        spawn=PinholeCameraCfg(),
        data_types=["rgb"],
        width=_VIEWER_PIXELS,
        height=_VIEWER_PIXELS,
        renderer_cfg=NewtonWarpRendererCfg(),
    )


def function_name(term: Any) -> str:
    """Return the name of a term's function, which may be given as a text, a class or an instance."""
    if isinstance(term.func, str):
        return term.func.rpartition(":")[2]
    return getattr(term.func, "__name__", type(term.func).__name__)


def backend(cfg: Any) -> list[str]:
    """Return the names of the physics engine and of the renderers."""
    renderers = {type(camera.renderer_cfg).__name__ for camera in cameras(cfg).values()}
    return [name.removesuffix("Cfg") for name in (type(cfg.sim.physics).__name__, *sorted(renderers))]
