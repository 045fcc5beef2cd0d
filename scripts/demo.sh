#!/usr/bin/env bash
# Builds the scheduler alone, and shows a server beside a job with and without it.
set -euo pipefail
cd "$(dirname "$0")/.."

build=build/demo/scheduler
echo "1/3: installing packages, PyTorch among them (log in $build/setup.log)"
mkdir -p "$build"
make .venv/ready >"$build/setup.log" 2>&1 || { tail "$build/setup.log" && exit 1; }

echo "2/3: building the scheduler"
# A simulation needs the fake driver, and its figures need no optimiser.
options=(-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DSLUICE_TESTS=ON -DSLUICE_FMT=fmt::fmt)
targets=(sluice sluice_preload actor)
if nvidia-smi >/dev/null 2>&1; then
  options=()
  targets=(sluice sluice_preload)
fi
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
  -DSLUICE_COMPILER=OFF -DSLUICE_CLUSTERS=OFF -DCMAKE_UNITY_BUILD=ON \
  -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "${options[@]}" >/dev/null
cmake --build "$build" --target "${targets[@]}"

echo "3/3: running"
SLUICE_BENCH_BUILD=$PWD/$build .venv/bin/python -m bench.sharing.demo
