"""The sampler equals diffusers' solver, and gives the same actions as a graph."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers import UniPCMultistepScheduler
from safetensors.torch import save_file

from embodia.platform import devices
from embodia.platform.graphs import Graphs
from embodia.policies.cosmos3.model import layout, unipc
from tests import flash, recorded_graphs
from tests.policies.cosmos3.acting_policies import policy, situation

GUIDED = {"guidance": 3, "guide_above": 900}
PREVIOUS = np.random.default_rng(0).random((6, 8), np.float32)
METHODS = {
    "joint": {"real_time_chunking": "none"},
    "guided": {"action_only": True},
    "trained": {"actions_see_future": False, "max_delay": 3},
}


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 10, 30])
def test_the_solver_equals_diffusers_bit_for_bit(steps):
    def velocity(x, timestep):
        return (x * timestep / 300).sin()

    theirs = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=1.0)
    times = np.linspace(float(np.float32(0.999)), 0, steps + 1)[:-1]
    theirs.set_timesteps(sigmas=5 * times / (1 + 4 * times))
    expected = noise = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    for timestep in theirs.timesteps.tolist():
        expected = theirs.step(velocity(expected, timestep), timestep, expected).prev_sample
    found = unipc.solve(lambda x, step: velocity(x, step.timestep), noise, unipc.schedule(steps))
    assert torch.equal(found, expected)


def test_the_packing_is_built_once_with_guidance_and_once_without(models):
    acting = policy(models["qwen"], sampling_steps=10, **GUIDED)
    with mock.patch.object(layout, "pack", wraps=layout.pack) as pack:
        acting.act(0, [situation(1)])
    assert [len(call.args[1]) for call in pack.call_args_list] == [2, 1]


@pytest.mark.parametrize("kernels", [nullcontext, flash.kernels])
def test_compiling_and_its_short_cuts_change_only_the_rounding(models, kernels, traced_only):
    situations = [situation(1), situation(2)]
    with kernels():
        compiled, eager = (policy(models["qwen"], compiled=way, guidance=3) for way in (True, False))
        np.testing.assert_allclose(compiled.act(0, situations), eager.act(0, situations), atol=1e-4)
    assert traced_only["unique_graphs"] == 2  # one for the last block, and one for the others


def assert_acts_as(graphed, eager, folder, tolerance):
    """Pictures, noise, delays, prompts of one length, threads and weights all change under one graph."""

    def check(seed, task):
        given = [situation(seed, task=task, previous_actions=PREVIOUS[seed:], delay=seed)]
        np.testing.assert_allclose(graphed.act(0, given), eager.act(0, given), atol=tolerance, rtol=0)

    check(0, "Lift box 1")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(check, 1, "Lift box 2").result()
    check(2, "Lift box 3")
    check(2, "Lift the other box")
    before = eager.act(0, [situation(1)])
    weights = {name: -tensor.contiguous() for name, tensor in eager.generator.state_dict().items()}
    save_file(weights, folder / "weights.safetensors")
    for acting in (graphed, eager):
        acting.load_for_acting(acting.device, folder, compiled=False)
    assert np.abs(eager.act(0, [situation(1)]) - before).max() > 0.1
    check(3, "Lift box 4")


@pytest.mark.parametrize("method", METHODS)
def test_a_graph_gives_the_same_actions(models, method, tmp_path):
    graphed, eager = (policy(models["edge"], **GUIDED, **METHODS[method]) for _ in range(2))
    graphed._graphs = Graphs(enabled=True)
    with recorded_graphs.graphs() as counts:
        assert_acts_as(graphed, eager, tmp_path, tolerance=1e-6)
    assert (counts.replays, len(counts.alive)) == (3, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_on_a_gpu_a_graph_gives_the_same_actions_and_nothing_waits(models, method, tmp_path):
    device = devices.current()
    if not devices.has_graphs(device):
        pytest.skip("only CUDA has graphs")
    torch.compiler.reset()
    options = {"device": device, "dtype": torch.bfloat16, "compiled": method == "guided"}  # that takes long
    graphed, eager = (policy(models["edge"], **options, **GUIDED, **METHODS[method]) for _ in range(2))
    graphed._graphs = Graphs(enabled=True)
    eager._graphs = Graphs(enabled=False)
    assert_acts_as(graphed, eager, tmp_path, tolerance=0.05)
    assert any(graphed._graphs._recordings.values())

    given = situation(1, task="Lift box 1", previous_actions=PREVIOUS, delay=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [
            acting.denoise([acting._acting_sample(acting.transforms[0], given)], rows_only=True).rows
            for acting in (graphed, eager)
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*found, atol=0.05, rtol=0)


def test_graphs_are_few_and_a_later_call_leaves_an_answer_alone():
    graphs = Graphs(enabled=True)
    with recorded_graphs.graphs() as counts:
        for size in [*range(1, 21)] * 2:
            graphs.run(torch.neg, torch.ones(size))
        assert not counts.alive
        answers = [graphs.run(torch.neg, n * torch.ones(size)) for size in range(1, 21) for n in (1, 2, 3)]
        assert (counts.replays, len(counts.alive)) == (40, 8)
    assert [answer[0] for answer in answers] == [-1, -2, -3] * 20


def test_a_graph_that_cannot_be_recorded_costs_one_warning(capfd):
    graphs = Graphs(enabled=True)
    with mock.patch.object(devices, "record_graph", side_effect=RuntimeError("out of memory")):
        assert [graphs.run(torch.neg, torch.tensor(n)) for n in range(4)] == [0, -1, -2, -3]
    assert capfd.readouterr().err.count("could not be recorded (out of memory)") == 1
