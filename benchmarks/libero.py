"""The cost of a LIBERO episode, beside LeRobot's wrapper. It needs `make libero`.

Both sides take the same actions, and a policy would look at every 16th step. A ratio is LeRobot's CPU seconds
over ours. Building the scene for the first time is left out on both sides.
"""

import argparse
import json
import time
from contextlib import closing

import numpy as np

from embodia import simulators
from embodia.simulators.libero import installation

SUITE = "libero_10"
CHUNK = 16


def ours(task, actions):
    """Return the CPU seconds of a reset, and of a step with its share of the pictures."""
    with closing(simulators.create(f"libero:{SUITE}/{task}")) as simulator:
        simulator.setup()
        simulator.start([1], "nominal").step([0], actions[:1])  # robosuite compiles on first use
        began = time.process_time()
        scenes = simulator.start([0], "nominal")
        started = time.process_time()
        for step, action in enumerate(actions):
            if step % CHUNK == 0:
                scenes.observe([0])
            scenes.step([0], action[None])
        return {"reset": started - began, "step": (time.process_time() - started) / len(actions)}


def lerobot(task, actions):
    """Return what `ours` does, for LeRobot's wrapper with its defaults."""
    from lerobot.sim.integrations import libero

    with closing(libero.LiberoEnv(libero._get_suite(SUITE), task, SUITE, obs_type="pixels_agent_pos")) as env:
        env.render()  # it builds the scene
        began = time.process_time()
        env.reset(seed=0)
        started = time.process_time()
        for action in actions:
            env.step(action)
        return {"reset": started - began, "step": (time.process_time() - started) / len(actions)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", type=int, default=2, help=f"its number in {SUITE}")
    parser.add_argument("--steps", type=int, default=3 * CHUNK)
    asked = parser.parse_args()
    installation.load()
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, (asked.steps, 7)).astype(np.float32)
    our_seconds = ours(asked.task, actions)
    their_seconds = lerobot(asked.task, actions)
    print(f"{'':<8}{'Embodia':>10}{'LeRobot':>10}")
    for case, seconds in our_seconds.items():
        print(f"{case:<8}{seconds:>10.3f}{their_seconds[case]:>10.3f}")
    ratios = {case: round(their_seconds[case] / seconds, 1) for case, seconds in our_seconds.items()}
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
