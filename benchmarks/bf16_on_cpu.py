"""This module lets a CPU without bf16 instructions run a model in bf16 at the speed of fp32.

There, torch's own bf16 products and convolutions are up to a hundred times slower than those in fp32. The
kernels here take and give bf16 tensors and sum in fp32, as a GPU's do. Everything above them stays as it is.
"""

from functools import cache

import torch
from torch.utils._pytree import tree_map_only

_PRODUCTS = ("mm", "addmm", "bmm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_MOST_VALUES = 2**22  # of a convolution's input in fp32 at once, so that the copies barely add to the peak


def is_needed(device):
    return device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache  # the kernels last as long as their library does
def install():
    library = torch.library.Library("aten", "IMPL")
    kernels = {name: _through_fp32(name) for name in (*_PRODUCTS, f"{_ATTENTION}_backward")}
    kernels |= {f"{name}.out": _through_fp32(name) for name in _PRODUCTS}
    for name, kernel in (kernels | {_ATTENTION: _attention, "convolution": _convolution}).items():
        original = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, _for_bf16(kernel, original), "CPU", with_keyset=True)
    return library


def _for_bf16(kernel, original):
    def choose(keys, *inputs, **options):
        if inputs[0].dtype == torch.bfloat16:
            return kernel(*inputs, **options)
        return original.call_boxed(keys, *inputs, **options)

    return choose


def _in_fp32(name, inputs, options):
    inputs, options = tree_map_only(torch.Tensor, torch.Tensor.float, (inputs, options))
    return getattr(torch.ops.aten, name)(*inputs, **options)


def _through_fp32(name):
    def kernel(*inputs, out=None, **options):
        result = _in_fp32(name, inputs, options)
        if out is not None:
            return out.resize_(result.shape).copy_(result) if out.shape != result.shape else out.copy_(result)
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)

    return kernel


def _attention(*inputs, **options):
    out, log_sums = _in_fp32(_ATTENTION, inputs, options)
    return out.bfloat16(), log_sums


def _convolution(x, weight, bias, stride, padding, *rest):
    # Compiled code expects the layout that torch's own kernel would give.
    backend = torch._C._select_conv_backend(x, weight, bias, stride, padding, *rest)
    layout = torch._C._conv_determine_backend_memory_format(x, weight, backend)
    shape = torch.convolution(x.to("meta"), weight.to("meta"), None, stride, padding, *rest).shape
    out = torch.empty(shape, dtype=x.dtype, memory_format=layout)
    channels_last = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    weight, bias = (
        weight.to(torch.float32, memory_format=channels_last),
        None if bias is None else bias.float(),
    )
    dilation, transposed = rest[:2]
    plain = not transposed and set(dilation) == {1}
    # The dimensions along which the work can be halved, each with its stride and the kernel's size.
    axes = {0: (1, 1)} | {
        2 + n: (stride[n], weight.shape[2 + n]) for n in range(x.ndim - 2) if plain and not padding[n]
    }

    pieces = [(out, x)]
    while pieces:
        part, source = pieces.pop()
        axis = max(axes, key=part.size)
        if source.numel() <= _MOST_VALUES or part.shape[axis] == 1:
            source = source.to(torch.float32, memory_format=channels_last)
            part.copy_(torch.convolution(source, weight, bias, stride, padding, *rest))
            continue
        (step, size), half = axes[axis], part.shape[axis] // 2
        pieces += [
            (part.narrow(axis, first, count), source.narrow(axis, first * step, (count - 1) * step + size))
            for first, count in ((0, half), (half, part.shape[axis] - half))
        ]
    return out
