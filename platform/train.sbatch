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
# A requeued job keeps its number, and so its log, which Slurm would empty.
#SBATCH --open-mode=append
# Ten minutes before the time limit, the ranks are told to save and end.
#SBATCH --signal=TERM@600
set -euo pipefail

# The ranks get nine minutes to save. torch 2.11 allows 30 seconds, and would refuse the flag for this.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun --cpu-bind=none torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  --max-restarts 5 \
  -m embodia train "$@"
