"""A scripted demonstration, made with LeRobot's wrapper of LIBERO and written in LIBERO's own layout."""

import json
from dataclasses import dataclass, field

import h5py
import numpy as np

SUITE = "libero_goal"
NUMBER = 6
NAME = "put_the_cream_cheese_in_the_bowl"
SIZE = 128
OPEN, CLOSED = -1, 1


@dataclass
class Demonstration:
    model: str
    observations: list  # LeRobot's, one more than the actions
    states: list = field(default_factory=list)  # MuJoCo's, before each action
    actions: list = field(default_factory=list)
    rewards: list = field(default_factory=list)
    successes: list = field(default_factory=list)


def lerobots_environment(suite, number, start_state, size=SIZE):
    from lerobot.sim.integrations import libero

    options = {"obs_type": "pixels_agent_pos", "observation_width": size, "observation_height": size}
    options |= {"init_states": False} if start_state is None else {"episode_index": start_state}
    return libero.LiberoEnv(libero._get_suite(suite), number, suite, **options)


def script(env):
    """Each action is chosen after the one before was taken, from the true poses."""

    def position(name):
        return env.sim.data.body_xpos[env.obj_body_id[name]].copy()

    def move(target, grip, steps):
        for _ in range(steps):
            hand = env.sim.data.site_xpos[env.robots[0].eef_site_id]
            yield np.array([*np.clip(15 * (target - hand), -1, 1), 0, 0, 0, grip], np.float32)

    cheese = position("cream_cheese_1")
    bowl = position("akita_black_bowl_1")
    yield np.array([0, 0, 0, 0.02, -0.02, 0.05, OPEN], np.float32)
    yield from move(np.add(cheese, [0, 0, 0.08]), OPEN, 22)
    yield from move(cheese, OPEN, 16)
    yield from move(cheese, CLOSED, 10)
    yield from move(np.add(cheese, [0, 0, 0.12]), CLOSED, 12)
    yield from move(np.add(bowl, [0, 0, 0.12]), CLOSED, 20)
    yield from move(np.add(bowl, [0, 0, 0.06]), CLOSED, 10)
    yield from move(np.add(bowl, [0, 0, 0.06]), OPEN, 15)


def demonstrate(seed):
    """It ends at its first success."""
    from lerobot.sim.integrations.libero import canonical_observation

    theirs = lerobots_environment(SUITE, NUMBER, seed)
    first, _ = theirs.reset(seed=seed)
    env = theirs._env.env
    shown = Demonstration(env.sim.model.get_xml(), [canonical_observation(first)])
    for action in script(env):
        shown.states.append(env.sim.get_state().flatten())
        observation, reward, ended, _, info = theirs.step(action)
        shown.observations.append(canonical_observation(observation))
        shown.actions.append(action)
        shown.rewards.append(reward)
        shown.successes.append(info["is_success"])
        if ended:
            break
    theirs.close()
    return shown


def write(shown, folder):
    """As LIBERO's create_dataset.py does: pictures as rendered, and each observation after its action."""
    after = shown.observations[1:]
    states = np.array([observation["observation.state"] for observation in after])
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / f"{NAME}_demo.hdf5", "w") as file:
        data = file.create_group("data")
        data.attrs["bddl_file_name"] = f"libero/libero/bddl_files/{SUITE}/{NAME}.bddl"
        data.attrs["env_args"] = json.dumps(
            {"type": 1, "env_kwargs": {"robots": ["Panda"], "control_freq": 20}}
        )
        data.attrs["macros_image_convention"] = "opengl"
        data.attrs["problem_info"] = json.dumps({"language_instruction": NAME.replace("_", " ")})
        demo = data.create_group("demo_0")
        demo.attrs.update(model_file=shown.model, init_state=shown.states[0], num_samples=len(after))
        demo["actions"] = np.array(shown.actions, float)
        demo["states"] = shown.states
        demo["rewards"] = demo["dones"] = np.array(shown.successes, np.uint8)
        demo["obs/ee_pos"], demo["obs/ee_ori"], demo["obs/gripper_states"] = np.split(states, [3, 6], axis=1)
        for camera, key in (("agentview", "image"), ("eye_in_hand", "image2")):
            demo[f"obs/{camera}_rgb"] = [one[f"observation.images.{key}"][::-1, ::-1] for one in after]
