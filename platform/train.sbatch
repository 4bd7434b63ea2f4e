#!/usr/bin/env bash
# Trains under Slurm, with torchrun and no Ray. The arguments are those of `embodia train`:
#   sbatch --nodes 64 platform/train.sbatch super-droid --data /shared/droid --out /shared/runs/super
# `embodia plan` tells how many nodes are enough. Submitting it again resumes the run, on any number of them.
#SBATCH --job-name=embodia
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
# Ten minutes before the time limit, the ranks are told to save and end.
#SBATCH --signal=TERM@600
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun --cpu-bind=none torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  --max-restarts 5 --shutdown-timeout 540 \
  -m embodia train "$@"
