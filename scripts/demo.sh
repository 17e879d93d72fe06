#!/usr/bin/env bash
# Sets up the environment, trains T5-small on four synthetic tasks with the text-to-text and heads families,
# and compares the two runs.
#
#   scripts/demo.sh [OUTPUT_DIRECTORY]
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
output_directory=${1:-$repository/runs/demo}
mkdir -p "$output_directory"
output_directory=$(cd "$output_directory" && pwd)
cd "$repository"

scripts/setup.sh
for family in text-to-text heads; do
  .venv/bin/t2t-mtl train --config scripts/demo.yaml --family "$family" --log-dir "$output_directory/$family"
  echo
done
.venv/bin/t2t-mtl leaderboard "$output_directory"
.venv/bin/t2t-mtl report "$output_directory" --output "$output_directory/report.html"
