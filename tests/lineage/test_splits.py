"""The held-out split, as data grows and as one run starts from another."""

import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embodia
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.datasets.held_out import Split, split_for
from embodia.lineage import records, splits
from embodia.policies.lineage import PolicyRecord, Training
from embodia.stages.evaluate import fair_episodes
from tests import teleop


def held_out(episodes, fraction):
    table = pa.table({"length": [9] * episodes})
    return set(
        split_for(SimpleNamespace(lengths=[9] * episodes, episodes=table, edits=Edits()), fraction).held_out
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(episodes=st.integers(1, 400), added=st.integers(0, 400), fraction=st.floats(0, 0.99))
def test_no_episode_changes_sides_as_data_is_added(episodes, added, fraction):
    before = held_out(episodes, fraction)
    assert before == held_out(episodes + added, fraction) & set(range(episodes))
    assert len(held_out(episodes, fraction / 2) - before) <= 1
    assert before or episodes == 1 or round(fraction * episodes) == 0
    assert abs(len(before) - fraction * episodes) < 3 and 0 not in before


@pytest.mark.parametrize("tasks", [2, 4, 5, 10])
def test_tasks_that_take_turns_are_all_held_out(tasks):
    assert {episode % tasks for episode in held_out(600, 0.05)} == set(range(tasks))


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """A data set of 12 episodes, a copy of it that has grown to 20, and one of episodes 5 to 19."""
    folder = tmp_path_factory.mktemp("weeks")
    first = teleop.ingest(teleop.record(folder / "raw", range(12), frames=4), folder / "first")
    grown = teleop.ingest(
        teleop.record(folder / "raw", range(12, 20), frames=4), shutil.copytree(first, folder / "grown")
    )
    later = teleop.ingest(teleop.record(folder / "other", range(5, 20), frames=4), folder / "later")
    return first, grown, later


def trained_on(dataset, fraction, parent=None, **changes):
    record = records.of_dataset(dataset, splits.split_of_new_run(dataset, fraction, parent))
    training = Training(
        run="run",
        recipe_name="tiny",
        recipe={"data": {"held_out": fraction}},
        code=(),
        data=(record.model_copy(update=changes),),
        parent=parent,
    )
    return PolicyRecord(kind="checkpoint", location="run", identity="0", training=training)


def test_what_an_ancestor_trained_on_is_never_scored(weeks):
    first, grown, _ = map(Dataset, weeks)
    grandparent = trained_on(first, 0)
    parent = trained_on(first, 0.25, grandparent)
    assert splits.unseen_episodes(parent, first) == ("held_out", [])
    split = splits.split_of_new_run(grown, 0.25, parent)
    assert split.held_out == split.scored and split.scored and min(split.scored) >= 12


def test_an_episode_is_known_again_under_another_number(weeks):
    first, _, later = map(Dataset, weeks)
    parent = trained_on(first, 0.25)
    unseen = [*parent.training.data[0].held_out, *range(12, 20)]
    assert splits.unseen_episodes(parent, later) == (
        "held_out",
        [number - 5 for number in unseen if number >= 5],
    )
    assert {number + 5 for number in splits.split_of_new_run(later, 0.5, parent).scored} <= set(unseen)


def test_an_episode_that_trains_in_another_data_set_of_the_run_is_not_scored(weeks):
    first, _, later = map(Dataset, weeks)  # episode 9 of the first is 4 of the later
    sides = splits.without_copies([first, later], [Split((2, 9), (2, 9)), Split((0, 12), (0, 12))])
    assert sides == [Split((2, 9), (2,)), Split((0, 12), (12,))]


def test_a_copy_keeps_its_original_from_the_score_unless_it_was_dropped_before_training(tmp_path):
    teleop.record(tmp_path / "raw/first", range(4), frames=4)
    teleop.record(tmp_path / "raw/second", [1], frames=4)  # this becomes episode 4
    data = teleop.ingest(tmp_path / "raw", tmp_path / "data")
    embodia.edit(data, episodes="1-2", hold_out=True)
    before = trained_on(Dataset(data), 0)
    embodia.edit(data, episodes=4, drop=True)
    dataset = Dataset(data)
    after = trained_on(dataset, 0)

    assert fair_episodes.choose({"after": after}, dataset, 9) == ([1, 2], [])
    skipped = ([2], ["Episodes that may have been trained on through a copy are not scored: 1 of them."])
    assert fair_episodes.choose({"after": after, "before": before}, dataset, 9) == skipped
    assert fair_episodes.choose({"child": trained_on(dataset, 0, before)}, dataset, 9) == skipped


def test_a_mark_by_hand_keeps_a_seen_episode_from_training_and_from_the_score(weeks, tmp_path):
    data = shutil.copytree(weeks[0], tmp_path / "data")
    parent = trained_on(Dataset(data), 0)
    embodia.edit(data, episodes=2, hold_out=True)
    split = splits.split_of_new_run(Dataset(data), 0, parent)
    assert (split.held_out, split.scored) == ((2,), ())


def test_a_run_of_the_first_release_keeps_its_split_and_hands_it_on(weeks):
    first, grown, _ = map(Dataset, weeks)
    released = trained_on(first, 0.25, held_out=None, checksums=None)
    expected = sorted(np.random.default_rng(0).permutation(12)[:3].tolist())  # as 0.1.0 drew it
    assert list(splits.split_of_resumed_run(released.training, 0, first).held_out) == expected
    assert splits.unseen_episodes(released, grown) == ("held_out", [*expected, *range(12, 20)])
    assert [
        number for number in splits.split_of_new_run(grown, 0.25, released).scored if number < 12
    ] == expected
