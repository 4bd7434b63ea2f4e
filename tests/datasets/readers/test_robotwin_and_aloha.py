"""What RoboTwin's and ALOHA's files say about their colours, rate and widths must be honoured."""

import cv2
import numpy as np
import pytest
from pytest import approx

from embodia.datasets.dataset import Dataset
from embodia.datasets.windows import Span
from embodia.errors import InputError
from tests.datasets.helpers import RED, column, convert, episodes, write_aloha, write_hdf5

ROWS = 4
UNMARKED = cv2.imencode(".jpg", RED)[1].tobytes()  # as RoboTwin's older recorder writes
STANDARD = cv2.imencode(".jpg", RED[..., ::-1])[1].tobytes()
MARKED = STANDARD[:20] + b"\xff\xfe\x00\x0aXPL-RGB1" + STANDARD[20:]  # a comment after the JFIF segment


def ingest_robotwin(tmp_path, changes, **options):
    arrays = {"vision/cam_head/colors": np.array([MARKED] * ROWS), "instructions": '["Lift it"]'}
    for group in ("state", "action"):
        for side in ("left", "right"):
            arrays[f"{group}/{side}_arm_joint_states"] = np.zeros((ROWS, 6))
            arrays[f"{group}/{side}_ee_joint_states"] = np.zeros((ROWS, 1))
    write_hdf5(tmp_path / "twin/data/episode_0000000.hdf5", arrays | changes)
    return convert(tmp_path / "twin", tmp_path / "out", **options).out


@pytest.mark.parametrize(
    ("colors", "overrides"),
    [
        (np.array([MARKED, UNMARKED] * 2), {}),
        (np.array([MARKED, UNMARKED] * 2), {"pictures.height": 16, "pictures.colour": None}),
        (np.array([MARKED, STANDARD] * 2), {"pictures.colour": "rgb"}),
        (np.array([np.frombuffer(file.ljust(999, b"\0"), np.uint8) for file in [MARKED, UNMARKED] * 2]), {}),
        (np.array([RED] * ROWS), {}),
    ],
    ids=["both kinds", "scaled", "overruled", "padded rows", "arrays"],
)
def test_robotwins_colour_order_is_decided_for_each_picture(tmp_path, colors, overrides):
    out = ingest_robotwin(tmp_path, {"vision/cam_head/colors": colors}, overrides=overrides)
    shown = Span(Dataset(out), 0, 0, ROWS - 1).pictures("head_camera")
    assert shown[:, 0, 0] == approx(np.array([(220, 30, 30)] * ROWS), abs=6)


def test_robotwins_frequency_counts_physics_steps(tmp_path):
    assert Dataset(ingest_robotwin(tmp_path, {"additional_info/frequency": 10})).embodiment.fps == 25
    with pytest.raises(InputError, match="frequency' is 0"):
        ingest_robotwin(tmp_path / "zero", {"additional_info/frequency": 0})


@pytest.mark.parametrize(
    ("stored", "task"), [("Lift it", "Lift it"), (np.array([b"Lift it", b"Raise it"]), "Lift it | Raise it")]
)
def test_robotwins_instructions_need_not_be_json(tmp_path, stored, task):
    assert episodes(ingest_robotwin(tmp_path, {"instructions": stored}))[0]["tasks"] == [task]


def test_robotwins_unlike_arms_and_hands_keep_every_joint(tmp_path):
    changes = {
        "action/right_arm_joint_states": np.ones((ROWS, 7)),
        "action/left_ee_joint_states": np.eye(ROWS),
    }
    action = column(ingest_robotwin(tmp_path, changes), "action")
    assert action[0].tolist() == [0] * 6 + [1, 0, 0, 0] + [1] * 7 + [0]


def test_robotwins_vector_is_split_by_the_left_arms_width(tmp_path):
    changes = {"joint_action/vector": np.zeros((ROWS, 15)), "joint_action/left_arm": np.zeros((ROWS, 7))}
    assert [part.size for part in Dataset(ingest_robotwin(tmp_path, changes)).embodiment.action] == [
        7,
        1,
        6,
        1,
    ]


@pytest.mark.parametrize(
    ("attributes", "fps"),
    [({"fps": 30}, 30), ({"frame_rate": "25"}, 25), ({"dt": 0.05}, 20), ({"fps": 0}, 50)],
)
def test_alohas_stored_rate_is_honoured(tmp_path, attributes, fps):
    path = tmp_path / "aloha/episode_0.hdf5"
    write_hdf5(path, write_aloha(path), attributes)
    result = convert(path.parent, tmp_path / "out")
    assert Dataset(result.out).embodiment.fps == fps
    assert any("Assumed (fps)" in note for note in result.summary["notes"]) == (fps == 50)
