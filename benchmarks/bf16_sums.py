"""This script simulates the rounding error of a ring that sums its ranks' gradients in bf16.

Each hop adds one rank's gradient and rounds the sum, as a ring's reduce-scatter does. The gradients are
independent and normal. A case is the error's norm over the exact sum's, as a share and not as a ratio.
"""

import json

import torch

RANKS = [8, 64, 512]
VALUES = 100_000


def relative_error(ranks):
    generator = torch.Generator().manual_seed(0)
    rounded, exact = torch.zeros(VALUES, dtype=torch.bfloat16), torch.zeros(VALUES, dtype=torch.float64)
    for _ in range(ranks):
        gradient = torch.randn(VALUES, generator=generator).bfloat16()
        rounded += gradient
        exact += gradient
    return ((rounded - exact).norm() / exact.norm()).item()


def main():
    errors = {ranks: relative_error(ranks) for ranks in RANKS}
    print(f"{'ranks':>5}{'error':>8}")
    for ranks, error in errors.items():
        print(f"{ranks:>5}{error:>8.2%}")
    print(json.dumps({"ratios": {f"error_{ranks}": round(error, 5) for ranks, error in errors.items()}}))


if __name__ == "__main__":
    main()
