"""Checks of this machine, and of a model's weights, each with the fix for its failure."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from embodia.errors import Check
from embodia.platform.redaction import redacted
from embodia.tools.doctor.probes import PROBES

_PATIENCE = 180  # seconds for one check
_SECONDS_TO_CLEAN_UP = 5


def check_machine() -> Iterator[Check]:
    return map(check, PROBES)


def check(name: str, patience: float = _PATIENCE) -> Check:
    """In a process of its own, because a bad driver crashes or hangs whatever touches it."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-P", "-m", __package__, name, str(answer)]
        probe = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            probe.wait(patience)
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2][:300]
            cause = f"The check ended with status {probe.returncode} ({last_words or 'no message'})."
        except subprocess.TimeoutExpired:
            cause = f"There was no answer in {patience:g} s."
        except KeyboardInterrupt:  # it got that too
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.wait(_SECONDS_TO_CLEAN_UP)
            raise
        finally:
            _end(probe)
        if not answer.exists():
            return Check(name, "failed", redacted(f"{cause} {PROBES[name].fix}"))
        return Check(name, *redacted(json.loads(answer.read_text())))


def _end(probe: subprocess.Popen) -> None:
    if probe.poll() is None:
        for process in [*psutil.Process(probe.pid).children(recursive=True), probe]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver or mount outlasts a kill
            probe.wait(_SECONDS_TO_CLEAN_UP)


def check_model(model: str) -> Iterator[Check]:
    """Have a model's plug-in check its weights. Of a checkpoint, the base model is checked."""
    from embodia.checkpoints.resolve import base_of
    from embodia.platform import drivers

    drivers.refuse_unusable_gpu()
    kind, base = base_of(model)
    return kind.check_model(base)
