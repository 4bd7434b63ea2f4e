"""`train` refuses absurd input before it has imported torch, which takes most of a gigabyte."""

import subprocess
import sys

from tests.datasets.helpers import convert
from tests.datasets.lerobot_sets import EPISODES, edit_table, write_set


def test_a_declared_length_of_a_billion_is_refused_without_torch(tmp_path):
    data = convert(write_set(tmp_path / "rec", cameras=()), tmp_path / "data").out
    edit_table(data / EPISODES, {"length": [10**9, 6]})
    command = ["-m", "embodia", "train", "tiny", "--data", data, "--out", tmp_path / "run"]
    ended = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True)
    assert ended.returncode == 2
    assert "they have 12 rows" in ended.stderr
    assert "torch" not in {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
