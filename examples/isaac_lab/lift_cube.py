"""This file is a user's own task for Isaac Lab 3, in which a gripper on a gantry lifts a cube.

It runs in Isaac Lab's Python, and needs no GPU and no download. Embodia names it
isaaclab:examples/isaac_lab/lift_cube.py:LiftCube. Only the last two keys of its registration are for Embodia.
"""

from collections.abc import Iterator
from pathlib import Path

import gymnasium
import isaaclab.sim as sim_utils
import torch
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg, RigidObjectCfg
from isaaclab.controllers import DifferentialIKControllerCfg
from isaaclab.envs import ManagerBasedRLEnv, ManagerBasedRLEnvCfg, mdp
from isaaclab.managers import (
    EventTermCfg,
    ObservationGroupCfg,
    ObservationTermCfg,
    RewardTermCfg,
    SceneEntityCfg,
    TerminationTermCfg,
)
from isaaclab.scene import InteractiveSceneCfg
from isaaclab.sensors import CameraCfg
from isaaclab.utils import configclass
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg
from isaaclab_newton.renderers import NewtonWarpRendererCfg

# Lengths are in metres, and the table's top is at a height of 0.
CUBE_SIDE = 0.05
GANTRY_HEIGHT = 0.2
GRASP_HEIGHT = 0.1  # of the hand
LIFTED_HEIGHT = 0.08  # of the cube's centre
ACTION_SCALE = 0.05  # an action of 1 asks for a move of this length
STEPS_TO_CLOSE = 2


@configclass
class SceneCfg(InteractiveSceneCfg):
    """The scene has a table, a cube, the robot, and a camera that looks down at them from the front."""

    table = AssetBaseCfg(
        prim_path="{ENV_REGEX_NS}/Table",
        spawn=sim_utils.CuboidCfg(
            size=(1.0, 1.0, 0.04),
            collision_props=sim_utils.UsdPhysicsCollisionCfg(),
            visual_material=sim_utils.PreviewSurfaceCfg(diffuse_color=(0.7, 0.7, 0.6)),
        ),
        init_state=AssetBaseCfg.InitialStateCfg(pos=(0, 0, -0.02)),
    )
    cube = RigidObjectCfg(
        prim_path="{ENV_REGEX_NS}/Cube",
        spawn=sim_utils.CuboidCfg(
            size=(CUBE_SIDE,) * 3,
            rigid_props=sim_utils.UsdPhysicsRigidBodyCfg(),
            collision_props=sim_utils.UsdPhysicsCollisionCfg(),
            mass_props=sim_utils.MassCfg(mass=0.1),
            visual_material=sim_utils.PreviewSurfaceCfg(diffuse_color=(0.9, 0.05, 0.05)),
        ),
        init_state=RigidObjectCfg.InitialStateCfg(pos=(0, 0, CUBE_SIDE / 2)),
    )
    robot = ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/Robot",
        spawn=sim_utils.UsdFileCfg(usd_path=str(Path(__file__).with_name("gantry.usda"))),
        init_state=ArticulationCfg.InitialStateCfg(
            pos=(0, 0, GANTRY_HEIGHT), joint_pos={"finger_left": 0.05, "finger_right": -0.05}
        ),
        actuators={
            "slides": ImplicitActuatorCfg(joint_names_expr=["slide_.*"], stiffness=1000, damping=40),
            "fingers": ImplicitActuatorCfg(joint_names_expr=["finger_.*"], stiffness=300, damping=15),
        },
    )
    camera = CameraCfg(
        prim_path="{ENV_REGEX_NS}/Camera",
        # The quaternion is xyzw. It turns the camera to face the robot, and 30 degrees down.
        offset=CameraCfg.OffsetCfg(pos=(0.4, 0, 0.32), rot=(-0.2588, 0, 0.9659, 0), convention="world"),
        spawn=sim_utils.PinholeCameraCfg(focal_length=20.0),
        data_types=["rgb"],
        width=64,
        height=64,
        renderer_cfg=NewtonWarpRendererCfg(),
    )


@configclass
class ActionsCfg:
    """An action moves the hand along x, y and z, and closes the gripper if its last value is below 0."""

    hand = mdp.DifferentialInverseKinematicsActionCfg(
        asset_name="robot",
        joint_names=["slide_.*"],
        body_name="hand",
        scale=ACTION_SCALE,
        controller=DifferentialIKControllerCfg(
            command_type="position", use_relative_mode=True, ik_method="dls"
        ),
    )
    gripper = mdp.BinaryJointPositionActionCfg(
        asset_name="robot",
        joint_names=["finger_.*"],
        open_command_expr={"finger_left": 0.05, "finger_right": -0.05},
        close_command_expr={"finger_left": -0.02, "finger_right": 0.02},
    )


