#!/usr/bin/env bash
# Creates or updates .venv with the versions in uv.lock. Installs uv and Python if they are missing.
#
# The interpreter is the version in .python-version, unless PYTHON names another one.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -n ${PYTHON:-} ]]; then
  export UV_PYTHON=$PYTHON
fi
if [[ ! -d .venv ]]; then
  echo "Installing into .venv. The first download can take a few minutes." >&2
fi
# --inexact keeps packages that the user added, such as wandb.
scripts/uv.sh sync --quiet --frozen --inexact
