#!/usr/bin/env bash
# Runs the benchmarks of docs/performance.md, or only the named ones, and writes to results/benchmarks/.
#
#   scripts/benchmarks/all.sh DATA_DIRECTORY [NAME...]
set -euo pipefail
script_directory=$(dirname "$0")
data_directory=$1
shift
requested_names=("$@")
# Transparent huge pages speed up the baselines more than t2t-mtl, so the comparison enables them.
export THP_MEM_ALLOC_ENABLE=1

# Usage: run_benchmark NAME SCRIPT [FLAGS]
run_benchmark() {
  local name=$1
  local script=$2
  shift 2
  if [[ ${#requested_names[@]} == 0 || " ${requested_names[*]} " == *" $name "* ]]; then
    echo "== $name"
    python "$script_directory/$script.py" --data-dir "$data_directory" \
      --output "$script_directory/../../results/benchmarks/$name.json" "$@"
  fi
}

# Usage: run_training_variant NAME [FLAGS]
# The baseline uses eager attention, its faster implementation in training-glue.
run_training_variant() {
  run_benchmark "$1" training --tuned-only --attention eager --rounds 3 "${@:2}"
}

run_benchmark conflict conflict --attention eager --rounds 2 --memory
run_benchmark pcgrad training --balancer pcgrad --attention eager --warm-up 3 --rounds 5 --memory
run_benchmark training-glue training --tuned-only --warm-up 2 --rounds 4
run_benchmark evaluation-glue evaluation --rounds 2 --ctranslate2
run_training_variant training-memory --rounds 2 --memory
run_training_variant training-heads --family heads
run_training_variant training-decoders --family decoders --peer-rows 16
run_training_variant training-flan-small --model google/flan-t5-small --warm-up 2 --peer-rows 8
run_training_variant training-flan-base --model google/flan-t5-base --batch-size 4 --peer-rows 8
run_training_variant training-sst2 --tasks glue/sst2 --warm-up 3 --rounds 9
run_training_variant training-rte --tasks glue/rte --warm-up 2 --rounds 5
run_training_variant training-batch-4 --tasks glue/cola glue/mrpc glue/qnli --batch-size 4 --warm-up 3 --rounds 7 --peer-rows 6 12
run_training_variant training-batch-64 --tasks glue/mnli glue/qqp --batch-size 64 --peer-rows 16
run_training_variant training-decanlp --tasks decanlp --batch-size 4 --peer-rows 4
run_benchmark prediction-glue evaluation --attention eager --rounds 2 --eval-limit 64 --probabilities
run_benchmark translation evaluation --attention eager --rounds 2 --tasks decanlp/iwslt --eval-limit 128 --ctranslate2
run_benchmark summaries evaluation --attention eager --rounds 2 --tasks decanlp/cnn_dailymail --eval-limit 16 --ctranslate2
run_benchmark startup startup
run_benchmark backbones backbones
run_training_variant training-compiled --compile --warm-up 2 --peer-rows 16
run_benchmark episodes transfer episodes
run_benchmark episodes-one transfer episodes --rates 0.03
run_benchmark taxonomy transfer taxonomy --warm-up 0 --rounds 1
