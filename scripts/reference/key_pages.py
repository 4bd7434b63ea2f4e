"""This module says which schemas each page of keys holds. Plug-ins are found by their entry points."""

from typing import Any

from embodia.datasets import card, clicks
from embodia.datasets.mix import DataSettings
from embodia.eval.planner import EvalAskingSettings
from embodia.eval.suite import Suite
from embodia.pipeline import schema as pipeline
from embodia.platform import plugins
from embodia.policies.augment_settings import AugmentSettings
from embodia.policies.planning_settings import AskingSettings, LiveAskingSettings
from embodia.realtime.limits import LimitSettings
from embodia.robots.matching import Matching
from embodia.serving.settings import ClientSettings, ServeAskingSettings
from embodia.simulators.gym.options import MetaWorldPictures
from embodia.stages.augment.stage import MODES
from embodia.stages.drive.settings import DriveSettings
from embodia.stages.record.options import RecordKeys
from embodia.training.on_policy.recipe import ReinforceRecipe
from embodia.training.recipe import OptimizerSettings, Recipe
from scripts.reference.keys import Page, Section

_READING = """

A dotted key such as `a.b` is the key `b` in the section `a`, and [`--set`](index.md#changing-keys) takes it
in that form. A key without a default is unset or empty until you give it.
"""


def pages() -> list[Page]:
    """Return the pages of keys."""
    return [_recipes(), _cards(), _suites(), _pipelines(), _robots(), _planners(), _augmenting()]


def _built_in(group: str) -> dict[str, Any]:
    """Load our own plug-ins of a group, and none that happens to be installed beside them."""
    points = plugins.available(group).values()
    return {point.name: point.load() for point in points if point.module.startswith("embodia.")}


def _plug_ins(group: str, key: str) -> list[Section]:
    """Return a section for each plug-in that the `type` under a recipe's `key` can choose."""
    return [
        Section(f"{key.title()}: {name}", schema, f"{key}.", f"Choose it with `{key}.type: {name}`.")
        for name, schema in _built_in(group).items()
    ]


def _recipes() -> Page:
    introduction = """
    A recipe says what to train and how. `plan`, `train` and `reinforce` take one, and the built-in ones are
    in [configs/](../../configs). [The guide to training](../guides/training.md) shows how to adapt one.

    A run that resumes must keep `model`, `policy`, `objective`, `data`, `optimizer`, `batch`, `precision` and
    `seed`. The exceptions are named under each policy's table.
    """
    sections = [
        Section("General", Recipe),
        Section("Data", DataSettings, "data."),
        Section("Optimizer", OptimizerSettings, "optimizer.", "The optimizer is AdamW."),
        *_plug_ins("policies", "policy"),
        Section("Picture augmentation", AugmentSettings, "policy.augment."),
        *_plug_ins("objectives", "objective"),
        Section(
            "Reinforcement learning",
            ReinforceRecipe,
            note="A recipe for [`reinforce`](../guides/reinforcement.md) adds or changes these keys.",
            beyond=Recipe,
        ),
    ]
    return Page("recipe-keys.md", "Recipe keys", introduction + _READING, sections)


def _cards() -> Page:
    introduction = """
    A card describes a robot, and says where your recordings hold its cameras, state and action. Commands take
    one with `--card`, and the built-in ones are in [datasets/](../../datasets).
    [The guide to ingesting](../guides/data.md#cards) shows how to write one.
    """
    sections = [
        Section("General", card.Card),
        Section(
            "Cameras",
            card.CardCamera,
            note="Each item of `cameras` has these keys. `--set` finds an item by its name, as in "
            "`cameras.top.flip=vertical`.",
        ),
        Section(
            "State and action",
            card.CardPart,
            note="Each item of `state` and of `action` is a part: neighbouring columns that mean one thing.",
        ),
        Section("Pictures", card.Treatment, "pictures."),
        Section("Success", card.SuccessRule, "success."),
        Section("Time", card.TimeColumn, "time."),
        Section("Encoding", card.Encoding, "encoding."),
    ]
    return Page("card-keys.md", "Card keys", introduction + _READING, sections)


