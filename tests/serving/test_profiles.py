"""The profile of a policy's training data: how it is measured, stored and recovered."""

import json
import shutil

import numpy as np
import pytest

from embodia import checkpoints
from embodia.checkpoints.resolve import resolve_stored
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.lineage import profiles
from embodia.platform.storage import mapped
from tests import robots


@pytest.mark.parametrize("block_bytes", [1 << 20, 200])
def test_only_the_given_episodes_count_and_no_step_crosses_their_ends(tmp_path, monkeypatch, block_bytes):
    def episode(values):
        action = np.tile(np.float32(values)[:, None], 8)
        return Episode("wave", {ACTION: action, STATE: action - 0.5}, {})

    episodes = map(episode, [[0, 1, 2, 5], [90, -90, 90, 0], [20, 21, 22, 23]])
    blind = robots.DROID.model_copy(update={"cameras": ()})
    dataset = Dataset(robots.write(tmp_path / "data", blind, episodes))
    monkeypatch.setattr(mapped, "_BYTES_PER_BLOCK", block_bytes)
    profile = profiles.measure(dataset, np.array([0, 2]))
    assert (profile.action.low, profile.action.high) == ((0,) * 8, (23,) * 8)
    assert (profile.state.low, profile.state.high) == ((-0.5,) * 8, (22.5,) * 8)
    assert (profile.max_step, profile.max_tracking_error) == ((3,) * 8, (0.5,) * 8)
    assert profile.task == "wave"


def test_a_checkpoint_stores_its_profile_outside_its_identity_and_an_older_one_recovers_it(
    trained, droid, tmp_path
):
    last = checkpoints.find(trained)[-1]
    stored = profiles.of_policy(resolve_stored(str(trained)), 0)
    assert stored.action.high == tuple(Dataset(droid).rows[ACTION].max(axis=0))
    assert stored.cameras["wrist"].size == (54, 96)

    older = shutil.copytree(last.path, tmp_path / "older")
    manifest = json.loads((older / checkpoints.MANIFEST).read_text())
    [record] = manifest["training"]["data"]
    del record["profile"], record["embodiment"]

    def profile(card=None):
        (older / checkpoints.MANIFEST).write_text(json.dumps(manifest))
        policy = resolve_stored(str(older))
        assert policy.identity == last.identity
        return profiles.of_policy(policy, 0, card)

    assert profile() == stored
    record["fingerprint"] = "of other data"
    assert profile().action.high is None
    assert profile(card=str(droid)) == stored
