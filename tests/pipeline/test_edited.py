"""The edits of a pipeline's data set are trained on, and outlive a change of the recordings."""

import pytest

import embodia
from embodia.datasets.clicks import Clicks
from embodia.datasets.dataset import Dataset
from tests.datasets.helpers import write_aloha

NO_SUITE = "eval=null"


def test_an_edit_trains_again_and_taking_it_back_finds_the_earlier_run(job):
    job.run(NO_SUITE)
    embodia.edit(job.out / "ingest", episodes=[2], hold_out=True)
    assert job.ran(NO_SUITE) == ["train-2", "eval-2"]
    embodia.edit(job.out / "ingest", episodes=[2], reset=True)
    assert job.ran(NO_SUITE) == []


@pytest.mark.slow
def test_edits_follow_their_recordings_into_the_next_data_set(job, capsys):
    recordings = job.folder / "recordings"
    write_aloha(recordings / "episode_3.hdf5", seed=3)
    job.run(NO_SUITE)
    embodia.edit(job.out / "ingest", episodes=[1], drop=True)
    embodia.edit(job.out / "ingest", episodes=[2, 3], trim="1:6")
    embodia.edit(job.out / "ingest", episodes=[3], task="Lift")
    videos = [
        {"episode": n, "camera": "eye", "clicks": [{"frame": n, "x": 0.5, "y": 0.5}]} for n in (0, 2, 3)
    ]
    Clicks(videos=videos).write(job.out / "ingest")

    (recordings / "episode_0.hdf5").unlink()
    write_aloha(recordings / "episode_3.hdf5", seed=3, steps=8)
    write_aloha(recordings / "episode_4.hdf5", seed=4)
    job.run(NO_SUITE)
    data = Dataset(job.out / "ingest-2")
    assert (data.kept.tolist(), data.lengths.tolist(), data.task_at(2)) == ([1, 2, 3], [6, 5, 8, 6], "Lift")
    assert [(video.episode, video.clicks[0].frame) for video in Clicks.read(data.root).videos] == [(1, 2)]
    said = capsys.readouterr().err
    assert "lose their trims: 2." in said
    assert "The clicks in episodes 0, 3 of" in said

    recordings.rename(job.folder / "moved")
    job.run(NO_SUITE, f"data.line.source={job.folder / 'moved'}")
    assert "lacks those edits" in capsys.readouterr().err
