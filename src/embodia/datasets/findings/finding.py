"""This module defines the finding, lists its kinds, and puts findings into words."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

FINDINGS = (
    "frozen_camera",
    "black_camera",
    "idle",
    "motionless",
    "jump",
    "duplicate",
    "empty_task",
    "aborted",
    "one_off_task",
    "other_units",
)


@dataclass(frozen=True)
class Finding:
    """A finding is one sign of poor data in one episode."""

    name: str  # one of FINDINGS
    detail: str  # says what was found and where, and starts in lower case
    frames: range | None = None  # None if it concerns the episode as a whole


def details(findings: Iterable[Finding]) -> dict[str, str]:
    """Join the details of the findings that share a name, and return them in the order of `FINDINGS`."""
    by_name = defaultdict(list)
    for finding in findings:
        by_name[finding.name].append(finding.detail)
    return {name: "; ".join(by_name[name]) for name in FINDINGS if name in by_name}


def episode_list(numbers: Iterable[int]) -> str:
    """Write episodes' numbers in the form that `embodia edit --episodes` takes, such as "2,5-7"."""
    pieces = []
    for _, pairs in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        pieces.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(pieces)
