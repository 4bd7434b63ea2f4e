import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.policies.augment import Augmentation
from embodia.training.recipe import Recipe
from tests import support


def asked(value):
    return settings.load("recipe", "tiny", Recipe, {"policy.augment": value}).policy.augment


def draws(value, count, cameras=1):
    rng, augment = np.random.default_rng(0), asked(value)
    return [Augmentation.draw(augment, cameras, rng, compiled=False) for _ in range(count)]


@pytest.fixture
def view():
    return torch.rand(2, 3, 40, 60, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("value", "jitter"), [(True, (0.3, 0.4, 0.5, 0.08)), ({"colour": 0.5}, (0.15, 0.2, 0.25, 0.04))]
)
def test_colours_span_torchvisions_range(value, jitter):
    drawn, expected = draws(value, 500), v2.ColorJitter(*jitter)
    for name in ("brightness", "contrast", "saturation", "hue"):
        amounts = [dict(draw.jitter)[name] for draw in drawn]
        assert (min(amounts), max(amounts)) == pytest.approx(getattr(expected, name), abs=0.01)


@pytest.mark.parametrize(("value", "height", "width"), [(True, 38, 57), ({"crop": 0.5}, 20, 30)])
def test_pictures_are_torchvisions(view, value, height, width):
    for draw in draws(value, 20):
        top, left = int((41 - height) * draw.top), int((61 - width) * draw.left)
        expected = v2.functional.resized_crop(view, top, left, height, width, [40, 60], antialias=True)
        for name, amount in draw.jitter:
            expected = getattr(v2.functional, f"adjust_{name}")(expected, amount)
        torch.testing.assert_close(draw([view])[0], expected, atol=1e-4, rtol=0)


def test_all_frames_of_a_window_change_alike(view):
    still = view[:1].expand(5, -1, -1, -1)
    for draw in draws({"crop": 0.8, "colour": 2, "camera_dropout": 0.5}, 20, cameras=2):
        for changed in draw([still, still]):
            torch.testing.assert_close(changed, changed[:1].expand_as(changed))
            assert not torch.allclose(changed, still)


def test_cameras_drop_out_at_the_rate_but_never_all(view):
    results = [draw([view] * 3) for draw in draws({"camera_dropout": 0.5}, 1000, cameras=3)]
    black = np.array([[not one.any() for one in views] for views in results])
    assert not black.all(axis=1).any()
    assert black.mean(axis=0) == pytest.approx([0.5 - 0.5**3 / 3] * 3, abs=0.05)
    assert all(torch.equal(one, view) or not one.any() for views in results for one in views)


def test_dropout_reaches_the_canvas(models, droid, tmp_path):
    from embodia.datasets.dataset import Dataset
    from embodia.datasets.mix import split

    job = support.job(tmp_path, models["qwen"], [droid], policy__augment={"camera_dropout": 0.99})
    policy = job.spec.build(torch.float32)
    window = split(Dataset(droid), job.recipe.data, policy.window)[0].take([0])[0]
    samples = [policy.prepare(0, window, np.random.default_rng(seed)) for seed in range(12)]
    tops = [s.transform.draw(s.pictures, s.augmentation)[:, :, :8].any().item() for s in samples]
    assert tops == [0 not in s.augmentation.dropped for s in samples]
    assert set(tops) == {True, False}


@pytest.mark.parametrize("value", [False, {}, {"crop": 1}])
def test_settings_that_change_nothing_are_off(value):
    assert asked(value) is False


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"color": 1}, "augment.color.*Did you mean 'colour'"),
        ({"crop": 95}, "augment.crop"),
        (0.5, "give true"),
    ],
)
def test_a_wrong_setting_is_named(value, message):
    with pytest.raises(InputError, match=message):
        asked(value)
