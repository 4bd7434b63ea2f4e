"""Tests plain folders whose cameras are numbered pictures, and the notes on files that are not kept."""

import av
import numpy as np
import pytest
from PIL import Image

from embodia.datasets.readers.folder import FolderReader
from embodia.errors import InputError
from embodia.platform.storage import Source
from tests.datasets.helpers import column, number_in, numbered, reasons, video_of, write_video

CARD = """
format: folder
robot: arm
fps: 10
cameras: [{name: front, source: front}]
action: [{name: arm, meaning: joint_position, source: table, names: [q]}]
"""
STEPS = 12


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card.yaml").write_text(CARD)
    return str(tmp_path / "card.yaml")


def write_episode(folder, names, rows=STEPS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "log.csv").write_text("q\n" + "".join(f"{row}\n" for row in range(rows)))
    for step, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(numbered(step)).save(folder / name)


def shown(out):
    with av.open(str(video_of(out, "front"))) as container:
        return [number_in(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def first_recording(folder):
    reader = FolderReader(Source(folder))
    with reader.open(next(reader.episodes())) as recording:
        return recording


@pytest.mark.parametrize(
    "name_of",
    [
        lambda step: f"front/frame_{step}.jpg",
        lambda step: f"images/Front/IMG{step + 1:04d}.JPEG",
        lambda step: f"front_{step}.png",
        lambda step: f"front/{1700000000 + step / 8}.png",
        lambda step: f"front/{step}.{'jpg' if step % 2 else 'png'}",
        lambda step: f"front/{step + (step > 4)}.jpg",
    ],
)
def test_pictures_follow_the_numbers_in_their_names(tmp_path, convert, card, name_of):
    write_episode(tmp_path / "logs/1", [*map(name_of, range(STEPS)), "front/._3.jpg", "front/preview.jpg"])
    assert shown(convert(tmp_path / "logs", card=card).out) == list(range(STEPS))


@pytest.mark.parametrize(
    ("patterns", "cameras"),
    [
        (["cam0_{}.jpg", "cam1_{}.jpg"], ["cam0", "cam1"]),
        (["images/{}_front.jpg", "images/{}_wrist.jpg"], ["front", "wrist"]),
        (["front/rgb/{}.jpg", "wrist/rgb/{}.jpg"], ["front/rgb", "wrist/rgb"]),
        (["{}.jpg"], ["frames"]),
    ],
)
def test_cameras_are_named_after_their_folders_or_files(tmp_path, patterns, cameras):
    write_episode(tmp_path, [pattern.format(step) for pattern in patterns for step in range(3)], rows=3)
    pictures = first_recording(tmp_path).pictures
    assert {name: len(footage) for name, footage in pictures.items()} == dict.fromkeys(cameras, 3)


def test_names_that_are_timestamps_align_pictures_with_a_faster_table(tmp_path, convert):
    write_episode(tmp_path / "logs", [f"front/{1700000000_050 + 100 * step}.jpg" for step in range(STEPS)])
    rows = "".join(f"{1700000000 + row / 50:.2f},{20 * row}\n" for row in range(61))
    (tmp_path / "logs/log.csv").write_text(f"t,q\n{rows}")
    (tmp_path / "card.yaml").write_text(CARD + "time: {source: table, name: t, unit: s}")
    out = convert(tmp_path / "logs", card=str(tmp_path / "card.yaml")).out
    assert shown(out) == list(range(STEPS))
    assert column(out, "action") == pytest.approx(50 + 100 * np.arange(STEPS), abs=0.01)


def test_a_lost_or_damaged_picture_is_named_and_a_repeat_takes_the_new_copy(tmp_path, convert, card):
    names = [f"front/{step}.jpg" for step in range(STEPS)]
    for episode in "123":
        write_episode(tmp_path / "logs" / episode, names)
    (tmp_path / "logs/2/front/5.jpg").unlink()
    (tmp_path / "logs/3/front/7.jpg").write_bytes(b"not a picture")
    lost, damaged = reasons(convert(tmp_path / "logs", card=card))
    assert "picture 5 is missing" in lost
    assert "3/front/7.jpg" in damaged
    for episode in "23":
        write_episode(tmp_path / "logs" / episode, names)
    assert convert(tmp_path / "logs", card=card).summary["episodes"] == 3


def test_the_draft_lists_the_cameras_and_whatever_is_not_kept(tmp_path, convert):
    write_episode(
        tmp_path / "logs", [f"{name}/{step}.png" for name in ("front", "depth") for step in range(3)]
    )
    (tmp_path / "logs/d435").mkdir()
    for step in range(3):
        Image.fromarray(np.full((8, 8), 900, np.uint16)).save(tmp_path / f"logs/d435/{step}.png")
        np.save(tmp_path / f"logs/touch_{step}.npy", np.zeros(3))
    with pytest.raises(InputError, match="draft"):
        convert(tmp_path / "logs")
    draft = (tmp_path / "out.card.yaml").read_text()
    assert 'source: "front"' in draft
    assert "depth: unusable: it holds depth maps" in draft
    assert "d435: unusable: it holds depth maps" in draft
    assert "touch_*.npy: unusable" in draft


def test_the_colour_pictures_of_a_depth_camera_are_kept(tmp_path):
    colour = {"depthai", "depth_camera", "depth_cam_color"}
    write_episode(tmp_path, [f"{name}/{step}.png" for name in (*colour, "top_depth") for step in range(2)])
    recording = first_recording(tmp_path)
    assert (recording.pictures.keys(), recording.unusable.keys()) == (colour, {"top_depth"})


def test_videos_of_one_name_are_all_streams_and_strays_are_named(tmp_path):
    write_episode(tmp_path / "1", [])
    for name in ("1/left/video.mp4", "1/right/video.mp4", "2/front.mp4"):
        write_video(tmp_path / name, [numbered(0)] * 2)
    assert list(first_recording(tmp_path).pictures) == ["left/video.mp4", "video"]
    [problem] = FolderReader(Source(tmp_path)).problems()
    assert "2/front.mp4" in problem


def test_pictures_leave_the_entry_as_release_0_1_0_hashed_it(tmp_path):
    write_episode(tmp_path, ["wrist/0.jpg", "wrist/1.jpg"])
    write_video(tmp_path / "front.mp4", [numbered(0)] * 2)
    [entry] = FolderReader(Source(tmp_path)).episodes()
    assert (
        repr(entry)
        == "Entry(files=('log.csv', 'front.mp4'), label='', key={'front.mp4': 'front'}, damage=None)"
    )
