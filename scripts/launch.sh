#!/usr/bin/env bash
# Runs a t2t-mtl command in PROCESSES processes in total: one per GPU, or on CPU cores if there is no GPU.
#
#   scripts/launch.sh 4 train --tasks glue --log-dir runs/glue
#
# For several machines, run the same command on each with MACHINES, MACHINE_RANK (from 0) and MAIN_ADDRESS set.
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 PROCESSES COMMAND [FLAGS]" >&2
  exit 2
fi
script_directory=$(dirname "$0")
world_size=$1
machine_count=${MACHINES:-1}
shift
if ((world_size % machine_count)); then
  echo "error: PROCESSES=$world_size is not divisible by MACHINES=$machine_count." >&2
  exit 2
fi
if [[ -x $script_directory/../.venv/bin/accelerate ]]; then
  PATH=$PATH:$script_directory/../.venv/bin
fi

# t2t-mtl exits with an error if the process group has another world size.
export T2T_MTL_PROCESSES=$world_size
# The time, in seconds, that the processes have to save a checkpoint after a stop signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
# The launcher forwards these signals to the processes. It would handle SIGHUP even if nohup ignores it.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGQUIT,SIGUSR1
if [[ -z $(trap -p HUP) ]]; then
  PET_SIGNALS_TO_HANDLE+=,SIGHUP
fi
# nproc counts only the cores in the CPU affinity mask. macOS has neither.
core_count=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
threads_per_process=$((core_count * machine_count / world_size))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads_per_process > 1 ? threads_per_process : 1))}
launch_options=(
  --num_processes "$world_size"
  --main_process_port "${MAIN_PORT:-29500}"
  --num_cpu_threads_per_process "$OMP_NUM_THREADS"
)
if ((world_size == 1)); then
  exec t2t-mtl "$@"
elif ((machine_count == 1)); then
  config_name=one-machine
else
  config_name=machines
  launch_options+=(
    --num_machines "$machine_count"
    --machine_rank "${MACHINE_RANK:?}"
    --main_process_ip "${MAIN_ADDRESS:?}"
  )
fi
config_path=$script_directory/accelerate/$config_name.yaml
exec accelerate launch --config_file "$config_path" "${launch_options[@]}" -m t2t_mtl "$@"
