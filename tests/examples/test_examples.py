"""The example plug-ins go the whole way, from recordings to a served export, by the public functions."""

import ast
import json
import pickle
import re
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, linear

import embodia
from embodia import checkpoints, rollout, simulators
from embodia.datasets.dataset import Dataset
from embodia.platform.config import settings
from embodia.stages.train.stage import plan_job
from embodia.training import SampleSource
from embodia.training.objective import Imitation
from embodia.training.recipe import Recipe
from embodia.training.setup import choose_layout
from embodia.training.trainer import Trainer
from tests import plug_ins, support
from tests.datasets import helpers
from tests.plug_ins import EXAMPLES
from tests.released.surface import PLUG_IN_TYPES

CARD, RECIPE, SUITE = (EXAMPLES / f"{name}.yaml" for name in ("card", "recipe", "suite"))
EPISODES = 30


@pytest.fixture(scope="module", autouse=True)
def _installed(tmp_path_factory, one_rank):
    more = {
        "policies": {
            "dreaming": "tests.examples.extras:DreamingSettings",
            "broken": "no_such_module:Settings",
        },
        "objectives": {"critic": "tests.examples.extras:CriticSettings"},
    }
    with plug_ins.installed(tmp_path_factory.mktemp("site"), **more), plug_ins.in_this_process():
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("reach")
    (root / "raw").mkdir()
    simulators.create("reach:target").record(range(EPISODES), root / "raw", "episode")
    return helpers.convert(root / "raw", root / "data", card=str(CARD)).out


@pytest.fixture(scope="module")
def run(data):
    embodia.train(RECIPE, data, data.with_name("run"))
    return data.with_name("run")


@pytest.fixture(scope="module")
def exported(run):
    embodia.export(run, run.with_name("export"))
    return run.with_name("export")


def by_hand(folder, states):
    """The network, from its tensors and none of the example's code."""
    weights = load_file(next(folder.glob("*.safetensors")))
    hidden = gelu(linear(torch.tensor(states), weights["0.weight"], weights["0.bias"]))
    hidden = gelu(linear(hidden, weights["1.1.weight"], weights["1.1.bias"]))
    return linear(hidden, weights["2.weight"], weights["2.bias"]).unflatten(-1, (2, 2)).numpy()


def job_of(data, out, **keys):
    out.mkdir(exist_ok=True)
    return plan_job(settings.load("recipe", RECIPE, Recipe, keys), [Dataset(data)], out)


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_an_example_imports_only_what_is_public(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    assert not [
        a.name for node in nodes if isinstance(node, ast.Import) for a in node.names if "embodia" in a.name
    ]
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("embodia")]
    assert ours
    for node in ours:
        assert {alias.name for alias in node.names} <= set(PLUG_IN_TYPES[node.module].split())


def test_the_reader_gives_what_numpy_stored_and_open_dataset_shows_it(data):
    episodes = embodia.open_dataset(data)
    assert len(episodes) == len(list(episodes)) == EPISODES
    with np.load(data.with_name("raw") / f"episode_{EPISODES - 1}.npz") as stored:
        last = episodes[-1]
        assert (last.task, len(last), last.success) == ("Move to the target", len(stored["action"]), None)
        np.testing.assert_array_equal(last.actions, stored["action"])
        np.testing.assert_array_equal(last.observation(-1).state, stored["state"][-1])
        errors = np.abs(last.pictures("top")[:, None].astype(int) - stored["top"]).mean(axis=(2, 3, 4))
        assert errors.argmin(axis=1).tolist() == list(range(len(last)))
        np.testing.assert_array_equal(last.observation(1).pictures["top"], last.pictures("top")[1])
    assert len(helpers.open_in_lerobot(data)) == sum(map(len, episodes))
    with pytest.raises(embodia.InputError, match="Did you mean 'top'"):
        last.pictures("tpo")
    with pytest.raises(IndexError):
        episodes[EPISODES]


def test_the_policy_learns_the_task_and_its_recordings_replay(run, data, tmp_path):
    scored = embodia.evaluate([run, run / "base"], SUITE, tmp_path / "eval", overrides={"videos": 0})
    trained, untrained = (standing["successes"] for standing in scored["ranking"])
    assert scored["best"] == str(checkpoints.find(run)[-1].path)
    assert trained >= 18 and untrained <= 4
    replayed = embodia.evaluate(run, SUITE, tmp_path / "replay", replay=data, overrides={"videos": 0})
    assert replayed["ranking"][0]["successes"] == 20


