"""The slow imports of a rank, done once before the ranks fork."""

import torch._dynamo  # noqa: F401
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler  # noqa: F401
from transformers import AutoTokenizer  # noqa: F401
