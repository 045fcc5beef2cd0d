#!/usr/bin/env bash
# scripts/conda-install.sh FOLDER PACKAGE...
# Installs those packages of conda-forge in a folder of their own, unless that has been done.
set -euo pipefail

folder=$1
shift
[ "$(cat "$folder/wanted" 2>/dev/null)" != "$*" ] || exit 0
command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 1; }
rm -rf "$folder"
micromamba create --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >/dev/null
echo "$*" >"$folder/wanted"
