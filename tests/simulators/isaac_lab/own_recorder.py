"""Records one episode of the example with nothing but Isaac Lab. Run it in its Python, with FOLDER SEED."""

import sys

import gymnasium
from isaaclab.app import launch_simulation
from isaaclab.envs.mdp.recorders.recorders_cfg import ActionStateRecorderManagerCfg
from isaaclab_tasks.utils import parse_env_cfg

from examples.isaac_lab.lift_cube import expert

cfg = parse_env_cfg("LiftCube", device="cpu", num_envs=1)
cfg.recorders = ActionStateRecorderManagerCfg(dataset_export_dir_path=sys.argv[1])
with launch_simulation(cfg):
    env = gymnasium.make("LiftCube", cfg=cfg).unwrapped
    env.reset(seed=int(sys.argv[2]))
    for action in expert(env):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break
    env.recorder_manager.close()
