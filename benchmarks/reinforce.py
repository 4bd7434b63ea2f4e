"""`embodia reinforce` on PushCube: the demo's policy meets an arm with a steady bias, and practises.

The parts are:

  ppo         Three training seeds of `tiny-ppo`. Each one's last checkpoint is scored, and none is chosen.
  grpo        One run of `tiny-grpo`, with its curve.
  throughput  Episodes a second, beside a plain loop: one process that plays one environment, episode by
              episode, and then updates. It has our simulator options, renders only when it must, and takes
              the same update, so only the system differs.
  few         PPO without any bias, for a policy that was trained on few demonstrations. It runs on request.

Scores are without noise, on seeds that neither the demonstrations, nor practice, nor its evaluations used.
The starting policy is scored with the sampling settings of practice, so that only its weights differ.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from embodia.checkpoints.resolve import resolve_stored
from embodia.platform.storage.files import Journal, read_json, write_json
from embodia.policies import inference
from embodia.training.job import EVENTS, METRICS
from embodia.training.on_policy.job import evaluations

PARTS = ("ppo", "grpo", "throughput", "few")
SUITE = "pushcube-bias"
FIRST_UNSEEN_SEED = 2_000_000
WITHOUT_EVALUATIONS = ["--set", "rollout.eval_episodes=0"]
PLAIN_LOOP = ["--rollout-workers", 0, "--set", "rollout.block=1", "--set", "rollout.overlap=false"]


def embodia(*words):
    """Run a command in a process of its own, and return what it prints with --json."""
    command = [sys.executable, "-m", "embodia", *map(str, words), "--json"]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode:
        sys.exit(f"embodia {words[0]} failed.")
    return json.loads(finished.stdout)


def sets(assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


class Benchmark:
    """This class runs the parts, and keeps each finished run in its folder."""

    def __init__(self, given, folder):
        self.given = given
        self.folder = folder

    def demo(self, *assignments):
        """Record and train as the demo does, and return the run."""
        keys = sets(["eval=null", *assignments, *self.given.set_demo])
        return embodia("run", "demo", "--out", self.folder / "demo", *keys)["ranking"][0]["run"]

    def practise(self, name, recipe, start, *flags):
        """Return a run's summary and wall time. An unfinished one starts again, to be timed whole."""
        out = self.folder / name
        kept = self.folder / f"{name}.json"
        words = [recipe, "--model", start, "--suite", SUITE, "--out", out, *flags, *sets(self.given.set)]
        words = list(map(str, words))
        if not kept.exists() or read_json(kept)["words"] != words:
            shutil.rmtree(out, ignore_errors=True)
            began = time.perf_counter()
            summary = embodia("reinforce", *words)
            write_json(kept, summary | {"out": str(out), "words": words, "wall": time.perf_counter() - began})
        return read_json(kept)

    def score(self, name, start, runs, *flags):
        """Return the share of unseen seeds that the start solves, and those of each run's last checkpoint."""
        policies = [resolve_stored(str(start)), *(resolve_stored(run["out"]) for run in runs)]
        sampling = inference.inference_values(policies[-1].spec.kind)
        keys = sets(["videos=0", *(f"{key}={json.dumps(value)}" for key, value in sampling.items())])
        seeds = ["--episodes", self.given.episodes, "--seed", FIRST_UNSEEN_SEED]
        names = [policy.name for policy in policies]
        verdict = embodia(
            "eval", *names, "--suite", SUITE, "--out", self.folder / name, *seeds, *keys, *flags
        )
        rates = {score["checkpoint"]: score["successes"] / score["episodes"] for score in verdict["scores"]}
        return rates[names[0]], [rates[name] for name in names[1:]]

    def ppo(self, start):
        runs = [
            self.practise(f"ppo-{seed}", "tiny-ppo", start, "--set", f"seed={seed}", *WITHOUT_EVALUATIONS)
            for seed in range(self.given.seeds)
        ]
        before, afters = self.score("scores", start, runs)
        lines = self._table("PPO on the biased arm", runs, before, afters)
        return lines, {"success_before": before, "success_after": median(afters)}

    def grpo(self, start):
        run = self.practise("grpo", "tiny-grpo", start)
        rounds = rounds_of(run)
        lines = [
            f"GRPO on the biased arm, in {run['wall']:.0f} s, scored on the suite's own seeds",
            f"{'step':>6}{'episodes':>10}{'success':>9}",
        ]
        for step, success in sorted(evaluations(Journal(Path(run["out"], EVENTS))).items()):
            episodes = max((row["episodes"] for row in rounds if row["step"] <= step), default=0)
            lines.append(f"{step:>6}{episodes:>10}{success:>9.0%}")
        lines.append("With noise, in each round: " + " ".join(f"{row['success']:.0%}" for row in rounds))
        return lines, {}

    def throughput(self, start):
        flags = ["--steps", self.given.throughput_steps, *WITHOUT_EVALUATIONS]
        sides = {
            "plain loop": self.practise("plain-loop", "tiny-ppo", start, *flags, *PLAIN_LOOP),
            "embodia reinforce": self.practise("throughput", "tiny-ppo", start, *flags),
        }
        speeds = {name: speeds_of(run) for name, run in sides.items()}
        lines = [
            f"Throughput on {len(os.sched_getaffinity(0))} cores, without the start-up",
            f"{'side':<20}{'episodes/s':>12}{'simulator steps/s':>19}{'updates/s':>11}{'wall s':>9}",
        ]
        for name, (episodes, steps, updates) in speeds.items():
            wall = sides[name]["wall"]
            lines.append(f"{name:<20}{episodes:>12.2f}{steps:>19.1f}{updates:>11.2f}{wall:>9.0f}")
        # Episodes shorten as the policy improves, so their steps are the fair count.
        return lines, {"throughput": speeds["embodia reinforce"][1] / speeds["plain loop"][1]}

    def few(self):
        start = self.demo(f"data.pushcube.limit={self.given.demonstrations}")
        unbiased = "variations=[nominal]"
        run = self.practise("few", "tiny-ppo", start, "--set", f"suite.{unbiased}", *WITHOUT_EVALUATIONS)
        before, afters = self.score("scores-few", start, [run], "--set", unbiased)
        lines = self._table(f"PPO from {self.given.demonstrations} demonstrations", [run], before, afters)
        return lines, {"few_before": before, "few_after": afters[0]}

    def _table(self, title, runs, before, afters):
        lines = [
            f"{title}, scored on {self.given.episodes} unseen seeds",
            f"{'seed':>6}{'episodes':>10}{'before':>9}{'after':>9}{'wall s':>9}",
        ]
        for seed, (run, after) in enumerate(zip(runs, afters, strict=True)):
            lines.append(f"{seed:>6}{run['episodes']:>10}{before:>9.1%}{after:>9.1%}{run['wall']:>9.0f}")
        return lines


