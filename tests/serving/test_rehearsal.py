from contextlib import nullcontext
from functools import partial

import pytest
import torch

from embodia import checkpoints
from embodia.realtime.warm_up import blank_situation, warm_up
from embodia.training.held_out import situation_at
from tests import flash, support


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [nullcontext, flash.kernels], ids=["masked", "ragged"])
def test_no_batch_waits_for_the_compiler(trained, models, droid, tmp_path, traced_only, kernels):
    windows = support.unsharded_policy(support.job(tmp_path, models["qwen"], [droid]))[1][0]
    situations = [situation_at(window) for window in windows.spread(5)]
    act = partial(support.acting_policy(checkpoints.find(trained)[-1], compiled=True).act, 0)
    with kernels():
        warm_up(act, blank_situation(windows.dataset.embodiment, past=0), batched=True)
        assert traced_only["unique_graphs"]
        with torch._dynamo.config.patch(error_on_recompile=True):
            for robots in (1, 2, 5):
                assert len(act(situations[:robots])) == robots
