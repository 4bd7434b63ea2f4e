"""This module decides what a POLICY or MODEL on the command line means. No other module guesses.

A name is tried in this order: the address of a server, a name on the Hugging Face hub, one of our checkpoints
or runs, and then a folder that some policy plug-in recognises.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from embodia.checkpoints import format as checkpoints
from embodia.checkpoints import planners, pretrained
from embodia.checkpoints.format import Checkpoint
from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy, with_orientations
from embodia.datasets import layout, orientations
from embodia.datasets.card import Card, load_card
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.config import settings
from embodia.platform.storage import hub
from embodia.platform.storage.files import existing, location, read_stored
from embodia.policies import Exported, PolicySettings, PolicySpec, policy_types
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lineage import PolicyRecord
from embodia.policies.planner_types import PLANNER
from embodia.policies.remote import client

_ANY_POLICY = "a checkpoint, a training run, or a model's folder"


def resolve(
    name: str,
    *,
    card: str | None = None,
    embodiment: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[PolicyRef]:
    """Return the policies that `name` stands for. A run gives all its checkpoints, oldest first.

    `card` describes the robot of a policy that does not say, or just how its pictures lie. `embodiment`
    chooses among several robots. `overrides` holds inference settings, such as `policy.sampling_steps`.
    """
    robot = _robot_described_by(card) if card else None
    described = robot.embodiment if isinstance(robot, Card) else robot
    stated = described.orientations if described else {}
    if client.is_address(name):
        if overrides:
            raise InputError(
                f"{name} is a server, which has its own {next(iter(overrides))}. Set that where it is "
                "started."
            )
        return [with_orientations(client.describe(name, described), stated)]
    found = [StoredPolicy.of_checkpoint(checkpoint, embodiment) for checkpoint in checkpoints_at(name)]
    is_ours = bool(found)
    if not found:
        folder = _model_folder(name)
        found = pretrained.policies(folder, robot, embodiment, overrides)
        is_ours = (folder.path / Exported.FILE).is_file()
    is_planner = found[-1].spec.type == PLANNER if found else planners.is_planner(name, ask_hub=True)
    if is_planner:
        raise planners.not_a_policy(name)
    if not found:
        raise _holds_no_policy(name)
    for_others, for_inference = pretrained.split_pretrained_keys(type(found[-1].spec.kind), overrides or {})
    if is_ours and for_others:  # they are not refused, as one `eval` may also score another trainer's model
        _warn_of_unused_keys(name, ", ".join(for_others))
    return [with_orientations(policy.overridden(for_inference), stated) for policy in found]


def resolve_stored(
    name: str,
    *,
    card: str | None = None,
    embodiment: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StoredPolicy:
    """Return the last policy that `name` stands for, for a command that needs its weights."""
    if client.is_address(name):
        raise InputError(f"{name} is a server, which gives only actions. Give {_ANY_POLICY}.")
    policy = resolve(name, card=card, embodiment=embodiment, overrides=overrides)[-1]
    assert isinstance(policy, StoredPolicy)
    return policy


def resolve_checkpoint(name: str, overrides: Mapping[str, Any] | None = None) -> StoredPolicy:
    """Return our checkpoint, or the last of our run, for a command that takes no other kind of policy."""
    return StoredPolicy.of_checkpoint(checkpoints.find(name)[-1]).overridden(overrides or {})


def starting_point(model: str, policy: PolicySettings) -> str | PolicySpec:
    """Return what a recipe's `model` means to `policy.define`: a checkpoint's spec, or else a model's name.

    It downloads nothing, so that a job can be planned without its weights.
    """
    checkpoint = last_checkpoint(model)
    if checkpoint:
        _refuse_other_type(str(checkpoint.path), checkpoint.manifest.policy.type, policy)
        if model in policy.BUILT_IN_MODELS:
            progress.say(
                f"The model `{model}` is a run in this folder, so training starts from {checkpoint.path}."
            )
        return checkpoint.as_base()
    path = local_path(model)
    if path is None or not path.is_dir() or model in policy.BUILT_IN_MODELS:
        return model
    # Any other plug-in may start from another kind's folder, and judges that in its own `define`.
    claim = (
        pretrained.recognise(path, first=policy.type) if pretrained.lists_its_models(type(policy)) else None
    )
    if claim:
        _refuse_other_type(str(path), claim.type, policy)
        return str(claim.last)
    if (path / checkpoints.FOLDER).is_dir():
        raise _holds_no_policy(model)
    return model


def base_of(model: str) -> tuple[type[PolicySettings], BaseModelRef | Path]:
    """Return the plug-in and the base model of a checkpoint or a model, without asking for its robot."""
    checkpoint = last_checkpoint(model)
    if checkpoint:
        return type(checkpoint.spec.kind), checkpoint.spec.base
    claim = pretrained.recognise(_model_folder(model).path)
    if claim is None:
        raise _holds_no_policy(model)
    return policy_types()[claim.type], claim.last


def checkpoint_behind(model: str) -> PolicyRecord | None:
    """Return the record of the checkpoint that `model` is, or that it was exported from."""
    path = local_path(model)
    if path and (path / Exported.FILE).exists():
        return read_stored(path / Exported.FILE, Exported).checkpoint
    checkpoint = last_checkpoint(model)
    return checkpoint.record if checkpoint else None


def local_path(name: str) -> Path | None:
    """Return the path on a disk or in S3 that `name` would be. It need not exist, and a server has none."""
    return None if client.is_address(name) else location(name)


def checkpoints_at(name: str) -> list[Checkpoint]:
    """Return our checkpoint, or those of our run, oldest first. Any other name has none."""
    path = local_path(name)
    return checkpoints.at(path) if path else []


def last_checkpoint(name: str) -> Checkpoint | None:
    """Return our checkpoint, or the last of our run, or None for any other name."""
    found = checkpoints_at(name)
    return found[-1] if found else None


def is_built_in(model: str) -> bool:
    """Tell whether some plug-in makes a model of this name itself, as Cosmos3 does `tiny`."""
    return any(model in kind.BUILT_IN_MODELS for kind in policy_types().values())


def card_for_data(card: str | None, dataset: str | Path) -> Card | None:
    """Return what --card says of a data set that a command takes beside a policy.

    Our data sets describe themselves, so beside one of them the card is meant for the policy alone.
    """
    describes_itself = (location(dataset) / layout.SIDE_FILE).exists()
    return load_card(card) if card and not describes_itself else None


@cache  # so that it warns once, although `eval --watch` resolves a run again and again
def _warn_of_unused_keys(name: str, keys: str) -> None:
    progress.say(
        f"warning: --set {keys} has no effect on {name}, which keeps what it was trained with. Such keys are "
        "for another trainer's model."
    )


def _model_folder(name: str) -> pretrained.ModelFolder:
    if hub.is_hub_name(name):
        return pretrained.from_hub(name)
    path = existing(name, _ANY_POLICY)
    link = None if "://" in name else Path(name).expanduser().absolute()
    return pretrained.ModelFolder(path, link=link)


def _robot_described_by(card: str) -> Card | Embodiment:
    """Read --card, which is a card or one of our data sets."""
    if card not in settings.builtins("card"):
        side_file = location(card) / layout.SIDE_FILE
        if side_file.exists():
            return orientations.embodiment_of(read_stored(side_file, layout.SideFile))
    return load_card(card)


def _refuse_other_type(name: str, its_type: str, policy: PolicySettings) -> None:
    if its_type != policy.type:
        raise InputError(
            f"{name} is a {its_type} policy, and the recipe trains {policy.type}. Change either."
        )


def _holds_no_policy(name: str) -> InputError:
    kinds = [kind for kind in policy_types() if kind != PLANNER]
    where = name if hub.is_hub_name(name) else location(name)
    return InputError(
        f"{where} holds no checkpoint, and no model of an installed kind of policy ({', '.join(kinds)}). "
        "Give the --out folder of `embodia train`, one of its checkpoints, or the folder that another "
        "trainer saved its model in."
    )
