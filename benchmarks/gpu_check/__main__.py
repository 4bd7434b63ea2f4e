"""This command runs the GPU tests and the benchmarks, and writes one short report to attach to a bug.

The exit status is 0 if every step passed, 1 if one failed, and 3 if none failed but one was skipped.
"""

import argparse
import math
import signal
import sys
from pathlib import Path

from benchmarks.gpu_check import ROOT, machine, runner, steps
from benchmarks.gpu_check.report import Report

GPU_MINUTES, CPU_MINUTES = 9, 30


def parse():
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    parser.add_argument("part", nargs="?", choices=steps.PARTS, help="by default both")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at small sizes")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="run only these steps")
    parser.add_argument(
        "--minutes", type=float, help=f"each part's limit: {GPU_MINUTES}, or {CPU_MINUTES} without a GPU"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="for the report and logs")
    options = parser.parse_args()
    if options.minutes is not None and not 0 < options.minutes < math.inf:
        parser.error("--minutes must be above 0.")
    options.parts = [options.part] if options.part else steps.PARTS
    known = [step.name for step in steps.choose(ROOT, options.parts, gpu=False, rehearsal=options.cpu)]
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"There is no step {', '.join(sorted(unknown))}. The steps are: {', '.join(known)}.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out {options.out} cannot be made a folder: {error.strerror}.")
    return options


def main():
    options = parse()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    out = options.out.resolve()
    run = runner.Runner(ROOT, out, rehearsal=options.cpu)
    found, facts = machine.examine(run)
    gpu = bool(facts.get("accelerators"))
    chosen = steps.choose(ROOT, options.parts, gpu, rehearsal=options.cpu)
    chosen = [step for step in chosen if not options.only or step.name in options.only]
    report = Report(out / f"{options.part or 'report'}.md", machine.describe(facts), found, chosen)
    report.notes = machine.caveats(facts, timed=any(step.part == "timing" for step in chosen))
    if options.only:
        report.notes.append("Only the steps below were asked for.")
    run.all(chosen, 60 * (options.minutes or (GPU_MINUTES if gpu else CPU_MINUTES)), report)
    print(f"\n{report.text()}\nThe report is {report.path}, and each step's log lies beside it.")
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())
