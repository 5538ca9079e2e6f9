#!/bin/bash
#SBATCH --job-name=emu-gen-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue

# One process for each GPU, with the model sharded over them all:
#
#     sbatch examples/train.sbatch /shared/pictures -o /shared/my-style --batch-size 16
#
# All nodes must see the output folder. Submit the same line again to go on from the last
# checkpoint. With --batch-size given, that works on any number of nodes.

set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit=1 torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m emu_gen train "$@"
