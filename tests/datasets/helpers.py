"""Finds the samples, and reads data sets back through LeRobot."""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[2].parent / "shared/samples"


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip(f"the sample {name} is not in {SAMPLES}")
    return SAMPLES / name


def open_in_lerobot(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/test", root=root)
