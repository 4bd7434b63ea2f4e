"""A mixture of experts trains on several ranks as it does in one plain process of transformers."""

import json

import numpy as np
import pytest
import torch

from embodia import checkpoints
from embodia.platform.tensors import local
from embodia.stages.export.policy import Export
from tests import planners, support

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

KEYS = {"policy__lora_rank": None, "policy__picture_size": None, "micro_batch": 2, "save_every": 1}
KEYS |= {"steps": 4, "data__held_out": 0.25, "optimizer__lr": 1e-3, "optimizer__eps": 1e-5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return planners.write_model(tmp_path_factory.mktemp("moe"), "qwen3_vl_moe")


@pytest.fixture(scope="module")
def make_job(model, tmp_path_factory):
    data = planners.write_data(tmp_path_factory.mktemp("planner") / "table")
    return lambda run, **keys: planners.job(run, model, data, **KEYS | keys)


@pytest.fixture(scope="module")
def alone(one_rank, make_job, tmp_path_factory):
    return support.train(make_job(tmp_path_factory.mktemp("alone")))


def spread_over(run):
    return [start["layout"]["expert_parallel"] for start in support.events(run, "started")]


def last_weights(run):
    return support.tensors(checkpoints.of_run(run)[-1].path / checkpoints.WEIGHTS)


def assert_same_run(run, expected):
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(support.metrics(run, name), support.metrics(expected, name), rtol=1e-4)
    torch.testing.assert_close(last_weights(run), last_weights(expected), atol=1e-5, rtol=0)
    for file in (expected / "answers").iterdir():
        ours = json.loads((run / "answers" / file.name).read_text())
        assert ours["answers"] == json.loads(file.read_text())["answers"]


def test_two_ranks_match_transformers_resume_on_others_and_export(make_job, model, alone, tmp_path):
    job = make_job(tmp_path / "run", steps=1)
    support.train_on_ranks(job, 2)
    planners.assert_first_step_is_transformers(job, model)

    # Four ranks have an expert each, and three cannot share four, so they gather them.
    support.train_on_ranks(make_job(job.run, steps=2, recompute="cheap"), 4)
    support.train_on_ranks(make_job(job.run, steps=3), 3)
    logits = support.on_ranks(2, train_and_give_logits, make_job(job.run, recompute="all"), model)
    assert spread_over(job.run) == [2, 4, 1, 2]
    assert_same_run(job.run, alone)
    assert len(support.events(job.run, "notice")) == 1  # the untuned model was asked once

    export = Export(job.run).run(tmp_path / "export").out
    exported, processor = planners.in_transformers(export)
    inputs = planners.inputs_of(processor, chat())
    torch.testing.assert_close(exported(**inputs).logits, torch.tensor(logits), atol=1e-5, rtol=0)
    assert (planners.in_transformers(model)[0](**inputs).logits - torch.tensor(logits)).abs().max() > 0.01
    shapes = [
        {name: one.shape for name, one in support.tensors(folder).items()} for folder in (export, model)
    ]
    assert shapes[0] == shapes[1]  # the experts' axes lie as published, which vLLM expects


def chat():
    from embodia.policies import planning

    picture = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    return planning.prompt(planning.Question([picture], planners.GOAL))


def train_and_give_logits(job, folder):
    """The logits are those of the sharded model, at the run's last step."""
    from embodia.training.setup import build_trainer, choose_layout

    support.train(job)
    trainer = build_trainer(job, choose_layout(job), checkpoints.of_run(job.run)[-1])
    trainer.close()
    model = trainer.policy.model
    assert local(model.get_parameter("model.language_model.layers.0.mlp.experts.down_proj")).shape == (
        2,
        32,
        24,
    )
    inputs = planners.inputs_of(planners.in_transformers(folder)[1], chat())
    with torch.no_grad():
        return trainer.policy.units()[0].root(lambda: model(**inputs).logits).tolist()


def test_two_replicas_of_spread_experts_train_as_one_rank(make_job, alone, tmp_path):
    run = support.train_on_ranks(make_job(tmp_path, shard=2), 4, per_node=2)
    assert spread_over(run) == [2]
    assert_same_run(run, alone)


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        ({"policy__lora_rank": 2}, {}),
        ({"policy__lora_rank": 2, "policy__layers": 1}, {"whole_frozen": False}),
        ({}, {}),
    ],
)
def test_bf16_on_two_ranks_stays_near_one_rank(make_job, tmp_path, keys, layout):
    keys = keys | {"precision": "bfloat16", "steps": 2}
    one = support.train(make_job(tmp_path / "one", **keys))
    two = support.train_on_ranks(make_job(tmp_path / "two", **keys), 2, **layout)
    assert spread_over(two) == [2]
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(support.metrics(two, name), support.metrics(one, name), rtol=0.03)


def test_the_command_trains_on_two_workers_and_export_and_plan_follow(make_job, model, alone, tmp_path):
    keys = planners.keys(model, **KEYS)
    sets = [word for key, value in keys.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    data = ["--data", make_job(tmp_path / "unused").data[0]]
    run = tmp_path / "run"
    trained = support.embodia_json("train", "planner", *data, "--out", run, "--workers", 2, *sets)
    assert spread_over(run) == [2] and {"accuracy", "untuned_accuracy"} <= trained.keys()
    assert_same_run(run, alone)
    export = support.embodia_json("export", run, tmp_path / "export")["out"]
    plan = support.embodia_json("plan", "planner", *data, *sets, "--set", f"model={export}")
    assert plan["total_parameters"] == planners.in_transformers(export)[0].num_parameters()
