"""This module loads a policy to act with, and keeps it in memory between requests."""

import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy
from embodia.platform import progress
from embodia.platform.cluster import worker_pool
from embodia.policies import Policy
from embodia.policies.chunks import Acting
from embodia.policies.remote.client import RemotePolicy, ServedPolicy

if TYPE_CHECKING:
    import torch


class _Loaded(NamedTuple):
    """This pair is a stored policy and the model that now holds its weights."""

    stored: StoredPolicy
    policy: Policy


class PolicyCache:
    """The cache keeps one base model on this process's device, and swaps trained tensors over it."""

    def __init__(self, tasks: Sequence[str] = (), compile: bool | None = None) -> None:
        """Start empty. `tasks` are the instructions that are known ahead, which a policy may encode first.

        By default the model is compiled on an accelerator. One that suits a CPU is too small to repay it.
        """
        self._tasks = tuple(tasks)
        self._compile = compile
        self.warning: str | None = None  # for a worker to pass on, as nobody sees what it prints
        self._loaded: _Loaded | None = None
        self._remote: dict[tuple[str, str], RemotePolicy] = {}  # by address and identity

    def load(self, policy: PolicyRef) -> Acting:
        """Return `policy`, ready to act. It stays valid until another stored policy is loaded."""
        if isinstance(policy, ServedPolicy):
            return self._remote.setdefault((policy.name, policy.identity), RemotePolicy(policy))
        if self._loaded is None or self._loaded.stored.identity != policy.identity:
            self._loaded = _Loaded(policy, self._load_weights(policy))
        return self._loaded.policy

    def close(self) -> None:
        """Let go of the model, and close the connections to servers."""
        self._loaded = None
        for remote in self._remote.values():
            remote.close()

    def _load_weights(self, stored: StoredPolicy) -> Policy:
        """Load a policy, into the present model if that has the same base and otherwise into a new one."""
        import torch

        from embodia.platform import devices, drivers

        drivers.refuse_unusable_gpu(assigned=worker_pool.assigned_a_gpu())
        device = devices.current()
        dtype = getattr(torch, stored.precision)
        devices.refuse_missing_kernels(device)
        if stored.checkpoint:
            stored.checkpoint.verify()
        policy = self._loaded.policy if self._loaded and self._loaded.stored.base == stored.base else None
        self._loaded = None  # a load that fails half way leaves a mixture of two policies' weights
        if policy is None:
            gc.collect()  # two base models may not fit
            policy = stored.spec.build(dtype)
        trained = stored.checkpoint.trained if stored.checkpoint else None
        policy.load_for_acting(device, trained, self._compiles(device, dtype), self._tasks)
        return policy

    def _compiles(self, device: "torch.device", dtype: "torch.dtype") -> bool:
        """Decide whether to compile. If that was wanted and cannot work, warn once."""
        from embodia.platform import compiling

        if self._compile is None:
            self._compile = device.type != "cpu"
        if not self._compile:
            return False
        obstacle = compiling.why_cannot_compile(device, dtype)
        if obstacle:
            self.warning = f"warning: {obstacle} The policy runs eagerly, which is slower."
            progress.say(self.warning)
            self._compile = False
        return self._compile
