"""From what a user calls a POLICY to something that acts."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from embodia import checkpoints
from embodia.checkpoints import Checkpoint, Precision
from embodia.datasets import layout
from embodia.datasets.card import load_card
from embodia.embodiment import Embodiment, Situation
from embodia.platform import progress
from embodia.platform.cluster import worker_pool
from embodia.platform.config import settings
from embodia.platform.storage.files import existing, location, read_stored
from embodia.policies import Policy, PolicySpec
from embodia.policies.base_model import BaseModelRef, digest, is_hub_name
from embodia.policies.lerobot import folders
from embodia.policies.remote import client
from embodia.policies.remote.client import RemotePolicy, ServedPolicy

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class StoredPolicy:
    """A policy in files. It is small enough to send to a worker with every request."""

    name: str
    identity: str
    step: int | None
    past: int
    embodiments: dict[int, Embodiment]  # those that may be used, by their number in `spec.robots`
    spec: PolicySpec
    precision: Precision
    base: str  # the same for policies that differ only in their trained tensors
    checkpoint: Checkpoint | None  # without one, the base model acts as it is


PolicyRef = StoredPolicy | ServedPolicy


class Acting(Protocol):
    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray: ...


def resolve(name: str, *, card: str | None = None, embodiment: str | None = None) -> list[PolicyRef]:
    """A run gives all its checkpoints, oldest first. `card` is for a policy that does not describe itself."""
    described, sources = _described(card) if card else (None, {})
    if client.is_address(name):
        return [client.describe(name, described)]
    if is_hub_name(name):
        if folders.is_policy(BaseModelRef.find(name, [folders.CONFIG]).folder()):
            return [_of_lerobot(name, described, sources, embodiment)]
        return [_of_diffusers(name, described, embodiment)]
    path = existing(name, "a checkpoint, a training run, or a diffusers or LeRobot folder")
    if (path / "transformer").is_dir():
        return [_of_diffusers(name, described, embodiment)]
    if saved := folders.policies_in(path):
        return [_of_lerobot(str(folder), described, sources, embodiment) for folder in saved]
    return [of_checkpoint(checkpoint, embodiment) for checkpoint in checkpoints.find(name)]


def _described(card: str) -> tuple[Embodiment, dict[str, str]]:
    """The robot of a card or of one of our data sets, and its cameras' names by their sources."""
    if card not in settings.builtins("card") and (side_file := location(card) / layout.SIDE_FILE).exists():
        return read_stored(side_file, layout.SideFile).embodiment, {}
    loaded = load_card(card)
    return loaded.embodiment, {camera.source: camera.name for camera in loaded.cameras}


def of_checkpoint(checkpoint: Checkpoint, embodiment: str | None = None) -> StoredPolicy:
    name, precision = str(checkpoint.path), checkpoint.manifest.precision
    return _stored(
        name, checkpoint.identity, checkpoint.step, checkpoint.spec, precision, embodiment, checkpoint
    )


def _of_diffusers(name: str, described: Embodiment | None, embodiment: str | None) -> StoredPolicy:
    from embodia.policies.cosmos3.interop import from_diffusers

    spec, step, dtype = from_diffusers.adopt(name, described)
    return _of_model(spec, step, "float32" if dtype.itemsize >= 4 else "bfloat16", embodiment)


def _of_lerobot(
    name: str, described: Embodiment | None, sources: Mapping[str, str], embodiment: str | None
) -> StoredPolicy:

    from embodia.policies.lerobot import from_lerobot

    return _of_model(*from_lerobot.adopt(name, described, sources), "float32", embodiment)


def _of_model(
    spec: PolicySpec, step: int | None, precision: Precision, embodiment: str | None
) -> StoredPolicy:
    identity = digest(spec.model_dump(mode="json", exclude={"base": {"location"}}))
    return _stored(spec.base.location, identity, step, spec, precision, embodiment, None)


def _stored(
    name: str,
    identity: str,
    step: int | None,
    spec: PolicySpec,
    precision: Precision,
    embodiment: str | None,
    checkpoint: Checkpoint | None,
) -> StoredPolicy:
    numbers = range(len(spec.robots)) if embodiment is None else [spec.robot_named(embodiment)]
    embodiments = {number: spec.robots[number].embodiment for number in numbers}
    base = digest([spec.model_dump(mode="json"), precision])
    return StoredPolicy(
        name, identity, step, spec.kind.window.past, embodiments, spec, precision, base, checkpoint
    )


class PolicyCache:
    """Keeps one base model on this process's device, and swaps the trained tensors over it."""

    def __init__(self, tasks: Sequence[str] = (), compile: bool | None = None) -> None:
        """`tasks` are texts that are known ahead, which the policy may read first.

        By default the model is compiled on an accelerator. One that suits a CPU is too small to repay it.
        """
        self._tasks, self._compile = tuple(tasks), compile
        self.warning: str | None = None  # for a worker to pass on, as nobody sees what it prints
        self._held: tuple[StoredPolicy, Policy] | None = None
        self._remote: dict[tuple[str, str], RemotePolicy] = {}

    def load(self, candidate: PolicyRef) -> Acting:
        if isinstance(candidate, ServedPolicy):
            return self._remote.setdefault((candidate.name, candidate.identity), RemotePolicy(candidate))
        if not (self._held and self._held[0].identity == candidate.identity):
            self._held = candidate, self._swapped(candidate)
        return self._held[1]

    def close(self) -> None:
        self._held = None
        for remote in self._remote.values():
            remote.close()

    def _swapped(self, stored: StoredPolicy) -> Policy:
        import torch

        from embodia.platform import devices, drivers

        drivers.refuse_unusable_gpu(assigned=worker_pool.assigned_a_gpu())
        device, dtype = devices.current(), getattr(torch, stored.precision)
        devices.refuse_missing_kernels(device)
        if stored.checkpoint:
            stored.checkpoint.verify()
        policy = self._held[1] if self._held and self._held[0].base == stored.base else None
        self._held = None  # a load that fails half way leaves a mixture
        if policy is None:
            gc.collect()  # two base models may not fit
            policy = stored.spec.build(dtype)
        trained = stored.checkpoint.trained if stored.checkpoint else None
        policy.load_for_acting(device, trained, self._compiles(device, dtype), self._tasks)
        return policy

    def _compiles(self, device: "torch.device", dtype: "torch.dtype") -> bool:
        from embodia.platform import compiling

        if self._compile is None:
            self._compile = device.type != "cpu"
        if self._compile and (obstacle := compiling.obstacle(device, dtype)):
            self.warning = f"warning: {obstacle} The policy runs eagerly, which is slower."
            progress.say(self.warning)
            self._compile = False
        return self._compile
