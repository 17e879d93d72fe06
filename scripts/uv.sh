#!/usr/bin/env bash
# Runs uv with the given arguments. If PATH has no usable uv, installs one into .tools/ first.
#
#   scripts/uv.sh lock --upgrade
set -euo pipefail
tools_directory=$(cd "$(dirname "$0")/.." && pwd)/.tools
local_uv=$tools_directory/bin/uv

# The command is executed because a pyenv shim can be on PATH and still fail. Releases before 0.9 cannot
# download Python 3.14.
is_usable_uv() {
  local version
  version=$("$1" --version 2> /dev/null) && [[ ! $version =~ ^uv\ 0\.[0-8]\. ]]
}

install_with_pip() {
  "$1" -m pip install --quiet --disable-pip-version-check --only-binary :all: --upgrade \
    --target "$tools_directory" uv
}

install_with_venv() {
  python3 -m venv "$tools_directory/venv" && install_with_pip "$tools_directory/venv/bin/python"
}

install_with_official_installer() {
  curl --fail --silent --show-error --location https://astral.sh/uv/install.sh |
    UV_UNMANAGED_INSTALL=$tools_directory/bin sh
}

if is_usable_uv uv; then
  exec uv "$@"
fi
if ! is_usable_uv "$local_uv"; then
  echo "Installing uv into $tools_directory." >&2
  # Inside the repository, pyenv would apply .python-version to python3 and fail if it lacks that version.
  if ! install_log=$(
    exec 2>&1
    cd /
    install_with_pip python3 || install_with_venv || install_with_official_installer
  ); then
    echo "$install_log" >&2
    echo "error: cannot install uv. Install it manually: https://docs.astral.sh/uv/" >&2
    exit 1
  fi
fi
exec "$local_uv" "$@"
