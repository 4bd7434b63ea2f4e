"""How well `eval --data` predicts success in the simulator, over twelve checkpoints of the demo's training.

A ratio is Spearman's rank correlation between a checkpoint's action error and its success rate. It is -1 if
the two rank the checkpoints alike, and 0 if the error says nothing about success.
"""

import argparse
import json
import tempfile
from pathlib import Path

from scipy.stats import spearmanr

import embodia

SAVE_EVERY = 50
STEPS = (0, 50, 100, 150, 200, 250, 300, 400, 500, 600, 900, 1200)  # most are early, where success varies


def train(folder):
    """Run the demo without its suite, and return the checkpoints to score."""
    embodia.run("demo", folder, overrides={"train.set.save_every": SAVE_EVERY, "eval": None})
    saved = sorted((folder / "train/checkpoints").glob("step-*"))
    return [saved[step // SAVE_EVERY] for step in STEPS]


def by_step(summary):
    return {score["step"]: score for score in summary["scores"]}


def report(offline, simulated):
    print(f"{'step':>6}{'action error':>14}{'successes':>11}")
    for step in STEPS:
        successes = "{successes}/{episodes}".format(**simulated[step])
        print(f"{step:>6}{offline[step]['action_error']:>14.4f}{successes:>11}")
    ratios = {}
    for case, steps in {"all": STEPS, "trained": STEPS[1:]}.items():
        errors = [offline[step]["action_error"] for step in steps]
        successes = [simulated[step]["successes"] for step in steps]
        ratios[case] = round(float(spearmanr(errors, successes).statistic), 2)
        print(f"The rank correlation over {case} checkpoints ({len(steps)}) is {ratios[case]}.")
    print(json.dumps({"ratios": ratios}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the run and its scores, and a repeat reuses them")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.folder or Path(scratch)
        checkpoints = train(folder / "demo")
        offline = embodia.evaluate(checkpoints, data=folder / "demo/ingest", out=folder / "offline")
        simulated = embodia.evaluate(checkpoints, "pushcube", folder / "simulator", overrides={"videos": 0})
    report(by_step(offline), by_step(simulated))


if __name__ == "__main__":
    main()
