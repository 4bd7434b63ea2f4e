"""The check that anyone with a GPU can run, and the kit that takes it to a machine without a network.

Only the steps import torch, each in a process of its own, so a broken installation still gets its report.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# A kit keeps the packages that it brings in this folder. A checkout has none.
PACKAGES = "site"
