#!/usr/bin/env bash
# Installs the package into a new environment outside the repository, and runs its main commands there.
#
#   scripts/check_install.sh wheel    # from a wheel of the files that git tracks
#   scripts/check_install.sh git      # from the last commit, by its git URL
#
# Dependencies have the versions in uv.lock. PYTHON overrides the interpreter of .python-version.
set -euo pipefail
if [[ $# != 1 || ! $1 =~ ^(wheel|git)$ ]]; then
  echo "usage: $0 wheel|git" >&2
  exit 2
fi
install_source=$1
repository=$(cd "$(dirname "$0")/.." && pwd)
uv=$repository/scripts/uv.sh
export UV_PYTHON=${PYTHON:-$(cat "$repository/.python-version")}
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

if [[ $install_source == wheel ]]; then
  mkdir source
  git -C "$repository" ls-files -z | tar -C "$repository" --null -T - -cf - | tar -C source -xf -
  "$uv" build --quiet --wheel --out-dir dist source
  rm -r source
  requirement=$(echo dist/*.whl)
else
  requirement="t2t-mtl @ git+file://$repository"
fi
"$uv" export --quiet --project "$repository" --frozen --no-default-groups --no-emit-project --no-hashes \
  --output-file constraints.txt
"$uv" venv --quiet environment
"$uv" pip install --quiet --python environment/bin/python --constraints constraints.txt "$requirement"
export PATH=$temporary_directory/environment/bin:$PATH
export T2T_MTL_CACHE=$temporary_directory/cache
# uv installs no bytecode by default, so the first command must be able to write it for the others.
unset PYTHONDONTWRITEBYTECODE
t2t-mtl --version

# Built-in tasks and the HTML report depend on the packaged data files.
cp "$repository/scripts/demo.yaml" .
short_run_flags=(--steps 4 --eval-limit 8)
for family in text-to-text heads; do
  t2t-mtl train --config demo.yaml --family "$family" "${short_run_flags[@]}" --log-dir "demo/$family"
done
t2t-mtl report demo --output demo.html
grep -q "Scores on test" demo.html

# A sweep starts worker processes, which must import the installed package.
{
  echo subject,team
  for ticket_number in $(seq 20); do
    echo "Invoice $ticket_number is wrong,billing"
    echo "Server $ticket_number is down,tech"
  done
} > tickets.csv
printf 'name: tickets\nkind: classification\nsource: tickets.csv\ninputs: [subject]\ntarget: team\n' > tickets.yaml
echo 'base: {tasks: [tickets.yaml], model: google-t5/t5-small, family: heads}' > study.yaml
t2t-mtl sweep study.yaml "${short_run_flags[@]}" --log-dir custom
t2t-mtl predict --model custom/study/seed-0 --input tickets.csv --output predictions.jsonl
prediction_count=$(grep -cE '"prediction": "(billing|tech)"' predictions.jsonl || true)
if [[ $prediction_count != 40 ]]; then
  echo "error: predictions.jsonl has $prediction_count valid predictions, expected 40." >&2
  exit 1
fi
echo "The installation from $install_source works."
