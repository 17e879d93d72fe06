#!/usr/bin/env bash
# Sets up the environment and runs the tests. Further arguments are passed to pytest.
#
#   scripts/test.sh                 # every test that this machine can run, except those marked exhaustive
#   scripts/test.sh --exhaustive    # those too
#   scripts/test.sh --fast          # only the tests without a slow, network or gpu marker
set -euo pipefail
cd "$(dirname "$0")/.."

pytest_arguments=(--numprocesses 2 --dist loadgroup)
gpu_arguments=(-m gpu)
for argument in "$@"; do
  if [[ $argument == --fast ]]; then
    gpu_arguments=()
    pytest_arguments+=(-m "not slow and not network and not gpu")
  else
    pytest_arguments+=("$argument")
  fi
done
scripts/setup.sh
# Many tests start processes, each of which would compile the package if PYTHONDONTWRITEBYTECODE is set.
.venv/bin/python -m compileall -q t2t_mtl
# Huge pages avoid most page faults of the tests that load real checkpoints.
export THP_MEM_ALLOC_ENABLE=1
# Two single-threaded processes are faster than one process with two threads.
export OMP_NUM_THREADS=1
# The commands select a GPU if one is visible, so the CPU tests and the GPU tests need separate processes.
CUDA_VISIBLE_DEVICES="" .venv/bin/python -m pytest "${pytest_arguments[@]}"
if ((${#gpu_arguments[@]})) && nvidia-smi --list-gpus > /dev/null 2>&1; then
  # Exit status 5 means that the selected files have no GPU test.
  .venv/bin/python -m pytest "${pytest_arguments[@]}" "${gpu_arguments[@]}" || (($? == 5))
fi