def test_the_objective_is_what_is_minimised(data, tmp_path):
    """With one window in a step, the logged losses are that window's own."""
    keys = {"batch": 1, "steps": 3, "data.held_out": 0}
    robust = support.train(job_of(data, tmp_path / "robust", **keys))
    plain = support.train(job_of(data, tmp_path / "plain", objective={"type": "imitation"}, **keys))
    imitation = np.array(support.metrics(robust, "imitation_loss"))
    np.testing.assert_allclose(support.metrics(robust), 0.01 * np.log1p(imitation / 0.01), rtol=1e-5)
    assert imitation[0] == pytest.approx(support.metrics(plain)[0])
    norms = [support.metrics(run, "gradient_norm")[0] for run in (robust, plain)]
    assert norms[0] == pytest.approx(norms[1] / (1 + imitation[0] / 0.01), rel=1e-4)


def test_a_run_keeps_its_objective(run, data):
    for overrides, key in [({"objective.scale": 2}, "objective.scale"), ({"objective": {}}, "objective")]:
        with pytest.raises(embodia.InputError, match=f"holds other work: its {key}"):
            embodia.train(RECIPE, data, run, overrides=overrides)


@pytest.mark.slow
def test_a_critic_trains_and_resumes_on_two_ranks_and_stays_out_of_the_policy(data, tmp_path):
    keys = {"objective": {"type": "critic"}, "optimizer.lr": 0.05, "optimizer.decay_steps": 40}
    whole = support.train(job_of(data, tmp_path / "whole", steps=30, **keys))
    support.train(job_of(data, tmp_path / "halves", steps=15, **keys))
    second_half = tmp_path / "job.pickle"
    second_half.write_bytes(pickle.dumps(job_of(data, tmp_path / "halves", steps=30, **keys)))
    support.on_ranks(2, plug_ins.train_pickled, second_half)
    values = support.metrics(whole, "value_loss")
    assert values[-1] < values[0] / 4
    np.testing.assert_allclose(support.metrics(tmp_path / "halves", "value_loss"), values, rtol=1e-3)
    saved = support.tensors(checkpoints.find(whole)[-1].trained)
    assert saved.keys() == load_file(whole / "base/model.safetensors").keys()


class Counting(SampleSource):
    """Sample n has the state n, and lists have three samples, whatever the batch."""

    def __init__(self):
        self.made = 0

    def batches(self, start_step):
        for first in count(self.made, 3):
            self.made = first + 3
            yield [(torch.full((4,), float(n)), torch.zeros(2, 2)) for n in range(first, first + 3)]

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]


def test_the_trainer_takes_any_source_asks_for_nothing_ahead_and_stores_its_state(data, tmp_path):
    job, seen = job_of(data, tmp_path, batch=6, micro_batch=2), []

    class Watching(Imitation):
        def loss(self, encoded):
            seen.append([int(state[0]) for state, _ in encoded])
            return super().loss(encoded)

    def trainer(resume=None):
        return Trainer(job, choose_layout(job), Watching(job.spec.build(torch.float32)), Counting(), resume)

    with closing(trainer()) as first:
        first.step()
        assert (first.source.made, first.measure_held_out()) == (6, {})
        first.save()
        first.saver.close()
    with closing(trainer(checkpoints.find(tmp_path)[-1])) as second:
        second.step()
    assert seen == [[n, n + 1] for n in range(0, 12, 2)]


def test_the_export_loads_acts_and_trains_on_through_the_plug_in(exported, run, data, tmp_path):
    observation = embodia.open_dataset(data)[0].observation(0)
    for name in (run, exported):
        policy = embodia.load_policy(name)
        assert policy.step == 300
        actions = policy.act(observation, "Move to the target")
        np.testing.assert_allclose(actions, by_hand(exported, observation.state), atol=1e-6)
    embodia.train(RECIPE, data, tmp_path, model=exported, steps=1)
    assert support.metrics(tmp_path)[0] < support.metrics(run)[0] / 5
    assert checkpoints.find(tmp_path)[-1].manifest.training.parent.step == 300
    with pytest.raises(embodia.InputError, match=r"diffusers cannot load\. Export it to torch"):
        embodia.export(run, tmp_path / "other", to="diffusers")


def test_a_plug_in_keeps_its_folder_although_that_looks_like_another_kinds(exported, data, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "model")
    (folder / "transformer").mkdir()
    assert embodia.load_policy(folder).step == 300
    (folder / "embodia.json").unlink()
    assert embodia.load_policy(folder).step is None
    assert embodia.plan(RECIPE, data, model=folder)["trainable_tensors"] == 6


