#!/usr/bin/env bash
# scripts/sanitize.sh thread|address,undefined [scheduler] [PYTEST ARGUMENTS...]
# Runs the GoogleTest suites and the scheduler's tests on the fake driver under those sanitizers.
# `scheduler` leaves out the first, which take most of the building.
set -euo pipefail
cd "$(dirname "$0")/.."

build="build/sanitize-${1//,/-}"
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSLUICE_SANITIZE="$1" -DSLUICE_TESTS=ON \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DCMAKE_UNITY_BUILD=ON \
  -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DCMAKE_CXX_FLAGS_RELEASE=-O0 -DSLUICE_FMT=fmt::fmt >/dev/null

# ThreadSanitizer can't see libgomp's barriers, and would report every parallel loop.
[ "$1" != thread ] || export OMP_THREAD_LIMIT=1
shift

if [ "${1:-}" = scheduler ]; then
  shift
else
  cmake --build "$build" --target sluice_tests
  ctest --test-dir "$build" --output-on-failure
fi

cmake --build "$build" --target actor
SLUICE_TEST_BUILD="$build" .venv/bin/python -m pytest --quiet "$@" \
  tests/share/test_{scheduling,slicing,memory,swap,faults,signals,rewrite}.py
