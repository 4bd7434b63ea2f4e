"""Arrow says what the tables hold, and the cache of mapped arrays must give the same."""

import errno
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.datasets.shuffling import epoch_order
from embodia.errors import InputError
from embodia.platform.storage import mapped
from embodia.platform.storage.columns import by_column
from tests import large_data

ROWS = 40_000
BYTE = np.dtype(np.uint8)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return large_data.make(tmp_path_factory.mktemp("large") / "data", ROWS, size=(16, 16))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    return tmp_path / "home/cache/arrays"


def table_file(root):
    return next(root.glob("data/*/*.parquet"))


def stored(root, key="action"):
    return np.stack(pq.read_table(table_file(root))[key].to_numpy())


def test_rows_are_mapped_on_first_use_and_the_data_set_is_left_alone(made, cache):
    before = sorted(made.rglob("*"))
    dataset = Dataset(made)
    assert not cache.exists()
    np.testing.assert_array_equal(dataset.rows["action"], stored(made))
    np.testing.assert_array_equal(Dataset(made).rows["observation.state"], stored(made, "observation.state"))
    assert len(list(cache.iterdir())) == 1
    assert not dataset.rows["action"].flags.writeable
    assert len(pickle.dumps(dataset)) < stored(made).nbytes / 4
    assert sorted(made.rglob("*")) == before


def test_one_episode_is_read_without_the_cache_and_edits_apply(made, cache):
    edits = Edits().changed({0: {"dropped": True}, 120: {"trim": (5, 50)}})
    dataset = Dataset(made, edits=edits)
    table = pq.read_table(table_file(made))
    episode, frame = table["episode_index"].to_numpy(), table["frame_index"].to_numpy()
    np.testing.assert_array_equal(dataset.read_episode(120)["action"], stored(made)[episode == 120][5:50])
    assert not cache.exists()
    is_kept = (episode != 0) & ((episode != 120) | ((frame >= 5) & (frame < 50)))
    np.testing.assert_array_equal(np.concatenate(list(dataset.kept_blocks("action"))), stored(made)[is_kept])


def test_a_changed_table_is_read_again(made, tmp_path):
    root = shutil.copytree(made, tmp_path / "copy")
    Dataset(root).check_rows()
    table = pq.read_table(table_file(root))
    pq.write_table(table.set_column(0, "action", table["observation.state"]), table_file(root))
    np.testing.assert_array_equal(Dataset(root).rows["action"], stored(made, "observation.state"))


def test_a_length_of_a_billion_is_refused_before_anything_is_written(made, tmp_path, cache):
    root = shutil.copytree(made, tmp_path / "copy")
    path = next(root.glob("meta/episodes/*/*"))
    table = pq.read_table(path)
    lengths = pa.array([10**9, *table["length"].to_pylist()[1:]])
    pq.write_table(table.set_column(table.column_names.index("length"), "length", lengths), path)
    with pytest.raises(InputError, match="40,000 rows, and the lengths add up to 1,000,"):
        Dataset(root).check_rows()
    assert sum(file.stat().st_size for file in cache.iterdir()) == 0


def test_a_full_disk_costs_only_memory(made, cache, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    np.testing.assert_array_equal(Dataset(made).rows["action"], stored(made))
    assert "No space left" in capsys.readouterr().err
    assert sum(file.stat().st_size for file in cache.iterdir()) == 0


def filled(value, calls):
    def blocks():
        calls.append(value)
        yield np.full(mapped.FEWEST_BYTES, value, BYTE)

    return mapped.shared_array(lambda: value, BYTE, mapped.FEWEST_BYTES, blocks)


def test_of_many_that_start_at_once_one_writes_and_a_cut_file_is_written_again(cache):
    calls = []
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: (filled(7, calls) == 7).all(), range(8)))
    assert calls == [7]
    next(cache.glob("*.bin")).write_bytes(b"cut")
    assert (filled(7, calls) == 7).all()


def test_unused_files_are_evicted_and_those_in_use_stay(cache, monkeypatch):
    monkeypatch.setattr(mapped, "MOST_BYTES_UNUSED", mapped.FEWEST_BYTES)
    in_use = filled(0, [])
    for value in range(1, 6):
        filled(value, [])
    first_bytes = sorted(file.read_bytes()[0] for file in cache.glob("*.bin"))
    assert len(first_bytes) == 3
    assert (first_bytes[0], first_bytes[-1], in_use[0]) == (0, 5, 0)


@pytest.mark.parametrize("spans", [1, 7, 300_001])
def test_an_epoch_has_the_order_that_numpy_draws(spans):
    rng = np.random.default_rng([3, 0, 2])
    expected = rng.permutation(np.arange(spans, dtype=np.uint32)), rng.integers(2**40)
    for _ in range(2):
        np.testing.assert_equal(epoch_order([3, 0, 2], spans, 2**40), expected)


def test_columns_come_back_from_large_and_small_blocks():
    matrix = np.random.default_rng(0).random((9000, 3), np.float32)
    columns = [column.copy() for column in by_column(np.split(matrix, [4000, 4010]))]
    np.testing.assert_array_equal(columns, matrix.T)
