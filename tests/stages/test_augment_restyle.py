"""The mode `restyle`. tests/policies/cosmos3/test_video_transfer.py judges the pictures."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import embodia
from embodia.errors import InputError
from embodia.platform import tracking
from embodia.policies.video_transfer import Transfer
from tests import robots

SMALL = {"sampling_steps": 1, "chunk_frames": 5, "canvas": [32, 32]}


@pytest.fixture(autouse=True)
def _no_tracking(monkeypatch):
    monkeypatch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(mock.MagicMock()))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return robots.make_dataset(tmp_path_factory.mktemp("data") / "data", robots.LIBERO, 1, 7, (36, 50))


def test_the_chosen_cameras_are_drawn_anew_and_all_else_stays(models, data, tmp_path):
    keys = SMALL | {"prompt": {"scene": "a lawn"}, "cameras": ["front"]}
    with mock.patch.object(Transfer, "draw", autospec=True, side_effect=Transfer.draw) as draw:
        summary = embodia.augment(
            data, tmp_path / "out", mode="restyle", model=models["qwen"], overrides=keys
        )
    assert (summary["episodes"], summary["frames"]) == (1, 7)
    assert [call.args[3] for call in draw.call_args_list] == ['{"scene": "a lawn"}']
    old, new = embodia.open_dataset(data)[0], embodia.open_dataset(tmp_path / "out")[0]
    np.testing.assert_array_equal(new.actions, old.actions)
    np.testing.assert_array_equal(new.pictures("wrist"), old.pictures("wrist"))
    assert new.pictures("front").shape == (7, 36, 50, 3)
    assert np.abs(new.pictures("front").astype(int) - old.pictures("front")).mean() > 10
    with pytest.raises(InputError, match=r"holds other work: .*prompt"):
        keys["prompt"] = "a beach"
        embodia.augment(data, tmp_path / "out", mode="restyle", model=models["qwen"], overrides=keys)


def test_each_copy_draws_one_of_several_prompts_for_all_its_cameras(models, data, tmp_path):
    keys = {"prompt": ["a lawn", "a beach"]}
    with (
        mock.patch.object(Transfer, "__init__", return_value=None),
        mock.patch.object(Transfer, "draw", side_effect=lambda pictures, *_: pictures) as draw,
    ):
        embodia.augment(
            data, tmp_path / "out", mode="restyle", model=models["qwen"], copies=6, overrides=keys
        )
    prompts = [call.args[2] for call in draw.call_args_list]
    assert prompts[::2] == prompts[1::2] and set(prompts) == {"a lawn", "a beach"}


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (None, {"prompt": "a lawn"}, "Give --model"),
        ("data", {}, "needs a prompt"),
        ("data", {"prompt": "a lawn", "cameras": ["frnt"]}, "Did you mean 'front'"),
        ("data", {"prompt": "a lawn", "canvas": [30, 32]}, "multiple of 16"),
        ("data", {"prompt": "a lawn"}, "Give a Cosmos3 folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(data, tmp_path, model, keys, message):
    with pytest.raises(InputError, match=message):
        embodia.augment(data, tmp_path / "out", mode="restyle", model=model and data, overrides=keys)
    assert not (tmp_path / "out").exists()
