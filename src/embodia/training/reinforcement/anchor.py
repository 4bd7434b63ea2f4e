"""This module lets a policy compute with the weights that it started from, without a second model."""

from collections.abc import Iterator
from contextlib import contextmanager

from embodia.platform.tensors import local
from embodia.policies import Policy
from embodia.training.distributed.parallelize import Sharding


class StartingWeights:
    """This class keeps a copy of this rank's shards of the trained tensors, as they are when it is built."""

    def __init__(self, policy: Policy, sharding: Sharding) -> None:
        self._sharding = sharding
        self._parameters = [
            parameter for _, group in policy.parameter_groups() for parameter in group.values()
        ]
        self._set_aside = [local(parameter).clone() for parameter in self._parameters]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Give the policy its starting weights for the time of the block. Every rank calls this."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        self._sharding.drop_gathered_weights()
        for index, parameter in enumerate(self._parameters):
            present = local(parameter).clone()
            local(parameter).copy_(self._set_aside[index])
            self._set_aside[index] = present
