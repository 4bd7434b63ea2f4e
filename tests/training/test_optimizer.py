import pytest
import torch
from lerobot.optim.ema import EMA, PowerEMAConfig
from torch import nn

from embodia.platform import devices
from embodia.platform.config import settings
from embodia.training.optimizer import Optimizer, lr_factor
from embodia.training.recipe import OptimizerSettings, Recipe


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).to(devices.current())


def test_it_steps_as_plain_adamw_with_clipping_and_lerobots_ema(one_rank):
    ours, theirs = model(), model()
    named = [{f"{i}.{name}": p for name, p in ours[i].named_parameters()} for i in (0, 2)]
    optimizer = Optimizer(list(zip([1, 5], named, strict=True)), OptimizerSettings(lr=0.01), steps=10)
    groups = [{"params": theirs[0].parameters()}, {"params": theirs[2].parameters(), "lr": 0.05}]
    adam = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99), weight_decay=0.05, foreach=False)
    schedule, ema = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, 10), EMA(theirs, PowerEMAConfig())
    for scale in (100, 0.1, 30, 1, 0.01, 5):  # some steps are clipped, and some are not
        x = torch.randn(3, 5, device=devices.current())
        for network in (ours, theirs):
            (scale * network(x).square().mean()).backward()
        torch.testing.assert_close(optimizer.step(), nn.utils.clip_grad_norm_(theirs.parameters(), 1))
        adam.step(), adam.zero_grad(), schedule.step(), ema.step(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(optimizer.state["ema"], ema.averages)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(one_rank):
    network = model()
    optimizer = Optimizer([(1, dict(network.named_parameters()))], OptimizerSettings(lr=0.01), steps=10)
    network(torch.full((1, 5), torch.nan, device=devices.current())).sum().backward()
    assert not optimizer.step().isfinite()
    torch.testing.assert_close(network.state_dict(), model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "batch", "steps", "rates"),
    [
        *((f"{size}-droid", 8192, 10_000, {0: 8e-5, 10_000: 7.2e-5}) for size in ("edge", "nano", "super")),
        ("nano-libero", 2048, 2000, {0: 0, 250: 2.5e-5, 500: 5e-5, 8250: 2.5e-5, 16_000: 0}),
    ],
)
def test_the_recipes_follow_nvidias_schedules(name, batch, steps, rates):
    recipe = settings.load("recipe", name, Recipe)
    assert (recipe.batch, recipe.steps, recipe.precision) == (batch, steps, "bfloat16")
    found = {done: recipe.optimizer.lr * lr_factor(recipe.optimizer, done, recipe.steps) for done in rates}
    assert found == pytest.approx(rates)
