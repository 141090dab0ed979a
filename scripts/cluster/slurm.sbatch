#!/usr/bin/env bash
# One torchrun on each node. Submit it from the root of the checkout:
#   sbatch scripts/cluster/slurm.sbatch train.py --its-flags
#   sbatch scripts/cluster/slurm.sbatch -m accelerate_nanguard --log-dir runs train.py --its-flags
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
set -euo pipefail
MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_HOST NODES=$SLURM_NNODES
srun --kill-on-bad-exit bash -c 'NODE_RANK=$SLURM_NODEID exec scripts/cluster/torchrun.sh "$@"' launch "$@"
