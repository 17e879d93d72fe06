#!/usr/bin/env bash
# Runs a small example of each kind of study. They are too short for their scores to be evidence.
#
#   scripts/studies/run_small.sh DATA_DIRECTORY [OUTPUT_DIRECTORY]
set -euo pipefail
script_directory=$(dirname "$0")
data_directory=$1
output_directory=${2:-runs/small}

for study_path in "$script_directory"/small/*.yaml; do
  t2t-mtl sweep "$study_path" --data-dir "$data_directory" --no-keep-models \
    --log-dir "$output_directory/$(basename "$study_path" .yaml)"
done
for command in taskonomy fewshot; do
  t2t-mtl "$command" --config "$script_directory/transfer/glue-$command.yaml" --data-dir "$data_directory" \
    --log-dir "$output_directory/glue-$command"
done
