"""The benchmark of the real job runs, and its stand-ins for bf16 kernels compute what torch's own do."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from benchmarks import bf16_on_cpu
from tests import support


def results():
    torch.manual_seed(0)
    x, weight = torch.randn(1, 6, 7, 9, 11).bfloat16(), torch.randn(4, 6, 3, 3, 3).bfloat16()
    q = torch.randn(1, 2, 9, 16).bfloat16().requires_grad_()
    out = F.linear(F.scaled_dot_product_attention(q, q, q), torch.randn(5, 16).bfloat16())
    convolved = [F.conv3d(x, weight, stride=(2, 1, 2)), F.conv2d(x[0, :, :6], weight[..., 0], padding=1)]
    return [*convolved, out, *torch.autograd.grad(out.sum(), q)]


def compare_kernels():
    expected = results()
    bf16_on_cpu._MOST_VALUES = 200  # so that the convolutions are done in pieces
    bf16_on_cpu.install()
    return [
        (found.dtype == right.dtype, ((found - right).norm() / right.norm()).item())
        for found, right in zip(results(), expected, strict=True)
    ]


def test_bf16_through_fp32_agrees_with_torchs_kernels():
    assert all(same_dtype and error < 0.01 for same_dtype, error in support.on_ranks(0, compare_kernels))


@pytest.mark.slow
def test_the_job_trains_saves_resumes_and_serves_compiled_in_bf16(droid):
    command = [sys.executable, "-m", "benchmarks.true_size", "--size", "tiny", "--doctor", "--data", droid]
    printed = subprocess.check_output(command, cwd=support.ROOT, text=True)
    assert "A chunk of (8, 8)" in printed
    assert json.loads(printed.splitlines()[-1])["ratios"]["memory"] > 0
