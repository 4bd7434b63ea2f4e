import numpy as np
from pytest import approx

from tests.datasets.helpers import open_in_lerobot, sample


def test_bridge_reads_back_through_lerobot(convert):
    result = convert(sample("rlds-bridge"), card="bridge")
    assert (result.summary["episodes"], result.summary["frames"]) == (50, 500)
    data = open_in_lerobot(result.out)
    first = data[0]
    assert first["task"] == "put cup from counter or drying rack into sink"
    assert first["action"].numpy() == approx([0, 0, 0, 0, 0, 0, 1], abs=1e-6)
    assert data[9]["action"].numpy() == approx(
        [-0.00242, 0.00071, -0.01139, -0.0186, 0.01706, -0.00228, 1], abs=1e-5
    )
    state = [0.23381, 0.11244, 0.17505, 0.10004, -0.21382, 0.21334, 1.00082]
    assert first["observation.state"].numpy() == approx(state, abs=1e-5)
    colour = first["observation.images.image_0"].numpy().mean(axis=(1, 2)) * 255
    assert colour == approx([123.1, 122.8, 114.7], abs=2)
    assert np.max(first["observation.images.image_3"].numpy()) < 0.02
    assert data[250]["task"] == "flip pot upright which is in sink"
    assert len(data.meta.tasks) == 4


def test_droid_gives_joint_actions_not_cartesian_ones(convert):
    data = open_in_lerobot(convert(sample("made-rlds-droid-layout"), card="droid").out)
    assert (data.num_episodes, data.num_frames, data.fps) == (2, 80, 15)
    joints = [-0.22013, -0.42092, -0.13414, -2.35191, -0.19847, 2.21424, 0.02766]
    assert data[0]["action"].numpy() == approx([*joints, 0], abs=1e-5)
    joints = [0.11352, -0.23027, 0.16093, -2.07222, 0.0852, 1.63154, 0.1774]
    assert data[40]["action"].numpy() == approx([*joints, 0], abs=1e-5)
    assert (data[0]["task"], data[40]["task"]) == ("", "Move the green towel to the right of the lid")
    assert data[0]["observation.images.wrist_image_left"].shape == (3, 180, 320)
    assert list(data.meta.episodes["success"]) == [True, False]
