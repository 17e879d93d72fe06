#!/usr/bin/env bash
# Runs a t2t-mtl command on every GPU of a SLURM job. Submit it from the repository, on a shared file system:
#
#   sbatch --nodes 2 --gpus-per-node 8 scripts/slurm.sbatch train --tasks glue --log-dir runs/glue
#
# Five minutes before the time limit, the run saves a checkpoint and stops. The same command resumes it.
#SBATCH --job-name t2t-mtl
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --signal TERM@300
set -euo pipefail

export MACHINES=$SLURM_JOB_NUM_NODES
export MAIN_PORT=$((20000 + SLURM_JOB_ID % 10000))
MAIN_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_ADDRESS
world_size=$((MACHINES * ${PROCESSES_PER_MACHINE:-${SLURM_GPUS_ON_NODE:-1}}))
srun --kill-on-bad-exit bash -c 'MACHINE_RANK=$SLURM_NODEID exec scripts/launch.sh "$@"' launch "$world_size" "$@"
