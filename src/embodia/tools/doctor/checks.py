"""This module checks this machine, or a model's weights, and gives the fix for each failure."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from embodia.errors import Check
from embodia.platform import processes
from embodia.platform.redaction import redacted
from embodia.tools.doctor.probes import probes

_PATIENCE = 180  # seconds for one check
_SECONDS_TO_CLEAN_UP = 5
_LONGEST_MESSAGE = 300  # characters


def check_machine() -> Iterator[Check]:
    """Run every probe of this machine, one after the other."""
    return map(check, probes())


def check(name: str, patience: float = _PATIENCE) -> Check:
    """Run one probe in a process of its own, because a bad driver crashes or hangs whatever touches it."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-P", "-m", __package__, name, str(answer)]
        probe = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            probe.wait(patience)
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2][:_LONGEST_MESSAGE]
            cause = f"The check ended with status {probe.returncode} ({last_line or 'no message'})."
        except subprocess.TimeoutExpired:
            cause = f"There was no answer in {patience:g} s."
        except KeyboardInterrupt:  # the probe got the same Ctrl-C, and may have a cluster to stop
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.wait(_SECONDS_TO_CLEAN_UP)
            raise
        finally:
            _end(probe)
        if not answer.exists():
            return Check(name, "failed", redacted(f"{cause} {probes()[name].fix}"))
        return Check(name, *redacted(json.loads(answer.read_text())))


def _end(probe: subprocess.Popen) -> None:
    if probe.poll() is None:
        processes.kill_trees([psutil.Process(probe.pid)])
        # Its status can be collected only when its last thread has gone, which a hung driver may prevent.
        with contextlib.suppress(subprocess.TimeoutExpired):
            probe.wait(_SECONDS_TO_CLEAN_UP)


def check_model(model: str) -> Iterator[Check]:
    """Have a model's plug-in check its weights. Of a checkpoint, the base model is checked."""
    from embodia.checkpoints.resolve import base_of
    from embodia.platform import drivers

    drivers.refuse_unusable_gpu()
    kind, base = base_of(model)
    return kind.check_model(base)
