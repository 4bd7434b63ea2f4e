"""`embodia eval` beside the usual loop, on 20 checkpoints of the tiny model and the same PushCube episodes.

The usual loop is one process with one environment that renders at every step. It has our exact reset, our
policy code, and our way of loading a checkpoint over the one before. Each side is timed as a whole command,
from its imports on; ours also starts Ray, records in MLflow and writes its report. Neither makes videos.

`per_core` and `machine` are for the same episodes with the same outcomes. `fast_short` is for those episodes
under the options that make them cheaper. Start-up is half of so short a command, so `fast` runs a suite's
usual 50 episodes with the options. It compares episodes for each second of a core, and counts our start-up
but not the loop's.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

TASK = "maniskill:PushCube-v1"
FIRST_SEED = 1_000_000
FAST_OPTIONS = ("end_at_success=true", "simulator.light_meshes=true", "simulator.rebuild=false")


class Side(NamedTuple):
    wall: float
    cpu: float
    outcomes: list  # each episode's success and steps


def make_checkpoints(folder, count, execute):
    """Train checkpoints that are a step apart. They solve next to nothing, so few episodes can end early."""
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
    clocks = []  # wall and CPU seconds at the end of each episode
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
            clocks.append((time.perf_counter(), time.process_time()))
    spent = min(last - first for first, last in zip(clocks[0], clocks[-1], strict=True))
    pace = spent / max(len(clocks) - 1, 1)
    (run.parent / "loop.json").write_text(json.dumps({"outcomes": outcomes, "pace": pace}))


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


def evaluate(run, out, episodes, *settings):
    """Time `embodia eval`, and return its wall and CPU seconds with each episode's outcome."""
    flags = ["--suite", "pushcube", "--episodes", episodes, "--seed", FIRST_SEED]
    for setting in ("videos=0", *settings):
        flags += ["--set", setting]
    wall, cpu = timed("embodia", "eval", run, "--out", out, *flags)
    rows = map(json.loads, (out / "episodes.jsonl").read_text().splitlines())
    return Side(wall, cpu, [[row["success"], row["steps"]] for row in rows])


def report(usual, usual_pace, ours, short, fast):
    """Print the sides and the ratios. `usual_pace` is the loop's seconds an episode, without its start-up."""
    pairs = list(zip(usual.outcomes, ours.outcomes, strict=True))
    same = sum(theirs == mine for theirs, mine in pairs)
    solved = sum(success for success, _ in usual.outcomes)
    print(f"{len(pairs)} episodes, {same} with the same outcome on both sides, on {os.cpu_count()} cores")
    print(f"The usual loop solves {solved}, and takes {usual_pace:.2f} s an episode after its start-up.")
    print(f"The options: {', '.join(FAST_OPTIONS)}")
    print(f"{'side':<28}{'episodes':>9}{'wall s':>9}{'CPU s':>9}")
    with_options = "embodia eval, with options"
    sides = [("usual loop", usual), ("embodia eval", ours), (with_options, short), (with_options, fast)]
    for name, side in sides:
        print(f"{name:<28}{len(side.outcomes):>9}{side.wall:>9.1f}{side.cpu:>9.1f}")
    one_core = min(usual.wall, usual.cpu)  # the loop's idle threads spin, so it is charged no more
    ratios = {
        "per_core": one_core / ours.cpu,
        "machine": usual.wall / ours.wall,
        "fast_short": one_core / short.cpu,
        "fast": usual_pace * len(fast.outcomes) / fast.cpu,
    }
    print(json.dumps({"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}))
    if same < len(pairs):
        sys.exit(f"{len(pairs) - same} outcomes differ between the sides.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=20)
    parser.add_argument("--episodes", type=int, default=10, help="for each checkpoint")
    parser.add_argument("--fast-episodes", type=int, default=50, help="for each checkpoint, in `fast`")
    parser.add_argument("--execute", type=int, default=8, help="actions taken of each chunk of 8")
    parser.add_argument("--part", choices=["checkpoints", "loop"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for another run")
    given = parser.parse_args()
    if given.part == "checkpoints":
        return make_checkpoints(given.folder, given.checkpoints, given.execute)
    if given.part == "loop":
        return usual_loop(given.folder / "run", given.episodes)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = (given.folder or scratch).resolve()
        run = folder / "run"
        os.environ["EMBODIA_HOME"] = str(scratch / "home")
        part = ["benchmarks.eval", *sys.argv[1:], "--folder", folder, "--part"]
        if not run.exists():
            timed(*part, "checkpoints")
        ours = evaluate(run, scratch / "ours", given.episodes)
        short = evaluate(run, scratch / "short", given.episodes, *FAST_OPTIONS)
        fast = evaluate(run, scratch / "fast", given.fast_episodes, *FAST_OPTIONS)
        wall, cpu = timed(*part, "loop")
        loop = json.loads((folder / "loop.json").read_text())
    report(Side(wall, cpu, loop["outcomes"]), loop["pace"], ours, short, fast)


if __name__ == "__main__":
    main()
