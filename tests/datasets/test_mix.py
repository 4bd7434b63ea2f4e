from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embodia.datasets.edits import Edits
from embodia.datasets.mix import DataSettings, Mix, split
from embodia.datasets.windows import WindowShape
from embodia.errors import InputError
from embodia.training.layout import Cluster, Layout

SHAPE = WindowShape(past=0, future=4, actions=4, padded=False)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def dataset(lengths, **columns):
    return SimpleNamespace(
        root="data",
        kept=np.arange(len(lengths)),
        edits=Edits(),
        check_rows=lambda: None,
        lengths=np.array(lengths),
        episodes=pa.table({"length": lengths} | columns),
    )


def source(windows):
    return split(dataset([windows + SHAPE.reach]), DataSettings(), SHAPE)[0]


def places(windows):
    return [(window.episode, window.frame) for window in windows.spread(len(windows))]


@seeded
@given(size=st.integers(1, 200), span=st.integers(1, 40), seed=st.integers(0, 9))
def test_every_epoch_has_every_window_in_runs_of_neighbours(size, span, seed):
    mix, epoch = Mix([source(size)], DataSettings(windows_per_span=span), seed), -(-size // span) * span
    drawn = np.array([mix.locate(position)[1] for position in range(2 * epoch)])
    assert set(drawn[:epoch]) == set(drawn[epoch:]) == set(range(size))
    assert (np.diff(drawn.reshape(-1, span)) % size == 1 % size).all()


def test_the_order_follows_the_seed():
    orders = [[Mix([source(50)], DataSettings(), seed).locate(i) for i in range(8)] for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize(("weights", "expected"), [((3, 1), [300, 100]), (None, [40, 360])])
def test_data_sets_mix_by_weight_or_else_by_size(weights, expected):
    mix = Mix([source(10), source(90)], DataSettings(weights=weights), 0)
    counts = Counter(mix.locate(position)[0] for position in range(400))
    assert [counts[0], counts[1]] == expected


@seeded
@given(ranks=st.integers(1, 9), extra=st.integers(0, 200), passes=st.integers(1, 40))
def test_ranks_share_the_whole_batch_in_equally_many_passes(ranks, extra, passes):
    layout = Layout(Cluster(ranks, ranks, 0), ranks * passes + extra, passes, ranks, ranks)
    shares = [layout.local_batch(rank) for rank in range(ranks)]
    micro_batches = [one for share in shares for one in share.micro_batches]
    assert [place for one in micro_batches for place in one] == list(range(layout.batch))
    assert all(0 < len(one) <= layout.micro_batch for one in micro_batches)
    assert len({tuple(map(len, share.loads)) for share in shares}) == 1


def test_whole_episodes_are_held_out():
    training, held = (
        {episode for episode, _ in places(w)}
        for w in split(dataset([9] * 10), DataSettings(held_out=0.2), SHAPE)
    )
    assert (len(training), len(held), training & held) == (8, 2, set())


@pytest.mark.parametrize(
    ("keys", "episodes"),
    [({"successful_only": True}, [0, 2]), ({"tasks": ["CUP"]}, [0, 1]), ({"without": ["idle"]}, [1, 2])],
)
def test_filters(keys, episodes):
    data = dataset(
        [5] * 3,
        success=[True, False, None],
        tasks=[["lift the cup"], ["a Cup"], ["fold"]],
        findings=[["idle"], [], ["jump"]],
    )
    assert [episode for episode, _ in places(split(data, DataSettings(**keys), SHAPE)[0])] == episodes


def test_windows_stay_inside_keep_ranges():
    data = dataset([20, 6, 20], keep_ranges=[[[2, 8], [14, 19]], None, []])
    assert places(split(data, DataSettings(), SHAPE)[0]) == [(0, 2), (0, 3), (0, 14), (1, 0), (1, 1)]


def test_data_without_a_window_is_refused():
    with pytest.raises(InputError, match="pad_windows"):
        split(dataset([4, 3]), DataSettings(), SHAPE)
