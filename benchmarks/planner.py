"""A fine-tuned SmolVLM-256M above a tiny policy, in a task of two steps that only the picture tells.

The pipeline `buttons` records PressButtons, and trains one policy on both the subtasks and the whole task.
The parts are:

  accuracy  Fine-tunes the planner on the same data set, and scores it on held-out episodes.
  tuned     The policy's success under that planner.
  true      Its success under the simulator's true subtasks, which are asked for just as often.
  none      Its success without a planner, when it is told the whole task.
  stuck     Its success when it is always told the same subtask. This shows whether it heeds the text at all.
  no-camera The parts true, none and tuned again, for a policy that is trained without its camera. That one
            cannot read the card for itself, so its success depends on the planner.

All successes are on the same seeds, which no demonstration used. The last checkpoints are scored.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path

from benchmarks.reinforce import embodia, sets
from embodia.platform.storage.files import read_json

SUITE = "buttons"
INTERVAL = 0.3  # seconds from one question to the next, which is six steps
PLANNER_KEYS = [
    "policy.picture_size=256",
    "batch=4",
    "steps=80",
    "data.held_out=0.2",
    "held_out_windows=100",
    f"objective.lag_seconds={INTERVAL}",
    "objective.done_seconds=0",  # a recording stops before its last press, so no frame shows the task done
]
SUBTASKS_FROM = {
    "tuned": "the tuned planner",
    "true": "the simulator",
    "none": "no planner",
    "stuck": "one fixed text",
}
NO_CAMERA_KEYS = [
    "model=tiny",
    "policy.robot={cameras: [], canvas: [32, 32]}",
    "data.subtasks=0.5",
    "batch=32",
    "steps=800",
    "save_untrained=false",
]
PARTS = ("accuracy", *SUBTASKS_FROM, "no-camera")


def blind_accuracy(questions):
    """Return the most that any planner could get right without the pictures.

    That planner gives, for each goal and history, the answer that is most often right among these questions.
    """
    answers = defaultdict(Counter)
    for question in questions:
        answers[question["goal"], *question["so_far"]][question["expected"]] += 1
    return sum(max(counts.values()) for counts in answers.values()) / len(questions)


class Benchmark:
    """This class runs the parts. Each command finds what it has finished in the folder, and goes on."""

    def __init__(self, given, folder):
        self.given = given
        self.folder = folder

    @cached_property
    def policy(self):
        """The policy's run, once its data is recorded and it is trained."""
        keys = sets(["eval=null", *self.given.set_pipeline])
        return Path(embodia("run", "buttons", "--out", self.folder / "buttons", *keys)["ranking"][0]["run"])

    def _train(self, recipe, run, keys):
        data = self.policy.parent / "ingest"
        return embodia("train", recipe, "--data", data, "--out", run, "--workers", 1, *sets(keys))

    @cached_property
    def planner(self):
        """The planner's run, once it is trained, and the summary of that run."""
        run = self.folder / "planner"
        return run, self._train("planner", run, [*PLANNER_KEYS, *self.given.set])

    def accuracy(self):
        run, summary = self.planner
        questions = read_json(run / "answers" / f"step-{summary['step']:08d}.json")["answers"]
        shares = {
            "accuracy": summary["accuracy"],
            "untuned_accuracy": summary["untuned_accuracy"],
            "blind_accuracy": blind_accuracy(questions),
        }
        episodes = len({question["episode"] for question in questions})
        lines = [
            f"Right answers to {len(questions)} questions from {episodes} held-out episodes",
            f"{'planner':<20}{'accuracy':>9}",
        ]
        for name, share in zip(("tuned", "untuned", "blind, at best"), shares.values(), strict=True):
            lines.append(f"{name:<20}{share:>9.0%}")
        return lines, shares

    def without_camera(self):
        run = self.folder / "no-camera"
        self._train("tiny-grasp", run, NO_CAMERA_KEYS)
        return self.success("the policy without a camera", run, ["true", "none", "tuned"], "_no_camera")

    def success(self, title, run, parts, suffix=""):
        lines = [
            f"Success of {title} on the same {self.given.episodes} unseen seeds",
            f"{'subtasks from':<20}{'solved':>9}{'success':>9}{'95% interval':>15}",
        ]
        shares = {}
        for part in parts:
            score = self._evaluate(run, part, self.folder / f"scores-{part}{suffix}")["scores"][0]
            share = shares[f"success_{part}{suffix}"] = score["successes"] / score["episodes"]
            interval = " to ".join(f"{end:.0%}" for end in score["ci95"])
            lines.append(f"{SUBTASKS_FROM[part]:<20}{score['successes']:>9}{share:>9.0%}{interval:>15}")
        return lines, shares

    def _evaluate(self, run, part, out):
        flags = ["--out", out, "--episodes", self.given.episodes]
        if part == "stuck":
            flags += ["--set", "simulator.instruction=Press the red button"]
        elif part != "none":
            planner = self.planner[0] if part == "tuned" else "simulator"
            flags += ["--planner", planner, "--set", f"planner.interval={INTERVAL}"]
        if self.given.workers:
            flags += ["--workers", self.given.workers]
        last_checkpoint = max((run / "checkpoints").glob("step-*"))
        return embodia("eval", last_checkpoint, "--suite", SUITE, *flags)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="by default, all")
    parser.add_argument("--folder", type=Path, help="keeps what is finished, so that a repeat goes on")
    parser.add_argument("--episodes", type=int, default=50, help="unseen seeds for each success")
    parser.add_argument("--workers", type=int, help="of each evaluation")
    for flag, what in {"--set": "the planner's recipe", "--set-pipeline": "the pipeline `buttons`"}.items():
        parser.add_argument(flag, action="append", default=[], metavar="KEY=VALUE", help=f"changes {what}")
    return parser.parse_args()


def main():
    given = parse_arguments()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.folder or Path(scratch)).resolve()
        os.environ["EMBODIA_HOME"] = str(folder / "home")
        benchmark = Benchmark(given, folder)
        results = [benchmark.accuracy()] if "accuracy" in given.parts else []
        closed_loop = [part for part in SUBTASKS_FROM if part in given.parts]
        if closed_loop:
            results.append(benchmark.success("the policy", benchmark.policy, closed_loop))
        if "no-camera" in given.parts:
            results.append(benchmark.without_camera())
    for lines, _ in results:
        print("\n".join(lines), end="\n\n")
    print(f"This command took {(time.perf_counter() - began) / 60:.1f} minutes.")
    ratios = {name: round(share, 3) for _, shares in results for name, share in shares.items()}
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
