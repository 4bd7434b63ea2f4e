"""LeRobot's data sets of simulators get those simulators' cards, and look-alikes do not."""

import pyarrow as pa
import pytest

from embodia.datasets.convert.sources import open_source
from embodia.datasets.dataset import Dataset
from embodia.platform.storage import Source
from tests.datasets.lerobot_sets import write_set, write_table

PUSH_T = {"width": 2, "fps": 10, "cameras": ["observation.image"], "robot_type": "unknown"}
ALOHA = {"width": 14, "fps": 50, "cameras": ["observation.images.top"], "robot_type": "aloha"}
META_WORLD = {"width": 4, "fps": 80, "cameras": ["observation.image"], "robot_type": "metaworld"}
PUSH = "Push the T-shaped block onto the T-shaped target."


@pytest.mark.parametrize(
    ("layout", "task", "robot", "first_action"),
    [
        (PUSH_T, PUSH, "pusht", "position"),
        (ALOHA, "Insert the peg into the socket.", "aloha", "joint_position"),
        (META_WORLD, "Open a drawer", "sawyer", "position_delta"),
        (PUSH_T, "Push my own block.", "unknown", "other"),
        (PUSH_T | {"width": 3}, PUSH, "unknown", "other"),
        (META_WORLD | {"fps": 30}, "Open a drawer", "metaworld", "other"),
        (
            ALOHA | {"cameras": ["observation.images.high"]},
            "Insert the peg into the socket.",
            "aloha",
            "other",
        ),
    ],
)
def test_the_card_is_that_of_the_simulator_only_if_all_fits(layout, task, robot, first_action, tmp_path):
    write_set(tmp_path, lengths=[2], names=None, **layout)
    write_table(tmp_path / "meta/tasks.parquet", pa.table({"task_index": [0], "task": [task]}))
    card = open_source(Source(tmp_path)).card
    assert (card.robot, card.action[0].meaning) == (robot, first_action)
    assert Dataset(tmp_path).embodiment == card.embodiment  # also where it lies
