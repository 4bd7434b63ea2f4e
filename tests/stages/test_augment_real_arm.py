"""SAM 2's published weights follow a Franka arm through a DROID recording."""

import json
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

import embodia
from embodia.errors import InputError
from embodia.platform.storage import hub
from embodia.policies import sam2
from tests import support, teleop
from tests.datasets.helpers import sample, write_video

MODEL = "facebook/sam2.1-hiera-tiny"
GREEN = (0, 255, 0)
CLICKED = [
    (0.19, 0.29),
    (0.21, 0.19),
    (0.08, 0.27),
    (0.29, 0.36),
    (0.305, 0.5),
]  # in the recording's frame 30
# For frames of the recording, in two episodes: the wrist, the gripper, and a place that the arm covers in
# another frame. These pixels are model-labelled, from the pictures alone.
EPISODES = [
    {
        10: [(63, 15), (143, 117), (198, 184)],
        20: [(112, 71), (179, 153), (243, 133)],
        30: [(141, 107), (198, 184), (63, 15)],
        45: [(155, 115), (214, 179), (223, 43)],
    },
    {
        515: [(243, 133), (283, 215), (223, 43)],
        525: [(255, 120), (292, 205), (223, 43)],
        535: [(236, 73), (284, 164), (214, 179)],
        545: [(223, 43), (277, 144), (198, 184)],
    },
]


@pytest.mark.slow
def test_clicks_on_one_frame_follow_the_arm_both_ways_and_through_another_episode(tmp_path):
    (file,) = sample("lerobot-v30-cosmos3-droid").glob("videos/*/*/*.mp4")
    try:
        hub.download(MODEL, files=sam2.MODEL_FILES)
    except InputError as error:
        pytest.skip(str(error))
    with av.open(str(file)) as container:
        pictures = {
            number: frame.to_ndarray(format="rgb24")
            for number, frame in enumerate(islice(container.decode(video=0), max(EPISODES[-1]) + 1))
            if any(number in frames for frames in EPISODES)
        }
    raw = teleop.record(tmp_path / "raw", range(2), frames=4)
    for episode, frames in enumerate(EPISODES):
        write_video(raw / f"episode_{episode}/front.mp4", [pictures[frame] for frame in frames], crf="12")
    data = teleop.ingest(raw, tmp_path / "data")
    clicks = [{"frame": 2, "x": x, "y": y} for x, y in CLICKED]
    (tmp_path / "clicks.json").write_text(
        json.dumps({"videos": [{"episode": 0, "camera": "front", "clicks": clicks}]})
    )
    (tmp_path / "green").mkdir()
    Image.new("RGB", (64, 36), GREEN).save(tmp_path / "green/screen.png")

    keys = ["--set", "clicks=clicks.json", "--set", "pictures=green"]
    summary = support.embodia_json(
        "augment", data, "out", "--mode", "background", "--model", MODEL, *keys, cwd=tmp_path
    )

    assert (summary["episodes"], summary["frames"], summary["rejected"]) == (2, 8, [])
    for copy, frames in zip(embodia.open_dataset(tmp_path / "out"), EPISODES, strict=True):
        masks = np.abs(copy.pictures("front").astype(int) - GREEN).max(axis=-1) > 80
        for mask, (frame, places) in zip(masks, frames.items(), strict=True):
            assert [mask[y, x] for x, y in places] == [True, True, False], frame
            assert 0.02 < mask.mean() < 0.15 and not mask[:, 340:].any(), frame
