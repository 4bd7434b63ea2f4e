"""GR00T N1.5 computes what LeRobot 0.5.1 and Isaac-GR00T do. tiny.py says how their numbers were made."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from embodia.embodiment import Camera, Embodiment, Part
from embodia.policies.groot import GrootSettings, architecture, nvidia_layout, sharding, workload
from embodia.policies.groot.data_configs import DATA_CONFIGS, split_entry
from embodia.policies.groot.model import Context, Network
from embodia.policies.groot.normalisation import normalise, restore
from embodia.policies.groot.weights import Weights, is_projector
from tests.policies.groot import inputs, tiny

LAYOUTS = pytest.mark.parametrize("layout", ["lerobot", "nvidia"])
BETAS = (0.3, 0.9995)  # the second gives a time just below 0


def close_to(expected):
    return pytest.approx(np.array(expected), rel=1e-4, abs=1e-4)


def samples_of(policy, steps=16):
    samples = []
    for number, situation in enumerate(tiny.SITUATIONS):
        present = situation.history[0]
        window = SimpleNamespace(
            task=situation.task,
            states=present.state[None],
            actions=inputs.arm(f"action {number}", 16),
            pictures=lambda camera, present=present: present.pictures[camera][None],
            real_steps=range(steps),
        )
        draws = SimpleNamespace(
            integers=lambda _: 0,
            standard_normal=lambda *_, number=number: inputs.noise(number),
            beta=lambda *shape, number=number: {(1.5, 1): BETAS[number]}[shape],
        )
        samples.append(policy.prepare(0, window, draws))
    return samples


def training(spec, **tuned):
    policy = spec.model_copy(update={"settings": spec.settings | tuned}).build(torch.float32)
    policy.load_for_training(torch.device("cpu"), [], seed=0, compiled=False)
    return policy


@pytest.fixture(scope="module")
def specs(saved):
    return {layout: tiny.describe(folder, **keys) for layout, (folder, keys) in saved.items()}


@LAYOUTS
def test_prompts_and_pictures_are_the_originals(layout, specs):
    samples = samples_of(specs[layout].build(torch.float32))
    original = tiny.ORIGINALS[layout]
    assert [sample.tokens.tolist() for sample in samples] == original["tokens"]
    pixels = [inputs.summary("pixels", sample.pictures / 127.5 - 1) for sample in samples]
    # One level in one pixel moves the product by about 0.01, and another filter by over 10.
    assert np.array(pixels) == pytest.approx(np.array(original["pixels"]), abs=0.1)


@LAYOUTS
def test_a_padded_batch_gets_the_actions_that_the_original_gives_each_alone(layout, specs):
    policy = tiny.acting(specs[layout])
    expected = np.array(tiny.ORIGINALS[layout]["actions"])
    assert policy.predict_chunks(0, tiny.SITUATIONS) == pytest.approx(expected, abs=1e-4)
    executed = {"lerobot": 8, "nvidia": 16}[layout]
    assert policy.act(0, tiny.SITUATIONS[:1]) == pytest.approx(expected[:1, :executed], abs=1e-4)


@LAYOUTS
@pytest.mark.parametrize("whole", [True, False])
def test_loss_and_gradients_are_the_originals(layout, whole, specs, saved):
    policy = training(specs[layout], tune_visual=whole, tune_llm=whole)
    loss = policy.loss(policy.encode(samples_of(policy)))["loss"]
    loss.sum().backward()
    assert loss.detach().numpy() == close_to(tiny.ORIGINALS[layout]["loss"])

    names = Weights(saved["nvidia"][0], "nvidia")
    gradients = {}
    for name, parameter in policy.parameter_groups()[0][1].items():
        original_name = names.stored_names(name)[0]
        gradient = parameter.grad.t() if is_projector(name) else parameter.grad
        gradients[original_name] = inputs.summary(original_name, gradient)
    expected = tiny.ORIGINALS[layout]["gradients"]
    assert gradients.keys() == {name for name in expected if whole or name.startswith("action_head.")}
    for name, summary in gradients.items():
        assert np.array(summary) == close_to(expected[name]), name


@pytest.mark.parametrize("name", DATA_CONFIGS)
def test_each_data_config_normalises_as_nvidias_does(name, tmp_path):
    original = tiny.ORIGINALS["nvidia"]["data_configs"][name]
    config = DATA_CONFIGS[name]
    state, action = (sorted(split_entry(entry)[0] for entry in entries) for entries in config[1:])
    tiny.write_json(tmp_path / "experiment_cfg/metadata.json", inputs.metadata(config.video, state, action))
    robot = Embodiment(
        robot="any",
        fps=30,
        cameras=[Camera(name=key) for key in sorted(config.video)],
        state=[Part(name=key, size=inputs.size(key), meaning="other") for key in state],
        action=[Part(name=key, size=inputs.size(key), meaning="other") for key in action],
    )
    found = nvidia_layout.read_inputs(tmp_path, "new_embodiment", GrootSettings(data_config=name), robot, {})
    states = np.hstack([inputs.values("state 0", key, 1) for key in state])
    actions = np.hstack([inputs.values("action 0", key, 16) for key in action])
    numbers = inputs.summary("state", normalise(found.state, states, 64))
    numbers += inputs.summary("action", normalise(found.action, actions, 32))
    numbers += inputs.summary("restored", restore(found.action, 0.7 * inputs.normal("predicted", 16, 32)))
    assert [view.camera for view in found.views] == original["video"]
    assert np.array(numbers) == close_to(original["numbers"])


def test_a_relative_action_is_zero_beyond_the_episodes_end(saved, tmp_path):
    metadata = inputs.metadata(("front", "wrist"), tiny.ARM_KEYS, tiny.ARM_KEYS)
    metadata["new_embodiment"]["modalities"]["action"]["single_arm"]["absolute"] = False
    spec = tiny.describe(tiny.write_nvidia(tmp_path, metadata), **saved["nvidia"][1])
    policy = spec.build(torch.float32)
    actions = restore(policy.inputs.action, samples_of(policy, steps=10)[0].actions)
    expected = inputs.arm("action 0", 16)
    expected[10:, :5] = 0
    varying = [0, 2, 3, 4, 5]
    assert actions[:, varying] == close_to(expected[:, varying])


def test_a_markers_name_in_a_task_stays_text(specs):
    prompt = specs["nvidia"].build(torch.float32).prompt
    assert set(prompt.task_tokens("".join(inputs.ADDED_TOKENS))).isdisjoint(inputs.ADDED_TOKENS.values())


def test_the_published_model_has_the_originals_parameters_and_is_planned_without_a_download():
    work = GrootSettings().workload("nvidia/GR00T-N1.5-3B", tiny.ROBOT, torch.bfloat16, compiled=False)
    assert work.total_parameters == tiny.ORIGINALS["lerobot"]["parameters"]


def test_the_estimate_of_operations_is_what_torch_counts_at_the_published_size():
    sizes = architecture.Architecture.of(architecture.PUBLISHED, architecture.PUBLISHED_EAGLE)
    network = Network(sizes)
    sharding.freeze(network, GrootSettings())
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        context = Context(torch.empty(1, 560, 2048), torch.ones(1, 560, dtype=bool), torch.empty(1, 1, 64))
        actions = torch.empty(1, 16, 32)
        network.action_head.squared_errors(context, actions, actions, torch.empty(1)).sum().backward()
    work = GrootSettings().workload("nvidia/GR00T-N1.5-3B", tiny.ROBOT, torch.bfloat16, compiled=False)
    assert work.samples[0].flops == pytest.approx(counter.get_total_flops(), rel=0.02)
    whole = workload.count_flops(network, sizes, GrootSettings(), views=2, tokens=562)
    assert whole == work.samples[0].flops + work.samples[0].other_flops
