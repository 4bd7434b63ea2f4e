"""This module reaches into LeRobot's flow policies, whose samplers were not written to be differentiated."""

import inspect
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor, nn


def sample_with_gradients(model: Any, batch: dict[str, Any]) -> Tensor:
    """Return what the model's `predict_action_chunk` does, but with gradients through every step."""
    with mock.patch.object(model.model, "sample_actions", _undecorated(model.model, "sample_actions")):
        return _undecorated(model, "predict_action_chunk")(batch)


def action_head(model: Any) -> nn.Linear:
    """Return the layer that turns the action expert's hidden values into a velocity."""
    return model.model.action_out_proj


def _undecorated(model: Any, method: str) -> Any:
    """Return a model's method without its decorator `torch.no_grad`."""
    return partial(inspect.unwrap(getattr(type(model), method)), model)
