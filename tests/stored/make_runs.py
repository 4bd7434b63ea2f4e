"""This module makes an archive's runs, exports and results, in the current folder."""

from pathlib import Path

import pytest
import yaml

import embodia
from embodia.platform.tracking.outbox import Outbox
from tests import support
from tests.datasets.helpers import write_aloha
from tests.stored import archives, stand_ins
from tests.stored.commands import round_times
from tests.stored.make_data import CURATED

FIRST_JOB = """
data:
  towels: {source: ./recordings, task: Fold the towel}
train:
  recipe: tiny
  set: {steps: 2, save_untrained: false, batch: 2, compile: false, optimizer.ema: true,
        optimizer.warmup_steps: 0, optimizer.decay_steps: 9, data.held_out: 0}
eval: {suite: ./line.yaml}
"""
# The rate is high, so that a run which lost its optimizer's state would show other losses.
SHORT = {"steps": 2, "batch": 2, "held_out_windows": 2, "precision": "float32", "optimizer.lr": 0.01}
SHORT |= {"optimizer.warmup_steps": 0, "optimizer.decay_steps": 9}
ACT = {"dim_model": 4, "n_heads": 1, "dim_feedforward": 4, "n_encoder_layers": 1, "latent_dim": 2}
PPO = {
    "objective": {"type": "ppo", "epochs": 1, "kl_limit": 100},
    "rollout": {"episodes": 2, "eval_episodes": 0, "overlap": False},
    "optimizer": {"lr": 1e-3, "decay_steps": 9},
    "batch": 4,
    "steps": 2,
    "compile": False,
}


def write_yaml(name, values):
    Path(name).write_text(yaml.safe_dump(values, sort_keys=False))


def first_job(elsewhere):
    """Run the pipeline that every archive holds, and return what test_first_job.py expects of it."""
    folder = Path.cwd()
    for number in range(2):
        write_aloha(folder / f"recordings/episode_{number}.hdf5", steps=12, seed=number)
    Path("job.yaml").write_text(FIRST_JOB)
    Path("line.yaml").write_text("{tasks: ['toy:line'], episodes: 2, videos: 0}")
    round_times()
    with pytest.MonkeyPatch.context() as patch:
        stand_ins.for_first_job(patch, folder / "recordings")
        embodia.run("./job.yaml", "out")
        patch.setenv("EMBODIA_HOME", str(elsewhere / "home"))
        embodia.run("./job.yaml", elsewhere / "out", overrides={"train.set.steps": 4, "eval": None})
    return {
        "actions": archives.first_actions("out/train").tolist(),
        "losses": support.metrics(elsewhere / "out/train"),
    }


def practised(log):
    """A pipeline that borrows the first job's stages, and goes on with reinforcement learning."""
    write_yaml("ppo.yaml", PPO)
    reinforce = {"recipe": "./ppo.yaml", "suite": "./line.yaml", "rollout_workers": 0}
    more = {"reinforce": reinforce, "export": {}, "reuse": "./out"}
    write_yaml("practice.yaml", yaml.safe_load(FIRST_JOB) | more)
    log.command("run", "practice", pipeline="./practice.yaml")
    log.run("practice", {"reinforce.set.steps": 4}, "reinforce")
    log.policies("practice/reinforce", "practice/export")


def lerobot(log):
    """A pipeline that trains ACT on edited episodes and their copies, and ranks it without a simulator."""
    copies = {"augment": "towels", "mode": "background", "model": "./models/sam2"}
    keys = SHORT | {f"policy.config.{key}": value for key, value in ACT.items()}
    data = {"towels": {"dataset": f"./{CURATED}"}, "copies": copies}
    write_yaml("act.yaml", {"data": data, "train": {"recipe": "act", "set": keys}, "export": {}})
    log.command("run", "act", pipeline="./act.yaml")
    log.run("act", {"train.set.steps": 4}, "train")
    log.policies("act/train", "act/export")


def other_models(log):
    groot = {"model": "./models/groot", "policy.eagle": "./models/eagle"}
    planner = {"model": "./models/planner", "policy.picture_size": 32, "policy.lora_rank": 1}
    recipes = {"rdt": ("rdt-tiny", {}), "groot": ("groot-n15", groot), "planner": ("planner", planner)}
    for name, (recipe, keys) in recipes.items():
        log.command("train", f"runs/{name}", recipe=recipe, data=CURATED, overrides=SHORT | keys)
        log.run(f"runs/{name}", {"steps": 4})
        log.command("export", f"exports/{name}", policy=f"runs/{name}")
    log.policies("runs/rdt", "exports/rdt", "runs/groot", "exports/groot")
    log.planners("runs/planner", "exports/planner")


def results(log):
    policies = ["runs/rdt", "act/train"]
    log.command("evaluate", "results/offline", policies=policies, data=CURATED)
    log.command(
        "evaluate", "results/planned", policies="runs/rdt", suite="./line.yaml", planner="./runs/planner"
    )
    log.command("drive", "results/drive", policies=policies, robot="toy:line", trials=2)
    log.datasets("results/drive")
    Path("trials.csv").write_text("policy,scene,success\nold,1,0\nnew,1,1\nold,2,1\nnew,2,1\n")
    log.command("evaluate", "results/trials", trials="trials.csv")


def unsent():
    """A command whose records did not reach MLflow."""

    def fail(*_):
        raise ConnectionError("The store is away")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Outbox, "_send", fail)
        embodia.evaluate(trials="trials.csv", out="results/unsent")
