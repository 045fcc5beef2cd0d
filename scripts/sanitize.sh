#!/usr/bin/env bash
# scripts/sanitize.sh thread|address,undefined [PYTEST ARGUMENTS...]
# Runs the scheduler's tests on the fake driver with the library built under those sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."

build="build/sanitize-${1//,/-}"
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSLUICE_SANITIZE="$1" -DSLUICE_TESTS=ON \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DCMAKE_UNITY_BUILD=ON \
  -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DSLUICE_FMT=fmt::fmt >/dev/null
cmake --build "$build" --target actor
SLUICE_TEST_BUILD="$build" .venv/bin/python -m pytest --quiet "${@:2}" \
  tests/share/test_{scheduling,slicing,memory,faults}.py
