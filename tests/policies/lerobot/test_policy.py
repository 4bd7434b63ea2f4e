import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from embodia import checkpoints
from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, split
from embodia.errors import InputError
from embodia.stages.export import Export
from embodia.tools.plan import plan
from tests import support
from tests.policies.lerobot import shrunken

SITUATIONS = [shrunken.situation(seed) for seed in (1, 2)]
KEYS = {"policy__view_size": [32, 32], "policy__augment": True, "steps": 2}


def act_job(run, data, **keys):
    return shrunken.job(run, [data], "act", shrunken.ACT, **KEYS | keys)


def in_lerobot(folder):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    return policy, *make_pre_post_processors(config, folder)


def acts(name, situations=SITUATIONS, **options):
    return loading.PolicyCache().load(resolve(str(name), **options)[-1]).act(0, situations)


@pytest.fixture(scope="module")
def run(one_rank, data, tmp_path_factory):
    return support.train(act_job(tmp_path_factory.mktemp("act"), data))


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return Export(run).run(tmp_path_factory.mktemp("export") / "act").out


@pytest.fixture(scope="module")
def diffusion(data, tmp_path_factory):
    return shrunken.job(tmp_path_factory.mktemp("diffusion"), [data], "diffusion", shrunken.DIFFUSION)


@pytest.fixture
def foreign(exported, tmp_path):
    """As lerobot-train leaves it."""
    folder = tmp_path / "output/checkpoints/000200/pretrained_model"
    shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("embodia.json", ".*"))
    (folder.parents[1] / "last").symlink_to("000200")
    return folder


def edit(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


def test_the_export_gives_the_same_actions_in_lerobot(run, exported, data):
    policy, before, after = in_lerobot(exported)
    seen = shrunken.as_lerobot_sees(SITUATIONS[1].history[0])
    theirs = torch.cat([after(policy.select_action(before(seen))) for _ in range(3)])
    assert acts(run)[1] == pytest.approx(theirs.numpy(), abs=1e-5)
    assert np.array_equal(acts(exported), acts(run))
    assert acts(run / "base", card=str(data)) != pytest.approx(acts(run), abs=1e-4)


def test_a_resumed_run_with_recomputation_repeats_dropout_and_noise(run, data, tmp_path):
    support.train(act_job(tmp_path, data, steps=1, recompute="all"))
    support.train(act_job(tmp_path, data, recompute="cheap"))
    ours, theirs = (support.tensors(checkpoints.of_run(r)[-1].trained) for r in (tmp_path, run))
    torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=0)


@pytest.mark.parametrize("start", ["run", "exported"])
def test_training_goes_on_from_a_checkpoint_or_a_folder(start, request, run, data, tmp_path):
    job = shrunken.job(tmp_path, [data], "act", {}, model=str(request.getfixturevalue(start)))
    policy = job.spec.build(torch.float32)
    assert np.array_equal(policy.act(0, SITUATIONS), acts(run))


def test_a_window_is_what_lerobot_trains_on(diffusion, data):
    from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
    from lerobot.datasets.factory import resolve_delta_timestamps

    policy = diffusion.spec.build(torch.float32)
    times = resolve_delta_timestamps(policy.config, LeRobotDatasetMetadata("local/arm", data))
    theirs = LeRobotDataset("local/arm", data, delta_timestamps=times, video_backend="pyav")
    windows, _ = split(Dataset(data), DataSettings(), policy.window)
    for frame in (0, 14, 19):
        [ours] = policy.encode([policy.prepare(0, windows.take([frame])[0], np.random.default_rng(0))])
        found, expected = ours.pictures | ours.numbers | ours.padding, theirs[frame]
        assert len(found) == 8
        torch.testing.assert_close(found, {key: expected[key] for key in found})


def test_an_episode_gets_lerobots_noise_and_history_whatever_its_neighbours(diffusion):
    ours, situations = diffusion.spec.build(torch.float32), [shrunken.situation(n, past=1) for n in (1, 2)]
    policy, before, after = in_lerobot(diffusion.run / "base")
    earlier, now = (before(shrunken.as_lerobot_sees(then)) for then in situations[1].history)
    policy.select_action(earlier)
    policy.drop_queued_actions()
    torch.manual_seed(ours.transform.of_situation(situations[1]).seed)
    theirs = torch.cat([after(policy.select_action(dict(now))) for _ in range(3)]).numpy()
    assert ours.act(0, situations)[1] == pytest.approx(theirs, abs=1e-4)
    assert ours.act(0, [replace(situations[1], step=6)])[0] != pytest.approx(theirs, abs=1e-2)


def test_the_plan_counts_what_a_pass_does_and_batch_norm_stays_fixed(diffusion, data):
    policy = diffusion.spec.build(torch.float32)
    [window] = split(Dataset(data), DataSettings(), policy.window)[0].take([3])
    samples = [policy.prepare(0, window, np.random.default_rng(0))]
    buffers = {name: buffer.clone() for name, buffer in policy.model.named_buffers()}
    with FlopCounterMode(display=False) as counter:
        policy.loss(policy.encode(samples))["loss"].sum().backward()
    assert policy.flops(samples) == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert diffusion.workload.total_parameters == sum(p.numel() for p in policy.model.parameters())
    assert any("running_mean" in name for name in buffers)
    torch.testing.assert_close(dict(policy.model.named_buffers()), buffers)

    actions = window.actions[:2]
    assert policy.through_adapter(0, SITUATIONS[0], actions) == pytest.approx(actions, abs=1e-5)


def test_a_plan_needs_no_data_and_downloads_no_backbone():
    planned = plan("diffusion", overrides={"policy.config": {}})
    assert planned["fits"] and planned["trainable_parameters"] > 250e6