def rounds_of(run):
    """Return the metrics of each round's first optimizer step."""
    return [row for row in Journal(Path(run["out"], METRICS)).unread() if "round" in row]


def speeds_of(run):
    """Return the episodes, simulator steps and optimizer steps a second, from the second round's end on."""
    rounds = rounds_of(run)[1:]  # while the first step warms up, our workers would get a head start
    if len(rounds) < 2:
        sys.exit("A throughput needs three rounds. Raise --throughput-steps.")
    first, *later = rounds
    last = later[-1]
    seconds = last["seconds"] - first["seconds"]
    episodes = last["episodes"] - first["episodes"]
    steps = sum(row["episode_steps"] for row in later) * episodes / len(later)
    return episodes / seconds, steps / seconds, (last["step"] - first["step"]) / seconds


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS[:3], help="by default, all but few"
    )
    parser.add_argument(
        "--start", type=Path, help="a run of the demo, which is otherwise recorded and trained"
    )
    parser.add_argument("--folder", type=Path, help="keeps what is finished, so that a repeat goes on")
    parser.add_argument("--seeds", type=int, default=3, help="training seeds of the part ppo")
    parser.add_argument("--episodes", type=int, default=200, help="unseen seeds for each score")
    parser.add_argument("--throughput-steps", type=int, default=70, help="optimizer steps of each side")
    parser.add_argument("--demonstrations", type=int, default=20, help="of the part few")
    for flag, what in {"--set": "every `embodia reinforce`", "--set-demo": "the demo's pipeline"}.items():
        parser.add_argument(flag, action="append", default=[], metavar="KEY=VALUE", help=f"changes {what}")
    return parser.parse_args()


def main():
    given = parse_arguments()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.folder or Path(scratch)).resolve()
        os.environ["EMBODIA_HOME"] = str(folder / "home")
        benchmark = Benchmark(given, folder)
        from_demo = {"ppo": benchmark.ppo, "grpo": benchmark.grpo, "throughput": benchmark.throughput}
        chosen = [part for name, part in from_demo.items() if name in given.parts]
        results = []
        if chosen:
            start = given.start.resolve() if given.start else benchmark.demo()
            results += [part(start) for part in chosen]
        if "few" in given.parts:
            results.append(benchmark.few())
    for lines, _ in results:
        print("\n".join(lines), end="\n\n")
    print(f"This command took {(time.perf_counter() - began) / 60:.1f} minutes.")
    ratios = {name: round(value, 3) for _, of_part in results for name, value in of_part.items()}
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