@configclass
class PolicyCfg(ObservationGroupCfg):
    """Isaac Lab's recorder stores these terms. Embodia keeps the cube's position from the policy."""

    joint_pos = ObservationTermCfg(func=mdp.joint_pos)
    cube_pos = ObservationTermCfg(func=mdp.root_pos_w, params={"asset_cfg": SceneEntityCfg("cube")})
    front = ObservationTermCfg(
        func=mdp.image_rgb, params={"sensor_cfg": SceneEntityCfg("camera"), "normalize": False}
    )
    concatenate_terms = False


@configclass
class ObservationsCfg:
    """The observations have one group."""

    policy = PolicyCfg()


@configclass
class EventsCfg:
    """A reset puts the robot back, and the cube somewhere on a line across the table."""

    reset_scene = EventTermCfg(func=mdp.reset_scene_to_default, mode="reset")
    place_cube = EventTermCfg(
        func=mdp.reset_root_state_uniform,
        mode="reset",
        params={
            "asset_cfg": SceneEntityCfg("cube"),
            "pose_range": {"x": (-0.02, 0.02), "y": (-0.15, 0.15)},
            "velocity_range": {},
        },
    )


def hand_position(env: ManagerBasedRLEnv) -> torch.Tensor:
    """Return the position of the hand in each scene, [scenes, 3]."""
    return env.scene["robot"].data.root_pos_w.torch - env.scene.env_origins + mdp.joint_pos(env)[:, :3]


def cube_is_lifted(env: ManagerBasedRLEnv) -> torch.Tensor:
    """Tell for each scene whether the cube is in the air and between the fingers, and so not just thrown."""
    cube = mdp.root_pos_w(env, SceneEntityCfg("cube"))
    is_below_hand = (cube - hand_position(env))[:, :2].norm(dim=1) < CUBE_SIDE / 2
    is_gripped = mdp.joint_pos(env)[:, 3:].abs().sum(dim=1) < 0.02  # at 0, the fingers touch the cube
    return is_below_hand & is_gripped & (cube[:, 2] > LIFTED_HEIGHT)


@configclass
class TerminationsCfg:
    """An episode ends at its success, or when its time is up."""

    success = TerminationTermCfg(func=cube_is_lifted)
    time_out = TerminationTermCfg(func=mdp.time_out, time_out=True)


@configclass
class RewardsCfg:
    """A success earns 1, since Isaac Lab multiplies each weight by the step's 0.1 s."""

    success = RewardTermCfg(func=mdp.is_terminated, weight=10.0)


@configclass
class LiftCubeCfg(ManagerBasedRLEnvCfg):
    """The task runs at 10 Hz, for at most 20 steps."""

    scene = SceneCfg(num_envs=1, env_spacing=2.0)
    actions = ActionsCfg()
    observations = ObservationsCfg()
    events = EventsCfg()
    terminations = TerminationsCfg()
    rewards = RewardsCfg()
    decimation = 5
    episode_length_s = 2.0
    sim = sim_utils.SimulationCfg(
        dt=0.02,
        render_interval=5,
        physics=NewtonCfg(solver_cfg=MJWarpSolverCfg(integrator="implicitfast", njmax=150, nconmax=30)),
    )


def expert(env: ManagerBasedRLEnv) -> Iterator[torch.Tensor]:
    """Yield the actions, [scenes, 4], that move over the cube, descend, close the gripper and lift."""
    steps_closed = torch.zeros(env.num_envs, device=env.device)
    while True:
        hand = hand_position(env)
        offset = mdp.root_pos_w(env, SceneEntityCfg("cube")) - hand
        is_above = offset[:, :2].norm(dim=1) < 0.02
        closes = (steps_closed > 0) | (is_above & (hand[:, 2] < GRASP_HEIGHT + 0.01))
        lifts = steps_closed >= STEPS_TO_CLOSE
        height = torch.where(is_above & ~lifts, GRASP_HEIGHT, GANTRY_HEIGHT)
        offset[:, 2] = height - hand[:, 2]
        move = (offset / ACTION_SCALE).clamp(-1, 1)
        yield torch.column_stack([move, torch.where(closes, -1.0, 1.0)])
        steps_closed += closes


gymnasium.register(
    "LiftCube",
    entry_point="isaaclab.envs:ManagerBasedRLEnv",
    disable_env_checker=True,
    kwargs={"env_cfg_entry_point": LiftCubeCfg, "instruction": "lift the cube", "expert": expert},
)
