import math

import numpy as np
import pytest

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION
from embodia.datasets.findings import units
from embodia.embodiment import Embodiment, Part
from embodia.tools.inspect.recordings import inspect
from tests.datasets.helpers import episodes, write_aloha

DEGREES = math.degrees(1)
ARM = Embodiment(
    robot="arm", fps=30, cameras=(), state=(), action=(Part(name="all", size=6, meaning="other"),)
)


def movement(seed, width=6):
    """Joints in radians, each about a pose of its own, and last a gripper from 0 to about 1."""
    generator = np.random.default_rng(seed)
    time = np.linspace(0, 3, 40)[:, None]
    values = generator.uniform(-1, 1, width) + generator.uniform(0.1, 0.8, width) * np.sin(time + seed)
    values[:, -1] = generator.uniform(0.6, 1) * np.sin(time[:, 0])
    return values


def compare(movements, sources=None):
    sources = sources or [f"rec/episode_{number}.csv" for number in range(len(movements))]
    return units.mismatches(ARM, sources, [units.bounds({ACTION: values}) for values in movements])


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (DEGREES, "degrees"),
        (1000, "millimetres"),
        ([1] * 5 + [100], "percentages"),
        ([DEGREES] * 5 + [1], "degrees"),
    ],
)
@pytest.mark.parametrize("scaled", [range(10, 20), range(3), range(3, 20), [7]])
def test_the_fewer_episodes_are_named_whichever_side_is_larger(factor, words, scaled):
    movements = [movement(n) * (factor if n in scaled else 1) for n in range(20)]
    sources = [f"/rec/{'new' if n in scaled else 'old'}/data/{n}.parquet: episode {n}" for n in range(20)]
    [mismatch] = compare(movements, sources)
    assert mismatch.episodes == (list(scaled) if len(scaled) <= 10 else [0, 1, 2])
    assert "values of /rec/new are" in mismatch.note and "those of /rec/old" in mismatch.note
    assert words in mismatch.note or len(scaled) == 1


@pytest.mark.parametrize("scale", [1, DEGREES, 1000])
def test_other_movements_in_one_unit_raise_no_alarm(scale):
    movements = [movement(seed) for seed in range(300)]
    movements[0] = np.repeat(movements[0][:1], 40, axis=0)  # it rests
    movements[1][:, :3] = 0  # some joints are not used
    movements[2][:, -1] = 0.01  # the gripper stays shut
    movements[3][20] = 9999  # one row is garbage
    movements[4][:, 2] *= 0.01  # one joint hardly moves
    assert compare([scale * values for values in movements]) == []


def record(folder, scale):
    for number in range(2):
        joints = scale * movement(number, 14)
        write_aloha(folder / f"episode_{number}.hdf5", 40, action=joints, observations__qpos=joints)
    return folder


def test_ingest_and_inspect_name_both_sources_and_the_factor(tmp_path, convert):
    monday = record(tmp_path / "rec/monday", 1)
    tuesday = record(tmp_path / "rec/tuesday", DEGREES)
    assert not any("units" in note for note in convert(monday).summary["notes"])
    appended = convert(tuesday, append=True)
    assert ["other_units" in row["findings"] for row in episodes(appended.out)] == [False, False, True, True]
    inspected = [inspect(path, out=tmp_path / "page.html") for path in (tmp_path / "rec", appended.out)]
    for summary in (appended.summary, *inspected):
        [note] = [note for note in summary["notes"] if "seem to differ" in note]
        assert f"{tuesday} are 57 times" in note and f"those of {monday}," in note


def test_data_sets_that_train_together_are_compared(tmp_path, convert):
    scales = {"radians": 1, "again": 1.1, "degrees": DEGREES}
    sets = [
        Dataset(convert(record(tmp_path / "rec" / name, scale), name).out) for name, scale in scales.items()
    ]
    assert units.between(sets[:2]) == []
    [note] = units.between(sets[::2])
    assert f"{sets[2].root} are 57 times" in note and str(sets[0].root) in note
