"""How fast a chunk of DROID's shape is sampled beside LeRobot's Cosmos3, and what speed costs in success.

`joint` is the same computation on both sides, with equal weights, steps, guidance, precision and threads.
`action_only` compares different computations: ours leaves out the future frames, which LeRobot cannot do.
LeRobot is timed compiled and not, and the faster counts. The model is that of `benchmarks.train`.

The cases `success` and `delay` run only if they are named. They need ManiSkill, and train the demo's
policy three times: as it is, for action-only sampling, and for real-time chunking too.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

import embodia
from benchmarks import acting_delay, train, train_sides
from embodia import checkpoints
from embodia.platform import devices

TIMED_CASES = ("action_only", "joint")
DEMO_CASES = ("success", "delay")
VARIANTS = {
    "action-only": {"policy.actions_see_future": False},
    "real-time": {"policy.actions_see_future": False, "policy.max_delay": acting_delay.LATENCY},
}


def median_seconds(sides, repeats):
    """The sides take turns, so that a change in the machine's load falls on all of them."""
    device = devices.current()
    warm_ups = 2 if devices.has_graphs(device) else 1  # the first compiles, and the second records a graph
    seconds = {name: [] for name in sides}
    for _ in range(warm_ups + repeats):
        for name, act in sides.items():
            start = time.perf_counter()
            act()
            devices.synchronize(device)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[warm_ups:]) for name, found in seconds.items()}


def compare_speed(cases, scratch, options):
    precision = "float32" if devices.current().type == "cpu" else "bfloat16"
    job, exported = train.prepare(scratch, "droid", 1, precision, options.layers, options.width)
    policy = job.recipe.policy
    print(
        f"{devices.current().type}, {precision}, {torch.get_num_threads()} threads; "
        f"{policy.sampling_steps} steps with a guidance of {policy.guidance:g}"
    )
    with redirect_stdout(sys.stderr):
        ours = {case: train_sides.our_chunk(job, action_only=case == "action_only") for case in cases}
        theirs = {
            "LeRobot": train_sides.their_chunk(job, exported, compiled=False),
            "LeRobot, compiled": train_sides.their_chunk(job, exported, compiled=True),
        }
        seconds = median_seconds(ours | theirs, options.repeats)
    print(f"{'side':<24}{'seconds':>9}")
    for side, found in seconds.items():
        print(f"{f'Embodia, {side}' if side in ours else side:<24}{found:>9.3f}")
    fastest = min(seconds[side] for side in theirs)
    return {case: round(fastest / seconds[case], 2) for case in cases}


def train_demo_policies(folder):
    """Return the last checkpoint of the demo's own training and of each of its variants, by name."""
    runs = {"demo": folder / "demo/train"}
    if not checkpoints.folders(runs["demo"]):
        embodia.run("demo", folder / "demo", overrides={"eval": None})
    for name, keys in VARIANTS.items():
        runs[name] = folder / name
        embodia.train("tiny", folder / "demo/ingest", runs[name], workers=2, overrides=keys)
    return {name: checkpoints.folders(run)[-1].resolve() for name, run in runs.items()}


def compare_success(policies, out, episodes):
    """All policies play the same seeds without a delay. The variants sample their actions alone."""
    summary = embodia.evaluate(
        list(policies.values()), "pushcube", out, episodes=episodes, overrides={"videos": 0}
    )
    by_path = {Path(score["checkpoint"]): score["successes"] for score in summary["scores"]}
    successes = {name: by_path[path] for name, path in policies.items()}
    print(f"{'policy':<14}{'successes':>10}")
    for name, count in successes.items():
        print(f"{name:<14}{f'{count}/{episodes}':>10}")
    return {"success": round(successes["action-only"] / max(successes["demo"], 1), 3)}


def main():
    cpu = devices.current().type == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=TIMED_CASES + DEMO_CASES, default=TIMED_CASES)
    parser.add_argument("--layers", type=int, default=3 if cpu else 6)
    parser.add_argument("--width", type=int, default=1024 if cpu else 4096)
    parser.add_argument("--repeats", type=int, default=3 if cpu else 10)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--folder", type=Path, help="keeps the demo's runs, and a repeat reuses them")
    options = parser.parse_args()
    timed = [case for case in TIMED_CASES if case in options.cases]
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["EMBODIA_HOME"] = str(Path(scratch, "home"))
        if timed:
            ratios |= compare_speed(timed, Path(scratch), options)
        if set(DEMO_CASES) & set(options.cases):
            folder = (options.folder or Path(scratch)).resolve()
            policies = train_demo_policies(folder)
            if "success" in options.cases:
                ratios |= compare_success(policies, folder / "success", options.episodes)
            if "delay" in options.cases:
                out = folder / "delay"
                ratios |= acting_delay.measure(policies["demo"], policies["real-time"], out, options.episodes)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
