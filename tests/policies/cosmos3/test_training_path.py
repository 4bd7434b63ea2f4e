"""`doctor --model` passes the kernels that are right, and catches those that are wrong."""

from unittest import mock

import pytest
import torch

from embodia.platform import devices, torch_compat
from embodia.policies.cosmos3.interop import reference, training_path
from embodia.policies.cosmos3.model.generator import GeneratorBlock
from tests import flash

CPU = torch.device("cpu")


def faults(deviations):
    return {name for name, found in deviations.items() if not found.error <= found.tolerance}


def test_packed_attention_that_mixes_samples_is_caught(models, monkeypatch):
    attend = torch_compat.varlen_attention
    with flash.kernels(), mock.patch.object(devices, "has_ragged_attention", lambda _, t: t.itemsize == 2):
        found = training_path.compare_blocks(models["edge"], CPU, compiled=False)
        assert found.keys() == {"bfloat16", "packing"} and not faults(found)
        monkeypatch.setattr(torch_compat, "varlen_attention", lambda q, k, v, *a: attend(q, k, v.flip(0), *a))
        assert faults(training_path.compare_blocks(models["edge"], CPU, compiled=False)) == {"packing"}


def test_a_compiler_that_gives_wrong_values_is_caught(models, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *inputs: function(*inputs) * 1.2)
    assert faults(training_path.compare_blocks(models["qwen"], CPU, compiled=True)) == {"compiled"}
    assert faults({"vae": training_path.compare_compiled_vae(models["qwen"], CPU)})


def test_a_machine_that_is_set_to_tf32_compares_in_full_precision(models, monkeypatch):
    seen, forward = set(), GeneratorBlock.forward

    def watched(*inputs):
        seen.add((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        return forward(*inputs)

    monkeypatch.setattr(GeneratorBlock, "forward", watched)
    torch.set_float32_matmul_precision("high")  # as in NVIDIA's images
    try:
        assert max(reference.compare(models["edge"], devices.current()).values()) < 1e-4
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {("highest", False)}


@pytest.mark.gpu
def test_on_a_gpu_the_real_kernels_pass(models):
    torch.compiler.reset()
    found = training_path.compare_blocks(models["edge"], devices.current(), compiled=True)
    assert not faults(found | {"vae": training_path.compare_compiled_vae(models["edge"], devices.current())})
