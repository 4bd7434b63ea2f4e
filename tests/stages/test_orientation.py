"""How pictures lie travels from a card through data sets and policies to whatever feeds them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from embodia.checkpoints.resolve import resolve
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.datasets.layout import SIDE_FILE
from embodia.datasets.mix import split
from embodia.datasets.readers.maniskill import DROID
from embodia.embodiment import flipped
from embodia.errors import InputError
from embodia.policies.remote.metadata import ServerMetadata
from embodia.robots import matching
from embodia.stages.train.orientations import refuse_mixed
from tests import driving, robots, support
from tests.datasets import helpers

UPRIGHT = np.zeros((32, 32, 3), np.uint8)
UPRIGHT[:8, :8] = 255
HALF_TURN = {"pictures.flip": "both"}


@pytest.fixture(scope="module")
def ingested(tmp_path_factory):
    """LIBERO's demonstrations, whose pictures are upside down, flipped and turned by 180 degrees."""
    root = tmp_path_factory.mktemp("libero")
    widths = {"actions": 7, "obs/ee_pos": 3, "obs/ee_ori": 3, "obs/gripper_states": 2}
    arrays = {f"data/demo_0/{key}": np.ones((3, width)) for key, width in widths.items()}
    for camera in ("agentview", "eye_in_hand"):
        arrays[f"data/demo_0/obs/{camera}_rgb"] = np.array([UPRIGHT[::-1]] * 3)
    helpers.write_hdf5(root / "raw/open_demo.hdf5", arrays, {"data/macros_image_convention": "opengl"})
    upright = helpers.convert(root / "raw", root / "upright").out
    return upright, helpers.convert(root / "raw", root / "turned", overrides=HALF_TURN).out


@pytest.mark.parametrize(
    ("keys", "treat"),
    [
        ({}, np.flipud),
        (HALF_TURN, lambda picture: np.rot90(picture, 2)),
        ({"pictures.flip": "horizontal"}, np.fliplr),
        ({"pictures.rotate": 180}, np.fliplr),
        ({"pictures.flip": "none", "cameras.agentview.orientation": "upside_down"}, np.copy),
    ],
)
def test_a_cards_orientation_is_that_of_the_treated_pictures(keys, treat):
    orientation = load_card("libero").overridden(keys).embodiment.orientations["agentview"]
    np.testing.assert_array_equal(flipped(UPRIGHT, "upright", orientation), treat(UPRIGHT[::-1]))


def test_only_a_flip_of_pictures_that_are_known_gives_an_orientation():
    assert set(DROID.overridden(HALF_TURN).embodiment.orientations.values()) == {"rotated_180"}
    assert "orientation" not in DROID.embodiment.model_dump_json()
    assert not load_card("droid").overridden(HALF_TURN).embodiment.orientations


def test_a_data_set_of_version_0_1_0_has_the_orientation_that_its_card_implies(ingested):
    _, turned = ingested
    side_file = json.loads((turned / SIDE_FILE).read_text())
    assert [camera.pop("orientation") for camera in side_file["embodiment"]["cameras"]] == ["mirrored"] * 2
    today = (turned / SIDE_FILE).read_bytes()
    (turned / SIDE_FILE).write_text(json.dumps(side_file))
    try:
        assert Dataset(turned).embodiment.orientations == {"agentview": "mirrored", "eye_in_hand": "mirrored"}
    finally:
        (turned / SIDE_FILE).write_bytes(today)


def test_training_refuses_two_orientations_until_one_is_flipped(ingested, tmp_path):
    upright, turned = map(Dataset, ingested)
    with pytest.raises(InputError, match=r"upright, and those of .*turned are mirrored.*flip=horizontal"):
        refuse_mixed([upright, turned], parent=None)
    record = SimpleNamespace(location="earlier", embodiment=upright.embodiment)
    parent = SimpleNamespace(trainings=lambda: [SimpleNamespace(data=[record])])
    with pytest.raises(InputError, match="the starting model's data earlier are upright"):
        refuse_mixed([turned], parent)
    mended = helpers.convert(turned.root, tmp_path / "mended", overrides={"pictures.flip": "horizontal"})
    assert Dataset(mended.out).embodiment == upright.embodiment


def test_a_card_says_how_a_policy_that_does_not_say_takes_its_pictures(ingested):
    libero = load_card("libero").embodiment
    with driving.server(embodiment=libero.unoriented, profile=None) as server:
        [silent] = resolve(server.address)
        [told] = resolve(server.address, card=str(ingested[1]))
    assert (silent.embodiments[0].orientations, told.embodiments[0].cameras[0].orientation) == (
        {},
        "mirrored",
    )
    assert silent.identity != told.identity


def test_a_server_tells_orientations_where_a_client_of_version_0_1_0_does_not_look():
    metadata = ServerMetadata(identity="a", step=1, embodiment=load_card("libero").embodiment, past=0)
    message = metadata.as_message()
    assert [list(camera) for camera in message["embodia"]["embodiment"]["cameras"]] == [["name", "view"]] * 2
    assert ServerMetadata.of_message(message) == metadata


def test_a_real_robots_pictures_are_flipped_only_on_the_users_word():
    embodiment = driving.ARM.with_orientations({"front": "mirrored"})
    motors = dict.fromkeys(driving.NAMES, float)
    device = SimpleNamespace(observation_features=motors | {"front": (8, 8, 3)}, action_features=motors)
    with pytest.raises(InputError, match=r"--set match\.orientation=upright"):
        matching.match(embodiment, driving.PROFILE, device, matching.Matching())
    keys = matching.match(embodiment, driving.PROFILE, device, matching.Matching(orientation="upright"))
    assert keys.flips == {"front": ("upright", "mirrored")}


def test_a_robot_that_states_no_orientation_keeps_its_heads_in_fine_tuning(models, tmp_path):
    stated = robots.LIBERO.with_orientations({"front": "mirrored"})
    old = robots.make_dataset(tmp_path / "old", robots.LIBERO, 3, 24, (16, 16))
    new = robots.make_dataset(tmp_path / "new", stated, 2, 24, (16, 16))
    earlier = support.job(tmp_path / "run", models["qwen"], [old])
    assert earlier.spec.robot_for(stated) == 0  # as when a run of version 0.1.0 resumes
    recipe = earlier.recipe
    windows, _ = split(Dataset(new), recipe.data, recipe.policy.window)
    [robot] = recipe.policy.define(earlier.spec, [windows], tmp_path / "later").robots
    assert (robot.embodiment, robot.convention) == (stated, earlier.spec.robots[0].convention)
