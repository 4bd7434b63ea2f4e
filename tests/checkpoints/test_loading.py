import json
import pickle
import shutil

import numpy as np
import pytest

from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.embodiment import Observation, Situation
from embodia.errors import InputError
from embodia.policies.cosmos3.transforms import samples
from embodia.stages.export import Export
from tests import support
from tests.robots import DROID

PICTURE = np.random.default_rng(0).integers(0, 256, (54, 96, 3), np.uint8)
NOW = Observation({camera.name: PICTURE for camera in DROID.cameras}, np.linspace(0, 1, 8, dtype=np.float32))
SITUATIONS = [Situation("fold the towel", [NOW], seed=1, step=2)]


def test_swapping_tensors_acts_as_loading_afresh_does(trained):
    first, last = pickle.loads(pickle.dumps(resolve(str(trained))))
    assert [(first.step, first.embodiments), (last.step, last.base)] == [(2, {0: DROID}), (4, first.base)]
    holder = loading.PolicyCache(["fold the towel"])
    policy = holder.load(first)
    before = policy.act(0, SITUATIONS)
    assert holder.load(last) is policy
    after = policy.act(0, SITUATIONS)
    assert after == pytest.approx(support.acting_policy(last.checkpoint).act(0, SITUATIONS), abs=1e-5)
    assert after != pytest.approx(before, abs=1e-4)


def test_an_export_needs_no_card_and_acts_as_its_checkpoint(trained, tmp_path):
    out = Export(trained, to="diffusers").run(tmp_path / "export").out
    [exported], last = resolve(str(out)), resolve(str(trained))[-1]
    holder = loading.PolicyCache()
    assert (exported.step, exported.embodiments, exported.precision) == (4, {0: DROID}, "float32")
    assert np.array_equal(holder.load(exported).act(0, SITUATIONS), holder.load(last).act(0, SITUATIONS))
    assert resolve(str(shutil.copytree(out, tmp_path / "copy")))[0].identity == exported.identity


FRAMING = (
    "This video contains concatenated views from multiple camera perspectives. The top row is from the "
    "wrist-mounted camera. The bottom row contains two horizontally concatenated third-person perspective "
    "views of the scene from opposite sides, with the robot visible."
)
PUBLISHED_PROMPTS = {
    "qwen": f"fold the towel. {FRAMING} The video is 2.0 seconds long and is of 15 FPS. "
    "This video is of 544x736 resolution.",
    "edge": json.dumps(
        {
            "cinematography": {"framing": FRAMING},
            "actions": [{"time": "0:00-0:02", "description": "fold the towel."}],
            "duration": "2s",
            "fps": 15.0,
            "resolution": {"H": 544, "W": 736},
            "aspect_ratio": "4,3",
        }
    ),
}


@pytest.mark.parametrize(("backbone", "guide_above"), [("qwen", 0), ("edge", 960)])
def test_nvidias_droid_policies_get_their_published_conventions(models, tmp_path, backbone, guide_above):
    folder = tmp_path / "Cosmos3-Policy-DROID"
    folder.symlink_to(models[backbone])
    [stored] = resolve(str(folder))
    policy = loading.PolicyCache().load(stored)
    settings, [transform] = policy.settings, policy.transforms
    assert (settings.sampling_steps, settings.guidance, settings.guide_above) == (4, 3, guide_above)
    assert (transform.config.domain, transform.latent_shape, transform.row_count) == (8, (9, 33, 40), 33)
    rows, _ = transform.rows(np.array([1, 2, 3, 4, 5, 6, 7, 0.25]), None, 8)
    assert rows[0].tolist() == [1, 2, 3, 4, 5, 6, 7, 0.75]
    assert samples.acting_prompt(transform, "fold the towel") == PUBLISHED_PROMPTS[backbone]


def test_what_cannot_be_resolved_says_what_to_give(trained, models, tmp_path):
    for name, options, message in [
        (models["qwen"], {}, "add --card droid"),
        (models["qwen"], {"card": "libero"}, "the card does not fit"),
        (trained, {"embodiment": "droit"}, "Did you mean 'droid'"),
        (tmp_path, {}, "holds no checkpoint"),
        (tmp_path / "absent", {}, "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve(str(name), **options)
