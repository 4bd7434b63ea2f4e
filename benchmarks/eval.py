"""`embodia eval` beside the usual loop, on 20 checkpoints of the tiny model and the same PushCube episodes.

The usual loop is one process with one environment that renders at every step. It has our exact reset, our
policy code, and our way of loading a checkpoint over the one before. Each side is timed as a whole command,
from its imports on; ours also starts Ray, records in MLflow and writes its report. Neither makes videos.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

TASK, FIRST_SEED = "maniskill:PushCube-v1", 1_000_000


def make_checkpoints(folder, count, execute):
    """A step apart. Every episode runs to its limit, so how well they do changes no time."""
    import torch.distributed as dist

    from embodia import simulators
    from embodia.datasets.dataset import Dataset
    from embodia.platform import devices
    from embodia.platform.config import settings
    from embodia.stages.train.stage import plan_job
    from embodia.training import loop
    from embodia.training.recipe import Recipe
    from tests import robots

    data = robots.make_dataset(folder / "data", simulators.create(TASK).embodiment, 4, 24, (128, 128))
    keys = {"steps": count, "save_every": 1, "save_untrained": False, "batch": 2, "compile": False}
    recipe = settings.load("recipe", "tiny", Recipe, keys | {"policy.execute": execute})
    backend = dist.get_default_backend_for_device(devices.current())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    (folder / "run").mkdir(parents=True)
    loop.train(plan_job(recipe, [Dataset(data)], folder / "run"))


def usual_loop(run, episodes):
    from embodia import simulators
    from embodia.checkpoints import loading
    from embodia.checkpoints.resolve import resolve
    from embodia.embodiment import Observation, Situation

    simulator, holder, outcomes = simulators.create(TASK), loading.PolicyCache(), []
    env = simulator._make(obs_mode="rgb")
    for checkpoint in resolve(str(run)):
        policy = holder.load(checkpoint)
        for seed in range(FIRST_SEED, FIRST_SEED + episodes):
            seen, _ = env.reset(seed=seed, options={"reconfigure": True})
            plan, step, success, late = [], 0, False, False
            while not late:
                if not plan:
                    pictures = {
                        name: one["rgb"][0].cpu().numpy() for name, one in seen["sensor_data"].items()
                    }
                    now = Observation(pictures, seen["agent"]["qpos"][0].cpu().numpy())
                    plan = list(policy.act(0, [Situation(simulator.instructions[0], [now], seed, step)])[0])
                seen, _, _, late, info = env.step(plan.pop(0))
                step, success = step + 1, success or bool(info["success"])
            outcomes.append((success, step))
    (run.parent / "loop.json").write_text(json.dumps(outcomes))


def timed(*arguments):
    """Wall and CPU seconds of a command with all its descendants, which Ray does not all wait for."""
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    command, others = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=sys.stderr), {}
    while command.poll() is None:
        try:
            others |= {
                process: sum(process.cpu_times()[:2]) for process in [command, *command.children(True)]
            }
        except psutil.Error:
            continue
        time.sleep(0.25)
    if command.returncode:
        sys.exit(f"{arguments[0]} failed.")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    waited_for = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return wall, max(waited_for, sum(others.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=20)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--execute", type=int, default=8, help="actions taken of each chunk of 8")
    parser.add_argument("--part", choices=["checkpoints", "loop"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for another run")
    given = parser.parse_args()
    if given.part == "checkpoints":
        return make_checkpoints(given.folder, given.checkpoints, given.execute)
    if given.part == "loop":
        return usual_loop(given.folder / "run", given.episodes)
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = (given.folder or Path(scratch)).resolve(), Path(scratch, "out")
        os.environ["EMBODIA_HOME"] = str(Path(scratch, "home"))
        part = ["benchmarks.eval", *sys.argv[1:], "--folder", folder, "--part"]
        if not (folder / "run").exists():
            timed(*part, "checkpoints")
        flags = [
            "--suite",
            "pushcube",
            "--episodes",
            given.episodes,
            "--seed",
            FIRST_SEED,
            "--set",
            "videos=0",
        ]
        ours = timed("embodia", "eval", folder / "run", "--out", out, *flags)
        usual = timed(*part, "loop")
        rows = map(json.loads, (out / "episodes.jsonl").read_text().splitlines())
        outcomes = np.array([(row["success"], row["steps"]) for row in rows])
        same = (outcomes == json.loads((folder / "loop.json").read_text())).all(axis=1)
    print(
        f"{len(same)} episodes, {same.sum()} with the same outcome on both sides, on {os.cpu_count()} cores"
    )
    print(f"{'side':<14}{'wall s':>9}{'CPU s':>9}")
    for name, (wall, cpu) in {"usual loop": usual, "embodia eval": ours}.items():
        print(f"{name:<14}{wall:>9.1f}{cpu:>9.1f}")
    # The loop's idle threads spin, so it is charged no more than one core.
    ratios = {"per_core": min(usual) / ours[1], "machine": usual[0] / ours[0]}
    print(json.dumps({"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}))


if __name__ == "__main__":
    main()
