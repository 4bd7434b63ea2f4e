"""This module offers policy plug-ins the public helpers that need torch. `toolkit` has the others."""

from embodia.platform.devices import free_memory, release_memory, upload
from embodia.platform.tensors import TensorFiles, fill
from embodia.platform.torch_compat import compile_options
from embodia.policies.augment import Augmentation
from embodia.policies.gathering import Caller

__all__ = [
    "Augmentation",
    "Caller",
    "TensorFiles",
    "compile_options",
    "fill",
    "free_memory",
    "release_memory",
    "upload",
]
