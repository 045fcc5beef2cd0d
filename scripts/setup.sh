#!/usr/bin/env bash
# Installs the system packages and fills .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

xargs scripts/apt-install.sh <scripts/packages.txt
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --upgrade pip uv
.venv/bin/uv pip install --quiet --compile-bytecode --python .venv/bin/python -r requirements-dev.txt
