"""Comparisons of gradients, tensor by tensor."""

import torch

from embodia import checkpoints
from embodia.platform.tensors import TensorFiles


def assert_same_gradients(actual, expected, tolerance):
    """Hold each tensor's error within `tolerance` of its own norm, so that a small one cannot hide."""
    assert actual.keys() == expected.keys()
    errors = {}
    for name, exact in expected.items():
        scale = exact.norm().clamp(min=torch.finfo(exact.dtype).tiny)
        errors[name] = ((actual[name] - exact).norm() / scale).item()
    too_far = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not too_far, too_far


def first_gradients(job):
    """Read a run's clipped gradients of step 1 from that step's checkpoint, where Adam's mean holds them."""
    files = TensorFiles(checkpoints.step_folder(job.run, 1).glob("resume/*.safetensors"))
    beta1 = job.recipe.optimizer.betas[0]
    return {name: files.read(name) / (1 - beta1) for name in files.names if name.startswith("exp_avg/")}
