"""GR00T N1.5 trains from teams' folders, and its exports are folders of the same layout."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import embodia
from embodia import checkpoints
from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.policies.groot.convention import Convention
from embodia.stages.export import Export
from tests import robots, support
from tests.policies.groot import inputs, tiny


def job(run, layout, saved, data, **keys):
    folder, own = saved[layout]
    return tiny.job(run, folder, data, **{f"policy__{key}": value for key, value in own.items()} | keys)


def weights_in(folder):
    return {name: one for file in folder.glob("model*.safetensors") for name, one in load_file(file).items()}


@pytest.mark.parametrize(("layout", "new_robot"), [("nvidia", False), ("lerobot", True)])
def test_an_export_is_the_starting_folder_with_the_trained_tensors(
    layout, new_robot, saved, arm_data, eagle, one_rank, tmp_path
):
    keys = {"policy__new_robot": new_robot, "policy__tune_llm": new_robot, "save_every": 1}
    run = support.train(job(tmp_path / "run", layout, saved, arm_data, **keys))
    cache = loading.PolicyCache()
    first, last = (cache.load(one).act(0, tiny.SITUATIONS) for one in resolve(str(run)))
    assert np.abs(first - last).max() > 1e-3

    out = Export(run).run(tmp_path / "export").out
    assert np.array_equal(tiny.acting(resolve(str(out))[0].spec).act(0, tiny.SITUATIONS), last)
    before, after = (weights_in(folder) for folder in (saved[layout][0], out))
    prefix = "_groot_model." if layout == "lerobot" else ""
    decoder = f"{prefix}action_head.action_decoder.layer2.W"
    assert before.keys() == after.keys()
    assert [not torch.equal(a, b) for a, b in zip(before[decoder], after[decoder], strict=True)] == [
        False
    ] * 31 + [True]
    # Without our own file it is read as any team's folder is.
    (out / "embodia.json").unlink()
    theirs = tiny.acting(tiny.describe(out, **saved[layout][1]))
    assert theirs.act(0, tiny.SITUATIONS) == pytest.approx(last, abs=1e-5)


def test_a_known_robot_keeps_its_statistics_and_a_new_one_gets_the_datas(
    saved, arm_data, eagle, tmp_path, capsys
):
    known = Convention.of(job(tmp_path / "known", "nvidia", saved, arm_data).spec).inputs
    assert list(known.action[0].statistics["max"]) == inputs.statistics("action.single_arm", 5)["max"]
    assert "Column 1 of the action's single_arm spans" in capsys.readouterr().err  # it never varied before

    base = tiny.write_nvidia(tmp_path / "base", {"gr1": {}, "oxe_droid": {}})
    new = Convention.of(tiny.job(tmp_path / "new", base, arm_data, policy__eagle=eagle).spec).inputs
    assert (new.tag, new.slot, [view.key for view in new.views]) == ("new_embodiment", 31, ["wrist", "front"])
    assert [(one.key, one.start, one.mode) for one in new.action] == [
        ("joint", 0, "min_max"),
        ("gripper", 5, "min_max"),
    ]
    assert new.action[0].statistics["max"] == pytest.approx(Dataset(arm_data).rows["action"].max(axis=0)[:5])


def test_another_robot_must_be_asked_for(saved, eagle, one_rank, tmp_path):
    """LIBERO's has no state, and relative actions."""
    data = robots.make_dataset(tmp_path / "data", robots.LIBERO, 4, 4, (32, 32))
    with pytest.raises(InputError, match="new_robot=true"):
        job(tmp_path / "refused", "nvidia", saved, data)
    keys = {"policy__new_robot": True, "policy__eagle": eagle, "policy__chunk": 3, "steps": 1}
    run = support.train(tiny.job(tmp_path / "run", saved["nvidia"][0], data, **keys))
    assert [one.absolute for one in Convention.of(checkpoints.of_run(run)[0].spec).inputs.action] == [
        False,
        False,
        True,
    ]
    again = tiny.job(tmp_path / "again", run, data, policy__chunk=3).spec
    assert again.robots == checkpoints.of_run(run)[0].spec.robots and len(again.base.overlays) == 1
    with pytest.raises(InputError, match="trained under the tag new_embodiment"):
        tiny.job(tmp_path / "other", run, data, policy__embodiment_tag="gr1")


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_two_ranks_train_as_one_does(whole, saved, arm_data, tmp_path):
    """The tiny model has no dropout, whose draws depend on how a batch is split."""
    keys = {"steps": 3, "policy__tune_visual": whole, "policy__tune_llm": whole}
    runs = [
        support.train_on_ranks(job(tmp_path / str(ranks), "nvidia", saved, arm_data, **keys, **more), ranks)
        for ranks, more in ((1, {}), (2, {"recompute": "all"}))
    ]
    assert support.events(runs[1], "started")[0]["layout"]["shard"] == 2
    for curve in ("loss", "gradient_norm", "held_out_loss", "action_error"):
        np.testing.assert_allclose(*(support.metrics(run, curve) for run in runs), rtol=1e-4)
    one, two = (loading.PolicyCache().load(resolve(str(run))[-1]).act(0, tiny.SITUATIONS) for run in runs)
    assert two == pytest.approx(one, abs=1e-3)


@pytest.mark.slow
def test_two_ranks_resume_exactly_in_bfloat16_with_dropout(saved, arm_data, tmp_path):
    folder, own = saved["nvidia"]
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "config.json").write_text(json.dumps(inputs.MODEL).replace('"dropout": 0.0', '"dropout": 0.2'))
    keys = {"precision": "bfloat16", "policy__tune_visual": True}
    for name, steps in (("whole", 3), ("resumed", 2), ("resumed", 3)):
        support.train_on_ranks(job(tmp_path / name, 0, [(model, own)], arm_data, steps=steps, **keys), 2)
    whole, resumed = (support.metrics(tmp_path / name) for name in ("whole", "resumed"))
    assert whole == resumed and len(whole) == 3 and np.isfinite(whole).all()


@pytest.mark.slow
def test_the_commands_take_a_teams_folder(saved, arm_data, tmp_path):
    folder, own = saved["nvidia"]
    keys = {f"policy.{key}": value for key, value in own.items()}
    short = keys | {"batch": 4, "held_out_windows": 4, "data.held_out": 0.25, "precision": "float32"}
    short |= {"optimizer.warmup_steps": 0, "optimizer.lr": 3e-3}
    assert embodia.plan("groot-n15", arm_data, model=folder, overrides=short)
    embodia.train("groot-n15", arm_data, tmp_path / "run", model=folder, steps=30, overrides=short)
    result = embodia.evaluate(
        [folder, tmp_path / "run"], out=tmp_path / "scores", data=arm_data, card=arm_data, overrides=keys
    )
    errors = {score["checkpoint"]: score["action_error"] for score in result["scores"]}
    assert len(errors) == 2 and max(errors, key=errors.get) == str(folder)
