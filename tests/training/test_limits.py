"""Absurd sizes in a recipe or in a data set's metadata are refused before they cost memory."""

import json
import shutil

import pytest

from embodia.errors import InputError
from embodia.tools.plan import plan
from embodia.training.layout import Cluster, Layout
from tests import support

BILLION = 10**9


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("tiny", "batch", BILLION),
        ("tiny", "seed", 2**64),
        ("tiny", "loader_threads", BILLION),
        ("tiny", "policy.chunk", BILLION),
        ("tiny", "policy.lora_rank", BILLION),
        ("tiny", "policy.sampling_steps", BILLION),
        ("tiny", "policy.robot.canvas", [16000, 16000]),
        ("tiny", "policy.robot.view_size", [16000, 16000]),
        ("act", "policy.view_size", [16000, 16000]),
        ("act", "policy.config.chunk_size", BILLION),
        ("act", "policy.config.n_encoder_layers", BILLION),
        ("diffusion", "policy.config.n_obs_steps", BILLION),
    ],
)
def test_a_recipe_key_over_its_limit_is_named(recipe, key, value):
    with pytest.raises(InputError, match=key.rpartition(".")[2]):
        plan(recipe, overrides={key: value})


def test_a_span_longer_than_the_batch_takes_no_memory():
    layout = Layout(Cluster(1, 1, 1e9), batch=4, accumulation=2, shard=1, frozen_shard=1, span=10**15)
    assert layout.local_batch(0).loads == ((range(2), range(2, 4)),)


def test_a_tiny_model_is_not_fitted_to_clips_that_no_memory_holds(droid, tmp_path):
    with pytest.raises(InputError, match=r"Lower policy\.chunk"):
        support.job(tmp_path, "tiny", [droid], policy__chunk=16384, policy__robot={"canvas": [8192, 8192]})


def test_a_camera_that_is_declared_huge_is_named(droid, tmp_path):
    root = shutil.copytree(droid, tmp_path / "data")
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["observation.images.wrist"]["shape"] = [100_000, 100_000, 3]
    (root / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match=r"info\.json.*wrist.*100000x100000"):
        plan("tiny", [root])
