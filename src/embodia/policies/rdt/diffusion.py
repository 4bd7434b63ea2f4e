"""This module holds RDT's loss and its sampler, on diffusers' schedulers."""

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler
from torch import Tensor

from embodia.policies.rdt.architecture import NoiseSchedule
from embodia.policies.rdt.model import Conditions, KeyValueCache, Rdt


class Diffusion:
    """This class trains a network on all of a schedule's noise levels, and samples in a few of them."""

    def __init__(self, schedule: NoiseSchedule) -> None:
        self._options = schedule.model_dump(
            include={"num_train_timesteps", "beta_schedule", "prediction_type"}
        )
        self._predicts_noise = schedule.prediction_type == "epsilon"
        self._noising = DDPMScheduler(**self._options)

    def loss(self, network: Rdt, given: Conditions, actions: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        """Return each sample's mean squared error, [batch]. It covers the empty slots too."""
        predicted = network(given, self._noising.add_noise(actions, noise, levels), levels)
        target = noise if self._predicts_noise else actions
        return (predicted - target).square().mean(dim=(1, 2))

    @torch.no_grad()
    def sample(self, network: Rdt, given: Conditions, noise: Tensor, steps: int, cached: bool) -> Tensor:
        """Turn noise, [batch, chunk, 128], into actions whose empty slots hold 0.

        With `cached`, the conditions' keys and values are computed once. That is most of the network's work.
        """
        solver = DPMSolverMultistepScheduler(**self._options)  # it keeps the state of one trajectory
        solver.set_timesteps(steps)
        caches = [KeyValueCache() for _ in network.model.blocks] if cached else []
        actions = noise
        for level in solver.timesteps:
            levels = torch.full((len(noise),), int(level), device=noise.device)
            actions = solver.step(network(given, actions, levels, caches), level, actions).prev_sample
        return actions * given.slot_mask[:, None]
