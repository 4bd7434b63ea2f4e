"""This command rehearses benchmarks.train: both sides' graphs are traced, and no kernels are built for them.

Building the kernels of LeRobot's VAE takes a CPU many minutes a case, and a GPU would run none of them.
"""

from functools import partial

import torch

from benchmarks import train

# This is outside the guard below, because each side's process imports this module again.
torch.compile = partial(torch.compile, backend="eager")

if __name__ == "__main__":
    train.main()
