"""This module asks the policy plug-ins about a folder that is not one of our checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embodia.checkpoints.policy_ref import StoredPolicy, usable_embodiments
from embodia.datasets.card import Card
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.platform.config.dotted import flatten, is_within
from embodia.platform.storage import hub
from embodia.platform.storage.files import read_stored
from embodia.policies import Exported, PolicySettings, PolicySpec, policy_types
from embodia.policies.base_model import digest
from embodia.schema import stable_dump

FILES_TO_RECOGNISE = ("config.json", "*/config.json", Exported.FILE)


@dataclass(frozen=True)
class Claim:
    """A kind of policy may be able to load some models in a folder."""

    type: str
    steps: Mapping[Path, int | None]  # each model's folder and training step, oldest first

    @property
    def last(self) -> Path:
        return list(self.steps)[-1]


@dataclass(frozen=True)
class ModelFolder:
    """A model folder is what a user's name for a model leads to."""

    path: Path
    hub_name: str | None = None  # if `path` is in the hub's cache
    link: Path | None = None  # the path as the user gave it, whose name a plug-in may go by


def lists_its_models(kind: type[PolicySettings]) -> bool:
    """Tell whether a kind of policy recognises its folders without having to load them."""
    return _overrides(kind, "find_pretrained")


def recognise(folder: Path, first: str | None = None) -> Claim | None:
    """Find a kind of policy that lists models in `folder`. The kind called `first` is asked first."""
    if not folder.is_dir():
        return None
    first = _exported_type(folder) or first
    kinds = policy_types()
    for name in sorted(kinds, key=lambda name: name != first):
        steps = kinds[name].find_pretrained(folder)
        if steps:
            return Claim(name, steps)
    return None


def from_hub(name: str) -> ModelFolder:
    """Download a model's configuration, and then only the files that its plug-in reads."""
    folder = hub.download(name, None, FILES_TO_RECOGNISE)
    recognised = recognise(folder)
    exported = _exported_type(folder)
    types = [claim.type for claim in _claims(folder)]
    if recognised or exported in types:  # the other kinds might ask for every file
        types = [one for one in types if one == exported or (recognised and one == recognised.type)]
    files = [pattern for one in types for pattern in policy_types()[one].PRETRAINED_FILES]
    if files:
        folder = hub.download(name, folder.name, files)
    return ModelFolder(folder, hub_name=name)


def policies(
    folder: ModelFolder,
    robot: Card | Embodiment | None,
    embodiment: str | None,
    overrides: Mapping[str, Any] | None = None,
) -> list[StoredPolicy]:
    """Return the policies in `folder`, oldest first, or none if no plug-in loads it.

    Of `overrides`, only a plug-in's `PRETRAINED_KEYS` are applied.
    """
    for claim in _claims(folder.path):
        found = []
        for path, step in claim.steps.items():
            named = folder.link if folder.link and path == folder.path else path
            spec = _describe(policy_types()[claim.type], named, robot, folder.hub_name, overrides or {})
            if spec:
                found.append(_stored(spec, _step(path, step), embodiment))
        if found:
            return found
    return []


def split_pretrained_keys(
    kind: type[PolicySettings], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the keys of --set that describe another trainer's folder from the rest."""
    keys = [f"policy.{key}" for key in kind.PRETRAINED_KEYS]
    flat = flatten(overrides)
    described = {key: value for key, value in flat.items() if is_within(key, keys)}
    return described, {key: value for key, value in flat.items() if key not in described}


def _claims(folder: Path) -> list[Claim]:
    """List the kinds of policy to try on a folder, in order. The kind that exported it comes first.

    A kind that has only `from_pretrained` goes before one that recognised the folder, which may have gone by
    a layout that other models share.
    """
    if not folder.is_dir():
        return []
    claims = [
        Claim(name, {folder: None})
        for name, kind in policy_types().items()
        if _overrides(kind, "from_pretrained") and not lists_its_models(kind)
    ]
    recognised = recognise(folder)
    if recognised:
        claims.append(recognised)
    exported = _exported_type(folder)
    return sorted(claims, key=lambda claim: claim.type != exported)


def _overrides(kind: type[PolicySettings], method: str) -> bool:
    return getattr(kind, method).__func__ is not getattr(PolicySettings, method).__func__


def _exported_type(folder: Path) -> str | None:
    side_file = folder / Exported.FILE
    return read_stored(side_file, Exported).settings.get("type") if side_file.is_file() else None


def _describe(
    kind: type[PolicySettings],
    folder: Path,
    robot: Card | Embodiment | None,
    hub_name: str | None,
    overrides: Mapping[str, Any],
) -> PolicySpec | None:
    try:
        if kind.PRETRAINED_KEYS:
            described, _ = split_pretrained_keys(kind, overrides)
            spec = settings.of_section("policy", kind, described).describe_pretrained(folder, robot)
        elif isinstance(robot, Card):
            spec = kind.from_pretrained_with_card(folder, robot)
        else:
            spec = kind.from_pretrained(folder, robot)
    except InputError as error:
        if hub_name is None:
            raise
        raise InputError(str(error).replace(str(folder), hub_name)) from error
    if spec is None or hub_name is None:
        return spec
    # Each node of a cluster fetches the same commit into a cache of its own.
    base = spec.base.model_copy(update={"location": hub_name, "revision": folder.name})
    return spec.model_copy(update={"base": base})


def _step(folder: Path, known: int | None) -> int | None:
    side_file = folder / Exported.FILE
    return read_stored(side_file, Exported).step if side_file.exists() else known


def _stored(spec: PolicySpec, step: int | None, embodiment: str | None) -> StoredPolicy:
    contents = stable_dump(spec)
    del contents["base"]["location"]  # a model that is moved keeps its results
    kind = spec.kind
    return StoredPolicy(
        name=spec.base.location,
        identity=digest(contents),
        step=step,
        past=kind.window.past,
        embodiments=usable_embodiments(spec, embodiment),
        spec=spec,
        precision=kind.pretrained_precision(spec),
        checkpoint=None,
    )
