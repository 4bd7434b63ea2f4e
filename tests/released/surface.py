"""This module lists what programs may rely on: commands, flags, keys, functions and plug-in types.

At each release, `python -m tests.released.surface` writes the list to VERSION.json. The older lists stay.
"""

import dataclasses
import inspect
import json
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeAliasType, get_args

import pydantic
import typer
from pydantic_core import to_jsonable_python

import embodia

PLUG_IN_TYPES = {
    "embodia.datasets.readers": "Reader Entry Recording",
    "embodia.datasets.recording": "Recording",
    "embodia.datasets.card": "Card CardCamera CardPart Treatment SuccessRule TimeColumn Encoding",
    "embodia.datasets.windows": "Window Windows WindowShape",
    "embodia.datasets.dataset": "Dataset",
    "embodia.datasets.episode": "Generated",
    "embodia.datasets.copies": "CopyOf",
    "embodia.datasets.subtasks": "Subtask",
    "embodia.datasets.origin": "Origin",
    "embodia.datasets.pictures": "Footage",
    "embodia.platform.storage": "Source",
    "embodia.simulators": "Simulator Demonstrator Replayer Drivable Scenes Status Setup Take Arm "
    "TellsSubtasks Segmenter Segmented",
    "embodia.policies": "PolicySettings Policy PolicySpec Robot Unit WorldModel ChunkRequest ChunkPrediction "
    "Exported Precision",
    "embodia.policies.exploring": "Explores Decision Means decide",
    "embodia.policies.toolkit": "Augment Columns Profile VectorConversion ACTION STATE captions columns "
    "width unit_ratio read_json read_stored write_json filling replacing home digest stable_dump say "
    "column_statistics",
    "embodia.policies.torch_toolkit": "Augmentation Caller TensorFiles fill upload free_memory "
    "release_memory compile_options",
    "embodia.training": "ObjectiveSettings Objective",
    "embodia.policies.base_model": "BaseModelRef FinetunedWeights BaseModel Overlay",
    "embodia.policies.workload": "Workload UnitShapes Shapes SampleCost Count DecisionCost",
    "embodia.embodiment": "Embodiment Camera Part Observation Situation",
    "embodia.errors": "InputError Check",
    "embodia.schema": "Schema",
}
GROUPS = ("embodia.readers", "embodia.simulators", "embodia.policies", "embodia.objectives")


def describe(types=PLUG_IN_TYPES):
    """Return each part of the public surface, with the lines that describe it."""
    found = commands() | keys() | returned()
    found |= {f"function {name}": parameters(getattr(embodia, name)) for name in embodia.__all__}
    found |= {f"entry points {group}": sorted(entry_points(group=group).names) for group in GROUPS}
    for module, names in types.items():
        found |= {f"type {module} {n}": members(getattr(import_module(module), n)) for n in names.split()}
    return found


def commands():
    from embodia.cli import app

    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        options = [one for one in command.params if one.param_type_name == "option"]
        lines = [f"argument {place}" + required(one.required) for place, one in enumerate(arguments)]
        lines += [flag + required(one.required) for one in options for flag in one.opts + one.secondary_opts]
        found[f"command {name}"] = lines
    return found


def required(flag):
    return " (required)" if flag else ""


def schemas():
    """Return the schema of each kind of YAML file, and those that plug-ins add to them."""
    from embodia.datasets.card import Card
    from embodia.eval.suite import Suite
    from embodia.pipeline.schema import Pipeline
    from embodia.training.recipe import Recipe

    found = {"card": Card, "recipe": Recipe, "suite": Suite, "pipeline": Pipeline}
    found |= {f"policy {one.name}": one.load() for one in entry_points(group="embodia.policies")}
    for one in entry_points(group="embodia.simulators"):
        if hasattr(one.load(), "Options"):
            found[f"simulator {one.name}"] = one.load().Options
    return found


def other_schemas():
    """Return the schemas of the remaining keys, most of which are given with --set."""
    from embodia.datasets.clicks import Clicks
    from embodia.eval.planner import EvalAskingSettings
    from embodia.pipeline.schema import HeldOutKeys
    from embodia.serving.settings import ClientSettings, ServeAskingSettings
    from embodia.stages.augment.stage import MODES
    from embodia.stages.drive.settings import DriveSettings
    from embodia.training.on_policy.recipe import ReinforceRecipe

    found = {"reinforce": ReinforceRecipe, "eval on data": HeldOutKeys, "clicks": Clicks}
    found |= {"drive": DriveSettings, "serve's client": ClientSettings}
    found |= {"eval's planner": EvalAskingSettings, "serve's planner": ServeAskingSettings}
    found |= {f"augment {mode}": schema for mode, schema in MODES.items()}
    return found | {f"objective {one.name}": one.load() for one in entry_points(group="embodia.objectives")}


def keys():
    every = schemas() | other_schemas()
    return {f"keys {name}": list(dict.fromkeys(keys_of(schema))) for name, schema in every.items()}


def returned():
    """List the members of the objects that the public functions return, wherever their classes lie."""
    from embodia.checkpoints.loaded_policy import LoadedPolicy
    from embodia.datasets.episode_view import EpisodeView
    from embodia.realtime.client import Client

    kinds = {"load_policy": LoadedPolicy, "connect": Client, "open_dataset()[episode]": EpisodeView}
    return {
        f"result of {name}": [line for line in members(kind) if "()" in line] for name, kind in kinds.items()
    }


def keys_of(kind, prefix=""):
    """Yield each dotted key with its default, as a changed default would strand stored runs."""
    if isinstance(kind, TypeAliasType):
        yield from keys_of(kind.__value__, prefix)
    elif inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            default = field.get_default(call_default_factory=True)
            if field.is_required() or isinstance(default, pydantic.BaseModel):
                yield prefix + name + required(field.is_required())
            else:
                yield f"{prefix}{name} = {json.dumps(default, default=to_jsonable_python)}"
            yield from keys_of(field.annotation, f"{prefix}{name}.")
    else:
        for part in get_args(kind):
            yield from keys_of(part, prefix)


def parameters(function, prefix=""):
    if inspect.isclass(function) and issubclass(function, Exception):
        return []
    lines = []
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if one.kind == one.KEYWORD_ONLY else f"at {place}"
        lines.append(f"{prefix}{one.name} {where}" + required(one.default is one.empty))
    return lines


def members(kind):
    """List a class's fields, attributes and methods. A protocol's methods are required of plug-ins."""
    if inspect.isfunction(kind):
        return parameters(kind)
    if not inspect.isclass(kind) or issubclass(kind, Exception):
        return []
    if issubclass(kind, pydantic.BaseModel):
        lines = [name + required(field.is_required()) for name, field in kind.model_fields.items()]
    elif dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        lines = parameters(kind)
    else:
        lines = [name for name in getattr(kind, "__annotations__", {}) if not name.startswith("_")]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("embodia")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        if name.startswith(("_", "model_")):
            continue
        lines.append(f"{name}()" + required(getattr(kind, "_is_protocol", False)))
        if inspect.isfunction(getattr(kind, name)) or inspect.ismethod(getattr(kind, name)):
            lines += parameters(getattr(kind, name), f"{name}(): ")
    return lines


if __name__ == "__main__":
    file = Path(__file__).with_name(f"{embodia.__version__}.json")
    file.write_text(json.dumps(describe(), indent=1) + "\n")
