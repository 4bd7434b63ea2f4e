"""A run that meets a damaged video saves first, and after the mend goes on as if nothing had happened."""

import shutil

import pytest

from embodia import checkpoints
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import Mix, split
from embodia.errors import InputError
from tests import robots, support

KEYS = {"batch": 2, "steps": 5, "policy__cache_latents": False, "policy__cache_pictures": False}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Each episode has a single window."""
    return robots.make_dataset(tmp_path_factory.mktemp("data") / "whole", robots.LIBERO, 20, 9, (32, 32))


@pytest.fixture
def make_job(whole, models, tmp_path):
    data = shutil.copytree(whole, tmp_path / "data")
    keys = KEYS | {"policy__pad_windows": False}
    return lambda name, **more: support.job(tmp_path / name, models["qwen"], [data], **keys | more)


def video_at(job, position):
    """The video of the window at a position in the stream, or of a held-out one for None."""
    dataset = Dataset(job.data[0])
    training, held_out = split(dataset, job.recipe.data, job.recipe.policy.window)
    if position is None:
        return dataset.video("wrist", held_out.take([0])[0].episode)[0]
    [(_, window)] = Mix([training], job.recipe.data, job.recipe.seed).take([position])
    return dataset.video("wrist", window.episode)[0]


def refusal(job):
    with pytest.raises(InputError) as error:
        support.train(job)
    return str(error.value)


def saved_steps(job):
    return [checkpoint.step for checkpoint in checkpoints.find(job.run)]


@pytest.mark.parametrize(("position", "step"), [(7, 3), (None, 1)], ids=["training", "held out"])
def test_the_last_whole_step_is_saved_and_the_losses_are_the_same(one_rank, make_job, position, step):
    expected = support.metrics(support.train(make_job("undisturbed")))
    job = make_job("run")
    video = video_at(job, position)
    intact = video.read_bytes()
    video.write_bytes(intact[:200])
    message = refusal(job)
    assert str(video) in message
    assert f"checkpoint of step {step}" in message
    assert saved_steps(job) == [step]
    video.write_bytes(intact)
    assert support.metrics(support.train(make_job("run"))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("position", "keys", "step"),
    [(7, {}, 3), (None, {"data__held_out": 0.1}, 1), (7, {"batch": 4, "micro_batch": 1}, 1)],
    ids=["training", "held out", "accumulating"],
)
def test_two_ranks_save_together_when_one_meets_it(make_job, position, keys, step):
    job = make_job("run", **keys)
    video = video_at(job, position)
    video.unlink()
    assert str(video) in support.on_ranks(2, refusal_in_loads_of_one, job)
    assert str(video) in support.on_ranks(2, refusal_in_loads_of_one, job)  # the checkpoint is there already
    assert saved_steps(job)[0] == step


def refusal_in_loads_of_one(job):
    from embodia.training import layout

    layout._SAMPLES_PER_LOAD = 1  # so that a step can be given up after some of its gradients
    return refusal(job)
