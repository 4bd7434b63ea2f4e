import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from pytest import approx

from embodia.datasets.convert import staging, writer
from embodia.datasets.episode import Episode
from embodia.datasets.layout import SideFile
from embodia.embodiment import Camera, Embodiment, Part
from tests.datasets import helpers
from tests.datasets.helpers import RED, column, numbered, numbers_shown, open_in_lerobot, pixels


def write(out, episodes, fps=10):
    action = Part(name="arm", meaning="other", size=episodes[0].columns["action"].shape[1])
    cameras = tuple(Camera(name=name) for name in episodes[0].cameras)
    embodiment = Embodiment(robot="arm", fps=fps, cameras=cameras, state=(), action=(action,))
    folders = [out.parent / "staged" / str(number) for number in range(len(episodes))]
    for episode, folder in zip(episodes, folders, strict=True):
        staging.stage(episode, "made", fps, folder)
    writer.assemble(out, [(f, staging.read_summary(f)) for f in folders], SideFile(embodiment=embodiment))
    return out


def stats(out):
    return json.loads((out / "meta/stats.json").read_text())


@hypothesis_settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    width=st.integers(1, 9),
    size=st.tuples(st.integers(16, 65), st.integers(32, 65)),
    fps=st.sampled_from([2, 15, 50 / 3, 29.97, 50]),
    task=st.text(max_size=20),
    seed=st.integers(0, 1000),
)
def test_random_episodes_come_back(tmp_path_factory, lengths, width, size, fps, task, seed):
    generator = np.random.default_rng(seed)
    actions = [
        (generator.normal(size=(n, width)) * 10.0 ** generator.integers(-6, 6)).astype("f") for n in lengths
    ]
    shown = [generator.integers(256, size=n).tolist() for n in lengths]
    episodes = [
        Episode(task, {"action": action}, {"top": [numbered(n, *size) for n in numbers]})
        for action, numbers in zip(actions, shown, strict=True)
    ]
    folder = tmp_path_factory.mktemp("trip")
    for out in (
        write(folder / "written", episodes, fps),
        helpers.convert(folder / "written", folder / "again").out,
    ):
        data = open_in_lerobot(out)
        assert np.array_equal(
            [data[i]["action"].reshape(-1) for i in range(len(data))], np.concatenate(actions)
        )
        assert numbers_shown(data, "top") == np.concatenate(shown).tolist()
        assert (list(data.meta.episodes["length"]), data[0]["task"].strip()) == (lengths, task.strip())


def test_quantiles_are_of_the_whole_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_VALUES_AT_ONCE", 1)
    values = np.random.default_rng(0).normal(size=(30, 100, 3)).astype(np.float32)
    values[7, :10] = 50  # a glitch, which is all of this episode's upper tenth
    found = stats(write(tmp_path / "out", [Episode("", {"action": rows}, {}) for rows in values]))["action"]
    assert found["q99"] == approx(np.quantile(values.reshape(-1, 3), 0.99, axis=0)) and max(found["q99"]) < 3
    assert found["std"] == approx(values.reshape(-1, 3).std(axis=0), rel=1e-4)


def test_picture_statistics(tmp_path):
    out = write(tmp_path / "out", [Episode("", {"action": np.zeros((30, 1), "f")}, {"top": [RED] * 30})])
    assert np.ravel(stats(out)["observation.images.top"]["mean"]) == approx(RED[0, 0] / 255)


def test_each_episodes_rows_are_in_the_file_that_its_metadata_names(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_BYTES_PER_FILE", 600)
    out = write(tmp_path / "out", [Episode("", {"action": np.full((10, 1), n, "f")}, {}) for n in range(3)])
    assert [row["data/file_index"] for row in helpers.episodes(out)] == [0, 0, 1]
    assert pq.read_table(out / "data/chunk-000/file-001.parquet")["action"].to_pylist() == [2] * 10
    assert open_in_lerobot(out)[25]["action"] == 2


def test_a_column_that_only_some_episodes_have_is_kept_with_gaps(tmp_path):
    extras = [{}, {"extra.force": np.array([[1, 2]])}, {"extra.force": np.array([[3.0]])}]
    out = write(
        tmp_path / "out", [Episode("", {"action": np.zeros((1, 1), "f")} | extra, {}) for extra in extras]
    )
    assert np.array_equal(column(out, "extra.force"), [[np.nan] * 2, [1, 2], [3, np.nan]], equal_nan=True)
    assert stats(out)["extra.force"]["mean"] == [2, 2]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("top.avi", "mpeg4"), ("top.avi", "libx264"), ("top.webm", "libvpx-vp9"), ("top.mov", "libx264")],
)
@pytest.mark.parametrize("overrides", [{}, {"pictures.height": 32, "pictures.shift": 1}])
def test_any_video_keeps_its_order_and_colours(tmp_path, convert, name, codec, overrides):
    pictures = [np.vstack([numbered(step), RED]) for step in range(12)]
    source = write(tmp_path / "made", [Episode("", {"action": np.zeros((12, 1), "f")}, {"top": pictures})])
    helpers.write_video(tmp_path / name, pictures, codec=codec)
    shutil.move(tmp_path / name, helpers.video_of(source, "top"))
    data = open_in_lerobot(convert(source, overrides=overrides).out)
    frames = [pixels(data[i]["observation.images.top"]) for i in range(len(data))]
    assert frames[0].shape == ((32, 24, 3) if overrides else (64, 48, 3))
    assert [helpers.number_in(frame[:12]) for frame in frames] == [*range(1 if overrides else 0, 12)]
    assert frames[5][-4].mean(axis=0) == approx(RED[0, 0], abs=8)


def test_a_truncated_video_is_not_copied(tmp_path, convert):
    pictures = list(np.random.default_rng(0).integers(256, size=(12, 32, 48, 3), dtype=np.uint8))
    episode = Episode("", {"action": np.zeros((12, 1), "f")}, {"top": pictures})
    video = helpers.video_of(write(tmp_path / "made", [episode] * 2), "top")
    video.write_bytes(video.read_bytes()[:-100])
    assert "truncated" in helpers.reasons(convert(tmp_path / "made"))[0]
