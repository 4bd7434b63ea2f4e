"""A simulator's data set that trains where it lies keeps the card, and so the fingerprint, of 0.1.0."""

import pyarrow as pa

from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from tests.datasets.lerobot_sets import write_set, write_table


def test_the_simulators_card_is_offered_and_applies_only_if_it_is_given(tmp_path, capsys):
    write_set(tmp_path, lengths=[2], names=None, cameras=["observation.image"], robot_type="unknown")
    task = "Push the T-shaped block onto the T-shaped target."
    write_table(tmp_path / "meta/tasks.parquet", pa.table({"task_index": [0], "task": [task]}))
    assert Dataset(tmp_path).embodiment.robot == "unknown"
    assert "--card" in capsys.readouterr().err
    assert Dataset(tmp_path, load_card("pusht")).embodiment.robot == "pusht"