def test_a_plug_in_loads_from_the_hub_beside_a_folder_of_its_owners_name(exported, tmp_path, monkeypatch):
    snapshot, asked = tmp_path / "cache/snapshots/abc123", []

    def download(name, revision, allow_patterns):
        asked.append(name)
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in exported.glob(pattern) if file.is_file()):
            shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme").mkdir()
    policy = embodia.load_policy("acme/reach")
    message = {
        "prompt": "",
        "observation/top": np.zeros((8, 8, 3), np.uint8),
        "observation/state": np.ones(4),
    }
    np.testing.assert_allclose(policy.act(message), by_hand(exported, np.ones(4, np.float32)), atol=1e-6)
    assert (policy.name, set(asked)) == ("acme/reach", {"acme/reach"})
    with pytest.raises(embodia.InputError, match=r"'observation/state' has the shape \(3,\)"):
        policy.act(message | {"observation/state": np.ones(3)})


def test_serve_takes_inference_settings_and_stops_when_told(run, exported, data):
    ready, stop = Future(), threading.Event()
    observation = embodia.open_dataset(data)[0].observation(0)
    with ThreadPoolExecutor(1) as thread:
        options = {"port": 0, "overrides": {"policy.execute": 1}, "ready": ready.set_result, "stop": stop}
        serving = thread.submit(embodia.serve, run, **options)
        try:
            with closing(embodia.load_policy(ready.result(60)["address"])) as client:
                actions = client.act(observation, "Move to the target")
        finally:
            stop.set()
        assert serving.result(60)["actions"] == [1, 2]
    np.testing.assert_allclose(actions, by_hand(exported, observation.state)[:1], atol=1e-6)


def test_a_plug_in_is_a_world_model_if_it_says_so(run, data, tmp_path):
    with pytest.raises(embodia.InputError, match="mlp policy, which predicts no video"):
        embodia.imagine(run, data, tmp_path / "refused")
    embodia.train(RECIPE, data, tmp_path / "run", steps=1, overrides={"policy.type": "dreaming"})
    summary = embodia.imagine(tmp_path / "run", data, tmp_path / "out", limit=2)
    assert (summary["mode"], summary["episodes"], summary["scored_on"]) == ("forward_dynamics", 2, "held_out")
    brightness = embodia.open_dataset(tmp_path / "out")[0].pictures("top", 1, 3).mean(axis=(1, 2, 3))
    assert brightness == pytest.approx([50, 100], abs=3)


def test_trajectories_hold_rewards_and_tell_a_time_limit_from_an_ending():
    """The first episode heads for its target, and the second stands still."""

    def act(situations):
        states = np.array([situation.history[-1].state for situation in situations])
        moves = (states[:, 2:] - states[:, :2]) * [[situation.seed == 0] for situation in situations]
        return moves[:, None]

    scenes = simulators.create("reach:target").start([0, 1], "nominal")
    distance = np.linalg.norm(scenes.targets[1] - scenes.points[1])
    solved, stuck = rollout.collect(scenes, act, keep_observations=True)
    assert (solved.first_success, solved.truncated, solved.final_observation) == (
        len(solved.actions),
        False,
        None,
    )
    assert (stuck.first_success, stuck.truncated, stuck.final_observation.step) == (None, True, 20)
    assert stuck.rewards == pytest.approx([-distance] * 20)
    assert [situation.step for situation in stuck.observations] == list(range(20))


@pytest.mark.slow
def test_the_commands_in_the_docs_run_on_ray(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    block = (support.ROOT / "docs/contributing/plugins.md").read_text().split("```")[1]
    lines = [line.partition("#")[0].split()[1:] for line in block.splitlines() if line.startswith("embodia ")]
    results = {words[0]: support.embodia_json(*words, cwd=tmp_path) for words in lines}
    assert results["eval"]["ranking"][0]["successes"] >= 18
    assert json.loads((tmp_path / "reach/export/mlp.json").read_text())["settings"]["type"] == "mlp"


def test_the_code_in_the_docs_is_cut_from_the_examples():
    page = (support.ROOT / "docs/contributing/plugins.md").read_text()
    excerpts = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    files = [file.read_text().splitlines() for file in EXAMPLES.glob("*.py")]
    assert excerpts
    for excerpt in excerpts:
        lines = [line for line in excerpt.splitlines() if line.strip() != "..."]
        # Looking in an iterator uses it up, so the lines must come in their order.
        assert any(all(line in rest for line in lines) for rest in map(iter, files)), excerpt
