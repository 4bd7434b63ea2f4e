"""`embodia augment --mode background` on PushCube: the same training with and without new backgrounds.

Both sides train the same recipe for the same steps, once for each training seed. Each run's last checkpoint
plays the same unseen scenes, as recorded (`nominal`) and with other colours (`colour`). A ratio is the
successes with new backgrounds over those without, summed over the training seeds.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import embodia
from embodia.eval import statistics
from embodia.platform import cluster
from embodia.platform.config.settings import parse_overrides

TASK = "maniskill:PushCube-v1"
VARIATIONS = ["nominal", "colour"]
SAVE_EVERY = 100  # steps, so that an interrupted run goes on
LIGHT_MESHES = {"simulator.light_meshes": True}  # in the recordings and the scores alike
CHEAP_EPISODES = LIGHT_MESHES | {"simulator.rebuild": False, "end_at_success": True, "videos": 0}


def make_data(given, folder):
    """Record and augment, and return the data sets of each side."""
    embodia.record(TASK, folder / "record", episodes=given.demonstrations, overrides=LIGHT_MESHES)
    embodia.ingest(folder / "record", folder / "ingest")
    made = embodia.augment(
        folder / "ingest", folder / "augment", mode="background", copies=given.copies, overrides=LIGHT_MESHES
    )
    print(f"{made['episodes']} copies were made, and {len(made['rejected'])} demonstrations set aside.")
    return {"without": [folder / "ingest"], "with": [folder / "ingest", folder / "augment"]}


def train(given, data, out, seed):
    """Return the last checkpoint of one run."""
    keys = parse_overrides(given.set) | {"seed": seed}
    if len(data) > 1:
        keys["data.weights"] = given.weights
    run = embodia.train(
        given.recipe, data, out, steps=given.steps, save_every=SAVE_EVERY, workers=1, overrides=keys
    )
    return run["checkpoints"][-1]


def play(given, checkpoints, out, variations):
    """Return whether each scene was solved, by checkpoint and variation, in the order of the seeds."""
    keys = CHEAP_EPISODES | {"variations": variations}
    embodia.evaluate(checkpoints, "pushcube", out, episodes=given.episodes, overrides=keys)
    rows = map(json.loads, (out / "episodes.jsonl").read_text().splitlines())
    solved = {}
    for row in sorted(rows, key=lambda row: row["seed"]):
        solved.setdefault((row["checkpoint"], row["variation"]), []).append(int(row["success"]))
    return {key: outcomes[: given.episodes] for key, outcomes in solved.items()}


def compare(variation, label, plain_runs, augmented_runs):
    """Print a row, and return its ratio and p. The test counts a scene once, however many runs play it."""
    plain, augmented = (
        [sum(scene) for scene in zip(*runs, strict=True)] for runs in (plain_runs, augmented_runs)
    )
    p = statistics.paired_p([after - before for before, after in zip(plain, augmented, strict=True)])
    ratio = sum(augmented) / max(sum(plain), 1)
    played = len(plain) * len(plain_runs)
    scores = "".join(f"{sum(side)}/{played}".rjust(10) for side in (plain, augmented))
    print(f"{variation:<11}{label:<15}{scores}{ratio:>8.2f}{p:>10.2g}")
    return round(ratio, 3), p


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="keeps what is finished, so that a repeat goes on")
    parser.add_argument("--recipe", default="act")
    parser.add_argument("--steps", type=int, default=2000, help="of each run")
    parser.add_argument("--seeds", type=int, default=2, help="training seeds of each side")
    parser.add_argument("--demonstrations", type=int, default=200)
    parser.add_argument("--copies", type=int, default=8, help="of each demonstration")
    parser.add_argument("--weights", type=int, nargs=2, default=[1, 1], help="of originals and of copies")
    parser.add_argument("--episodes", type=int, default=100, help="scenes for each run and variation")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the recipe")
    return parser.parse_args()


def main():
    given = parse_arguments()
    seeds = range(given.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.folder or Path(scratch)).resolve()
        os.environ["EMBODIA_HOME"] = str(folder / "home")
        with cluster.as_guest():  # all commands share one Ray cluster
            sides = make_data(given, folder)
            last = {
                (side, seed): train(given, data, folder / f"{side}-{seed}", seed)
                for seed in seeds
                for side, data in sides.items()
            }
            solved = play(given, list(last.values()), folder / "eval", VARIATIONS)

    print(f"{'variation':<11}{'training seed':<15}{'without':>10}{'with':>10}{'ratio':>8}{'p':>10}")
    ratios, p_values = {}, {}
    for variation in VARIATIONS:
        plain, augmented = ([solved[last[side, seed], variation] for seed in seeds] for side in sides)
        for seed in seeds:
            compare(variation, seed, [plain[seed]], [augmented[seed]])
        ratios[variation], p_values[variation] = compare(variation, "all", plain, augmented)
    print(json.dumps({"ratios": ratios, "p": p_values}))


if __name__ == "__main__":
    main()
