"""This package looks for findings, which are signs that an episode is poor training data.

A finding is only recorded. A recipe's `data.without` chooses which ones keep an episode from training.
"""

from embodia.datasets.findings.comparing import compare, of_table
from embodia.datasets.findings.episode_findings import digest, find, locate
from embodia.datasets.findings.finding import FINDINGS, Finding, details, episode_list
from embodia.datasets.findings.motion import active_frames

__all__ = [
    "FINDINGS",
    "Finding",
    "active_frames",
    "compare",
    "details",
    "digest",
    "episode_list",
    "find",
    "locate",
    "of_table",
]
