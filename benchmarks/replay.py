"""What `record --from` does to the demo's scores, beside the same training without the replayed episodes.

A ratio is the successes with replays over those without.
"""

import argparse
import json
from pathlib import Path

from embodia.eval import statistics
from embodia.pipeline.running import run
from embodia.platform import cluster
from embodia.stages.evaluate import Evaluate
from embodia.stages.ingest import Ingest
from embodia.stages.record import RecordReplays
from embodia.stages.train import Train

TASK = "maniskill:PushCube-v1"


def last_checkpoint(folder):
    return str(max((folder / "checkpoints").glob("step-*")))


def recipe_of(folder):
    """Its keys that are set, and the step that it reached."""

    def given(values):
        if not isinstance(values, dict):
            return values
        return {key: given(value) for key, value in values.items() if value and key != "data fingerprints"}

    request = json.loads((folder / ".embodia/job.json").read_text())["request"]
    return given(request), Path(last_checkpoint(folder)).name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, default=Path("runs/demo"), help="only read, if it is finished")
    parser.add_argument("--out", type=Path, default=Path("runs/replay"), help="a rerun resumes here")
    parser.add_argument("--replays", type=int, default=200)
    parser.add_argument("--episodes", type=int, default=50, help="of each variation, for each side")
    parser.add_argument("--variations", nargs="+", default=["nominal", "camera"], help="to score under")
    parser.add_argument("--workers", type=int)
    asked = parser.parse_args()
    demo, out, workers = asked.demo.resolve(), asked.out.resolve(), asked.workers

    if not (demo / "eval/results.json").exists():
        run("demo", demo)
    replayed = RecordReplays(TASK, demo / "record", episodes=asked.replays).run(out / "record").summary
    Ingest(out / "record", workers=workers).run(out / "ingest")
    Train("tiny", [demo / "ingest", out / "ingest"], workers=workers).run(out / "train")
    if recipe_of(demo / "train") != recipe_of(out / "train"):
        raise SystemExit(f"{demo} was trained with another recipe. Give --demo a new folder.")
    sides = [last_checkpoint(demo / "train"), last_checkpoint(out / "train")]
    suite = {"variations": asked.variations, "episodes": asked.episodes, "videos": 0}
    Evaluate(sides, "pushcube", workers=workers, overrides=suite).run(out / "eval")

    rows = map(json.loads, (out / "eval/episodes.jsonl").read_text().splitlines())
    rows = sorted(rows, key=lambda row: row["seed"])
    print("{episodes} of {tried} replays succeeded.".format(**replayed))
    print(f"{'variation':<11}{'without':>20}{'with replays':>20}{'gained':>8}{'lost':>6}{'p':>7}")
    ratios = {}
    for variation in asked.variations:
        plain, mixed = (
            [r["success"] for r in rows if (r["checkpoint"], r["variation"]) == (side, variation)]
            for side in sides
        )
        plain, mixed = plain[: asked.episodes], mixed[: asked.episodes]
        changes = [after - before for before, after in zip(plain, mixed, strict=True)]
        scores = "".join(
            "{}/{} ({:.0%}-{:.0%})".format(sum(won), len(won), *statistics.wilson(sum(won), len(won))).rjust(
                20
            )
            for won in (plain, mixed)
        )
        p = statistics.paired_p(changes)
        print(f"{variation:<11}{scores}{changes.count(1):>8}{changes.count(-1):>6}{p:>7.3f}")
        ratios[variation] = round(sum(mixed) / max(sum(plain), 1), 2)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    try:
        main()
    finally:
        cluster.disconnect()
