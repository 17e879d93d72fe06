#!/usr/bin/env bash
# Distributes a study over the jobs of a SLURM array. Submit it from the repository, on a shared file system:
#
#   sbatch --array 0-15 --gpus 1 scripts/sweep.sbatch scripts/studies/paper/glue.yaml --log-dir runs/glue
#
# Five minutes before the time limit, the runs save a checkpoint and stop. The same command resumes them.
# sbatch's own --cpus-per-task and --mem override the requests below.
#SBATCH --job-name t2t-mtl-sweep
#SBATCH --ntasks 1
#SBATCH --cpus-per-task 8
#SBATCH --mem 32G
#SBATCH --signal B:TERM@300
set -euo pipefail

if ((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT)); then
  echo "error: --array must be one contiguous range, such as 0-15." >&2
  exit 1
fi
PATH=$PWD/.venv/bin:$PATH
shard_number=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))
exec t2t-mtl sweep "$@" --part "$shard_number/$SLURM_ARRAY_TASK_COUNT"
