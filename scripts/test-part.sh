#!/usr/bin/env bash
# scripts/test-part.sh share|compiler|onnx|npu|docs [PYTEST ARGUMENTS...]
# Builds what one part's tests need, and runs those that are not marked slow.
set -euo pipefail
cd "$(dirname "$0")/.."

part=$1
shift
case $part in
  share) suites=(share engine agent) folders=(share) ;;
  compiler) suites=(graph loop runtime cpu cuda) folders=(runtime cpu cuda torch) ;;
  onnx) suites=(onnx) folders=(onnx) ;;
  npu) suites=(npu cmdq support) folders=(npu cmdq formats) ;;
  docs) suites=() folders=(docs) ;;
  *) echo "There is no part '$part'." >&2 && exit 2 ;;
esac
programs=("${suites[@]/%/_test}")

if [ "$part" = share ]; then
  build=$PWD/build/scheduler
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
    -DSLUICE_COMPILER=OFF -DSLUICE_CLUSTERS=OFF -DSLUICE_TESTS=ON -DCMAKE_UNITY_BUILD=ON \
    -DCMAKE_CXX_FLAGS_RELEASE=-O0 >/dev/null
  cmake --build "$build" --target sluice actor fake_nvml "${programs[@]}"
  export SLUICE_TEST_BUILD=$build SLUICE_TEST_INSTALLATION=$build
  # These go through the Python package, which needs the compilers.
  set -- --ignore tests/share/test_interfaces.py -k 'not run_keeps_signals' "$@"
else
  # The compilers share one Python extension, and the package is installed with its program.
  build=build
  targets=(_native sluice sluice_launcher sluice_preload "${programs[@]}")
  [ "$part" != compiler ] || targets+=(emulate)
  make build PIP_FLAGS="${targets[*]/#/-Cbuild.targets=} -Cinstall.components=Unspecified\;python"
fi

for suite in "${suites[@]}"; do "$build/bin/${suite}_test" --gtest_brief; done
OMP_NUM_THREADS=1 .venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile -m 'not slow' \
  "$@" "${folders[@]/#/tests/}"