def _suites() -> Page:
    introduction = """
    A suite lists the simulated tasks, variations and seeds on which policies are scored. `eval` and
    `reinforce` take one with `--suite`, and the built-in ones are in [eval/](../../eval).
    [The guide to evaluation](../guides/evaluation.md) shows how to use them.
    """
    names_by_options: dict[Any, list[str]] = {}
    for name, simulator in _built_in("simulators").items():
        names_by_options.setdefault(simulator.Options, []).append(name)
    simulators = [
        Section(
            f"Simulator: {name}",
            options,
            "simulator.",
            " ".join(f"The simulator `{other}` takes these keys too." for other in others),
        )
        for options, (name, *others) in names_by_options.items()
    ]
    sections = [
        Section("General", Suite),
        *simulators,
        Section(
            "Meta-World",
            MetaWorldPictures,
            "simulator.kwargs.",
            "These keys are for the Meta-World tasks of the simulator `gym`.",
        ),
        Section("Recording", RecordKeys, note="`embodia record` has no suite, and takes this with `--set`."),
    ]
    return Page("suite-keys.md", "Suite keys", introduction + _READING, sections)


def _pipelines() -> Page:
    introduction = """
    A pipeline describes a whole job, from its data sets to an evaluated and exported policy. `run` takes one,
    and the built-in ones are in [pipelines/](../../pipelines).
    [The guide to pipelines](../guides/pipelines.md) shows how to write one.
    """
    sections = [
        Section("General", pipeline.Pipeline),
        Section("Data", pipeline.Data, "data.NAME."),
        Section("Train", pipeline.Train, "train."),
        Section("Reinforce", pipeline.Reinforce, "reinforce."),
        Section("Eval", pipeline.Eval, "eval."),
        Section(
            "Eval without a suite",
            pipeline.HeldOutKeys,
            "eval.set.",
            "Without a suite, `eval.set` takes inference settings and these keys.",
        ),
        Section("Export", pipeline.Export, "export."),
        Section("Cluster", pipeline.Cluster, "cluster."),
    ]
    return Page("pipeline-keys.md", "Pipeline keys", introduction + _READING, sections)


def _robots() -> Page:
    introduction = """
    These keys describe the robot of `embodia drive`, and how it is driven. Put them in the file that you give
    to `--robot`, or pass them with `--set`. [The guide to driving](../guides/driving.md) has examples.
    """
    sections = [
        Section("General", DriveSettings),
        Section("Match", Matching, "match."),
        Section(
            "Limits",
            LimitSettings,
            "limits.",
            "These keys replace the limits that the training data gives. "
            "`embodia serve` takes them too, and so does `embodia.connect`.",
        ),
        Section(
            "Client",
            ClientSettings,
            "client.",
            "Only `embodia serve` takes these keys, for [another project's client](../guides/clients.md).",
        ),
    ]
    return Page("robot-keys.md", "Robot keys", introduction + _READING, sections)


def _planners() -> Page:
    introduction = """
    These keys say how a [planner](../guides/long-tasks.md) is asked for subtasks. Pass them with `--set` to
    `eval`, `serve` or `drive` beside `--planner`, or to `edit --propose-subtasks`. The keys that train a
    planner are [a recipe's](recipe-keys.md#policy-planner).
    """
    sections = [
        Section("General", AskingSettings, "planner."),
        Section("In eval", EvalAskingSettings, "planner.", beyond=AskingSettings),
        Section("In serve and drive", LiveAskingSettings, "planner.", beyond=AskingSettings),
        Section("In serve", ServeAskingSettings, "planner.", beyond=LiveAskingSettings),
    ]
    return Page("planner-keys.md", "Planner keys", introduction, sections)


def _augmenting() -> Page:
    introduction = """
    Each mode of [`embodia augment`](../guides/augment.md) has keys of its own, which you pass with `--set`.
    The random crops and colour changes of training are [a recipe's](recipe-keys.md#picture-augmentation).
    """
    sections = [
        *(Section(f"Mode: {name}", mode) for name, mode in MODES.items()),
        Section(
            "Clicks",
            clicks.Clicks,
            note="The file that `clicks` names has these keys. ITEM stands for each item of a list.",
        ),
    ]
    return Page("augment-keys.md", "Augment keys", introduction, sections)
