"""This benchmark measures how the memory of `plan` and of a rank of `train` grows with a data set's rows.

Both commands run as a user would run them, with an empty EMBODIA_HOME, on made-up data sets of DROID's shape.
The rank is the only one, so its process also fills the cache of rows and measures the normalisation. Private
memory is the peak of the process's anonymous pages, which leaves out the mapped files that ranks share. The
peak resident size counts those too. It needs Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import large_data

ROWS = (300_000, 3_000_000)
STEPS = 10

_SECONDS_BETWEEN_LOOKS = 0.01
_FIELDS = {"private": "RssAnon", "resident": "VmHWM"}  # in /proc/PID/status


def peak_memory(arguments, folder):
    """Run an `embodia` command, and return the peak of each of `_FIELDS` in MiB."""
    environment = os.environ | {"EMBODIA_HOME": str(folder / "home")}
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        environment.pop(name, None)
    peaks = dict.fromkeys(_FIELDS, 0.0)
    command = [sys.executable, "-m", "embodia", *map(str, arguments)]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for name, field in _FIELDS.items():
                kibibytes = re.search(rf"{field}:\s*(\d+)", status)  # a process that has ended lacks it
                peaks[name] = max(peaks[name], int(kibibytes[1]) / 1024 if kibibytes else 0)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    if process.returncode:
        sys.exit(f"embodia {arguments[0]} failed:\n{(folder / 'log').read_text()[-3000:]}")
    return peaks


def commands(data, run):
    keys = ["--set", "compile=false", "--set", "batch=8", "--set", "held_out_windows=8"]
    return {
        "plan": ["plan", "tiny", "--data", data, *keys],
        "rank": ["train", "tiny", "--data", data, "--out", run, "--steps", STEPS, "--workers", 1, *keys],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=ROWS, help="of the small and the large data set")
    options = parser.parse_args()
    private = {"plan": [], "rank": []}
    print(f"{'process':<8}{'rows':>11}{'private MiB':>13}{'resident MiB':>14}{'seconds':>9}")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            data = large_data.make(Path(scratch, "data"), rows)
            for name, arguments in commands(data, Path(scratch, "run")).items():
                folder = Path(scratch, name)
                folder.mkdir()
                start = time.perf_counter()
                peaks = peak_memory(arguments, folder)
                seconds = time.perf_counter() - start
                private[name].append(peaks["private"])
                figures = f"{peaks['private']:>13.0f}{peaks['resident']:>14.0f}{seconds:>9.1f}"
                print(f"{name:<8}{rows:>11,}{figures}", flush=True)
    ratios = {f"{name}_memory": round(small / large, 3) for name, (small, large) in private.items()}
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
