#!/usr/bin/env bash
# Runs clang-tidy over every target, or over those that match the given regular expressions.
# Each target is read as one translation unit, since parsing headers is most of the time.
set -euo pipefail
cd "$(dirname "$0")/.."

# From release 21 on it skips system headers, which makes it three times as fast.
# Ubuntu 24.04 has no such release.
for release in 22 19; do
  scripts/apt-install.sh "clang-tidy-$release" "libomp-$release-dev" && break
done

cmake -S . -B build/lint -G Ninja --log-level=WARNING \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DSLUICE_TESTS=ON -DSLUICE_PYTHON=ON \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 >/dev/null
cmake --build build/lint --target sluice_generated >/dev/null
"run-clang-tidy-$release" -quiet -p build/lint -config-file .clang-tidy -extra-arg=-w \
  -source-filter '(?!.*nanobind-static|.*\.pb\.cc)' "$@"
