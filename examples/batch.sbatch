#!/bin/bash
#SBATCH --job-name=emu-gen
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
#SBATCH --requeue

# One model on each GPU, and every 16th row for each:
#
#     sbatch examples/batch.sbatch prompts.csv -o /shared/pictures --seed 1
#
# Submit the same line again to finish what a time limit or a lost node left, on any number of
# nodes. For a model on two cards, set --gpus-per-task=2 and --ntasks-per-node=4 above, and add
# --tensor-parallel 2 to the line.

set -euo pipefail

# Shards do not talk to each other, so this step is what stops the whole job, before any weight
# is read, if one node lacks the model or a reference or cannot write the folder.
srun --kill-on-bad-exit=1 emu-gen batch "$@" --shard auto --dry-run

# A shard with a failed row exits with 1, which must not end the others.
srun --kill-on-bad-exit=0 --wait=0 emu-gen batch "$@" --shard auto
