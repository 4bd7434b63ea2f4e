"""These tasks are the example as other people would have written it. They run in Isaac Lab's Python."""

import gymnasium
from isaaclab.controllers import DifferentialIKControllerCfg
from isaaclab.envs import mdp
from isaaclab.managers import EventTermCfg, SceneEntityCfg
from isaaclab.utils import configclass
from isaaclab.visualizers import VisualizerCfg

from examples.isaac_lab.lift_cube import LiftCubeCfg


@configclass
class ForLearningFromStateCfg(LiftCubeCfg):
    """As in most of Isaac Lab's own tasks: no camera, one flat observation, random masses, joint targets."""

    def __post_init__(self):
        self.scene.camera = None
        self.observations.policy.front = None
        self.observations.policy.concatenate_terms = True
        self.observations.policy.joint_pos.func = mdp.joint_pos_rel
        self.observations.policy.joint_pos.params = {
            "asset_cfg": SceneEntityCfg("robot", joint_ids=[0, 1, 2])
        }
        self.actions.hand = mdp.JointPositionActionCfg(
            asset_name="robot", joint_names=["slide_.*"], scale=0.1
        )
        self.events.mass = EventTermCfg(
            func=mdp.randomize_rigid_body_mass,
            mode="startup",
            params={
                "asset_cfg": SceneEntityCfg("cube"),
                "mass_distribution_params": (0.5, 2),
                "operation": "scale",
            },
        )
        self.terminations.success = None
        self.rewards = None
        self.sim.default_visualizer_cfg = VisualizerCfg(eye=(0.6, 0, 0.4), lookat=(0, 0, 0.05))


@configclass
class BrokenCfg(LiftCubeCfg):
    def __post_init__(self):
        self.actions.hand.controller = DifferentialIKControllerCfg(colour="red")


for name, cfg in {"FromState": ForLearningFromStateCfg, "Broken": BrokenCfg}.items():
    gymnasium.register(name, "isaaclab.envs:ManagerBasedRLEnv", kwargs={"env_cfg_entry_point": cfg})