def test_an_output_of_lerobot_train_acts_once_its_robot_is_described(foreign, exported, data, tmp_path):
    with pytest.raises(InputError, match="Add --card"):
        resolve(str(foreign))
    [stored] = resolve(str(tmp_path / "output"), card=str(data))
    assert (stored.step, stored.embodiments) == (200, {0: shrunken.ROBOT})

    def rename(processor):
        processor["steps"][1]["config"]["rename_map"] = {
            f"observation.images.{old}": f"observation.images.{new}"
            for old, new in (("hand", "wrist"), ("exterior_2", "exterior_1"))
        }

    edit(foreign / "policy_preprocessor.json", rename)
    with pytest.raises(InputError, match=r"it takes observation\.images\.exterior_2"):
        resolve(str(foreign), card=str(data))
    card = shrunken.ROBOT.model_dump(mode="json") | {"format": "lerobot"}
    for part in card["state"] + card["action"]:
        part["source"] = "anything"
    for camera, source in zip(card["cameras"], ("hand", "exterior_2"), strict=True):
        camera["source"] = f"observation.images.{source}"
    (tmp_path / "card.yaml").write_text(yaml.safe_dump(card))
    assert np.array_equal(acts(foreign, card=str(tmp_path / "card.yaml")), acts(exported))
    with pytest.raises(InputError, match="its action has 8 values, and the card's 7"):
        resolve(str(foreign), card="bridge")


def test_training_starts_from_the_last_checkpoint_of_lerobot_train(foreign, exported, data, tmp_path):
    job = act_job(tmp_path / "run", data, model=str(tmp_path / "output"))
    started_from, saved = (
        load_file(folder / "model.safetensors") for folder in (job.spec.base.folder(), exported)
    )
    torch.testing.assert_close(started_from, saved, rtol=0, atol=0)
    with pytest.raises(InputError, match="is a lerobot policy, and the recipe trains cosmos3"):
        plan("tiny", overrides={"model": str(tmp_path / "output")})


def test_inference_settings_reach_lerobots_configuration(run):
    whole = acts(run)
    assert whole.shape[1] > 1
    assert np.array_equal(acts(run, overrides={"policy.config.n_action_steps": 1}), whole[:, :1])
    with pytest.raises(InputError, match="has no key 'num_steps'"):
        acts(run, overrides={"policy.config.num_steps": 4})
    with pytest.raises(InputError, match="Give a number above 0"):
        acts(run, overrides={"policy": {"config": {"n_action_steps": 0}}})


def test_a_name_on_the_hub_acts_and_its_plan_fetches_no_weights(exported, tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()  # a folder with the owner's name hides nothing
    monkeypatch.chdir(tmp_path)
    asked = []

    def download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        return exported

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert plan("act", overrides={"model": "acme/arm", "policy.config": {}})["fits"]
    assert set(asked) == {"config.json", "embodia.json"}
    assert np.array_equal(acts("acme/arm"), acts(exported))


def test_a_policy_that_names_no_blocks_is_sharded_whole(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr("lerobot.policies.act.modeling_act.ACTPolicy._fsdp_wrap_modules", None)
    job = act_job(tmp_path, data)
    assert len(job.workload.trained.blocks) == 1
    assert support.metrics(support.train(job)) == pytest.approx(support.metrics(run))


def test_a_folder_cannot_have_code_run_or_lack_weights(foreign, data, tmp_path, monkeypatch):
    weights = load_file(foreign / "model.safetensors")
    del weights["model.action_head.weight"]
    save_file(weights, foreign / "model.safetensors")
    with pytest.raises(InputError, match="action_head"):
        acts(foreign, card=str(data))

    (tmp_path / "own_step.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    edit(foreign / "config.json", lambda config: config.update(trust_remote_code=True))
    edit(foreign / "policy_postprocessor.json", lambda p: p["steps"].append({"class": "own_step.Step"}))
    with pytest.raises(InputError, match="only LeRobot's own steps"):
        resolve(str(foreign), card=str(data))
    assert not (tmp_path / "ran").exists()


def test_a_backbone_in_a_pickle_is_refused(data, tmp_path):
    config = shrunken.smolvla(tmp_path / "backbone") | {"load_vlm_weights": True}
    torch.save({}, tmp_path / "backbone/pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin is a pickle"):
        shrunken.job(tmp_path / "run", [data], "smolvla", config)


def test_what_cannot_train_says_why(run, data, libero, tmp_path, monkeypatch):
    monkeypatch.setattr("embodia.platform.plugins.find_spec", lambda _: None)
    for sources, name, config, keys, message in [
        ([data], "acts", {}, {}, "Did you mean 'act'"),
        ([data], "act", {"chunk": 4}, {}, "Did you mean 'chunk_size'"),
        ([data], "act", {"chunk_size": "long"}, {}, "chunk_size"),
        ([data], "act", {"chunk_size": 4}, {}, "upper bound"),
        ([data], "act", {"temporal_ensemble_coeff": 0.01, "n_action_steps": 1}, {}, "ensembling"),
        ([data], "tdmpc", {}, {}, "does not learn chunks"),
        ([data], "groot", {}, {}, "extra `groot`"),
        ([data], "diffusion", {}, {"model": str(run)}, "is LeRobot's act"),
        ([data], "act", {}, {"model": str(data)}, "is not a LeRobot policy"),
        ([data, libero], "act", {}, {}, "different embodiments"),
        ([libero], "act", shrunken.ACT, {}, "cannot train on this robot"),
    ]:
        with pytest.raises(InputError, match=message):
            shrunken.job(tmp_path, sources, name, config, **keys)
    with pytest.raises(InputError, match="Export it to lerobot"):
        Export(run, to="diffusers").run(tmp_path / "out")
