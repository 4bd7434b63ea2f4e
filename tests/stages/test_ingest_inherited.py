"""`ingest` meets a data set that an earlier release wrote, whose readers may have been wrong."""

import json
import shlex
import tarfile
from contextlib import contextmanager
from pathlib import Path

import fsspec
import numpy as np
import pytest

from embodia.datasets.convert import mapping
from embodia.datasets.convert.ledger import list_tasks
from embodia.datasets.convert.sources import open_source
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers.aloha import AlohaReader
from embodia.datasets.recording import TASK
from embodia.errors import InputError
from embodia.platform.storage import Source
from tests.datasets.helpers import RED, contents, convert, video_of, write_aloha
from tests.stages.ingest_again import as_first_release, notes, write_recordings


@pytest.fixture
def released(tmp_path):
    """The data set in 0.1.0's archive, with its ledger pointed at where the recordings lie now."""
    with tarfile.open(Path(__file__).parents[1] / "stored/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    source, out = tmp_path / "recordings", tmp_path / "out/ingest"
    ledger = json.loads((out / ".embodia/ledger.json").read_text())
    tasks = list_tasks(open_source(Source(source), task="Fold the towel"), None)
    for task, version in zip(tasks, ledger["episodes"].values(), strict=True):
        (out / ".embodia/episodes" / version).rename(out / ".embodia/episodes" / task.version)
    ledger |= {"sources": {str(source): "Fold the towel"}, "episodes": {t.name: t.version for t in tasks}}
    (out / ".embodia/ledger.json").write_text(json.dumps(ledger))
    return source, out


def test_the_released_data_set_is_found_done_mended_and_appended_to(tmp_path, released):
    source, out = released
    before = contents(out)
    result = convert(source, out, task="Fold the towel")
    assert result.reused and contents(out) == before
    assert not any(word in notes(result) for word in ("earlier", "outside", "Mended"))

    video_of(out, "cam_high", 1).write_bytes(b"damaged")
    (out / "data/chunk-000/file-000.parquet").unlink()
    convert(source, out, task="Fold the towel")
    assert all(contents(out)[name] == before[name] for name in before if name.startswith("meta"))
    Dataset(out).decode("cam_high", 1, 0, np.empty((12, 32, 48, 3), np.uint8))
    assert convert(write_recordings(tmp_path / "later", [3]), out, append=True).summary["frames"] == 31


def negate(recording):
    recording.numbers["action"] = -recording.numbers["action"]


def redden(recording):
    recording.pictures["observations/images/cam_high"] = Stills(5, lambda: [RED] * 5)


def garble(recording):
    recording.texts[TASK] = "F?ld"


def refuse(recording):
    raise BadEpisode("it is odd.")


@pytest.fixture
def misread(tmp_path, monkeypatch):
    """Makes a data set as a release would whose reader had a fault in episode 1, or another usual card."""
    open_episode, usual_card = AlohaReader.open, AlohaReader.usual_card

    def make(fault=lambda recording: None, **card_keys):
        @contextmanager
        def faulty(reader, entry):
            with open_episode(reader, entry) as recording:
                if entry.file == "episode_1.hdf5":
                    fault(recording)
                yield recording

        with monkeypatch.context() as patch:
            patch.setattr(AlohaReader, "open", faulty)
            patch.setattr(AlohaReader, "usual_card", lambda *given: usual_card(*given).overridden(card_keys))
            out = convert(write_recordings(tmp_path / "my recordings"), tmp_path / "out", task="Fold").out
        as_first_release(out)
        return tmp_path / "my recordings", out

    return make


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"fault": negate}, "in episode 1, the values of action differ"),
        ({"fault": redden}, "in episode 1, the pictures of cam_high differ"),
        ({"fault": garble}, "in episode 1, the task text differs"),
        ({"fault": refuse}, "1 that it set aside can be read"),
        ({"fps": 20}, "its fps was 20.0, and is now 50.0"),
        ({"cameras": []}, "its cameras were none"),
    ],
)
def test_wrong_values_are_named_and_left(tmp_path, misread, monkeypatch, fault, said):
    source, out = misread(**fault)
    before = contents(out)
    result = convert(source, out, task="Fold")
    assert result.reused and contents(out) == before and said in notes(result)
    command = ["embodia", "ingest", str(source), f"{out}-mended", "--task", "Fold"]
    assert notes(result).endswith(shlex.join(command))

    with monkeypatch.context() as patch:
        patch.setattr(mapping, "to_episode", lambda *_: pytest.fail("an episode was compared again"))
        assert convert(source, out, task="Fold").summary == result.summary
    appended = convert(write_recordings(tmp_path / "later", [3]), out, append=True)
    assert said in notes(appended) and notes(appended).endswith(f"later {out}-mended --append")
    assert appended.summary["episodes"] == result.summary["episodes"] + 1


def test_another_description_is_kept_without_alarm(tmp_path, misread):
    part = {"name": "all", "meaning": "other", "size": 14, "source": "action"}
    source, out = misread(robot="follower", action=[part])
    result = convert(source, out, task="Fold")
    assert result.reused and "earlier" not in notes(result)
    convert(write_recordings(tmp_path / "later", [3]), out, append=True)
    convert(source, out, task="Fold", overrides={"action.all.unit": "rad"})  # today's card has no such key
    assert convert(source, out, task="Fold", overrides={"action.all.unit": "rad"}).reused
    embodiment = Dataset(out).embodiment
    assert (embodiment.robot, embodiment.action[0].unit) == ("follower", "rad")
    with pytest.raises(InputError, match=r"fps was 50\.0, and is now 10"):
        convert(source, out, task="Fold", fps=10)


@pytest.mark.parametrize("is_back", [True, False])
def test_what_a_server_seemed_to_lack_is_tried_again(tmp_path, monkeypatch, is_back):
    source, open_episode = f"memory://{tmp_path.name}", AlohaReader.open
    fsspec.filesystem("memory").put(str(write_recordings(tmp_path / "aloha")), source, recursive=True)

    def convert_without_episode_1(reason):
        def lacking(reader, entry):
            if entry.file == "episode_1.hdf5":
                raise BadEpisode(reason)
            return open_episode(reader, entry)

        with monkeypatch.context() as patch:
            patch.setattr(AlohaReader, "open", lacking)
            return convert(source, tmp_path / "out").out

    as_first_release(out := convert_without_episode_1("its video is missing."))
    before = contents(out)
    if is_back:
        assert convert(source, out).summary["episodes"] == 3
    else:
        assert contents(convert_without_episode_1("it lacks a video.")) == before


def test_units_that_differ_are_reported_although_no_table_is_written(tmp_path):
    for day, scale in [("monday", 1), ("tuesday", 180 / np.pi)]:
        for seed in range(2):
            angles = scale * np.sin(np.arange(20)[:, None] / 5 + np.arange(14) + seed)
            write_aloha(
                tmp_path / f"aloha/{day}/episode_{seed}.hdf5", 20, action=angles, observations__qpos=angles
            )
    side_file = convert(tmp_path / "aloha", tmp_path / "out").out / "meta/embodia.json"
    side_file.write_text(json.dumps(json.loads(side_file.read_text()) | {"notes": {}}))
    as_first_release(tmp_path / "out")
    result = convert(tmp_path / "aloha", tmp_path / "out")
    assert result.reused and "tuesday" in notes(result)
