"""Training a planner in one process. Plain transformers is the judge."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import embodia
from embodia import InputError, checkpoints
from embodia.checkpoints.planners import is_planner, resolve_planner
from embodia.checkpoints.resolve import resolve
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, split
from embodia.platform.storage.files import home
from embodia.policies import planning
from embodia.policies.base_model import FinetunedWeights
from embodia.policies.planning_settings import AskingSettings, Questioner
from embodia.policies.vlm import VlmSettings, folders
from embodia.policies.vlm.learning import LearningVlm
from embodia.policies.vlm.weights import Weights
from embodia.stages.export.policy import Export
from embodia.stages.train.runs import summary
from embodia.training.layout import Cluster, Layout
from embodia.training.planning.moments import Moments
from embodia.training.planning.source import QuestionMix
from embodia.training.planning_objective import PlanningSettings
from tests import planners, support

pytestmark = pytest.mark.usefixtures("one_rank")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return planners.write_data(tmp_path_factory.mktemp("planner") / "table", unlabelled=[7])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return planners.write_model(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def tuned(model, data, tmp_path_factory):
    keys = {
        "steps": 50,
        "batch": 6,
        "optimizer__lr": 1e-2,
        "policy__lora_rank": None,
        "policy__cameras": ["front"],
    }
    keys |= {"data__held_out": 0.3, "held_out_windows": 24, "objective__done_seconds": 0}
    return planners.job(tmp_path_factory.mktemp("tuned"), model, data, **keys)


@pytest.fixture(scope="module")
def run(tuned):
    return support.train(tuned)


def answers(run, step):
    return json.loads((run / f"answers/step-{step:08d}.json").read_text())["answers"]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("qwen3_vl_moe", {"micro_batch": 3}),
        pytest.param("idefics3", {}, marks=slow),
        pytest.param("idefics3", {"policy__train_vision": True, "recompute": "all"}, marks=slow),
        pytest.param("qwen3_vl_moe", {"policy__train_vision": True}, marks=slow),
        pytest.param("cosmos3_omni", {"policy__feature_cache_gib": 0}, marks=slow),
        pytest.param("cosmos3_edge", {"recompute": "cheap"}, marks=slow),
        pytest.param("gemma3", {}, marks=slow),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_transformers(kind, keys, data, tmp_path):
    folder = planners.write_model(tmp_path / "model", kind)
    whole = {"policy__lora_rank": None, "policy__picture_size": None}
    job = planners.job(tmp_path / "run", folder, data, **whole | keys)
    support.train(job)
    planners.assert_first_step_is_transformers(job, folder)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "idefics3" else slow) for kind in planners.KINDS]
)
def test_an_export_of_lora_has_the_trained_loss_in_transformers(kind, data, tmp_path):
    folder = planners.write_model(tmp_path / "model", kind)
    keys = {"policy__lora_rank": 2, "policy__layers": 1, "policy__picture_size": 16, "optimizer__lr": 0.05}
    job = planners.job(tmp_path / "run", folder, data, steps=2, **keys)
    trainer = support.trainer(job)
    assert {name.split("layers.")[1][0] for name in trainer.optimizer.parameters} == {"1"}
    samples = trainer.policy.encode(next(trainer.source.batches(0)))
    before = trainer.step()["loss"]
    trainer.step()
    trainer.save()
    trainer.saver.close()
    trainer.close()
    with torch.no_grad():
        after = trainer.policy.loss(samples)["loss"].mean().item()

    out = Export(job.run).run(tmp_path / "export").out
    exported, processor = planners.in_transformers(out)
    chats = planners.first_chats(job)
    assert planners.plain_loss(exported, processor, chats).item() == pytest.approx(after, rel=1e-5)
    assert abs(after - before) > 0.01
    torch.testing.assert_close(resolve_planner(str(job.run)).load().model.state_dict(), exported.state_dict())


def test_a_planner_learns_what_only_the_picture_tells(run):
    result = summary(run)
    assert result["accuracy"] >= 0.9 and result["untuned_accuracy"] == 0
    rows = answers(run, 50)
    assert result["accuracy"] == np.mean([row["answer"] == row["expected"] for row in rows])
    assert result["held_out_questions"] == len(rows)
    held_out = checkpoints.of_run(run)[-1].manifest.training.data[0].held_out
    for row in rows:
        assert row["episode"] in held_out
        is_second = row["frame"] >= planners.change_in(row["episode"])
        assert row["expected"] == planners.order_in(row["episode"])[is_second]


def test_a_run_and_its_export_answer_as_they_were_scored(run, data, tmp_path):
    rows = answers(run, 50)
    episodes = embodia.open_dataset(data)
    questions = [
        planning.Question(
            [episodes[row["episode"]].observation(row["frame"]).pictures["front"]], row["goal"], row["so_far"]
        )
        for row in rows
    ]
    export = Export(run).run(tmp_path / "export").out
    for name in (str(run), str(export)):
        stored = resolve_planner(name)
        assert is_planner(name) and stored.record.step == 50
        assert [[camera.name for camera in cameras] for cameras in stored.camera_sets] == [["front"]]
        assert [training.run for training in stored.record.trainings()] == [str(run)]
        assert planning.ask(stored.load(), questions) == [row["answer"] for row in rows]
        with pytest.raises(InputError, match=r"is a planner.*--planner"):
            resolve(name)


def test_a_planner_keeps_its_cameras_when_its_data_sets_describe_them_differently(run):
    stored = resolve_planner(str(run))
    [robot] = stored.spec.robots
    on_head = tuple(camera.model_copy(update={"view": "head"}) for camera in robot.embodiment.cameras)
    other = robot.model_copy(update={"embodiment": robot.embodiment.model_copy(update={"cameras": on_head})})
    of_both = replace(stored, spec=stored.spec.model_copy(update={"robots": (robot, other)}))
    questioner = Questioner.of(on_head, of_both.camera_sets, AskingSettings())
    assert [name for name, *_ in questioner.cameras] == ["front"] and not questioner.lists_choices


def test_a_trained_tensor_that_the_model_no_longer_has_is_not_left_out(model, tmp_path):
    save_file({"model.renamed.q_proj.lora_A": torch.ones(2, 32)}, tmp_path / "old.safetensors")
    spec = resolve_planner(str(model)).spec
    base = spec.base.model_copy(update={"overlays": (FinetunedWeights.at(tmp_path),)})
    with pytest.raises(InputError, match=r"trained tensor model\.renamed"):
        spec.kind.load(spec.model_copy(update={"base": base}), None)
    with pytest.raises(InputError, match=r"trained tensor model\.renamed"):
        Weights(base, torch.float32)


def test_a_planner_refuses_an_unusable_gpu_and_an_old_transformers(model, monkeypatch):
    monkeypatch.setattr("embodia.platform.drivers._visible_gpu", lambda: "an H100")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(InputError, match="has a GPU"):
        resolve_planner(str(model)).load()
    monkeypatch.setattr("embodia.policies.vlm.settings.version", lambda _: "5.17.0")
    with pytest.raises(InputError, match=r"transformers 5\.27 or later, and this is 5\.17\.0"):
        resolve_planner(str(model))


def test_a_subtask_that_acting_would_cut_short_is_told_and_is_cut_in_scoring_too(
    model, data, tmp_path, capsys, monkeypatch
):
    edited = shutil.copytree(data, tmp_path / "data")
    embodia.edit(edited, episodes=[2], subtask=f"0:{'xz' * 40}")  # 80 tokens, and few enough characters
    embodia.edit(edited, episodes=[2], hold_out=True)
    job = planners.job(tmp_path / "run", model, edited)
    assert "In 1 of the episodes of data, first in episode 2" in " ".join(capsys.readouterr().err.split())
    allowed = []

    def replies(_, encoded, max_tokens):
        allowed.append(max_tokens)
        return [planning.Reply("")] * len(encoded)

    monkeypatch.setattr(LearningVlm, "replies", replies)
    support.trainer(job).close()
    assert set(allowed) == {planning.ANSWER_TOKENS}


def test_a_run_says_so_if_no_held_out_episode_has_subtasks(model, data, tmp_path):
    edited = shutil.copytree(data, tmp_path / "data")
    held_out = planners.job(tmp_path / "first", model, edited, data__held_out=0.3).splits[0].held_out
    embodia.edit(edited, episodes=held_out, clear_subtasks=True)
    run = support.train(planners.job(tmp_path / "run", model, edited, data__held_out=0.3))
    [notice] = support.events(run, "notice")
    assert "No held-out episode has subtasks" in notice["message"] and "accuracy" not in summary(run)


@slow
@pytest.mark.parametrize("kind", planners.KINDS)
def test_lora_in_bf16_starts_near_fp32_and_exports_bf16(kind, data, tmp_path):
    folder = planners.write_model(tmp_path / "model", kind)
    keys = {"policy__lora_rank": 2, "data__held_out": 0.3}
    exact, rounded = (
        support.train(planners.job(tmp_path / precision, folder, data, precision=precision, **keys))
        for precision in ("float32", "bfloat16")
    )
    assert support.metrics(rounded)[0] == pytest.approx(support.metrics(exact)[0], rel=0.02)
    exported, _ = planners.in_transformers(Export(rounded).run(tmp_path / "export").out)
    assert exported.dtype == torch.bfloat16
    planner = resolve_planner(str(rounded)).load()
    planner.model.bfloat16()  # as on a GPU
    [reply] = planner.reply([planners.first_chats(planners.job(tmp_path / "asked", folder, data))[0][:-1]], 3)
    assert reply.new_tokens


def test_a_batch_of_chats_is_answered_as_transformers_answers_each(model, tuned):
    chats = [chat[:-1] for chat in planners.first_chats(tuned)[:3]]
    chats.append([{"role": "user", "content": [{"type": "text", "text": "hello"}]}])
    plain, processor = planners.in_transformers(model)
    planner = resolve_planner(str(model)).load()
    for chat, reply in zip(chats, planner.reply(chats, 5), strict=True):
        inputs = planners.inputs_of(processor, chat, add_generation_prompt=True)
        length = inputs["input_ids"].shape[1]
        tokens = plain.generate(**inputs, max_new_tokens=5)[0, length:]
        text = processor.decode(tokens, skip_special_tokens=True).strip()
        assert reply == planning.Reply(text, length, len(tokens), is_cut=tokens[-1] != 2)
    for text, message in (("a <image>", "control token"), ("x " * 2000, "takes 1,024 in all")):
        with pytest.raises(InputError, match=message):
            planner.reply([[{"role": "user", "content": [{"type": "text", "text": text}]}]], 5)


def test_questions_cover_going_on_changes_and_the_end(data):
    windows, _ = split(Dataset(data), DataSettings(), VlmSettings().window)
    moments = Moments(windows, PlanningSettings(lag_seconds=0.1))  # two frames
    first, second = planners.order_in(1)
    assert planners.change_in(1) == 4
    rng = np.random.default_rng(0)
    drawn = [moments.to_train_on(window, rng) for window in windows.take(list(range(12, 24))) * 200]
    histories = {frame: Counter() for frame in range(12)}
    for moment in drawn:
        frame = moment.window.frame
        assert moment.answer == (first if frame < 4 else second if frame < 10 else "done")
        histories[frame][moment.question.so_far] += 1
    assert histories[0].most_common(1)[0][0] == ()
    assert histories[4].most_common(1)[0][0] == (first,)  # the history cannot know of this frame's change
    assert min(histories[5][first,], histories[5][first, second]) > 50
    assert set(histories[7]) == set(histories[11]) == {(first, second), (second,), ()}
    assert 0 < histories[2][first, second] < 0.1 * histories[2].total()
    assert histories[4].total() > 1.3 * histories[7].total()


def test_micro_batches_are_balanced_by_their_tokens(model, data, tmp_path, monkeypatch):
    job = planners.job(tmp_path, model, data, batch=16)
    policy = job.spec.build(torch.float32)
    source = QuestionMix(job, Layout(Cluster(4, 4, 1e9), 16, accumulation=1, shard=4, frozen_shard=4), policy)
    lengths = []
    for rank in range(4):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        lengths.append([sample.length for sample in next(source.batches(0))])
    longest_first = sorted(np.ravel(lengths), reverse=True)
    assert len(set(longest_first)) > 2
    assert [sorted(own, reverse=True) for own in lengths] == [longest_first[rank::4] for rank in range(4)]


def test_a_picture_goes_through_a_frozen_encoder_once(model, data, tmp_path):
    trainer = support.trainer(planners.job(tmp_path, model, data))
    trainer.close()
    calls = []
    trainer.policy.model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    samples = next(trainer.source.batches(0))
    first, again = (trainer.policy.loss(trainer.policy.encode(samples))["loss"] for _ in range(2))
    assert len(calls) == len({sample.picture_key for sample in samples})
    assert torch.equal(first, again)


@slow
def test_experts_that_are_stored_one_by_one_are_read_as_transformers_reads_them(tmp_path):
    text = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"n_routed_experts": 4, "moe_intermediate_size": 24, "intermediate_size": 8, "vocab_size": 64}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 8}
    config = transformers.Glm4vMoeConfig(text_config=text | {"pad_token_id": 0}, vision_config=vision)
    original = transformers.Glm4vMoeForConditionalGeneration(config)
    original.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert any(".experts.3." in key for key in stored)
    weights = Weights(folders.find(str(tmp_path)), torch.float32)
    for name, tensor in original.state_dict().items():
        assert torch.equal(weights.read(name, slice(1, 3)), tensor[1:3])
    torch.testing.assert_close(dict(weights.as_stored(torch.float32)), stored)


def test_bad_input_is_refused_with_its_cause(model, data, libero, tmp_path):
    with pytest.raises(
        InputError, match=r"none of the 4 episodes of .*libero that it would train on has any"
    ):
        planners.job(tmp_path, model, libero)
    for keys, message in (
        ({"policy__picture_size": 40}, "needs a multiple of 16"),
        ({"policy__layers": 3}, "the model has 2"),
        ({"policy__cameras": ["frnt"]}, "front"),
        ({"objective": {"type": "imitation"}}, "go together"),
    ):
        with pytest.raises(InputError, match=message):
            planners.job(tmp_path, model, data, **keys)

    damaged = shutil.copytree(model, tmp_path / "damaged")
    tensors = load_file(model / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, damaged / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks the tensor lm_head\.weight"):
        planners.job(tmp_path, damaged, data)
    with pytest.raises(InputError, match=r"lacks the tensor lm_head\.weight"):
        resolve_planner(str(damaged)).load()
    for kind, message in (("own", "runs no code"), ("llama", "does not answer pictures")):
        config = {"model_type": kind, "auto_map": {"AutoConfig": "own.Config"}}
        (damaged / "config.json").write_text(json.dumps(config))
        with pytest.raises(InputError, match=message):
            planners.job(tmp_path, damaged, data)


def test_plan_sizes_the_235b_recipe_without_weights_or_a_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    plan = embodia.plan("planner-235b")
    with torch.device("meta"):
        config = folders.config_to_plan_with("Qwen/Qwen3-VL-235B-A22B-Instruct")
        counted = transformers.Qwen3VLMoeForConditionalGeneration(config).num_parameters()
    assert plan["total_parameters"] == counted == 235_670_022_896  # the sum over the published files
    gpus = plan["nodes"] * plan["gpus_per_node"]
    assert plan["fits"] and plan["layout"]["expert_parallel"] == gpus
    assert plan["peak_bytes_by_part"]["weights"] > 2 * 94 * 128 * 3 * 4096 * 1536 / gpus
    # LoRA of rank 32 on the four projections of attention
    assert plan["trainable_parameters"] == 94 * 32 * (2 * (4096 + 8192) + 2 * (4096 + 512))


@slow
def test_spreading_the_experts_of_the_235b_model_spares_their_traffic():
    spread, gathered = (
        embodia.plan("planner-235b", nodes=16, overrides={"policy.lora_rank": None, "expert_parallel": on})
        for on in (True, False)
    )
    assert spread["fits"] and spread["layout"]["expert_parallel"] == 128
    assert spread["peak_bytes_by_part"]["optimizer"] == pytest.approx(8 * 235.1e9 / 128, rel=0.01)
    assert gathered["layout"]["expert_parallel"] == 1
    assert gathered["bytes_between_nodes"] > 2 * 235e9 > 2 * spread["bytes_between_nodes"]


@slow
def test_the_command_tunes_a_tuned_planner_and_records_its_accuracy(run, data, tmp_path):
    keys = planners.keys(run, data__held_out=0.3, held_out_windows=24, policy__cameras=["front"])
    keys |= {"objective.done_seconds": 0}
    sets = [word for key, value in keys.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    finished = support.embodia("train", "planner", "--data", data, "--out", tmp_path / "run", "--json", *sets)
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout)
    assert result["untuned_accuracy"] == summary(run)["accuracy"]
    assert f"and the untuned model {result['untuned_accuracy']:.0%}" in finished.stderr
    [checkpoint] = checkpoints.of_run(tmp_path / "run")
    assert checkpoint.manifest.training.parent.identity == checkpoints.of_run(run)[-1].identity

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{home() / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("embodia").experiment_id])
    [tracked] = [one for one in runs if one.data.params.get("out") == str(tmp_path / "run")]
    for name in ("accuracy", "untuned_accuracy"):
        assert tracked.data.metrics[name] == result[name]
